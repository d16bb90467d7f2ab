#pragma once

// `STOKER_CHECK=1`: each run of a program is compared with the ATen ops that eager ran. That those
// are still the ops which the function would run is for a spot check to show.

#include <stoker/backend.h>

#include <memory>

#include "driver/program/compiled_graph.h"

namespace stoker::driver {

/// Gives `compiled` its audit. Each run first runs `oracle`, a graph with the same inputs,
/// the same writes and the same leading outputs, on the reference backend. If they differ, it
/// throws `InternalError`, naming the first op whose value is wrong, and writes to no input.
/// A graph that cannot run twice is left as it is.
void audit(CompiledGraph& compiled, const ir::Subgraph& oracle);

/// False for a graph with external effects, such as those of a collective or a custom op.
bool can_run_twice(const ir::Graph& graph);

}  // namespace stoker::driver
