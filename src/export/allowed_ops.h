#pragma once

#include <stoker/ir/graph.h>

#include <string>

namespace stoker::exporting {

/// Why a graph cannot be put in a file, or taken from one; empty if it can. It goes by the text of
/// each call, so no op need be registered.
std::string obstacle_to_export(const ir::Graph& graph);

}  // namespace stoker::exporting
