#include "loops/allocation.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "support/rounding.h"

namespace stoker::loops {
namespace {

/// Smaller allocations would save little in an idle buffer, and are better kept together in the
/// cache.
constexpr int64_t kLeastIdleBytes = int64_t{128} << 10;

/// A best-fit allocator: it takes the smallest gap that fits, and grows only if there is none. Gaps
/// are few, and it runs for each new size, so they lie in a flat array.
class Heap {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    Gap* best = nullptr;
    for (Gap& gap : gaps_) {
      best = gap.bytes >= bytes && (best == nullptr || gap.bytes < best->bytes) ? &gap : best;
    }
    if (best != nullptr) {
      const int64_t offset = best->offset;
      *best = {offset + bytes, best->bytes - bytes};
      if (best->bytes == 0) {
        gaps_.erase(best);
      }
      return offset;
    }
    if (!gaps_.empty() && gaps_.back().end() == size_) {
      size_ = gaps_.pop_back_val().offset;
    }
    size_ += bytes;
    return size_ - bytes;
  }

  void give_back(int64_t offset, int64_t bytes) {
    Gap* next = std::ranges::lower_bound(gaps_, offset, {}, &Gap::offset);
    if (next != gaps_.end() && next->offset == offset + bytes) {
      bytes += next->bytes;
      next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && next[-1].end() == offset) {
      next[-1].bytes += bytes;
    } else {
      gaps_.insert(next, {offset, bytes});
    }
  }

 private:
  struct Gap {
    int64_t offset;
    int64_t bytes;

    int64_t end() const { return offset + bytes; }
  };

  /// Ascending.
  c10::SmallVector<Gap, 32> gaps_;
  int64_t size_ = 0;
};

/// Idle buffers, and the allocations placed in them, which differ in live range or in offset.
class IdleBufferPool {
 public:
  explicit IdleBufferPool(std::span<const IdleBuffer> idle_buffers)
      : idle_buffers_(idle_buffers), placed_(idle_buffers.size()) {
    for (int32_t buffer = 0; buffer < std::ssize(idle_buffers); ++buffer) {
      if (idle_buffers[buffer].bytes >= kLeastIdleBytes) {
        by_size_.emplace(idle_buffers[buffer].bytes, buffer);
      }
    }
  }

  /// Into the smallest idle buffer that has space for the allocation's whole live range.
  bool place(Allocation& allocation) {
    for (auto fit = by_size_.lower_bound({allocation.bytes, 0}); fit != by_size_.end(); ++fit) {
      const auto [bytes, buffer] = *fit;
      if (allocation.last >= idle_buffers_[buffer].until) {
        continue;
      }
      if (const int64_t offset = first_gap(buffer, allocation);
          offset + allocation.bytes <= bytes) {
        allocation.idle_buffer = buffer;
        allocation.offset = offset;
        placed_[buffer].emplace(offset, &allocation);
        return true;
      }
    }
    return false;
  }

 private:
  int64_t first_gap(int32_t buffer, const Allocation& allocation) const {
    constexpr int64_t kLine = 64;
    int64_t offset = 0;
    for (const auto [start, placed] : placed_[buffer]) {
      if (placed->first <= allocation.last && allocation.first <= placed->last &&
          start < offset + allocation.bytes) {
        offset = std::max(offset, round_up(start + placed->bytes, kLine));
      }
    }
    return offset;
  }

  std::span<const IdleBuffer> idle_buffers_;
  std::set<std::pair<int64_t, int32_t>> by_size_;
  /// By idle buffer, and then by offset.
  std::vector<std::multimap<int64_t, const Allocation*>> placed_;
};

}  // namespace

int64_t padded(int64_t bytes) {
  // Streams that lie whole pages apart fall into one cache set, and their loads wait for each
  // other's stores.
  constexpr int64_t kLine = 128;  // Two, as prefetchers fetch them in pairs.
  constexpr int64_t kPage = 4096;
  const int64_t lines = round_up(std::max<int64_t>(bytes, 1), kLine);
  return lines % kPage == 0 ? lines + (3 * kLine) : lines;
}

std::vector<int64_t> bytes_alive(std::span<const Allocation> allocations, int32_t end) {
  std::vector<int64_t> changes(end + 1);
  for (const Allocation& allocation : allocations) {
    if (allocation.idle_buffer < 0) {
      changes[allocation.first] += allocation.bytes;
      changes[allocation.last + 1] -= allocation.bytes;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

void reuse_idle_buffers(std::span<Allocation> allocations,
                        std::span<const IdleBuffer> idle_buffers) {
  // Each round walks all stages and allocations, which without a bound is quadratic in a long
  // chain.
  constexpr int kMostRounds = 2048;
  if (std::ranges::none_of(idle_buffers, [](IdleBuffer b) { return b.bytes >= kLeastIdleBytes; })) {
    return;
  }
  int32_t end = 0;
  std::vector<Allocation*> waiting;
  for (Allocation& allocation : allocations) {
    end = std::max(end, allocation.last + 1);
    if (allocation.bytes >= kLeastIdleBytes) {
      waiting.push_back(&allocation);
    }
  }
  std::ranges::stable_sort(waiting, std::greater<>(), &Allocation::bytes);

  IdleBufferPool pool(idle_buffers);
  std::vector<int64_t> alive = bytes_alive(allocations, end);
  bool peak_fell = true;
  for (int round = 0; peak_fell && round < kMostRounds; ++round) {
    const auto peak = std::ranges::max_element(alive) - alive.begin();
    peak_fell = false;
    for (Allocation*& allocation : waiting) {
      // Idle buffers only fill up, so each allocation is tried once.
      if (allocation != nullptr && allocation->first <= peak && peak <= allocation->last) {
        Allocation& placed = *std::exchange(allocation, nullptr);
        if (pool.place(placed)) {
          for (int32_t time = placed.first; time <= placed.last; ++time) {
            alive[time] -= placed.bytes;
          }
          peak_fell = true;
          break;
        }
      }
    }
  }
}

int64_t pack_allocations(std::span<Allocation> allocations) {
  // By start, and the largest first.
  c10::SmallVector<Allocation*, 32> order;
  int32_t end = 0;
  for (Allocation& allocation : allocations) {
    if (allocation.idle_buffer < 0 && allocation.bytes > 0) {
      order.push_back(&allocation);
      end = std::max(end, allocation.last + 1);
    }
  }
  std::ranges::sort(order, {}, [](Allocation* a) { return std::tuple(a->first, -a->bytes, a); });

  // For each time, a linked list of those that end then, by their places in `order`.
  c10::SmallVector<int32_t, 32> ending(end, -1);
  c10::SmallVector<int32_t, 32> next(order.size());
  Heap heap;
  for (int32_t at = 0, time = 0; at < std::ssize(order); ++at) {
    Allocation& allocation = *order[at];
    for (; time < allocation.first; ++time) {
      for (int32_t ended = ending[time]; ended >= 0; ended = next[ended]) {
        heap.give_back(order[ended]->offset, padded(order[ended]->bytes));
      }
    }
    allocation.offset = heap.take(padded(allocation.bytes));
    next[at] = std::exchange(ending[allocation.last], at);
  }
  return heap.size();
}

}  // namespace stoker::loops
