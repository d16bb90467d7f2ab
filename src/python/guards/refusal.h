#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "capture/refusal.h"

namespace stoker::python {

// The remedies that many refusals share.
constexpr const char* kDefer = "Move that out of the function, or hand it to stoker.defer.";
constexpr const char* kOutside = "Do that outside the function.";

/// Why one run of the user's code cannot be replayed for later calls.
struct HostRefusal {
  capture::Refusal reason;
  /// Equal for two refusals with the same cause, whatever values they quote.
  std::string subject;
  /// Whether the cause is a change of state that may stop recurring, such as filling a cache.
  bool may_settle = false;
  /// Whether the run only filled an empty place. Its recording is sound then, if of little use.
  bool is_harmless = false;
};

/// Decides when to stop trying. A first call imports, warns and fills caches, and so may a call
/// with a new shape, so a refusal is final only if it recurs.
class RetryLimit {
 public:
  /// Repeats are counted for each `shapes_key`, since each set of shapes may fill its own cache.
  bool is_final(const HostRefusal& refusal, uint64_t shapes_key) {
    const int repeats = ++repeats_[refusal.subject + std::to_string(shapes_key)];
    return repeats >= (refusal.may_settle ? kChangesAllowed : kOthersAllowed) ||
           ++in_a_row_ >= kMaxRefusalsInARow;
  }

  /// After a run that was not refused.
  void reset() { *this = {}; }

 private:
  static constexpr int kChangesAllowed = 3;
  static constexpr int kOthersAllowed = 2;
  static constexpr int kMaxRefusalsInARow = 24;

  std::unordered_map<std::string, int> repeats_;
  int in_a_row_ = 0;
};

}  // namespace stoker::python
