#pragma once

// Scaled dot-product attention, a few queries at a time, so that the scores never leave the cache.

#include <optional>

#include "cpu/products/native_call.h"
#include "cpu/products/softmax_kernels.h"

namespace stoker::cpu::products {

// Operands and results are [batch, heads, positions, features]. Operands have any strides, and
// several query heads may share one of keys and values. Two groups of operands may follow:
//  - The mask, [batch, heads, queries, keys] with contiguous rows. Then the first key that it shows
//    to each query, and the one after the last, both i32[batch, heads, queries, 1].
//  - Dropout's coin flips, a bit for each score.

/// (query, key, value, ...) -> output, and optionally the logsumexp: [batch, heads, queries, 1].
constexpr std::string_view kAttend = "stoker::attend";
/// (query, key, value, output gradient, ...) -> the gradients of the first three.
constexpr std::string_view kAttendBack = "stoker::attend_back";

// Note [Hidden keys]
// A mask hides a key from a query if it lies this far below the greatest in the query's row. While
// the scores are small beside that gap and the values finite, such a key adds exactly nothing, so a
// block of queries skips the keys that are hidden from all of it. Otherwise it skips none, and a
// NaN goes wherever it does in eager.
constexpr double kHidingGap = 0x1p26;

struct AttentionOptions {
  /// Empty for the usual one.
  std::optional<double> scale;
  bool is_causal = false;
  Masking masking = Masking::None;
  /// Of the weights that dropout keeps. Empty without dropout.
  std::optional<double> kept_scale;
  /// Whether a query whose keys are all masked gets weights of 0 and a logsumexp of 0, and not NaN.
  bool is_safe = true;

  static AttentionOptions of(const ir::CallSpec& spec);
  std::vector<ir::Argument> arguments() const;
};

NativeRoutine make_attend(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                          jit::KernelBatch& kernels);

}  // namespace stoker::cpu::products
