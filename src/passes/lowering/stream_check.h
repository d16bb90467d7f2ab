#pragma once

// Builds of torch differ in how they turn the generator's words into numbers. So each function of
// `distributions.h` is compared with ATen on first use, and is used only if the two give the same
// bits and leave the same state.

#include <stoker/ir/type.h>

namespace stoker::passes::lowering {

enum class Distribution : uint8_t { Bernoulli, BernoulliOfTensor, Uniform, Normal };

/// `dtype` is that of the tensor that is filled.
bool matches_aten(Distribution distribution, ir::DType dtype);

}  // namespace stoker::passes::lowering
