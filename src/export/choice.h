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
/// them all.
driver::VariantRef choose_variant(const driver::Function& function);

/// Whether it adds to the gradients of parameters, and updates none of them.
bool only_accumulates(const driver::Program& program);

}  // namespace stoker::exporting
