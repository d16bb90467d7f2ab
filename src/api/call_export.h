#pragma once

// Exports a call whose ops were deferred. Its own program takes all memory as arguments, and knows
// no names. So its steps are recorded once more, on copies, with the state and the hyperparameters
// listed as a pure function would have them.

#include <filesystem>
#include <span>

#include "api/latest_calls.h"
#include "driver/host/settings.h"

namespace stoker::api {

/// Throws `std::invalid_argument`, saying why, if it cannot.
void export_call(const WholeCall& call, std::span<const ModuleRef> modules,
                 std::span<torch::optim::Optimizer* const> optimizers, driver::Settings settings,
                 const capture::Location& where, const std::filesystem::path& path);

}  // namespace stoker::api
