#include <pybind11/pybind11.h>

#include "capture/dispatch.h"
#include "python/bindings/bindings.h"
#include "python/guards/swap_tensors.h"
#include "python/snapshot/source.h"
#include "python/snapshot/sym_ints.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "stoker's compiler.";
  module.attr("DISPATCH_KEYS") =
      pybind11::make_tuple(static_cast<int>(stoker::capture::kInterceptionKey),
                           static_cast<int>(stoker::capture::kRecordingKey));
  stoker::python::bind_function(module);
  stoker::python::bind_descent(module);
  stoker::python::bind_export(module);
  stoker::python::bind_compiled_autograd(module);
  stoker::python::bind_task_trace(module);
  stoker::python::find_code_folders();
  stoker::python::allow_swapping_tensors();
  stoker::python::hide_sym_ints();
}
