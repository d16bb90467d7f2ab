#pragma once

// Replaces a large product, and all that is computed from it, by native calls that never store it.

#include <functional>

#include "cpu/specialize/pattern.h"
#include "ir/rewriter.h"

namespace stoker::cpu {

/// `factor` times the elements of `value`, which is in the new graph, in row-major order.
struct Scaled {
  ir::Value value;
  double factor = 1;
};

struct Fusion {
  /// The fusion is dropped if anything else needs this value.
  ir::Value intermediate;
  /// What the call reads, and what it gives. An operand may come after a result in the graph.
  std::vector<ir::Value> operands;
  std::vector<ir::Value> results;
  /// Adds the call, once the operands are in the new graph.
  std::function<std::vector<Scaled>(ir::Rewriter&)> emit;
};

/// Empty if none of them can be made. Copies and constant factors after a result are folded into
/// it.
std::optional<ir::Graph> fuse(const ir::Graph& graph, std::vector<Fusion> fusions);

/// Elements in the memory of a value of the old graph, times a constant.
struct Source {
  ir::Value owner;
  ir::Type type;
  ir::Size offset;
  double factor = 1;

  /// With a stride of 0 for each axis of size 1, so that equal elements make equal sources.
  static Source of(const ir::Graph& graph, ir::Value value);
  /// With the last two axes exchanged.
  Source transposed() const;
  /// The same elements, before any copies and constant factors that can be seen through.
  Source earliest(const ir::Graph& graph) const;
  /// Without the factor.
  ir::Value in(ir::Rewriter& rewriter) const;
  bool is_same(const Source& other, const Originals& originals) const {
    return originals(owner) == originals(other.owner) && type == other.type &&
           offset == other.offset && factor == other.factor;
  }
};

/// The other operand and the factor, if `value` multiplies or divides by a constant that can be
/// undone.
std::optional<std::pair<ir::Value, double>> as_multiple(const ir::Graph& graph, ir::Value value);

}  // namespace stoker::cpu
