#pragma once

#include <unordered_map>

#include "capture/size_tracker.h"
#include "capture/trace.h"

namespace stoker::capture {

/// Gives each storage that a recording meets its buffer in the trace.
class MemoryMap {
 public:
  MemoryMap(Trace& trace, SizeTracker& sizes) : trace_(trace), sizes_(sizes) {
    for (const Buffer& buffer : trace.buffers) {
      buffers_.emplace(buffer.storage._unsafe_get_target(), buffers_.size());
    }
  }

  bool knows(const at::Tensor& tensor) const {
    return buffers_.contains(tensor.storage().unsafeGetStorageImpl());
  }
  bool is_made(const Region& region) const { return trace_.buffers[region.buffer].made; }

  /// A storage that is met here for the first time existed before the call.
  Region region_of(const at::Tensor& tensor);
  /// For a tensor whose storage the recorded code has just made.
  Region made_region_of(const at::Tensor& tensor);

 private:
  Trace& trace_;
  SizeTracker& sizes_;
  std::unordered_map<const c10::StorageImpl*, int> buffers_;
};

}  // namespace stoker::capture
