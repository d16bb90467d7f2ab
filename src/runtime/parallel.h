#pragma once

// Threads. They are torch's own, so that the process has one OpenMP runtime and
// `torch.set_num_threads` applies. Inside a parallel region everything here runs on the caller.
// The first exception that a task throws is rethrown once the others have finished.

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <cstdint>

namespace stoker::runtime {

/// How many threads a parallel region started now would have: 1 inside another.
int thread_count();

/// Splits [0, count) into one range for each thread, none shorter than `grain` but the last. The
/// same counts give each thread the same range, which keeps its data in its own cache.
void parallel_ranges(int64_t count, int64_t grain,
                     c10::function_ref<void(int64_t begin, int64_t end)> body);

/// Runs each of `count` tasks once. A thread starts on its own even share of
/// them, and then steals what the others have not reached, so results must not depend on which
/// thread ran a task. `worker` is below `thread_count()`, and no two tasks have the same one at
/// once.
void parallel_tasks(int64_t count, c10::function_ref<void(int64_t task, int worker)> body);

/// Serial background work whose result is needed later. While one exists, the parallel regions that
/// this thread starts advance it: on a thread that would idle at the barrier, and, if it is urgent,
/// on one whose tasks the others can steal.
class SideJob {
 public:
  SideJob();
  SideJob(const SideJob&) = delete;
  SideJob& operator=(const SideJob&) = delete;
  virtual ~SideJob();

  /// This thread's, if it has work that can be done now.
  static SideJob* pending();
  /// Returns at once if another thread is running it.
  void work_while(c10::function_ref<bool()> condition);

  virtual bool is_urgent() const = 0;

 private:
  virtual bool has_work() const = 0;
  /// Does a microsecond or so of it.
  virtual void advance() = 0;

  SideJob* outer_;
  std::atomic_flag is_taken_;
};

}  // namespace stoker::runtime
