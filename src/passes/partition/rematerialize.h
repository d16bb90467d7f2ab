#pragma once

#include <stoker/ir/graph.h>

namespace stoker::passes {

/// Has each backward pass within a whole step recompute activations, as `partition` has the
/// backward of a compiled forward do at that budget. `optimized` is what `optimize` made of
/// `captured`, whose origins say where the backward passes are. At a budget of 1 it is the result.
///
/// A recomputed node is a copy of its original, so the result must not be simplified again.
ir::Graph rematerialize(const ir::Graph& captured, ir::Graph optimized, double memory_budget);

}  // namespace stoker::passes
