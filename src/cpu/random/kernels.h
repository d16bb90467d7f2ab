#pragma once

// The Mersenne twister MT19937, on vectors. Its untempered words lie in one array, in which each
// follows from three that lie 227 to 624 places before it, so a whole vector of them can be made at
// once.

#include "jit/jit.h"

namespace stoker::cpu::random {

/// The words of a state.
constexpr int64_t kBlock = 624;
/// Coin flips are made this many at a time.
constexpr int64_t kCoinGroup = 32;

/// Appends `count` words, whole blocks, to the block at `words`.
using Twist = void(uint32_t* words, int64_t count);
/// Stores the first `count` words, tempered.
using Temper = void(const uint32_t* words, int64_t count, void* out);
/// Stores a bit for each of `count` pairs of words: whether the pair, tempered and cut to 53 bits,
/// is less than `bound`. It reads and writes whole groups.
using Flip = void(const uint32_t* words, int64_t count, void* out, uint64_t bound);
/// Stores the xor of `count` blocks, which start at `offsets` into `words`.
using AddUp = void(const uint32_t* words, const int32_t* offsets, int64_t count, uint32_t* out);

struct Kernels {
  Kernels(bool flips, jit::KernelBatch& kernels);

  jit::Kernel twist;
  /// A `Flip` or a `Temper`.
  jit::Kernel store;
  jit::Kernel add_up;
};

}  // namespace stoker::cpu::random
