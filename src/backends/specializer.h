#pragma once

#include <stoker/backend.h>

#include <memory>

namespace stoker::backends {

/// A backend that compiles any graph with `backend`, which gets only static ones unless it takes
/// symbols. A graph with symbols is then compiled anew for the sizes of a run, and the programs for
/// the last few sizes are kept. `takes_symbols` still answers for `backend`, so that recordings
/// make none.
std::unique_ptr<Backend> with_specialization(std::unique_ptr<Backend> backend);

}  // namespace stoker::backends
