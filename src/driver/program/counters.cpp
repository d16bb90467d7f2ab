#include "driver/program/counters.h"

#include <atomic>

namespace stoker {
namespace {

Stats totals;

Stats snapshot(Stats& live) {
  Stats copy;
  for (const auto& [name, counter] : driver::kCounters) {
    copy.*counter = std::atomic_ref(live.*counter).load(std::memory_order_relaxed);
  }
  return copy;
}

}  // namespace

Stats stats() { return snapshot(totals); }

void driver::Counters::add(int64_t Stats::* counter, int64_t amount) {
  if (amount != 0) {
    std::atomic_ref(stats_.*counter).fetch_add(amount, std::memory_order_relaxed);
    std::atomic_ref(totals.*counter).fetch_add(amount, std::memory_order_relaxed);
  }
}

void driver::Counters::add_replay(Cost cost) {
  add(&Stats::replays);
  cost = std::min(cost, most_cost_.load(std::memory_order_relaxed));
  if (budget_ != nullptr) {
    budget_->note_replay(cost);
  }
  replayed_ += cost;
  if (is_chosen_) {
    ++budget_->inner_replays;
    std::atomic_ref(totals.inner_replays).fetch_add(1, std::memory_order_relaxed);
  }
}

Stats driver::Counters::read() const {
  Stats stats = snapshot(stats_);
  stats.inner_replays = budget_ != nullptr && !is_chosen_ ? budget_->inner_replays.load() : 0;
  return stats;
}

}  // namespace stoker
