#pragma once

// The Python code of a custom op runs again in each replay, so none of it is guarded. But a replay
// reads the function's own state before any op, and writes it after the last. So the two must not
// share a place that either changes. `Guard::watch_custom_op` handles a change that first happens
// in a replay. To detect such a read it has to trace the op, which it does if the function writes
// anything before an op.

#include <optional>

#include "python/snapshot/refusal.h"
#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// `custom_ops` has what the custom ops of a call read and wrote, and `function` all the rest.
std::optional<HostRefusal> conflict_with_custom_ops(const Snapshot& function,
                                                    const Snapshot& custom_ops);

}  // namespace stoker::python
