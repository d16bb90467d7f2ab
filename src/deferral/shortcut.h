#pragma once

// Note [Skipping a backward pass]
// The ops of a backward pass follow from its graph, if all the nodes are PyTorch's formulas, were
// made by the steps of this call and have no hooks. So the graph is described, with the steps that
// made it, and matched as one more step. If the pass has been seen after that step, the segment
// goes straight to its end, and the leaves are given their gradients by hand.
//
// A tensor that a node saved is a slot of the step that made the node. If a cut has come since, it
// is looked up among the slots of the earlier segments. For a saved number, a scalar rule says
// where it turns up again (Note [Run-time scalars]). Any other has to be as it was.
//
// So have all sizes. The formulas turn them into arguments and branch on them, and only a pass that
// is walked shows how. At other sizes the engine runs, and its ops are matched one by one.

#include <optional>
#include <vector>

#include "deferral/node_history.h"
#include "engine/stand_in.h"

namespace torch::autograd {
struct AccumulateGrad;
}

namespace stoker::deferral {

/// The graph of a pass that may be skipped.
struct BackwardGraph {
  /// None if it may not.
  static std::optional<BackwardGraph> of(const BackwardRequest& request,
                                         const NodeHistory& history);

  /// Where the part of the history begins that made it.
  NodeHistory::Mark since;
  Words words;
  /// The integers that the words leave out.
  Integers sizes;
  c10::SmallVector<engine::Node*, 32> nodes;
  c10::SmallVector<torch::autograd::AccumulateGrad*, 32> leaves;
};

/// What a pass did, from the step that describes its graph to the step `end`.
struct Shortcut {
  /// A step of the pass, with the sequence number of the node that ran it.
  using Walked = std::pair<const Step*, uint64_t>;

  /// The pass has just ended. `had_gradient` says for each leaf how it was before. Null if the pass
  /// did something that a shortcut cannot.
  static std::shared_ptr<Shortcut> learn(const Segment& segment, std::span<const Walked> walked,
                                         const NodeHistory& history, const BackwardGraph& graph,
                                         const std::vector<bool>& had_gradient);

  /// Whether the pass starts at the sizes that this one did.
  bool has_sizes_of(const Segment& segment, const BackwardGraph& graph) const;
  /// Returns false, having done nothing, if it does not apply.
  bool take(Segment& segment, const NodeHistory& history, const BackwardGraph& graph) const;

  // A negative index counts back from the end of the earlier segments' numbers.
  struct Followed {
    int number;
    const capture::ScalarRule* rule;
  };
  struct Derived {
    int source;
    /// Counted from the first number of the pass.
    int target;
    capture::ScalarFunction function;
  };
  /// An input that the pass reads.
  struct Read {
    int slot;
    int64_t bytes;
    /// The slots of earlier segments that it was, any of which may be the one that a node saved.
    std::vector<int> earlier;
    /// Where it started in its storage.
    int64_t byte_offset;
  };
  struct Gradient {
    int leaf;
    int slot;
    int64_t slot_bytes;
    ir::Type type;
    int64_t byte_offset;
  };

  const Step* end = nullptr;
  const Shortcut* next = nullptr;
  std::vector<int64_t> sizes;
  /// Their values at its end.
  ir::Dims symbols;
  std::vector<Number> numbers;
  std::vector<std::pair<int, Number>> pinned;
  std::vector<Followed> followed;
  std::vector<Derived> derived;
  std::vector<Read> reads;
  std::vector<Gradient> new_gradients;
};

}  // namespace stoker::deferral
