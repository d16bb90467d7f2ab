#pragma once

#include <cstdint>
#include <optional>

#include "capture/refusal.h"

namespace stoker::driver {

/// Decides when recording a function costs more than replays save, and when to try again.
class RecordingPolicy {
 public:
  /// Why this call should run eagerly instead of being recorded, if it should.
  std::optional<capture::Refusal> skip_reason();
  const std::optional<capture::Refusal>& refusal() const { return refusal_; }

  /// Accounts for one recording, given how many replays there have been so far.
  void charge(int64_t replays, const capture::Refusal& if_exhausted);
  /// A recording was refused for a reason that may be transient. Too many in a row cause a
  /// back-off.
  void note_failure(capture::Refusal reason);
  void note_success() { failures_ = 0; }

  /// Stops recording for a while, longer each time: a warm-up or an odd batch may come to an end.
  void back_off(capture::Refusal reason);
  void stop(capture::Refusal reason);

 private:
  /// Each recording costs one credit and each replay adds one. A few dozen shapes, at two
  /// recordings each, must fit before the first replay.
  static constexpr int64_t kMostCredit = 160;
  /// First calls import modules, fill caches and create optimizer state.
  static constexpr int kMostFailures = 5;
  static constexpr int64_t kFirstBackOff = 64;

  std::optional<capture::Refusal> refusal_;
  int64_t credit_ = kMostCredit;
  int64_t replays_seen_ = 0;
  int failures_ = 0;
  int64_t calls_to_skip_ = 0;
  int64_t next_back_off_ = kFirstBackOff;
};

}  // namespace stoker::driver
