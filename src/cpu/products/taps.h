#pragma once

// Packs the weight of a convolution, whose taps usually lie innermost.

#include <c10/util/FunctionRef.h>

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

/// One matrix for each tap.
struct Taps {
  Strided first;
  int64_t stride;
  int64_t count;
};

/// As `Tiles::pack` on each tap in turn, from the dtype of sums, but by transposing whole vectors
/// where it can.
void pack_taps(const Tiles& tiles, const Taps& from, c10::function_ref<Panels(int64_t tap)> to,
               int64_t rows, int64_t columns);

}  // namespace stoker::cpu::products
