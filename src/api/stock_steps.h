#pragma once

// Lets a rule do the work of a stock optimizer's `step`. The user's code calls that, often not even
// virtually, so there is nothing to override, and the calls are redirected instead.

#include <c10/util/FunctionRef.h>
#include <torch/optim/optimizer.h>

namespace stoker::api {

/// For all libraries, loaded now or later. Only the first call does anything.
void redirect_stock_steps();

/// Runs `body`. Meanwhile, when this thread calls a stock `step`, `update` is called after its
/// closure. If that returns false, the stock code does the update.
void intercept_steps(c10::function_ref<bool(torch::optim::Optimizer&)> update,
                     c10::function_ref<void()> body);

}  // namespace stoker::api
