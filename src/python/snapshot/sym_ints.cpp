#include "python/snapshot/sym_ints.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

#include <string_view>
#include <typeinfo>

#include "capture/sizes.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

thread_local bool wants_sym_int = false;

/// Runs no Python code, unlike the class's `__init__`.
py::object wrap_node(PyObject* type, PyObject* node) {
  py::object number = checked(as_type(type)->tp_alloc(as_type(type), 0));
  number.attr("node") = py::handle(node);
  return number;
}

c10::SymNode node_in(py::handle number) {
  if (torch::is_symint(number)) {
    return number.cast<c10::SymInt>().toSymNode();
  }
  return torch::is_symbool(number) ? number.cast<c10::SymBool>().toSymNodeImpl()
                                   : number.cast<c10::SymFloat>().toSymNodeImpl();
}

/// Autograd's nodes may hold one long after its recording.
bool is_stokers(const c10::SymNodeImpl& node) {
  return std::string_view(typeid(node).name()).starts_with("N6stoker");
}

py::object plain_number(c10::SymNodeImpl& node) {
  if (node.is_int()) {
    return py::int_(node.guard_int(__FILE__, __LINE__));
  }
  return node.is_bool() ? py::object(py::bool_(node.guard_bool(__FILE__, __LINE__)))
                        : py::float_(node.guard_float(__FILE__, __LINE__));
}

/// What calling `torch.SymInt`, `torch.SymBool` or `torch.SymFloat` does.
PyObject* make_number(PyObject* type, PyObject* const* values, size_t count, PyObject* keywords) {
  static PyTypeObject* const native_node = as_type(imported_already("torch._C", "_SymNode"));
  HANDLE_TH_ERRORS
  const Arguments arguments{values, PyVectorcall_NARGS(count), keywords};
  if (arguments.size() == 1 && Py_TYPE(values[0]) == native_node) {
    py::object number = wrap_node(type, values[0]);
    if (const c10::SymNode node = node_in(number); is_stokers(*node)) {
      return (std::exchange(wants_sym_int, false) ? number : plain_number(*node)).release().ptr();
    }
  }
  const py::tuple positional(
      checked(PyList_GetSlice(arguments.list().ptr(), 0, arguments.positional)));
  const py::dict named;
  for (Py_ssize_t index = arguments.positional; index < arguments.size(); ++index) {
    named[PyTuple_GET_ITEM(keywords, index - arguments.positional)] = py::handle(values[index]);
  }
  return PyType_Type.tp_call(type, positional.ptr(), named.ptr());
  END_HANDLE_TH_ERRORS
}

}  // namespace

void hide_sym_ints() {
  // Python code cannot see this slot, and subclasses do not inherit it.
  for (const py::handle type :
       {torch::get_symint_class(), torch::get_symbool_class(), torch::get_symfloat_class()}) {
    as_type(type.ptr())->tp_vectorcall = make_number;
  }
}

py::object to_sym_int(ir::Size size) {
  const c10::SymInt number = capture::to_sym_int(size);
  const CollectorPause no_finalizers;
  wants_sym_int = number.is_symbolic();
  return py::cast(number);
}

bool is_sym_int(PyObject* object) {
  return as_object(Py_TYPE(object)) == torch::get_symint_class().ptr();
}

bool has_symbols() {
  const ir::ShapeEnv* env = capture::shape_env();
  return env != nullptr && !env->empty();
}

bool diverts_ops(PyObject* object) {
  static PyObject* const hook = intern("__torch_function__");
  static PyObject* const no_hook = imported_already("torch._C", "_disabled_torch_function_impl");
  if (at::impl::torch_function_mode_enabled()) {
    return true;
  }
  PyObject* handler =
      THPVariable_CheckExact(object) ? nullptr : _PyType_Lookup(Py_TYPE(object), hook);
  return handler != nullptr && handler != no_hook &&
         at::impl::PythonTorchFunctionTLS::get_disabled_state() == at::impl::ENABLED;
}

std::optional<ir::Sizes> varying_sizes(PyObject* tensor, Measure measure) {
  if (!has_symbols() || tensor == nullptr || !is_tensor(tensor)) {
    return std::nullopt;
  }
  const at::Tensor& unpacked = THPVariable_Unpack(tensor);
  if (unpacked.is_nested() || unpacked.key_set().has_any(c10::python_ks) ||
      (measure == Measure::kStrides && unpacked.layout() != at::kStrided)) {
    return std::nullopt;
  }
  ir::Sizes sizes;
  for (const c10::SymInt& number :
       measure == Measure::kShape ? unpacked.sym_sizes() : unpacked.sym_strides()) {
    const std::optional<ir::Size> size = number.is_symbolic()
                                             ? capture::size_of(*number.toSymNodeImplUnowned())
                                             : number.expect_int();
    if (!size) {
      return std::nullopt;
    }
    sizes.push_back(*size);
  }
  return sizes.is_constant() ? std::nullopt : std::optional(sizes);
}

}  // namespace stoker::python
