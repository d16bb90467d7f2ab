#pragma once

#include <c10/util/FunctionRef.h>
#include <stoker/ir/graph.h>

#include <vector>

#include "passes/pipeline.h"

namespace stoker::passes {

/// A forward pass and its backward in one graph.
struct Joint {
  ir::Graph graph;
  /// The forward's inputs come first; the rest, such as incoming gradients, only the backward has.
  int64_t forward_inputs = 0;
  /// The forward's outputs come first; the rest are the backward's. Writes to forward inputs are
  /// the forward's, and the others the backward's.
  int64_t forward_outputs = 0;
  /// Nodes before this one were recorded in the forward, so their effects belong to it.
  ir::Value first_backward_node = 0;
  /// For each forward input, and each forward output, whether the backward may read the tensor
  /// itself. The caller is free to overwrite the others.
  std::vector<bool> input_is_kept;
  std::vector<bool> output_is_kept;
};

struct Partition {
  /// Where the backward gets one of its saved inputs.
  struct Saved {
    enum class From : uint8_t { Input, Output };
    From from;
    /// A position among the inputs or the outputs of `forward`.
    int64_t index;
  };

  /// Takes the forward inputs, and gives the forward outputs followed by values made for saving.
  ir::Graph forward;
  /// Takes one input for each of `saved` and then the joint graph's backward inputs, and gives its
  /// backward outputs. It writes to no saved input.
  ir::Graph backward;
  std::vector<Saved> saved;
};

/// Optimises a captured joint graph and splits it by a minimum cut. At `memory_budget` 1 only cheap
/// pointwise work is recomputed; towards 0, saved bytes are traded for recomputation, cheapest
/// first. Both graphs are ready for a backend. Costs come from the hints of symbolic sizes. A call
/// that defines a symbol runs once, on its own side, and the backward may mention any symbol of the
/// forward.
Partition partition(const Joint& captured, double memory_budget,
                    c10::function_ref<ir::Graph(const ir::Graph&)> optimizer = optimize);

}  // namespace stoker::passes
