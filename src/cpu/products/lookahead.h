#pragma once

// Note [Lookahead]
// A loop over large buffers waits for memory and leaves the multipliers idle, and a product does
// the opposite. So a product is told what its thread will touch next, and its register tiles fetch
// that into L2 as they go, a cache line or less at each step in depth.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace stoker::cpu::products {

class Lookahead {
 public:
  /// The kernels move `next` on, and `current` at the end of a range. An empty one is the last.
  struct Range {
    const std::byte* next = nullptr;
    const std::byte* end = nullptr;
  };
  struct Cursor {
    Range* current;
    int64_t step;
  };

  Lookahead() = default;
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  /// Ranges beyond the first few are left to the hardware.
  void add(const void* data, int64_t bytes) {
    if (count_ + 1 < ranges_.size() && bytes > 0) {
      const auto* first = static_cast<const std::byte*>(data);
      ranges_[count_++] = {first, first + bytes};
      bytes_ += bytes;
    }
  }

  /// Spreads the ranges over so many steps of full tiles. Null if there are none.
  Cursor* start(int64_t steps) {
    // A tile stays on its range to its own end, so some steps are wasted.
    cursor_ = {ranges_.data(),
               std::min<int64_t>(1 + (bytes_ * 5 / 4 / std::max<int64_t>(steps, 1)), 64)};
    return count_ > 0 ? &cursor_ : nullptr;
  }

 private:
  std::array<Range, 12> ranges_{};
  size_t count_ = 0;
  int64_t bytes_ = 0;
  Cursor cursor_{};
};

}  // namespace stoker::cpu::products
