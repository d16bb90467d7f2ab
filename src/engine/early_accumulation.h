#pragma once

// The engine accumulates a leaf's gradient as soon as that is complete, and host code in the rest
// of the pass may read it. A walk inside one node has to do the same ahead of the engine.

#include "engine/graph_task.h"

namespace stoker::engine {

/// Runs a leaf's accumulator, to which the walk has no more to add, if eager would have by now.
/// Returns false if it cannot tell, since another walk holds the other gradients of the pass.
bool accumulate_leaf(GraphWalk& walk, const GraphWalk::Visit& visit,
                     const TaskMembership& membership);

}  // namespace stoker::engine
