#pragma once

// Measures how a program divides its work among more threads than the machine has. While a trace
// exists, the parallel regions of its thread run their tasks one after another, and time each.

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <string>
#include <vector>

namespace stoker::runtime {

class TaskTrace {
 public:
  /// Some serial work, and then a parallel region unless there are no tasks. All in seconds.
  struct Region {
    std::string stage;
    double serial = 0;
    std::vector<double> tasks;
  };

  TaskTrace();
  TaskTrace(const TaskTrace&) = delete;
  TaskTrace& operator=(const TaskTrace&) = delete;
  ~TaskTrace();

  /// This thread's, if it has one.
  static TaskTrace* current();
  bool is_in_task() const { return is_in_task_; }

  /// Names the regions that follow.
  void begin_stage(std::string name);
  void run_region(int64_t count, c10::function_ref<void(int64_t task)> body);
  std::vector<Region> finish();

 private:
  /// The seconds since the last call.
  double lap();

  TaskTrace* outer_;
  std::vector<Region> regions_;
  std::string stage_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  bool is_in_task_ = false;
};

/// What a parallel region with nothing to do takes on all threads.
double barrier_seconds();

}  // namespace stoker::runtime
