#pragma once

// Estimates of time, in units of the time that one byte takes to or from memory. They only rank
// choices, and are never timed: a partition must be the same in every run.

#include <stoker/ir/graph.h>

namespace stoker::passes {

/// Costs are those at the sizes that were recorded.
inline double estimate(ir::Size size) { return static_cast<double>(size.hint()); }

/// The value whose memory `value` is, or is a view of.
inline ir::Value owner_of(const ir::Graph& graph, ir::Value value) {
  return graph[value].op == ir::Op::View ? graph[value].operands[0] : value;
}

/// Whether a backend can be expected to compute the node inside the loop of its user.
bool is_fusible(const ir::Node& node);

/// The time to compute a node once more, not counting the storing of its value. Infinite if running
/// it twice could be noticed.
double recomputation_time(const ir::Graph& graph, const ir::Node& node);

}  // namespace stoker::passes
