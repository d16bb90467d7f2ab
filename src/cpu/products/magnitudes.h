#pragma once

// The least and the greatest absolute value in a matrix.

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

struct Magnitudes {
  double least;
  /// NaN counts as infinite.
  double greatest;
};

class MagnitudeKernel {
 public:
  MagnitudeKernel(ir::DType dtype, jit::KernelBatch& kernels);

  /// The rows are contiguous. `peaks`, if given, receives the greatest of
  /// each.
  Magnitudes operator()(const Strided& matrix, int64_t rows, int64_t columns,
                        double* peaks = nullptr) const;

 private:
  jit::Kernel kernel_;
  jit::Kernel with_peaks_;
};

}  // namespace stoker::cpu::products
