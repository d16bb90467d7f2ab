#pragma once

// A deferred op fails later than eager's would, when the host has gone on. The commonest failure is
// an index out of range in a batch, and that can be foreseen.

#include "deferral/operation.h"

namespace stoker::deferral {

/// For `Operation::will_fail`.
decltype(Operation::will_fail) index_check_for(const c10::FunctionSchema& schema);

}  // namespace stoker::deferral
