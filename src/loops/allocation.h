#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace stoker::loops {

/// Memory that is needed from time `first` to time `last`, both included.
struct Allocation {
  int64_t bytes = 0;
  int32_t first = 0;
  int32_t last = 0;
  int64_t offset = 0;
  /// The idle buffer that `offset` counts from, or -1 for the arena.
  int32_t idle_buffer = -1;
};

/// Memory outside the arena that is idle before time `until`.
struct IdleBuffer {
  int64_t bytes = 0;
  int32_t until = 0;
};

/// Moves allocations into `idle_buffers`, largest first, for as long as that lowers the peak of
/// live bytes in the arena.
void reuse_idle_buffers(std::span<Allocation> allocations,
                        std::span<const IdleBuffer> idle_buffers);

/// The bytes of the allocations in the arena that are live at each time up to `end`.
std::vector<int64_t> bytes_alive(std::span<const Allocation> allocations, int32_t end);

/// Gives each allocation in the arena an offset, aligned to a cache line, so that none that overlap
/// in time overlap in memory. One of no bytes is left out. Returns the size of the whole.
int64_t pack_allocations(std::span<Allocation> allocations);

/// `bytes`, rounded up to whole cache lines and kept off a multiple of the page size.
int64_t padded(int64_t bytes);

}  // namespace stoker::loops
