#pragma once

#include <stoker/backend.h>

#include <memory>

#include "driver/program/counters.h"

namespace stoker::driver {

/// A graph with what a backend made of it.
struct CompiledGraph {
  /// Counts the kernels in `counters`. Throws whatever the backend throws.
  CompiledGraph(std::shared_ptr<Backend> compiler, ir::Graph source, Counters& counters);

  /// Declared first, as it must outlive the executable.
  std::shared_ptr<Backend> backend;
  ir::Subgraph graph;
  std::unique_ptr<Executable> executable;
};

}  // namespace stoker::driver
