#pragma once

// The private parts of the module `warnings` that differ between versions.

#include "python/cpython/objects.h"

namespace stoker::python {

/// The function that every change of the filters calls, to have each warning shown anew.
constexpr const char* kFiltersChanged =
    PY_MINOR_VERSION >= 14 ? "_filters_mutated_lock_held" : "_filters_mutated";

/// Where a warning is reported whose `stacklevel` leads past the last frame.
constexpr const char* kFileBeyondTheStack = PY_MINOR_VERSION >= 13 ? "<sys>" : "sys";
constexpr int kLineBeyondTheStack = PY_MINOR_VERSION >= 13 ? 0 : 1;

/// What the innermost `catch_warnings` has made, under `-X context_aware_warnings`. Otherwise null.
inline py::object warning_context() {
  PyObject* variable =
      PY_MINOR_VERSION >= 14 ? imported_already("warnings", "_warnings_context") : nullptr;
  PyObject* context = nullptr;
  check(variable == nullptr ? 0 : PyContextVar_Get(variable, nullptr, &context));
  return py::reinterpret_steal<py::object>(context);
}

/// The list of the filters that are in force. No Python code runs.
inline py::object warning_filters() {
  const py::object context = warning_context();
  // Once the outermost has ended, the context stands for the module.
  return context && context.attr("__dict__").contains("_filters")
             ? context.attr("_filters")
             : borrow(imported_already("warnings", "filters"));
}

/// The `id` of the list that `catch_warnings(record=True)` keeps in such a context, or of `None`.
inline uintptr_t warning_log_id() {
  const py::object context = warning_context();
  return reinterpret_cast<uintptr_t>(context ? py::object(context.attr("log")).ptr() : Py_None);
}

}  // namespace stoker::python
