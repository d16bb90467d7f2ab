// The part of a call that deals with saved-tensor hooks, through PyTorch's private stack of them.
// See Note [Saved-tensor hooks].

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/cpython/frame.h"
#include "python/cpython/tracing.h"
#include "python/host/call.h"
#include "python/snapshot/values.h"
#include "support/hash.h"

namespace stoker::python {
namespace {

/// What stays the same when a hook is made anew for each step, as a closure is.
py::object code_of(py::handle hook) {
  auto callable = borrow(hook);
  while (Py_TYPE(callable.ptr()) == known_types().partial) {
    callable = callable.attr("func");
  }
  if (PyMethod_Check(callable.ptr())) {
    callable = callable.attr("__func__");
  }
  if (PyFunction_Check(callable.ptr())) {
    return callable.attr("__code__");
  }
  return py::type::of(callable);
}

/// What a variable of the function's closure holds, or null.
py::object enclosed(py::handle function, const char* name) {
  const py::list names = py::tuple(function.attr("__code__").attr("co_freevars"));
  if (!names.contains(name)) {
    return {};
  }
  return function.attr("__closure__")[names.attr("index")(name)].attr("cell_contents");
}

/// Kept on the checkpoint's own record of the region, so that the two end together.
std::shared_ptr<driver::CheckpointLog> log_of(const py::object& region) {
  using Log = std::shared_ptr<driver::CheckpointLog>;
  constexpr const char* kName = "_stoker_log";
  if (!py::hasattr(region, kName)) {
    region.attr(kName) = py::capsule(new Log(std::make_shared<driver::CheckpointLog>()),
                                     [](void* log) { delete static_cast<Log*>(log); });
  }
  return *py::capsule(region.attr(kName)).get_pointer<Log>();
}

void identify_checkpoint(py::handle pack, driver::HookIdentity& identity) {
  if (!PyFunction_Check(pack.ptr()) ||
      text_of(pack.attr("__module__").ptr()) != "torch.utils.checkpoint") {
    return;
  }
  // Dynamo wraps the hook of a recomputation.
  const py::object hook = py::getattr(pack, "__wrapped__", pack);
  if (const py::object region = enclosed(hook, "frame")) {
    identity.checkpoint = log_of(region);
  } else if (const py::object reference = enclosed(hook, "target_frame_ref")) {
    identity.checkpoint = log_of(reference());
    identity.recomputation = py::hash(enclosed(hook, "gid"));
  }
}

template <class Work>
py::object untraced(const Work& work) {
  const auto restore = c10::make_scope_exit([tracer = TraceFunction::current()] {
    const py::error_scope pending;
    tracer.install();
  });
  TraceFunction().install();
  return work();
}

}  // namespace

driver::HookIdentity PythonCall::identify_hooks() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state().stack.top();
  const py::handle pack = hooks.first.ptr(getPyInterpreter());
  const py::handle unpack = hooks.second.ptr(getPyInterpreter());
  driver::HookIdentity identity{.code = hash_of(code_of(pack).ptr(), code_of(unpack).ptr())};
  identify_checkpoint(pack, identity);
  return identity;
}

void PythonCall::push_hooks(const driver::PackHook& pack) {
  py::cpp_function pack_hook([pack](py::handle tensor) {
    return untraced([&] {
      return py::cpp_function([unpack = pack(THPVariable_Unpack(tensor.ptr()))] {
        return untraced([&] { return checked(THPVariable_Wrap(unpack())); });
      });
    });
  });
  py::cpp_function unpack_hook([](py::handle packed) { return packed(); });
  at::SavedTensorDefaultHooks::push_hooks({pack_hook.release().ptr(), getPyInterpreter()},
                                          {unpack_hook.release().ptr(), getPyInterpreter()});
}

}  // namespace stoker::python
