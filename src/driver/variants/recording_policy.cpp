#include "driver/variants/recording_policy.h"

#include <algorithm>
#include <limits>

namespace stoker::driver {

std::optional<capture::Refusal> RecordingPolicy::skip_reason() {
  if (calls_to_skip_ == 0) {
    refusal_.reset();
    return std::nullopt;
  }
  --calls_to_skip_;
  return refusal_;
}

void RecordingPolicy::charge(int64_t replays, const capture::Refusal& if_exhausted) {
  if (replays > replays_seen_) {
    failures_ = 0;
  }
  credit_ = std::min(kMostCredit, credit_ + replays - replays_seen_) - 1;
  replays_seen_ = replays;
  if (credit_ <= 0) {
    credit_ = kMostFailures;
    back_off(if_exhausted);
  }
}

void RecordingPolicy::note_failure(capture::Refusal reason) {
  if (++failures_ >= kMostFailures) {
    back_off(std::move(reason));
  }
}

void RecordingPolicy::back_off(capture::Refusal reason) {
  if (calls_to_skip_ == 0) {
    refusal_ = std::move(reason);
    failures_ = 0;
    calls_to_skip_ = next_back_off_;
    next_back_off_ *= 2;
  }
}

void RecordingPolicy::stop(capture::Refusal reason) {
  refusal_ = std::move(reason);
  calls_to_skip_ = std::numeric_limits<int64_t>::max();
}

}  // namespace stoker::driver
