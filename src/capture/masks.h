#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "capture/size_tracker.h"

namespace stoker::capture {

/// For an op that indexes with masks, as `x[keep]` does. If the number of rows that they choose may
/// vary, this records `nonzero` for each, and puts its positions on the stack in the mask's place.
/// The kernel would have done the same out of sight.
void replace_masks(const c10::OperatorHandle& op, torch::jit::Stack& stack, SizeTracker& tracker,
                   c10::function_ref<ir::OriginRef()> origin);

}  // namespace stoker::capture
