#include "python/snapshot/tensors.h"

#include <torch/csrc/autograd/python_hook.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <string_view>
#include <typeinfo>

#include "capture/facts.h"
#include "capture/recording.h"
#include "capture/sizes.h"
#include "engine/nodes.h"
#include "python/cpython/objects.h"

namespace stoker::python {
namespace {

/// torch does not export these classes, so only their names can be compared.
template <class Hook, class Base>
PyObject* table_among(const std::vector<std::unique_ptr<Base>>& hooks, std::string_view name) {
  for (const std::unique_ptr<Base>& owned : hooks) {
    if (const Base& hook = *owned; std::string_view(typeid(hook).name()).ends_with(name)) {
      return static_cast<const Hook&>(hook).dict;
    }
  }
  return nullptr;
}

}  // namespace

bool is_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ||
         PyObject_TypeCheck(object, as_type(THPVariableClass)) != 0;
}

bool is_parameter(PyObject* object) {
  return PyObject_TypeCheck(object, as_type(ParameterClass)) != 0;
}

const void* tensor_identity(PyObject* tensor) {
  return THPVariable_Unpack(tensor).unsafeGetTensorImpl();
}

std::array<Py_ssize_t, 2> hook_table_offsets(PyObject* tensor) {
  auto* variable = reinterpret_cast<THPVariable*>(tensor);
  const auto offset = [tensor](PyObject** field) {
    return reinterpret_cast<char*>(field) - reinterpret_cast<char*>(tensor);
  };
  return {offset(&variable->backward_hooks), offset(&variable->post_accumulate_grad_hooks)};
}

PyObject* accumulator_hooks(PyObject* tensor, bool after) {
  using namespace torch::autograd;
  const at::Tensor& variable = THPVariable_Unpack(tensor);
  const auto node = variable.defined() ? impl::try_get_grad_accumulator(variable) : nullptr;
  if (!node) {
    return nullptr;
  }
  return after ? table_among<PyFunctionPostHook>(node->post_hooks(), "PyFunctionPostHookE")
               : table_among<PyFunctionPreHook>(node->pre_hooks(), "PyFunctionPreHookE");
}

bool holds_floats(PyObject* tensor) { return THPVariable_Unpack(tensor).is_floating_point(); }

bool holds_few_floats(PyObject* tensor) {
  constexpr int64_t kMostFloats = 32;
  return THPVariable_CheckExact(tensor) && holds_floats(tensor) &&
         !capture::unsupported_kind(THPVariable_Unpack(tensor)) &&
         THPVariable_Unpack(tensor).numel() <= kMostFloats;
}

bool holds_few_counts(PyObject* tensor) {
  constexpr int64_t kMostCounts = 64;
  if (!THPVariable_CheckExact(tensor) || capture::shape_env() == nullptr) {
    return false;
  }
  const at::Tensor& counts = THPVariable_Unpack(tensor);
  return !capture::unsupported_kind(counts) && counts.is_cpu() && counts.dim() == 1 &&
         c10::isIntegralType(counts.scalar_type(), /*includeBool=*/false) &&
         counts.numel() <= kMostCounts;
}

bool has_history(PyObject* tensor) { return engine::has_history(THPVariable_Unpack(tensor)); }

bool share_storage(PyObject* first, PyObject* second) {
  const at::Tensor& one = THPVariable_Unpack(first);
  const at::Tensor& other = THPVariable_Unpack(second);
  return one.has_storage() && other.has_storage() && one.is_alias_of(other);
}

bool note_generator_restored(PyObject* generator, PyObject* state) {
  return !is_tensor(state) ||
         capture::note_generator_restored(py::handle(generator).cast<at::Generator>(),
                                          THPVariable_Unpack(state));
}

void check_contents(PyObject* tensor) { capture::check_contents(THPVariable_Unpack(tensor)); }

bool ops_are_recorded() { return capture::is_recording(); }
bool is_in_custom_op() { return capture::is_in_recorded_op(); }

bool is_torch_value_type(PyTypeObject* type) {
  static const std::array types = {imported("torch", "dtype"),         imported("torch", "device"),
                                   imported("torch", "layout"),        imported("torch", "qscheme"),
                                   imported("torch", "memory_format"), imported("torch", "finfo"),
                                   imported("torch", "iinfo")};
  return std::ranges::find(types, as_object(type)) != types.end();
}

bool is_shape(PyObject* object) {
  static PyObject* const size = imported("torch", "Size");
  return Py_TYPE(object) == as_type(size);
}

}  // namespace stoker::python
