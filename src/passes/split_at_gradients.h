#pragma once

// Cuts a backward graph into pieces, so that some gradients can leave while others are computed.

#include "passes/split_segments.h"

namespace stoker::passes {

/// The pieces complete about equally many bytes of the outputs each, and keep the graph's order.
/// The first has every test of values, so that no later one can find an output to be from the wrong
/// branch. The graph's first `saved` inputs are the forward's values, and the rest its gradients.
///
/// There are none if one piece would be all, or if the graph does more than give outputs.
Segments split_at_gradients(const ir::Graph& graph, int64_t saved);

}  // namespace stoker::passes
