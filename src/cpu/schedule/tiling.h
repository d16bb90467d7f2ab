#pragma once

#include "cpu/schedule/chains.h"

namespace stoker::cpu {

/// How the units of a chain are divided into tiles, and the tiles among threads. It depends on no
/// timing, so neither do the results.
struct Tiling {
  /// Tile `t` has the units from `bounds[t]` up to `bounds[t + 1]`.
  c10::SmallVector<int64_t, 16> bounds;
  /// The same for the tiles of each thread's share.
  c10::SmallVector<int64_t, 4> shares;
  /// No tile has more units.
  int64_t largest = 0;
  /// No thread has more tiles.
  int64_t longest_share = 1;

  int64_t tiles() const { return std::ssize(bounds) - 1; }
  int64_t threads() const { return std::ssize(shares) - 1; }
};

/// `private_bytes` is the peak live size, over all units, of the buffers that only this chain uses.
Tiling choose_tiling(const Chain& chain, int64_t private_bytes, const loops::LoweredGraph& lowered,
                     const Conditions& conditions);

/// How many rows an f32 sum in memory takes before it is moved into an f64 total.
constexpr int64_t kRowsBetweenFlushes = 128;

}  // namespace stoker::cpu
