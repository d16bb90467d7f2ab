#pragma once

#include <c10/util/FunctionRef.h>
#include <stoker/ir/graph.h>

namespace stoker::passes {

/// Calls `compute` for `root`, after whatever that depends on and is not yet available. The results
/// of a call come right behind it. Recomputing each value just before its first use, in this way,
/// keeps them from being alive all at once.
void compute_on_demand(const ir::Graph& graph, ir::Value root,
                       c10::function_ref<bool(ir::Value)> is_available,
                       c10::function_ref<void(ir::Value)> compute);

}  // namespace stoker::passes
