#pragma once

// The calls of Note [Draws], on this backend's kernels.

#include <stoker/ir/call.h>

#include <array>
#include <optional>
#include <span>

#include "cpu/random/kernels.h"

namespace stoker::cpu::random {

struct Draw {
  /// None for a call that is no draw, or not as the lowering makes one.
  static std::optional<Draw> of(const ir::CallSpec& spec, std::span<const ir::Type> operands,
                                jit::KernelBatch& kernels);

  ir::Size count;
  /// Whether it gives Bernoulli samples (coin flips).
  bool flips;
  /// Their probability, unless that is the call's first operand.
  std::optional<double> p;
  Kernels kernels;

  int64_t words_each() const { return flips ? 2 : 1; }
};

/// A draw in progress. It runs a slice at a time, so that any thread can suspend and resume it.
class Drawing {
 public:
  /// `pointers` are the call's operands and results. The states are as torch's `get_state` gives
  /// them.
  Drawing(const Draw& draw, std::span<void* const> pointers, ir::SymbolValues values);
  /// A part of a draw: the elements from `begin` up to `end`, each a multiple of `kCoinGroup` or
  /// the count. It goes on in the stream where `earlier` is, and does not read its own state.
  Drawing(const Draw& draw, std::span<void* const> pointers, ir::SymbolValues values,
          const Drawing& earlier, int64_t begin, int64_t end);

  /// Moves on in the generator's stream without storing anything, by a jump of `blocks` and then
  /// `words`. See Note [Jumping ahead].
  void skip(int64_t blocks, int64_t words);

  /// Takes about a microsecond. Returns true once the result and the next state are complete.
  bool advance();

 private:
  static constexpr int64_t kSliceWords = 4 * kBlock;

  Drawing(const Draw& draw, std::span<void* const> pointers, ir::SymbolValues values,
          const void* state);

  void finish() const;

  const Draw& draw_;
  int64_t count_;
  const void* state_;
  std::byte* result_;
  void* next_state_;
  /// See `Flip`.
  uint64_t bound_ = 0;
  /// In elements.
  int64_t done_ = 0;
  int64_t end_ = count_;
  /// The words of the first block that have been used.
  int64_t used_;
  alignas(64) std::array<uint32_t, kBlock + kSliceWords> words_;
};

}  // namespace stoker::cpu::random
