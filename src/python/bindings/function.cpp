// The type of compiled functions. It is written against the C API because pybind11's dispatch would
// cost more than all the rest of a small replay.

#include <pybind11/stl.h>
#include <stoker/errors.h>
#include <structmember.h>

#include <cstddef>

#include "driver/variants/program_cache.h"
#include "python/bindings/bindings.h"
#include "python/descent/descending_call.h"
#include "support/check.h"

namespace stoker::python {
namespace {

/// A function that the user compiled, and the calls that are served inside it.
struct Compiled : CompiledFunction {
  Compiled(py::object callable, const driver::Settings& settings)
      : CompiledFunction(std::move(callable), settings) {
    if (settings.descends) {
      descent = std::make_shared<Descent>(settings, function.programs().budget(),
                                          Descent::Start::kInFunction);
    }
  }

  void clear() {
    function.clear();
    if (descent) {
      descent->clear();
    }
  }

  std::shared_ptr<Descent> descent;
};

struct FunctionObject {
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject* attributes;
  PyObject* weak_references;
  /// Borrowed from `compiled`, to show it as a member.
  PyObject* callable;
  /// Owned. Null once the collector has cleared the object.
  Compiled* compiled;
};

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables): set when the module is imported
PyObject* function_type = nullptr;
PyObject* unsupported = nullptr;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

FunctionObject* as_function(PyObject* object) { return reinterpret_cast<FunctionObject*>(object); }

Compiled& compiled_of(PyObject* object) {
  if (Py_TYPE(object) != as_type(function_type) || as_function(object)->compiled == nullptr) {
    throw py::type_error(concat("expected a function from stoker.compile, not ", describe(object)));
  }
  return *as_function(object)->compiled;
}

PyObject* call_function(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  Compiled* compiled = as_function(self)->compiled;
  if (compiled == nullptr) {
    PyErr_SetString(PyExc_ReferenceError, "the compiled function has been collected");
    return nullptr;
  }
  const bool has_keywords = keywords != nullptr && PyTuple_GET_SIZE(keywords) > 0;
  return DescendingCall(*compiled, compiled->descent,
                        {values, PyVectorcall_NARGS(count), has_keywords ? keywords : nullptr})
      .serve();
}

PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  // A method that was compiled after it was bound takes no second `self`.
  PyObject* callable = as_function(self)->callable;
  const bool binds = instance != nullptr && instance != Py_None && callable != nullptr &&
                     !PyMethod_Check(callable) && Py_TYPE(callable)->tp_descr_get != nullptr;
  return binds ? PyMethod_New(self, instance) : Py_NewRef(self);
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(as_function(self)->attributes);
  const Compiled* compiled = as_function(self)->compiled;
  if (compiled == nullptr) {
    return 0;
  }
  const int status = compiled->traverse(visit, arg);
  return status != 0 || !compiled->descent ? status : compiled->descent->traverse(visit, arg);
}

int clear(PyObject* self) {
  FunctionObject* function = as_function(self);
  function->callable = nullptr;
  if (const std::unique_ptr<Compiled> compiled{std::exchange(function->compiled, nullptr)}) {
    compiled->clear();
  }
  Py_CLEAR(function->attributes);
  return 0;
}

void deallocate(PyObject* self) {
  PyObject_GC_UnTrack(self);
  if (as_function(self)->weak_references != nullptr) {
    PyObject_ClearWeakRefs(self);
  }
  clear(self);
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

py::object make_function(py::object callable, std::string name, bool pure,
                         const std::optional<VaryingSizes>& varying_sizes,
                         const py::dict& options) {
  driver::Settings settings = settings_of(options);
  settings.name = std::move(name);
  settings.pure = pure;
  settings.descends = !pure && !settings.fullgraph && kCanHookFrames;
  auto compiled = std::make_unique<Compiled>(std::move(callable), settings);
  if (varying_sizes) {
    // Only the tracer can follow sizes through Python code.
    compiled->user.pure = false;
    compiled->user.varying_sizes = *varying_sizes;
  }
  py::object self = checked(PyType_GenericAlloc(as_type(function_type), 0));
  FunctionObject* function = as_function(self.ptr());
  function->vectorcall = call_function;
  function->callable = compiled->user.callable.ptr();
  function->compiled = compiled.release();
  return self;
}

py::object make_function_type() {
  // NOLINTBEGIN(*-avoid-c-arrays): the C API takes these
  static PyMemberDef members[] = {
      {"_callable", T_OBJECT, offsetof(FunctionObject, callable), READONLY},
      {"__dictoffset__", T_PYSSIZET, offsetof(FunctionObject, attributes), READONLY},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(FunctionObject, weak_references), READONLY},
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(FunctionObject, vectorcall), READONLY},
      {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict},
                                     {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_members, static_cast<void*>(members)},
                                {Py_tp_getset, static_cast<void*>(properties)},
                                {}};
  // NOLINTEND(*-avoid-c-arrays)
  static PyType_Spec specification = {"stoker._C.Function", sizeof(FunctionObject), 0,
                                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                          Py_TPFLAGS_HAVE_VECTORCALL |
                                          Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                      static_cast<PyType_Slot*>(slots)};
  return checked(PyType_FromSpec(&specification));
}

