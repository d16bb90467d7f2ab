#pragma once

#include <stoker/ir/graph.h>

#include <optional>
#include <span>

namespace stoker::passes::simplification {

/// What holds for every element of a value, whatever the graph's inputs are.
struct Facts {
  /// For bool and integers: both ends included.
  int64_t low = 0;
  int64_t high = 0;
  /// For floats.
  bool may_be_negative_zero = false;
  /// For integers that a symbolic size bounds from above, as it does positions along an axis.
  std::optional<ir::Size> symbolic_high;

  ir::Size at_most() const { return symbolic_high.value_or(high); }
};

/// `known` has the facts of the nodes before `node`, which are `earlier`.
Facts facts_of(const ir::Node& node, std::span<const ir::Node> earlier,
               std::span<const Facts> known);

}  // namespace stoker::passes::simplification
