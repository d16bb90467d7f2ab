#include "python/guards/call_tree.h"

#include <c10/util/hash.h>

#include "capture/recording.h"
#include "python/cpython/frame_hook.h"
#include "python/snapshot/accessor.h"

namespace stoker::python {
namespace {

PyObject* first_argument(const PyCodeObject& code, std::span<Slot> variables) {
  const auto unwrapped = [](PyObject* variable) {
    return variable != nullptr && PyCell_Check(variable) ? PyCell_GET(variable) : variable;
  };
  if (code.co_argcount > 0) {
    return unwrapped(variables[0]);
  }
  PyObject* rest =
      (code.co_flags & CO_VARARGS) != 0 ? unwrapped(variables[code.co_kwonlyargcount]) : nullptr;
  return rest != nullptr && PyTuple_GET_SIZE(rest) > 0 ? PyTuple_GET_ITEM(rest, 0) : nullptr;
}

/// A wrapper may be given a bound method, or hold its optimizer weakly.
PyObject* receiver_behind(PyObject* object) {
  if (object != nullptr && PyMethod_Check(object)) {
    object = PyMethod_GET_SELF(object);
  } else if (object != nullptr && PyWeakref_CheckRefExact(object)) {
    object = Accessor{.kind = Accessor::Kind::kReferent}.read(object);
  }
  return object != nullptr && is_receiver(object) ? object : nullptr;
}

}  // namespace

bool is_receiver(PyObject* object) {
  // torch has imported both, so no Python code runs here.
  static PyTypeObject* const module = as_type(imported_already("torch.nn", "Module"));
  static PyTypeObject* const optimizer = as_type(imported_already("torch.optim", "Optimizer"));
  return PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) != 0 &&
         (PyObject_TypeCheck(object, module) != 0 || PyObject_TypeCheck(object, optimizer) != 0);
}

CallKey CallKey::of(PyCodeObject* code, const PyCodeObject* caller, PyObject* function,
                    std::span<Slot> variables) {
  if (function == nullptr || !is_ordinary_function(code)) {
    return {code, caller};
  }
  CallKey key{code, caller, receiver_behind(first_argument(*code, variables))};
  PyObject* closure = PyFunction_GET_CLOSURE(function);
  for (Py_ssize_t i = 0; closure != nullptr && i < Py_SIZE(closure); ++i) {
    PyObject* held = PyCell_GET(PyTuple_GET_ITEM(closure, i));
    if (held != nullptr && PyFunction_Check(held)) {
      key.wrapped = key.wrapped != nullptr ? key.wrapped : PyFunction_GET_CODE(held);
    } else if (key.receiver == nullptr) {
      key.receiver = receiver_behind(held);
    }
  }
  return key;
}

size_t CallKey::Hash::operator()(const CallKey& key) const {
  return c10::get_hash(key.code, key.caller, key.receiver, key.wrapped);
}

int CallTree::enter(const Frame& frame, int parent, CodeOwner owner) {
  capture::Progress* progress = capture::progress();
  if (progress == nullptr) {
    return parent;
  }
  ++progress->work.calls;
  calls_.push_back({CallKey::of(frame.code(), frame.caller(), frame.function(), frame.variables()),
                    parent, owner, progress->work.ops});
  return static_cast<int>(calls_.size()) - 1;
}

void CallTree::leave(int call) {
  if (const capture::Progress* progress = capture::progress()) {
    calls_[call].last_op = progress->work.ops;
  }
}

std::vector<CallKey> CallTree::path_to(int call) const {
  std::vector<CallKey> path;
  for (; call >= 0 && call < std::ssize(calls_); call = calls_[call].parent) {
    path.push_back(calls_[call].key);
  }
  return path;
}

PyObject* CallTree::host_call_around(int call) const {
  PyObject* found = nullptr;
  for (; call >= 0 && call < std::ssize(calls_) && calls_[call].parent >= 0 &&
         calls_[call].last_op == calls_[call].first_op;
       call = calls_[call].parent) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the tracer holds it
    auto* code = const_cast<PyCodeObject*>(calls_[call].key.code);
    if (calls_[call].owner != CodeOwner::kPlatform && is_ordinary_function(code) &&
        !text_of(code->co_name).starts_with('<')) {
      found = reinterpret_cast<PyObject*>(code);
    }
  }
  return found;
}

std::vector<CallKey> CallTree::wrappers() const {
  const auto ops_in = [this](int call) {
    // Those that are still running when a recording ends early count as having done all of it.
    return calls_[call].last_op ? *calls_[call].last_op - calls_[call].first_op : INT64_MAX;
  };
  int last = 0;
  for (int call = 1; call < std::ssize(calls_) && calls_[last].owner == CodeOwner::kPlatform;
       ++call) {
    if (calls_[call].parent == last && ops_in(call) > 0 && ops_in(call) == ops_in(last)) {
      last = call;
    }
  }
  return path_to(last);
}

}  // namespace stoker::python
