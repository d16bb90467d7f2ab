#pragma once

// Runs each node of a graph as one or a few ATen ops, in order. It is the oracle in tests, so it
// prefers being obviously right to being quick.

#include <stoker/backend.h>

#include <memory>

namespace stoker::runtime {

std::unique_ptr<Executable> make_interpreter(std::shared_ptr<const ir::Graph> graph);

}  // namespace stoker::runtime
