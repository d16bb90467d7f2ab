#include "runtime/parallel.h"

#include <c10/util/SmallVector.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "runtime/task_trace.h"
#include "support/check.h"
#include "support/rounding.h"

// `at::parallel_for` is a template, and runs serially unless its caller is built with the OpenMP
// runtime that torch has. This is torch's own instance of it, from the stable C interface.
extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain_size,
                                      void (*func)(int64_t, int64_t, void*), void* ctx);

// From the OpenMP runtime that torch has loaded. Null if that is older than OpenMP 5.0.
extern "C" [[gnu::weak]] int omp_pause_resource_all(int kind);

// Declared here because ATen/Parallel.h takes longer to compile than the rest of this folder.
namespace at {
int get_num_threads();
bool in_parallel_region();
}  // namespace at

namespace stoker::runtime {
namespace {

/// With fewer tasks for each thread, the others could not steal those of one that starts late.
constexpr int64_t kTasksToLendAThread = 2;

/// GNU OpenMP leaves a forked child waiting for ever on its parent's threads. Eager never starts
/// them for small tensors, where stoker may, in the parent or in the child. So they end before a
/// fork, and each process starts its own at its next parallel region.
[[gnu::constructor]] void end_threads_before_forks() {
  if (omp_pause_resource_all != nullptr) {
    constexpr int kSoftPause = 1;
    pthread_atfork([] { omp_pause_resource_all(kSoftPause); }, nullptr, nullptr);
  }
}

/// The C interface logs an exception and drops it, so it is saved here and rethrown afterwards.
struct Region {
  c10::function_ref<void(int64_t, int64_t)> body;
  SideJob* side_job;
  /// Counted only if there is a side job.
  std::atomic<int64_t> unfinished;
  std::atomic_flag failed;
  std::exception_ptr error;

  static void enter(int64_t begin, int64_t end, void* self) {
    auto& region = *static_cast<Region*>(self);
    try {
      region.body(begin, end);
    } catch (...) {
      if (!region.failed.test_and_set()) {
        region.error = std::current_exception();
      }
    }
    if (region.side_job != nullptr) {
      region.unfinished -= end - begin;
      region.side_job->work_while([&] { return region.unfinished > 0; });
    }
  }
};

thread_local SideJob* current_side_job = nullptr;

/// The tasks that one worker starts with, on a cache line of their own. Apple's have 128 bytes.
struct alignas(128) Share {
  int64_t next = 0;
  int64_t end = 0;

  int64_t take() { return std::atomic_ref(next).fetch_add(1, std::memory_order_relaxed); }
  bool is_spent() { return std::atomic_ref(next).load(std::memory_order_relaxed) >= end; }
};

}  // namespace

int thread_count() {
  const TaskTrace* trace = TaskTrace::current();
  const bool is_nested = at::in_parallel_region() || (trace != nullptr && trace->is_in_task());
  return is_nested ? 1 : at::get_num_threads();
}

void parallel_ranges(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  if (count <= std::max<int64_t>(grain, 1)) {
    if (count > 0) {
      body(0, count);
    }
    return;
  }
  if (TaskTrace::current() != nullptr) {
    const int64_t ranges =
        std::min<int64_t>(thread_count(), divide_up(count, std::max<int64_t>(grain, 1)));
    const int64_t length = divide_up(count, ranges);
    return parallel_tasks(divide_up(count, length), [&](int64_t range, int /*worker*/) {
      body(range * length, std::min(count, (range + 1) * length));
    });
  }
  Region region{.body = body, .side_job = SideJob::pending(), .unfinished = count};
  const int32_t status = torch_parallel_for(0, count, grain, &Region::enter, &region);
  if (region.error) {
    std::rethrow_exception(region.error);
  }
  STOKER_ASSERT(status == 0, "torch could not start its threads");
}

void parallel_tasks(int64_t count, c10::function_ref<void(int64_t, int)> body) {
  const int64_t workers = count > 1 ? std::min<int64_t>(thread_count(), count) : 1;
  if (workers == 1) {
    for (int64_t task = 0; task < count; ++task) {
      body(task, 0);
    }
    return;
  }
  if (TaskTrace* trace = TaskTrace::current()) {
    return trace->run_region(
        count, [&](int64_t task) { body(task, static_cast<int>(task * workers / count)); });
  }
  c10::SmallVector<Share, 16> shares;
  for (int64_t i = 0; i < workers; ++i) {
    shares.push_back(
        {.next = divide_up(i * count, workers), .end = divide_up((i + 1) * count, workers)});
  }
  SideJob* const side_job = SideJob::pending();
  const bool has_spare_thread = side_job != nullptr && workers < thread_count();
  const bool lends_thread = side_job != nullptr && count >= kTasksToLendAThread * workers;
  parallel_ranges(workers + (has_spare_thread ? 1 : 0), 1, [&](int64_t worker, int64_t /*end*/) {
    if (worker == workers) {
      return;  // It goes straight on to the side job.
    }
    if (lends_thread && worker == workers - 1) {
      side_job->work_while([&] { return side_job->is_urgent() && !shares.back().is_spent(); });
    }
    for (int64_t i = 0; i < workers; ++i) {
      Share& share = shares[(worker + i) % workers];
      // Looking first leaves a spent share's cache line shared.
      for (int64_t task = 0; !share.is_spent() && (task = share.take()) < share.end;) {
        body(task, static_cast<int>(worker));
      }
    }
  });
}

SideJob::SideJob() : outer_(std::exchange(current_side_job, this)) {}
SideJob::~SideJob() { current_side_job = outer_; }

SideJob* SideJob::pending() {
  SideJob* const job = current_side_job;
  return job != nullptr && !at::in_parallel_region() && job->has_work() ? job : nullptr;
}

void SideJob::work_while(c10::function_ref<bool()> condition) {
  if (is_taken_.test_and_set(std::memory_order_acquire)) {
    return;
  }
  while (has_work() && condition()) {
    advance();
  }
  is_taken_.clear(std::memory_order_release);
}

}  // namespace stoker::runtime
