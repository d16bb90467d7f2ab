#pragma once

// A stock optimizer's `step` in a call whose ops are deferred. Its host code is not walked op by
// op: the update of each run of like parameters is one routine, which is fed the hyperparameters
// and the step count.

#include "api/optimizer_kinds.h"
#include "deferral/operation.h"

namespace stoker::api {

/// For `intercept_steps`. Returns false, having changed nothing, if there is no rule for this step.
bool defer_update(torch::optim::Optimizer& optimizer);

/// Where a routine has its arguments. The hyperparameters follow, in the order of its rule.
enum UpdateArgument : uint8_t { kWritten, kGradients, kStepsSoFar, kFirstHyper };

/// Null unless the operation is such a routine.
const optim::Rule* rule_of(const deferral::Operation& operation);

}  // namespace stoker::api
