#include "driver/program/counters.h"

#include <atomic>

namespace stoker {
namespace {

Stats totals;

Stats snapshot(Stats& live) {
  Stats copy;
  for (const auto counter :
       {&Stats::recordings, &Stats::replays, &Stats::eager_calls, &Stats::aten_calls,
        &Stats::kernels_built, &Stats::kernels_loaded, &Stats::spot_checks}) {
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

Stats driver::Counters::read() const { return snapshot(stats_); }

}  // namespace stoker
