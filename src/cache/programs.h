#pragma once

// Caches on disk the graphs that the passes make of a recording, so that another process need not
// run them.

#include <c10/util/FunctionRef.h>
#include <stoker/ir/graph.h>

#include <vector>

#include "cache/disk_cache.h"

namespace stoker::cache {

/// Graphs that are ready for a backend, and numbers that say how they fit together.
struct Prepared {
  std::vector<ir::Graph> graphs;
  std::vector<int64_t> numbers;
};

/// What `make` gives, which depends on nothing but `source` and `settings`, and takes its origins
/// from `source`. An entry holds no origin, only which node of `source` has it, so a hit shows the
/// lines of the current source. Nothing is stored for a `source` that holds the values of a tensor:
/// a literal, or what a check expects.
///
/// A `source` with symbols is prepared in the caller's `ir::SizeScope`, which gets the guards that
/// `make` left. An entry serves all hints for which those hold, so `make` must not read hints.
Prepared prepare(const DiskCache& disk, const ir::Graph& source, std::span<const int64_t> settings,
                 c10::function_ref<Prepared()> make);

}  // namespace stoker::cache
