#pragma once

#include <atomic>
#include <cstdint>

namespace stoker::driver {

/// Decides when a compiled forward should run eagerly, because its backward passes keep running it
/// again. Threads may race here, which only shifts when that happens.
class RerunBudget {
 public:
  /// Accounts for one call, and says whether it should be replayed.
  bool admit() {
    if (debt_ >= kMostDebt) {
      debt_ = 0;
      eager_calls_ = next_eager_calls_.exchange(2 * next_eager_calls_);
    }
    if (eager_calls_ > 0) {
      --eager_calls_;
      return false;
    }
    if (debt_ > 0) {
      --debt_;
    }
    return true;
  }

  /// Accounts for a rerun, and says whether that used the budget up. A call that is rerun loses
  /// about what one that is not gains, and `admit` has credited it with that.
  bool charge() {
    const int64_t before = debt_.fetch_add(2);
    return before < kMostDebt && before + 2 >= kMostDebt;
  }

 private:
  static constexpr int64_t kMostDebt = 32;
  static constexpr int64_t kFirstEagerCalls = 64;

  std::atomic<int64_t> debt_ = 0;
  std::atomic<int64_t> eager_calls_ = 0;
  /// It doubles each time, so that trying again costs ever less.
  std::atomic<int64_t> next_eager_calls_ = kFirstEagerCalls;
};

}  // namespace stoker::driver
