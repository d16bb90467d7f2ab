// For benchmarks/threads.py.

#include "runtime/task_trace.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/bindings/bindings.h"

namespace stoker::python {

void bind_task_trace(pybind11::module_& module) {
  module.def("barrier_seconds", &runtime::barrier_seconds);
  module.def("trace_tasks", [](const pybind11::function& call) {
    runtime::TaskTrace trace;
    call();
    pybind11::list regions;
    for (const auto& [stage, serial, tasks] : trace.finish()) {
      regions.append(pybind11::make_tuple(stage, serial, tasks));
    }
    return regions;
  });
}

}  // namespace stoker::python
