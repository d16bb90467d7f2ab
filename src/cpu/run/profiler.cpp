#include "cpu/run/profiler.h"

#include <ATen/record_function.h>

namespace stoker::cpu {

bool is_profiling() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

void run_profiled(const std::string& name, c10::function_ref<void()> body) {
  at::RecordFunction event(at::RecordScope::FUNCTION);
  if (event.isActive()) {
    event.before(name);
  }
  body();
}

}  // namespace stoker::cpu
