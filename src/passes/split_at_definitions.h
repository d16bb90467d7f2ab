#pragma once

// Cuts a graph at the calls that define symbols, such as `nonzero`, so that a backend sees only
// graphs whose sizes are known when they start.

#include "passes/split_segments.h"

namespace stoker::passes {

/// Each such call is a segment of its own, with nothing else in it but inputs, views and results.
/// The *parts* around them are as few as can be, so calls that do not depend on each other stand
/// side by side. The last part has the writes, and all that no such call needs.
Segments split_at_definitions(const ir::Graph& graph);

}  // namespace stoker::passes
