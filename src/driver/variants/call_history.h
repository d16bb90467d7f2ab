#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <set>

#include "capture/facts.h"
#include "ir/hash.h"

namespace stoker::driver {

/// What one call did. Of one that was neither replayed nor recorded whole, only the modes are
/// known.
struct CallSummary {
  /// See `Capture::key`.
  Digest key;
  /// Equal for two recordings whose arguments had the same metadata.
  uint64_t arguments_key = 0;
  capture::Modes modes;
  /// The state that it changed, gradients included, by identity. Null if that is not known.
  std::shared_ptr<const std::set<uint64_t>> updated;

  bool is_like(const CallSummary& other) const { return key == other.key && modes == other.modes; }
};

/// A function's latest calls, from which export tells whether one program stands for the function.
class CallHistory {
 public:
  /// Consecutive calls with the same key and modes.
  struct Run {
    CallSummary summary;
    int64_t calls = 0;
  };

  void add(const CallSummary& summary) {
    const std::scoped_lock lock(mutex_);
    if (runs_.empty() || !runs_.back().summary.is_like(summary)) {
      runs_.push_back({summary});
    }
    ++runs_.back().calls;
    if (runs_.size() > kMostRuns) {
      runs_.pop_front();
    }
  }

  /// The oldest first.
  std::deque<Run> runs() const {
    const std::scoped_lock lock(mutex_);
    return runs_;
  }

 private:
  static constexpr size_t kMostRuns = 256;

  mutable std::mutex mutex_;
  std::deque<Run> runs_;
};

}  // namespace stoker::driver
