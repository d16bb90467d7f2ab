#pragma once

// A call in the graph sees each operand as it was before the call. An op that writes several
// tensors in turn sees its own earlier writes, if they share memory.

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "capture/trace.h"

namespace stoker::capture {

/// Whether two of the tensors that the op writes may overlap.
bool writes_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
/// Whether the op is a `_foreach_` one, and writes for one item what it may use for another.
bool items_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
/// Guards that a written operand stays apart from, or the same as, each operand that it is now.
/// ATen rejects most that overlap in part.
void guard_overlaps(std::span<const Region> operands, std::span<const int> written);

}  // namespace stoker::capture