template <class Method, class... Extra>
void add_method(const char* name, Method method, const Extra&... extra) {
  const py::handle type = function_type;
  type.attr(name) = py::cpp_function(method, py::name(name), py::is_method(type), extra...);
}

void add_methods() {
  add_method("_forget_programs", [](py::handle self) { compiled_of(self.ptr()).clear(); });
  add_method(
      "explain",
      [](py::handle self, bool kernels) {
        const Compiled& compiled = compiled_of(self.ptr());
        return compiled.function.explain({.kernels = kernels,
                                          .inside = compiled.descent
                                                        ? compiled.descent->findings(kernels)
                                                        : driver::Findings()});
      },
      py::kw_only(), py::arg("kernels") = false,
      "How much is replayed, what keeps the rest from it, and why the latest recordings happened. "
      "`kernels` adds every program with its kernels.");
  add_method(
      "graph",
      [](py::handle self, const std::string& stage) { return function_of(self).graph(stage); },
      py::arg("stage") = "optimized", "The latest program's IR at one stage of compilation.");
  add_method(
      "stats", [](py::handle self) { return function_of(self).stats(); },
      "This function's counters.");
  add_method(
      "report",
      [](py::handle self, py::handle path) {
        const auto name = py::module_::import("os").attr("fsencode")(path).cast<std::string>();
        const driver::Function& function = function_of(self);
        // The reader of a pipe may be another thread.
        const py::gil_scoped_release unlocked;
        function.report(name);
      },
      py::arg("path"), "Writes an HTML page of source lines, kernels, time and memory.");
  add_method("__repr__", [](py::handle self) {
    return py::str("<stoker.compile of {!r}>").format(compiled_of(self.ptr()).user.callable);
  });
  add_method("__reduce__", [](py::handle self) {
    return py::module_::import("stoker._compile").attr("reduce_function")(self);
  });
}

void bind_stats(py::module_& module) {
  using driver::kCounters;
  py::class_<Stats> type(module, "Stats", "Counters, as they stood when they were asked for.");
  for (const auto& [name, counter] : kCounters) {
    type.def_readonly(name, counter);
  }
  type.def("__repr__", [](const Stats& counters) {
    std::string text;
    for (const auto& [name, counter] : kCounters) {
      text += concat(text.empty() ? "" : ", ", name, "=", counters.*counter);
    }
    return concat("Stats(", text, ")");
  });
  module.def("stats", &stats, "The counters of the whole process.");
}

PyObject* add_exception(py::module_& module, const char* name, PyObject* base, const char* text) {
  const py::object type =
      checked(PyErr_NewExceptionWithDoc(concat("stoker.", name).c_str(), text, base, nullptr));
  module.attr(name) = type;
  return Py_NewRef(type.ptr());
}

void defer(const py::object& function, const py::tuple& arguments, const py::dict& keywords) {
  if (PyCallable_Check(function.ptr()) == 0) {
    throw py::type_error(
        concat("stoker.defer: expected something to call, not ", describe(function.ptr())));
  }
  DeferralScope::defer(py::make_tuple(function, arguments, keywords));
}

}  // namespace

driver::Function& function_of(py::handle compiled) { return compiled_of(compiled.ptr()).function; }

void bind_function(py::module_& module) {
  bind_stats(module);
  unsupported = add_exception(module, "Unsupported", PyExc_RuntimeError,
                              "Raised under fullgraph=True where a function would run eagerly.");
  add_exception(module, "EagerWarning", PyExc_UserWarning,
                "Given once when a compiled function runs eagerly.");
  py::register_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const Unsupported& refusal) {
      PyErr_SetString(unsupported, refusal.what());
    }
  });

  function_type = make_function_type().release().ptr();
  add_methods();
  module.attr("Function") = py::handle(function_type);
  module.def("make_function", &make_function);
  module.def("defer", &defer);
}

}  // namespace stoker::python
