#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "cpu/run/binder.h"

namespace stoker::cpu {

/// The few schedules of a graph, and the last plans that were bound from each. Which schedule a run
/// gets decides its rounding, and depends only on the runs so far. See Note [Binding]. Thread-safe.
class PlanCache {
 public:
  /// It refers to `lowered`. `symbols` are those that the graph mentions, ascending.
  PlanCache(const loops::LoweredGraph& lowered, Interface interface, std::vector<int> symbols)
      : lowered_(lowered), interface_(interface), symbols_(std::move(symbols)) {}

  /// The plan stays bound while it is held. The first adds all the kernels that any plan needs, and
  /// can run once `kernels` has been compiled.
  std::shared_ptr<const Plan> plan_for(int threads, ir::SymbolValues values,
                                       jit::KernelBatch& kernels);
  /// The last one that was asked for.
  std::shared_ptr<const Plan> latest() const;

 private:
  struct Entry {
    int threads;
    ir::Dims values;
    std::shared_ptr<const Schedule> schedule;
    /// The most recently used first.
    std::list<std::shared_ptr<Binder>> binders;
    int64_t last_use = 0;
  };

  Entry& entry_for(const Conditions& conditions);
  void bring_binder_to_front(Entry& entry, const Conditions& conditions, jit::KernelBatch& kernels);

  const loops::LoweredGraph& lowered_;
  Interface interface_;
  std::vector<int> symbols_;
  mutable std::mutex mutex_;
  /// The oldest first.
  std::list<Entry> entries_;
  std::shared_ptr<const Binder> latest_;
  /// Counted in calls of `plan_for`.
  int64_t time_ = 0;
  int64_t last_scheduled_ = 0;
};

}  // namespace stoker::cpu
