#pragma once

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

/// Partial sums in `count` buffers with contiguous rows, `stride` bytes apart.
struct Partials {
  Strided first;
  int64_t count = 1;
  int64_t stride = 0;
};

/// `c = partials + addend`, added in order, for any strides of `c` and of `addend`, which may be
/// null. It overwrites the first of the partials.
void merge(const Tiles& tiles, const Partials& partials, const Strided& addend, const Strided& c,
           const Extent& extent);
/// The same, on as many threads as pay.
void merge_in_parallel(const Tiles& tiles, const Partials& partials, const Strided& addend,
                       const Strided& c, const Extent& extent);

}  // namespace stoker::cpu::products
