#pragma once

#include <pybind11/pybind11.h>

#include "driver/function.h"

namespace stoker::python {

/// `Function`, `Stats`, `stats`, `defer`, `Unsupported` and `EagerWarning`.
void bind_function(pybind11::module_& module);
/// `enable`, `disable`, and what reports on them.
void bind_descent(pybind11::module_& module);
/// `compiled_autograd`.
void bind_compiled_autograd(pybind11::module_& module);
void bind_task_trace(pybind11::module_& module);

/// `export`, `LoadedStep`, and the functions behind the `stoker` command.
void bind_export(pybind11::module_& module);

/// `options` has every option of `stoker.compile`.
inline driver::Settings settings_of(const pybind11::dict& options) {
  return {.fullgraph = options["fullgraph"].cast<bool>(),
          .rng = options["rng"].cast<std::string>(),
          .memory_budget = options["memory_budget"].cast<double>(),
          .backend = options["backend"].cast<std::string>()};
}

/// The driver behind a `_C.Function`. Throws `TypeError` for any other object.
driver::Function& function_of(pybind11::handle compiled);

}  // namespace stoker::python
