#pragma once

// Note [Negligible weights]
// The scores of a trained model are peaked, so many weights of a softmax are denormal, or give
// denormals in the products that follow. On Intel's cores each instruction that meets one takes
// some 150 cycles. A softmax whose weights only go into sums therefore takes for zero those below
// this share of the largest. The floating-point mode is never changed.

#include <stoker/ir/type.h>

namespace stoker::jit {

constexpr double negligible_weight(ir::DType dtype) {
  return dtype == ir::DType::F64 ? 0x1p-512 : 0x1p-64;
}

}  // namespace stoker::jit
