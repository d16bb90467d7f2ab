#pragma once

// The objects that the ops of `torch.distributed` take and return. A replay waits for each such op
// where it was started.

#include <ATen/core/dispatch/Dispatcher.h>
#include <stoker/ir/call.h>

#include <optional>

namespace stoker::capture {

/// The IR's form of a process group or of a reduction. None for any other value.
std::optional<ir::Argument> collective_argument(const c10::IValue& value);
/// Whether the value is the handle on which the host waits for a collective.
bool is_collective_work(const c10::IValue& value);

}  // namespace stoker::capture
