#pragma once

#include <stoker/ir/graph.h>

#include <vector>

namespace stoker::passes {

/// What the partitioner knows about one node of a joint graph.
struct Role {
  /// The forward computes it in any case, for an output, a write or an effect.
  bool in_forward = false;
  /// Only the backward can compute it.
  bool backward_only = false;
  /// It is an output, a write or an effect of the backward.
  bool backward_root = false;
  /// Saving it takes no memory, as with a tensor of the caller's that the backward may read.
  bool kept = false;
  /// The forward never stores it, so its one reader is saved in its place.
  bool fused = false;
};

/// Says for each node whether the forward saves it. The backward computes whatever else it needs.
std::vector<bool> choose_saved(const ir::Graph& graph, const std::vector<Role>& roles,
                               double memory_budget);

}  // namespace stoker::passes
