#include "cpu/run/timing.h"

#include <c10/util/accumulate.h>

#include <atomic>
#include <chrono>

#include "loops/describe.h"

namespace stoker::cpu {
namespace {

/// Roughly in cycles times lanes. A product does two multiply-adds a cycle.
double estimated_work(const Command& command) {
  const loops::Step& step = *command.step;
  const double per_point = step.loop() != nullptr ? cost_of(*step.loop()) + 1 : 0.5;
  const int64_t windows = step.has_window() ? command.extents[0] : 1;
  const int64_t points = c10::multiply_integers(command.extents) / windows;
  return per_point * static_cast<double>(points);
}

}  // namespace

void run_timed(const Stage& stage, c10::function_ref<void()> body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  const std::atomic_ref least(stage.least_seconds);
  if (const double before = least; before == 0 || taken.count() < before) {
    least = taken.count();
  }
}

report::Timeline timeline_of(const Plan& plan) {
  report::Timeline timeline;
  const std::vector<int64_t> live_bytes = plan.live_bytes();
  for (const Stage& stage : plan.stages) {
    report::TimedStage& entry = timeline.emplace_back();
    entry.seconds = std::atomic_ref(stage.least_seconds);
    entry.live_bytes = live_bytes[timeline.size() - 1];
    double work = 0;
    for (const Command& command : stage.commands) {
      work += estimated_work(command);
    }
    for (const Command& command : stage.commands) {
      report::TimedKernel& kernel = entry.kernels.emplace_back();
      kernel.name = title_of(*command.step);
      kernel.share = estimated_work(command) / work;
      for (const ir::Origin* origin : command.step->origins) {
        kernel.origins.push_back(*origin);
      }
    }
  }
  return timeline;
}

}  // namespace stoker::cpu
