#include "python/guards/natives.h"

#include "python/cpython/version.h"
#include "python/snapshot/tensors.h"
#include "python/snapshot/values.h"
#include "support/check.h"

namespace stoker::python {
namespace {

std::string dotted(std::string_view first, std::string_view second) {
  return std::string(first).append(".").append(second);
}

std::string owner_name(PyObject* self) {
  if (PyModule_Check(self)) {
    return std::string(text_of(PyDict_GetItemString(PyModule_GetDict(self), "__name__")));
  }
  if (is_tensor(self)) {
    return "torch._C.TensorBase";
  }
  return full_name(native_base(PyType_Check(self) ? as_type(self) : Py_TYPE(self)));
}

Native native_function(PyCFunctionObject* function) {
  const std::string_view name = function->m_ml->ml_name;
  const std::string_view module = text_of(function->m_module);
  PyObject* self = function->m_self;
  if (!module.empty() || self == nullptr) {
    // pybind11 tells a method's class only in the signatures in its docstring.
    const char* documentation = function->m_ml->ml_doc;
    const std::string_view text = documentation == nullptr ? "" : documentation;
    constexpr std::string_view kSelf = "(self: ";
    if (const size_t start = text.find(concat(name, kSelf, module, ".")); start != text.npos) {
      const std::string_view rest = text.substr(start + name.size() + kSelf.size());
      return {.name = dotted(rest.substr(0, rest.find_first_of(",)")), name), .is_unbound = true};
    }
    return {.name = dotted(module, name)};
  }
  return {.name = dotted(owner_name(self), name), .self = PyModule_Check(self) ? nullptr : self};
}

}  // namespace

std::string full_name(PyTypeObject* type) {
  const std::string_view name = type->tp_name;
  if (name.find('.') != std::string_view::npos) {
    return std::string(name);
  }
  // torch has a class for each derivative formula, all with the same methods.
  if (PyDict_GetItemString(class_namespace(type), "_register_hook_dict") != nullptr) {
    return "torch._C.Node";
  }
  const std::string_view module =
      PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0
          ? text_of(PyDict_GetItemString(class_namespace(type), "__module__"))
          : "";
  return dotted(module.empty() ? "builtins" : module, name);
}

Native Native::of(PyObject* callable) {
  if (PyInstanceMethod_Check(callable)) {
    callable = PyInstanceMethod_GET_FUNCTION(callable);
  }
  PyTypeObject* type = Py_TYPE(callable);
  if (PyCFunction_Check(callable)) {
    return native_function(reinterpret_cast<PyCFunctionObject*>(callable));
  }
  if (type == &PyMethodDescr_Type || type == &PyWrapperDescr_Type ||
      type == &PyClassMethodDescr_Type) {
    return {.name = dotted(full_name(PyDescr_TYPE(callable)), text_of(PyDescr_NAME(callable))),
            .is_unbound = true};
  }
  if (PyType_Check(callable)) {
    return {.name = full_name(native_base(as_type(callable)))};
  }
  const py::handle object = callable;
  const std::string type_name = full_name(native_base(type));
  if (type_name == "builtins.method-wrapper") {
    const py::object owner = object.attr("__objclass__");
    return {.name = dotted(full_name(as_type(owner.ptr())),
                           text_of(py::object(object.attr("__name__")).ptr())),
            .self = py::object(object.attr("__self__")).ptr()};
  }
  if (type_name.ends_with("cython_function_or_method")) {
    return {.name = dotted(text_of(py::getattr(object, "__module__", py::none()).ptr()),
                           text_of(py::getattr(object, "__qualname__", py::none()).ptr()))};
  }
  return {.name = dotted(type_name, "__call__"), .self = callable};
}

}  // namespace stoker::python
