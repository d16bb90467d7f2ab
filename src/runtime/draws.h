#pragma once

// Note [Draws]
// torch's CPU generator is a Mersenne twister, and ATen takes its 32-bit words one at a time. The
// lowering rewrites the common distributions as arithmetic on one of two calls, which take the same
// words and leave the same state. Both are registered as ops, so any backend can call them; the CPU
// backend has vector kernels for them. Exported files hold them by name.

#include <stoker/ir/call.h>

#include <string_view>

namespace stoker::runtime {

/// (int count) -> i32[count]: the next words.
constexpr std::string_view kDrawWords = "stoker::draw_words";
/// (int count, float p) -> u8[ir::packed_bytes(count)]: coin flips, one bit each. A flip takes two
/// words, the high half first, and is 1 if their low 53 bits, as a fraction, are less than p.
constexpr std::string_view kDrawCoins = "stoker::draw_coins";

inline bool is_draw(const ir::CallSpec& spec) {
  return spec.name == kDrawWords || spec.name == kDrawCoins;
}

}  // namespace stoker::runtime
