#include "python/snapshot/values.h"

#include <algorithm>
#include <bit>
#include <span>

#include "python/snapshot/tensors.h"
#include "support/redact.h"

namespace stoker::python {
namespace {

constexpr size_t kLongestDescription = 48;

std::span<PyObject* const> items_of_tuple(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

bool is_numpy_number(PyTypeObject* type) {
  if (!std::string_view(type->tp_name).starts_with("numpy.")) {
    return false;
  }
  for (; type != nullptr; type = type->tp_base) {
    const std::string_view name = type->tp_name;
    if (name == "numpy.number" || name == "numpy.bool" || name == "numpy.bool_") {
      return true;
    }
  }
  return false;
}

bool is_written_in_python(PyTypeObject* type) {
  static PyTypeObject* const sample = as_type(
      py::handle(as_object(&PyType_Type))("Sample", py::tuple(), py::dict()).release().ptr());
  // From Python 3.12 this one is native, but it still adds nothing to an instance.
  static PyObject* const generic = imported_already("typing", "Generic");
  if (as_object(type) == generic) {
    return true;
  }
  // Types made by `PyType_FromSpec` may share the first slot, but not the second. Python 3.10
  // leaves the second out of a class that adds no field.
  return type->tp_dealloc == sample->tp_dealloc &&
         (type->tp_traverse == sample->tp_traverse ||
          type->tp_basicsize == type->tp_base->tp_basicsize);
}

bool is_record(PyTypeObject* type, PyTypeObject* base) {
  const KnownTypes& known = known_types();
  if (base == &PyBaseObject_Type) {
    return type != base;  // A bare `object()` is a sentinel, and means its identity.
  }
  return base == &PyFunction_Type || base == &PyMethod_Type || base == &PyCell_Type ||
         base == known.partial || base == known.simple_namespace || base == known.thread_local_data;
}

bool same_bits(double first, double second) {
  return std::bit_cast<uint64_t>(first) == std::bit_cast<uint64_t>(second);
}

std::string shortened(const std::string& text) {
  return text.size() > kLongestDescription ? text.substr(0, kLongestDescription) + "..." : text;
}

}  // namespace

const KnownTypes& known_types() {
  static const KnownTypes types{
      .default_dict = as_type(imported("collections", "defaultdict")),
      .deque = as_type(imported("collections", "deque")),
      .partial = as_type(imported("functools", "partial")),
      .simple_namespace = as_type(imported("types", "SimpleNamespace")),
      .thread_local_data = as_type(imported("_thread", "_local")),
  };
  return types;
}

PyTypeObject* native_base(PyTypeObject* type) {
  while (is_written_in_python(type)) {
    type = type->tp_base;
  }
  return type;
}

bool is_constant(PyObject* object) {  // NOLINT(misc-no-recursion): as deep as tuples are nested
  PyTypeObject* type = Py_TYPE(object);
  if (type == &PyUnicode_Type || type == &PyLong_Type || type == &PyFloat_Type ||
      type == &PyBool_Type || object == Py_None) {
    return true;
  }
  if (PyTuple_Check(object)) {
    return (type == &PyTuple_Type || is_shape(object)) &&
           std::ranges::all_of(items_of_tuple(object), is_constant);
  }
  if (type == &PySlice_Type) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    return is_constant(slice->start) && is_constant(slice->stop) && is_constant(slice->step);
  }
  return type == &PyBytes_Type || type == &PyComplex_Type || type == &PyRange_Type ||
         object == Py_Ellipsis || object == Py_NotImplemented || is_torch_value_type(type) ||
         is_numpy_number(type);
}

bool same_constant(PyObject* constant, PyObject* other) {  // NOLINT(misc-no-recursion): likewise
  if (constant == other) {
    return true;
  }
  if (other == nullptr || Py_TYPE(constant) != Py_TYPE(other)) {
    return false;
  }
  if (PyFloat_Check(constant)) {
    return same_bits(PyFloat_AS_DOUBLE(constant), PyFloat_AS_DOUBLE(other));
  }
  if (PyComplex_Check(constant)) {
    return same_bits(PyComplex_RealAsDouble(constant), PyComplex_RealAsDouble(other)) &&
           same_bits(PyComplex_ImagAsDouble(constant), PyComplex_ImagAsDouble(other));
  }
  if (PyTuple_Check(constant)) {
    return std::ranges::equal(items_of_tuple(constant), items_of_tuple(other), same_constant);
  }
  if (PySlice_Check(constant)) {
    const auto* first = reinterpret_cast<PySliceObject*>(constant);
    const auto* second = reinterpret_cast<PySliceObject*>(other);
    return same_constant(first->start, second->start) && same_constant(first->stop, second->stop) &&
           same_constant(first->step, second->step);
  }
  const int equal = PyObject_RichCompareBool(constant, other, Py_EQ);
  check(equal);
  return equal != 0;
}

bool is_numpy_real(PyObject* object) {
  const std::string_view name = Py_TYPE(object)->tp_name;
  return name == "numpy.float32" || name == "numpy.float64" || name == "numpy.int32" ||
         name == "numpy.int64";
}

bool same_value(PyObject* first, PyObject* second) {
  return first == second ||
         (first != nullptr && is_constant(first) && same_constant(first, second));
}

ObjectKind kind_of(PyObject* object) {
  if (is_constant(object)) {
    return ObjectKind::kConstant;
  }
  if (PyType_Check(object)) {
    return ObjectKind::kClass;
  }
  if (is_tensor(object)) {
    return ObjectKind::kTensor;
  }
  PyTypeObject* base = native_base(Py_TYPE(object));
  if (is_record(Py_TYPE(object), base)) {
    return ObjectKind::kRecord;
  }
  if (PyDict_Check(object)) {
    return ObjectKind::kDict;
  }
  if (PyTuple_Check(object)) {
    return ObjectKind::kTuple;
  }
  if (PyList_Check(object)) {
    return ObjectKind::kList;
  }
  if (PyAnySet_Check(object) || base == known_types().deque) {
    return ObjectKind::kCollection;
  }
  return PyModule_Check(object) ? ObjectKind::kModule : ObjectKind::kNative;
}

Py_ssize_t size_of(PyObject* container) {
  if (PyDict_Check(container)) {
    return PyDict_GET_SIZE(container);
  }
  return PyAnySet_Check(container) ? PySet_GET_SIZE(container) : Py_SIZE(container);
}

py::list members_of(PyObject* container) {
  if (PyDict_Check(container) && !PyODict_Check(container)) {
    return checked(PyDict_Keys(container));
  }
  return checked(
      PySequence_List(checked(native_base(Py_TYPE(container))->tp_iter(container)).ptr()));
}

std::vector<PyObject*> referents_of(PyObject* object) {
  std::vector<PyObject*> referents;
  const auto add = [](PyObject* referent, void* list) {
    static_cast<std::vector<PyObject*>*>(list)->push_back(referent);
    return 0;
  };
  if (PyObject_IS_GC(object) != 0) {
    Py_TYPE(object)->tp_traverse(object, add, &referents);
  }
  return referents;
}

std::string_view text_of(PyObject* object) {
  if (object == nullptr || !PyUnicode_Check(object)) {
    return {};
  }
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) {  // It holds a lone surrogate.
    PyErr_Clear();
    return {};
  }
  return {text, static_cast<size_t>(size)};
}

std::string repr_of(PyObject* constant) {
  const auto text = py::reinterpret_steal<py::object>(PyObject_ASCII(constant));
  clear_error_of(PyExc_ValueError);
  return std::string(text_of(text.ptr()));
}

bool is_private(PyObject* object) {  // NOLINT(misc-no-recursion): as deep as tuples are nested
  if (PyTuple_Check(object)) {
    return std::ranges::any_of(items_of_tuple(object), is_private);
  }
  if (PyUnicode_Check(object) || PyBytes_Check(object)) {
    return true;
  }
  return is_number(object) && is_environment_value(repr_of(object));
}

std::string describe(PyObject* object) {
  if (object == nullptr) {
    return "nothing";
  }
  if (PyType_Check(object)) {
    return std::string("the class ") + as_type(object)->tp_name;
  }
  const std::string text = is_constant(object) && !is_private(object) ? repr_of(object) : "";
  return text.empty() ? std::string("a ") + Py_TYPE(object)->tp_name : shortened(text);
}

std::string describe_key(PyObject* key) {
  return is_constant(key) ? shortened(redacted(repr_of(key))) : describe(key);
}

}  // namespace stoker::python
