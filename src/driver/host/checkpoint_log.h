#pragma once

// Note [Inside a checkpoint]
// A checkpoint calls its function again in the backward pass, and its saved-tensor hooks must be
// shown the same tensors both times. A replay saves what the partitioner chose, and any other call
// what eager does. So each region of PyTorch's checkpoint has a log of how the compiled calls in it
// were served, and its recomputations are served alike. Other hooks have no such log: a function
// that has been called under some in a backward pass no longer replays under them.

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace stoker::driver {

struct Variant;

class CheckpointLog {
 public:
  /// A call in the region's forward pass, of the function with this identity, has begun.
  void add_call(const void* function) { calls_[function].served_by.emplace_back(); }
  /// The call that was added last was replayed.
  void note_replay(const void* function, std::shared_ptr<const Variant> variant) {
    calls_[function].served_by.back() = std::move(variant);
  }

  /// The variant that is to serve the next call of the function in a recomputation, or null.
  std::shared_ptr<const Variant> next(const void* function, int64_t recomputation) {
    Calls& calls = calls_[function];
    if (std::exchange(calls.recomputation, recomputation) != recomputation) {
      calls.repeated = 0;
    }
    return calls.repeated < calls.served_by.size() ? calls.served_by[calls.repeated++] : nullptr;
  }

 private:
  struct Calls {
    std::vector<std::shared_ptr<const Variant>> served_by;
    std::optional<int64_t> recomputation;
    size_t repeated = 0;
  };

  std::unordered_map<const void*, Calls> calls_;
};

}  // namespace stoker::driver
