// Uses PyTorch's private gradient accumulators.

#include "driver/program/write_locks.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>

#include "engine/nodes.h"

namespace stoker::driver {
namespace {

struct HeldLocks {
  std::mutex mutex;
  std::condition_variable released;
  std::vector<const MemoryLock*> locks;
};

/// Never freed, since a thread may replay while the process exits. A forked child starts afresh.
HeldLocks& held_locks() {
  static HeldLocks* held = [] {
    pthread_atfork(nullptr, nullptr, [] { held = new HeldLocks; });
    return new HeldLocks;
  }();
  return *held;
}

}  // namespace

void GradientLocks::lock(std::span<const at::Tensor> roots, std::span<const int> leaves) {
  accumulators_.reserve(leaves.size());
  for (const int leaf : leaves) {
    accumulators_.push_back(torch::autograd::impl::grad_accumulator(roots[leaf]));
  }
  // By address, as compiled autograd takes them.
  std::ranges::sort(accumulators_, {}, [](const auto& node) { return node.get(); });
  locks_.reserve(leaves.size());
  for (const auto& accumulator : accumulators_) {
    locks_.emplace_back(engine::mutex_of(*accumulator));
  }
}

void GradientLocks::unlock() {
  locks_.clear();
  accumulators_.clear();
}

MemoryLock::MemoryLock(std::span<const capture::Wiring::Memory> memory,
                       std::span<void* const> starts, ir::SymbolValues symbols)
    : memory_(memory), starts_(starts), symbols_(symbols) {
  HeldLocks& held = held_locks();
  std::unique_lock lock(held.mutex);
  held.released.wait(lock, [&] {
    return std::ranges::none_of(held.locks,
                                [&](const MemoryLock* other) { return excludes(*other); });
  });
  held.locks.push_back(this);
}

MemoryLock::~MemoryLock() {
  HeldLocks& held = held_locks();
  const std::scoped_lock lock(held.mutex);
  std::erase(held.locks, this);
  held.released.notify_all();
}

bool MemoryLock::excludes(const MemoryLock& other) const {
  // A custom op may call a compiled function.
  if (thread_ == other.thread_) {
    return false;
  }
  for (size_t i = 0; i < memory_.size(); ++i) {
    const auto mine = reinterpret_cast<uintptr_t>(starts_[i]);
    for (size_t j = 0; memory_[i].written && j < other.memory_.size(); ++j) {
      const auto theirs = reinterpret_cast<uintptr_t>(other.starts_[j]);
      if (other.memory_[j].written && other.memory_[j].device == memory_[i].device &&
          mine < theirs + other.memory_[j].bytes.at(other.symbols_) &&
          theirs < mine + memory_[i].bytes.at(symbols_)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace stoker::driver
