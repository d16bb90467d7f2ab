#pragma once

#include <stoker/ir/graph.h>

#include <vector>

#include "passes/partition/choice.h"

namespace stoker::passes {

/// Values to keep at any budget, so that a backward pass never holds much that it has recomputed.
/// The forward is divided into segments, as in gradient checkpointing, which are recomputed one at
/// a time. Kept are the values that pass between two, and the activations of the last, which the
/// backward pass needs at once.
std::vector<ir::Value> choose_checkpoints(const ir::Graph& graph, const std::vector<Role>& roles);

}  // namespace stoker::passes
