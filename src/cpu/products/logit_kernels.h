#pragma once

// The kernels between the products of a cross-entropy. Logits have a row for each class, and a
// column for each row of the input, so a vector holds several of those and nothing is summed across
// lanes. Every row has room for whole vectors.

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

struct LogitArguments {
  Strided from;
  Strided to;
  /// One element for each row.
  Strided bias;
  /// Two rows, with an element for each column.
  Strided per_column;
  int64_t rows;
  int64_t columns;
};

using LogitKernel = void(const LogitArguments*);

/// Less than this would be denormal, or nearly, and counts as 0. See Note [Denormals].
constexpr double least_logit_weight(ir::DType dtype) {
  return dtype == ir::DType::F64 ? 0x1p-1021 : 0x1p-125;
}

/// `to = exp(logit - largest)`, where a logit is `from + bias`, rounded to the dtype `logit`. It
/// stores the largest of each column in `per_column`, and then the sum of `to`.
jit::Kernel add_exponentiate_kernel(ir::DType dtype, ir::DType logit, jit::KernelBatch& kernels);
/// `to = from * factor`, in the dtype `term`, or 0 where `from` is below a threshold. `per_column`
/// holds the thresholds and then the factors.
jit::Kernel add_rescale_kernel(ir::DType dtype, ir::DType term, jit::KernelBatch& kernels);

}  // namespace stoker::cpu::products
