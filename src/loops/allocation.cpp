#include "loops/allocation.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "support/rounding.h"

namespace stoker::loops {
namespace {

/// A best-fit allocator: it takes the smallest gap that fits, and grows only if there is none.
class Heap {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best != by_size_.end()) {
      const auto [gap_bytes, offset] = *best;
      remove_gap(gaps_.find(offset));
      add_gap(offset + bytes, gap_bytes - bytes);
      return offset;
    }
    if (!gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_) {
      size_ = gaps_.rbegin()->first;
      remove_gap(std::prev(gaps_.end()));
    }
    size_ += bytes;
    return size_ - bytes;
  }

  void give_back(int64_t offset, int64_t bytes) {
    if (const auto next = gaps_.find(offset + bytes); next != gaps_.end()) {
      bytes += next->second;
      remove_gap(next);
    }
    if (const auto next = gaps_.lower_bound(offset); next != gaps_.begin()) {
      if (const auto previous = std::prev(next); previous->first + previous->second == offset) {
        offset = previous->first;
        bytes += previous->second;
        remove_gap(previous);
      }
    }
    add_gap(offset, bytes);
  }

 private:
  void add_gap(int64_t offset, int64_t bytes) {
    if (bytes > 0) {
      gaps_.emplace(offset, bytes);
      by_size_.emplace(bytes, offset);
    }
  }
  void remove_gap(std::map<int64_t, int64_t>::iterator gap) {
    by_size_.erase({gap->second, gap->first});
    gaps_.erase(gap);
  }

  std::map<int64_t, int64_t> gaps_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t size_ = 0;
};

/// Idle buffers, and the allocations placed in them, which differ in live range or in offset.
class IdleBufferPool {
 public:
  explicit IdleBufferPool(std::span<const IdleBuffer> idle_buffers)
      : idle_buffers_(idle_buffers), placed_(idle_buffers.size()) {
    for (int32_t buffer = 0; buffer < std::ssize(idle_buffers); ++buffer) {
      by_size_.emplace(idle_buffers[buffer].bytes, buffer);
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
  // Smaller ones would save little, and are better kept together in the cache.
  constexpr int64_t kLeastBytes = int64_t{128} << 10;
  // Each round walks all stages and allocations, which without a bound is quadratic in a long
  // chain.
  constexpr int kMostRounds = 2048;
  int32_t end = 0;
  std::vector<Allocation*> waiting;
  for (Allocation& allocation : allocations) {
    end = std::max(end, allocation.last + 1);
    if (allocation.bytes >= kLeastBytes) {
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
  struct Event {
    int32_t time;
    bool is_end;
    int64_t smallness;
    size_t allocation;
    auto operator<=>(const Event&) const = default;
  };
  std::vector<Event> events;
  for (size_t i = 0; i < allocations.size(); ++i) {
    if (allocations[i].idle_buffer < 0) {
      events.push_back({allocations[i].first, false, -allocations[i].bytes, i});
      events.push_back({allocations[i].last, true, 0, i});
    }
  }
  std::ranges::sort(events);
  Heap heap;
  for (const Event& event : events) {
    Allocation& allocation = allocations[event.allocation];
    if (event.is_end) {
      heap.give_back(allocation.offset, padded(allocation.bytes));
    } else {
      allocation.offset = heap.take(padded(allocation.bytes));
    }
  }
  return heap.size();
}

}  // namespace stoker::loops
