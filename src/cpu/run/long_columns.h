#pragma once

// A kernel adds the rows of an f32 column sum to memory one after another, so its error grows with
// their number: to 1% over a million rows. Tiles along the column keep it short. Where the tiles
// follow another axis, as in the mean over each image of a batch, the tile itself is run in blocks
// of rows, and the sums of each block are added to f64 accumulators.

#include <span>

#include "cpu/kernels/loop_kernel.h"

namespace stoker::cpu {

/// Whether a loop over `extents` adds too many rows to this access for f32.
bool is_long_column(const loops::Access& access, const ir::Dims& extents);

/// The part of such an access's buffer that one tile computes.
struct LongColumn {
  const loops::Access* access;
  void* sums;
  /// Space for `count` f64 accumulators.
  void* totals;
  int64_t count;
};

/// Does what one call of the kernel would, with less error in `columns`.
void run_in_blocks(const loops::Step& step, const LoopKernel& loop, std::span<void* const> pointers,
                   const ir::Dims& extents, std::span<const LongColumn> columns,
                   ir::SymbolValues values);

}  // namespace stoker::cpu
