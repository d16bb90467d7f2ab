#include "cpu/run/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "support/check.h"

namespace stoker::cpu {
namespace {

/// A schedule serves the values within this factor of its own.
constexpr double kReach = 2;
constexpr size_t kMostSchedules = 8;
/// Scheduling takes about as long as a small step. So once there is no room for more schedules,
/// most runs make do with the nearest.
constexpr int64_t kRunsBetweenEvictions = 64;
/// For each schedule. There are more only while more threads than this run it at once.
constexpr size_t kRememberedBindings = 2;

/// The greatest factor between two values of a symbol.
double distance(std::span<const int64_t> a, std::span<const int64_t> b) {
  // Fewer rows than this are one tile anyway.
  constexpr int64_t kSmall = 8;
  double farthest = 1;
  for (size_t i = 0; i < a.size(); ++i) {
    const auto [less, greater] = std::minmax({std::max(a[i], kSmall), std::max(b[i], kSmall)});
    farthest = std::max(farthest, static_cast<double>(greater) / static_cast<double>(less));
  }
  return farthest;
}

}  // namespace

std::shared_ptr<const Plan> PlanCache::plan_for(int threads, ir::SymbolValues values,
                                                jit::KernelBatch& kernels) {
  // The other symbols of the step are no reason to bind anew.
  ir::Dims own(symbols_.empty() ? 0 : symbols_.back() + 1, 0);
  STOKER_ASSERT(own.size() <= values.size(), "a symbol has no value");
  for (const int symbol : symbols_) {
    own[symbol] = values[symbol];
  }
  const Conditions conditions{kernels.target(), threads, own};

  const std::lock_guard lock(mutex_);
  Entry& entry = entry_for(conditions);
  entry.last_use = ++time_;
  bring_binder_to_front(entry, conditions, kernels);
  const std::shared_ptr<Binder>& binder = entry.binders.front();
  latest_ = binder;
  return {binder, &binder->plan()};
}

std::shared_ptr<const Plan> PlanCache::latest() const {
  const std::lock_guard lock(mutex_);
  return {latest_, &latest_->plan()};
}

PlanCache::Entry& PlanCache::entry_for(const Conditions& conditions) {
  Entry* nearest = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (Entry& entry : entries_) {
    if (entry.threads != conditions.threads) {
      continue;
    }
    const double away = distance(entry.values, conditions.values);
    // The oldest that serves, so that a later one changes no bit for sizes that were served before.
    if (away <= kReach) {
      return entry;
    }
    nearest = away < least ? &entry : nearest;
    least = std::min(least, away);
  }
  if (entries_.size() == kMostSchedules) {
    if (nearest != nullptr && time_ - last_scheduled_ < kRunsBetweenEvictions) {
      return *nearest;
    }
    entries_.erase(std::ranges::min_element(entries_, {}, &Entry::last_use));
  }
  last_scheduled_ = time_;
  return entries_.emplace_back(
      conditions.threads, ir::Dims(conditions.values.begin(), conditions.values.end()),
      std::make_shared<const Schedule>(make_schedule(lowered_, conditions)));
}

void PlanCache::bring_binder_to_front(Entry& entry, const Conditions& conditions,
                                      jit::KernelBatch& kernels) {
  std::list<std::shared_ptr<Binder>>& binders = entry.binders;
  auto chosen = std::ranges::find_if(binders, [&](const std::shared_ptr<Binder>& binder) {
    return std::ranges::equal(binder->plan().values, conditions.values);
  });
  if (chosen == binders.end() && binders.size() >= kRememberedBindings) {
    // Only this class hands out references, and under its lock, so an idle plan stays idle.
    const auto idle = std::find_if(binders.rbegin(), binders.rend(),
                                   [](const auto& binder) { return binder.use_count() == 1; });
    if (idle != binders.rend()) {
      std::atomic_thread_fence(std::memory_order_acquire);
      chosen = std::prev(idle.base());
      (*chosen)->bind(conditions.values);
    }
  }
  if (chosen == binders.end()) {
    binders.push_front(
        std::make_shared<Binder>(lowered_, entry.schedule, interface_, conditions, kernels));
  } else {
    binders.splice(binders.begin(), binders, chosen);
  }
}

}  // namespace stoker::cpu
