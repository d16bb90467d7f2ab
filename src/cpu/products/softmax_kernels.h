#pragma once

// The kernels between the products of attention. Scores have a row for each query and a column for
// each key, as masks and dropout's coin flips do.

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

enum class Masking : uint8_t {
  None,
  /// The mask is added to the scores.
  Add,
  /// Where the mask is not 0 it replaces the score, which then has no gradient.
  Fill,
};

struct SoftmaxKind {
  ir::DType dtype;
  bool is_backward;
  Masking masking;
  bool has_dropout;
};

/// What a kernel keeps of each row between its passes. The forward one leaves the first two.
enum RowStatistic : uint8_t { kLargest, kTotal, kMean, kRowStatistics };

struct SoftmaxArguments {
  /// Become the weights, after dropout. All rows are contiguous, and these have room for whole
  /// vectors.
  Strided scores;
  /// In the backward pass: those of the weights, which become those of the unscaled scores.
  Strided gradients;
  Strided mask;
  Strided statistics;
  /// As Unpack reads them. The first row starts at `first_coin`, and each is `coin_row` further on.
  const std::byte* coins;
  int64_t first_coin;
  int64_t coin_row;
  int64_t rows;
  int64_t columns;
  /// The first row sees at most so many columns, and each other row one more.
  int64_t first_visible;
  double scale;
  /// Of the weights that dropout keeps.
  double kept_scale;
  /// The weights of a query whose keys are all masked.
  double empty_weight;
};

jit::Kernel add_softmax_kernel(const SoftmaxKind& kind, jit::KernelBatch& kernels);

}  // namespace stoker::cpu::products
