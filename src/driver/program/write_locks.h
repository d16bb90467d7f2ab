#pragma once

// A replay reads what it updates long before it writes it back, so replays that write to the same
// memory are serialized. Others run concurrently. Neither lock may be awaited with the GIL held.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "capture/functionalize.h"
#include "support/torch_version.h"

namespace stoker::driver {

/// Holds the mutexes under which autograd adds to the `.grad` of some leaves, and so keeps out
/// eager backward passes too.
class GradientLocks {
 public:
  void lock(std::span<const at::Tensor> roots, std::span<const int> leaves);
  void unlock();

 private:
  /// A leaf holds its accumulator weakly.
  std::vector<NodePtr<>> accumulators_;
  std::vector<std::unique_lock<std::mutex>> locks_;
};

/// Locks the stretches that one replay writes, so that no other thread's replay writes them.
class MemoryLock {
 public:
  MemoryLock(std::span<const capture::Wiring::Memory> memory, std::span<void* const> starts,
             ir::SymbolValues symbols);
  MemoryLock(const MemoryLock&) = delete;
  MemoryLock& operator=(const MemoryLock&) = delete;
  ~MemoryLock();

 private:
  bool excludes(const MemoryLock& other) const;

  std::span<const capture::Wiring::Memory> memory_;
  std::span<void* const> starts_;
  ir::SymbolValues symbols_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace stoker::driver
