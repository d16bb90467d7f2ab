#pragma once

// The driver's host for segments. See driver/host/host.h for the protocol.

#include <string_view>

#include "deferral/segment.h"
#include "driver/function.h"

namespace stoker::deferral {

/// Runs the segment's pending ops as a call of `function`, which must be pure. They have run, or
/// one has failed, even if this throws. `cause` is what they are needed for. Returns whether a
/// program ran them.
bool serve(Segment& segment, driver::Function& function, const capture::Location& where,
           std::string_view cause);

}  // namespace stoker::deferral
