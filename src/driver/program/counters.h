#pragma once

#include <stoker/stats.h>

#include <array>
#include <atomic>
#include <limits>
#include <utility>

#include "driver/policy/policy.h"

namespace stoker::driver {

constexpr auto kCounters = std::to_array<std::pair<const char*, int64_t Stats::*>>({
    {"recordings", &Stats::recordings},
    {"replays", &Stats::replays},
    {"eager_calls", &Stats::eager_calls},
    {"aten_calls", &Stats::aten_calls},
    {"kernels_built", &Stats::kernels_built},
    {"kernels_loaded", &Stats::kernels_loaded},
    {"spot_checks", &Stats::spot_checks},
    {"inner_replays", &Stats::inner_replays},
});

/// The counters of one function. What is added here is added to the process's too.
class Counters {
 public:
  Counters() = default;
  /// `budget` is told of replays, and outlives the counters.
  Counters(Budget& budget, bool is_chosen) : budget_(&budget), is_chosen_(is_chosen) {}

  /// `cost` is what the replay's ops would have taken eagerly.
  void add_replay(Cost cost);
  /// A recording may have more ops than eager, as where a rule stands for a fused optimizer.
  void limit_cost(Cost cost) { most_cost_ = cost; }
  void add(int64_t Stats::* counter, int64_t amount = 1);
  Stats read() const;
  /// The sum of the costs.
  Cost replayed() const { return replayed_; }

 private:
  mutable Stats stats_;
  std::atomic<Cost> replayed_ = 0;
  std::atomic<Cost> most_cost_ = std::numeric_limits<Cost>::max();
  Budget* budget_ = nullptr;
  bool is_chosen_ = false;
};

}  // namespace stoker::driver
