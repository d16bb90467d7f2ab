#pragma once

// A plain thread, such as the one on which a collective runs its callbacks, inherits nothing from a
// recording. What it writes in place still shows, in a version counter that moves with no event.

#include <unordered_map>

#include "capture/trace.h"

namespace stoker::capture {

/// Follows the counters of tensors that no other thread has a reason to write.
class VersionWatch {
 public:
  /// For a tensor that an op has just made, or that a collective fills.
  void add(const at::Tensor& tensor, int buffer);
  void remove(int buffer) { watched_.erase(buffer); }

  /// An op has just written to the buffer.
  void note_write(int buffer);
  /// Whether the buffer has been written unseen since it was last asked about.
  bool has_moved(int buffer);
  bool any_has_moved();

 private:
  struct Counter {
    WeakTensor tensor;
    const c10::StorageImpl* storage;
    int64_t version;
    /// The bumps that recorded writes may yet make.
    int64_t slack = 0;
  };

  /// None once the tensor's version no longer tracks writes to the buffer.
  static std::optional<int64_t> read(const Counter& counter);

  std::unordered_map<int, Counter> watched_;
};

Refusal other_thread_refusal();

}  // namespace stoker::capture
