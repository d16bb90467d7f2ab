#include "cpu/run/arena.h"

#include <sys/mman.h>

#include "runtime/idle_memory.h"
#include "support/out_of_memory.h"

namespace stoker::cpu {

void ArenaPool::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

ArenaPool& ArenaPool::shared() {
  // Never destroyed, since a thread may still be running a program at exit.
  static ArenaPool& pool = *new ArenaPool();
  return pool;
}

void ArenaPool::release() {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

ArenaPool::Lease::Lease(ArenaPool& pool, int64_t bytes) : pool_(pool) {
  if (bytes == 0) {
    return;
  }
  {
    const std::lock_guard lock(pool.mutex_);
    if (!pool.idle_.empty()) {
      block_ = std::move(pool.idle_.back());
      pool.idle_.pop_back();
    }
  }
  auto needed = static_cast<size_t>(bytes);
  if (block_.get_deleter().bytes >= needed) {
    return;
  }
  // Sizes that creep up would fault in a new block at every call. Pages that no run touches take no
  // memory.
  needed += block_ ? needed / 8 : 0;
  block_.reset();
  if (constexpr size_t kWorthReleasing = size_t{4} << 20; needed >= kWorthReleasing) {
    runtime::release_idle_memory();
  }
  // Straight from the system, so that a dropped function's memory goes back to it.
  void* data = mmap(nullptr, needed, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw OutOfMemory();
  }
  madvise(data, needed, MADV_HUGEPAGE);  // Only advice: it may fail.
  block_ = Block(static_cast<std::byte*>(data), Unmap{needed});
}

ArenaPool::Lease::~Lease() {
  if (block_) {
    const std::lock_guard lock(pool_.mutex_);
    pool_.idle_.push_back(std::move(block_));
  }
}

}  // namespace stoker::cpu
