#include "cpu/run/profiler.h"

#include <ATen/record_function.h>

#include "runtime/task_trace.h"

namespace stoker::cpu {

bool is_profiling() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value() ||
         runtime::TaskTrace::current() != nullptr;
}

void run_profiled(const std::string& name, c10::function_ref<void()> body) {
  if (runtime::TaskTrace* trace = runtime::TaskTrace::current()) {
    trace->begin_stage(name);
    return body();
  }
  at::RecordFunction event(at::RecordScope::FUNCTION);
  if (event.isActive()) {
    event.before(name);
  }
  body();
}

}  // namespace stoker::cpu
