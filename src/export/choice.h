#pragma once

#include <stdexcept>

#include "driver/function.h"
#include "driver/variants/variant.h"
#include "support/check.h"

namespace stoker::exporting {

[[noreturn]] void decline(const auto&... why) {
  throw std::invalid_argument(concat("cannot export the step: ", why...));
}

/// The variant that the function's next calls would run, if it is C++ with its hyperparameters
/// brought up to date. Throws, saying why, if there is none, or if no single variant would serve
/// them all. One that does the same work for more sizes is preferred.
driver::VariantRef choose_variant(const driver::Function& function);

constexpr const char* kHasNoProgram =
    "it has no compiled program. Call it until it replays; explain() says why it does not.";
constexpr const char* kIsForward =
    "its results need gradients. Export a whole training step, or a call under no_grad.";
constexpr const char* kUpdatesLess =
    "its arguments or its tensors' values choose between programs, and the latest updates less "
    "than another, as an evaluation does. Compile the case that you want as a function of its own, "
    "and export that.";

using Runs = std::deque<driver::CallHistory::Run>;

/// Throws if the calls like `chosen` do not stand for all the calls that matter.
void reject_alternation(const Runs& runs, const driver::CallSummary& chosen);

/// Whether it adds to the gradients of parameters, and updates none of them.
bool only_accumulates(const driver::Program& program);

}  // namespace stoker::exporting
