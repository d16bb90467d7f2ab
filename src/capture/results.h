#pragma once

#include <vector>

#include "capture/backward_watch.h"
#include "capture/memory_map.h"
#include "capture/roots.h"

namespace stoker::capture {

/// Fills in the trace's results and assignments. `tensors` holds the host's results, and grows by
/// the tensors that were assigned and by the bases of results that are views of one another.
void describe_results(Trace& trace, MemoryMap& memory, RootTracker& roots,
                      const BackwardWatch& backward, std::vector<at::Tensor>& tensors);

/// Refuses a trace if a tensor that the call made is still alive, but is none of its results.
void refuse_escapes(Trace& trace);

}  // namespace stoker::capture
