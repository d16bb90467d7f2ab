// `swap_tensors` offers no hook, so this file wraps the two private functions of PyTorch through
// which it looks at a tensor's references.

#include "python/guards/swap_tensors.h"

#include <torch/csrc/autograd/python_variable.h>

#include <unordered_set>

#include "capture/recording.h"
#include "capture/weak_tensor.h"
#include "python/cpython/objects.h"
#include "python/snapshot/refusal.h"

namespace stoker::python {
namespace {

std::unordered_set<RetainedTensors*>& all_retained() {
  static auto& all = *new std::unordered_set<RetainedTensors*>;
  return all;
}

/// Makes `owner.name` call `prepare` on each tensor among its arguments first.
void wrap(py::handle owner, const char* name, void (*prepare)(const at::Tensor&)) {
  const py::handle stock = py::object(owner.attr(name)).release();
  const py::object wrapper = py::cpp_function(
      [stock, prepare](const py::args& arguments) {
        for (const py::handle argument : arguments) {
          if (THPVariable_Check(argument.ptr())) {
            prepare(THPVariable_Unpack(argument.ptr()));
          }
        }
        return py::object(stock(*arguments));
      },
      py::name(name), py::scope(owner));
  owner.attr(name) =
      PyType_Check(owner.ptr()) ? checked(PyInstanceMethod_New(wrapper.ptr())) : wrapper;
}

}  // namespace

void allow_swapping_tensors() {
  wrap(imported("torch", "Tensor"), "_use_count", RetainedTensors::drop_everywhere);
  wrap(py::module_::import("torch._C"), "_swap_tensor_impl", [](const at::Tensor& tensor) {
    capture::refuse({.cause = "it swaps two tensors", .remedy = kOutside});
    // The programs that use the tensor stop matching, and are recorded anew.
    capture::WeakTensor::revoke(tensor);
  });
}

RetainedTensors::RetainedTensors() { all_retained().insert(this); }
RetainedTensors::~RetainedTensors() { all_retained().erase(this); }

void RetainedTensors::drop_everywhere(const at::Tensor& tensor) {
  for (RetainedTensors* retained : all_retained()) {
    std::erase_if(retained->tensors_, [&](const at::Tensor& one) { return one.is_same(tensor); });
  }
}

}  // namespace stoker::python
