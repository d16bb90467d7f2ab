#pragma once

// Cuts a graph that spans devices into segments that one backend each can run.
//
// A training step on a GPU is three: the CPU works out the optimizer's coefficients, the GPU does
// the rest, and once its checks have passed, the CPU stores the step counts and the generator's
// state.

#include <functional>

#include "passes/split_segments.h"

namespace stoker::passes {

bool is_on_cpu(const ir::Graph& graph);

Segments split_by_device(const ir::Graph& graph);

/// Asked of each node but inputs, views and results.
using Supports = std::function<bool(const ir::Graph&, ir::Value)>;
/// Cuts the graph of one such segment again, between the nodes that its backend supports and the
/// rest. Copies and writes count as supported.
Segments split_by_support(const ir::Graph& graph, const Supports& supports);

}  // namespace stoker::passes
