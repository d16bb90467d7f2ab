#include "runtime/task_trace.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "runtime/parallel.h"

namespace stoker::runtime {
namespace {

thread_local TaskTrace* current_trace = nullptr;

}  // namespace

TaskTrace::TaskTrace() : outer_(std::exchange(current_trace, this)) {}
TaskTrace::~TaskTrace() { current_trace = outer_; }

TaskTrace* TaskTrace::current() { return current_trace; }

double TaskTrace::lap() {
  const auto now = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(now - std::exchange(last_, now)).count();
}

void TaskTrace::begin_stage(std::string name) {
  const double serial = lap();
  regions_.push_back({std::exchange(stage_, std::move(name)), serial});
  lap();
}

void TaskTrace::run_region(int64_t count, c10::function_ref<void(int64_t)> body) {
  const double serial = lap();
  Region& region = regions_.emplace_back(Region{stage_, serial, std::vector<double>(count)});
  is_in_task_ = true;
  const auto leave = c10::make_scope_exit([&] { is_in_task_ = false; });
  lap();
  for (int64_t task = 0; task < count; ++task) {
    body(task);
    region.tasks[task] = lap();
  }
}

std::vector<TaskTrace::Region> TaskTrace::finish() {
  begin_stage({});
  return std::move(regions_);
}

double barrier_seconds() {
  std::vector<double> times(1001);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    parallel_tasks(thread_count(), [](int64_t /*task*/, int /*worker*/) {});
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace stoker::runtime
