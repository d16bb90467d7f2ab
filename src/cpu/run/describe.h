#pragma once

#include "cpu/run/plan.h"

namespace stoker::cpu {

/// Such as "matmul [64,10,128]".
std::string title_of(const loops::Step& step);

/// A summary, then each stage with its steps and the source lines that they came from.
std::string describe(const Plan& plan);

}  // namespace stoker::cpu
