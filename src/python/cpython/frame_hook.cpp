#include "python/cpython/frame_hook.h"

#include <dlfcn.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>
#include <utility>

#include "python/cpython/internals.h"

namespace stoker::python {
namespace {

FrameHook frame_hook = nullptr;

PyObject* evaluate_hooked(PyThreadState* thread, RawFrame* raw, int is_thrown_into) {
  NewFrame frame(thread, raw, is_thrown_into);
  return frame_hook(frame);
}

_PyFrameEvalFunction current_evaluator() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Main());
}

/// Whether a function of the module with these globals is on the stack of any thread.
bool is_running([[maybe_unused]] const PyObject* globals) {
#if PY_VERSION_HEX >= 0x030B0000
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
       thread != nullptr; thread = PyThreadState_Next(thread)) {
    for (const RawFrame* frame = innermost_frame(thread); frame != nullptr;
         frame = frame->previous) {
      if (!is_entry_frame(frame) && frame->f_globals == globals) {
        return true;
      }
    }
  }
#endif
  return false;
}

bool is_torchs(_PyFrameEvalFunction evaluator) {
  const auto library_of = [](const void* address) {
    Dl_info info{};
    dladdr(address, &info);
    return info.dli_fbase;
  };
  return library_of(reinterpret_cast<const void*>(evaluator)) ==
         library_of(static_cast<const void*>(&THPVariableClass));
}

}  // namespace

PyCodeObject* NewFrame::code() const { return code_in(static_cast<RawFrame*>(frame_)); }

PyObject* NewFrame::function() const { return function_in(static_cast<RawFrame*>(frame_)); }

PyCodeObject* NewFrame::caller() const {
  RawFrame* caller = innermost_frame(thread_);
  return caller == nullptr ? nullptr : code_in(caller);
}

std::span<Slot> NewFrame::variables() const {
  Slot* slots = slots_in(static_cast<RawFrame*>(frame_));
  return {slots, slots + code()->co_nlocals};
}

bool NewFrame::is_on_only_thread() const {
  return thread_->prev == nullptr && thread_->next == nullptr;
}

NewFrame::Call NewFrame::call() const {
  const PyCodeObject& shape = *code();
  const std::span<Slot> slots = variables();
  const std::span<Slot> named = slots.subspan(shape.co_argcount, shape.co_kwonlyargcount);
  size_t next = shape.co_argcount + named.size();

  Call call{.values = {function()}};
  call.values.append(slots.begin(), slots.begin() + shape.co_argcount);
  if ((shape.co_flags & CO_VARARGS) != 0) {
    PyObject* rest = slots[next++];
    call.values.append(PySequence_Fast_ITEMS(rest), PySequence_Fast_ITEMS(rest) + Py_SIZE(rest));
  }
  call.positional = std::ssize(call.values);

  PyObject* others = (shape.co_flags & CO_VARKEYWORDS) != 0 ? slots[next].get() : nullptr;
  if (named.empty() && (others == nullptr || PyDict_GET_SIZE(others) == 0)) {
    return call;
  }
  const py::tuple all = py::handle(reinterpret_cast<PyObject*>(code())).attr("co_varnames");
  py::list names(all[py::slice(shape.co_argcount, shape.co_argcount + std::ssize(named), 1)]);
  call.values.append(named.begin(), named.end());
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t cursor = 0;
       others != nullptr && PyDict_Next(others, &cursor, &name, &value) != 0;) {
    names.append(name);
    call.values.push_back(value);
  }
  call.keywords = py::tuple(names);
  return call;
}

PyObject* NewFrame::evaluate() {
  return _PyEval_EvalFrameDefault(thread_, static_cast<RawFrame*>(std::exchange(frame_, nullptr)),
                                  is_thrown_into_);
}

void NewFrame::discard() {
  // From Python 3.12 it is the evaluator that pops a frame.
#if PY_VERSION_HEX >= 0x030D0000
  if (frame_ != nullptr) {
    const py::error_scope pending;
    _PyEval_FrameClearAndPop(thread_, static_cast<RawFrame*>(frame_));
  }
#elif PY_VERSION_HEX >= 0x030C0000
  // The function for that is not exported yet. An error that is thrown into a frame which has not
  // started does only the same.
  if (frame_ != nullptr) {
    const py::error_scope pending;
    PyErr_SetNone(PyExc_GeneratorExit);
    is_thrown_into_ = 1;
    evaluate();
    PyErr_Clear();
  }
#endif
  frame_ = nullptr;
}

bool is_ordinary_function(PyCodeObject* code) {
  constexpr int kSuspends = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;
  if ((code->co_flags & (CO_OPTIMIZED | kSuspends)) != CO_OPTIMIZED) {
    return false;
  }
  return PyUnicode_GET_LENGTH(code->co_name) == 0 || PyUnicode_READ_CHAR(code->co_name, 0) != '<' ||
         PyUnicode_CompareWithASCIIString(code->co_name, "<lambda>") == 0;
}

bool install_frame_hook(FrameHook hook) {
  if (current_evaluator() != _PyEval_EvalFrameDefault) {
    return current_evaluator() == evaluate_hooked;
  }
  std::optional<py::gil_scoped_acquire> gil;
  // From Python 3.13 a change of evaluator takes the GIL, whose holder may be waiting for a thread
  // that runs no Python.
  if constexpr (PY_MINOR_VERSION >= 13) {
    if (PyGILState_GetThisThreadState() == nullptr) {
      return false;
    }
    gil.emplace();
  }
  if (!kCanHookFrames || has_foreign_frame_hook()) {
    return false;
  }
  frame_hook = hook;
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Main(), evaluate_hooked);
  return true;
}

void remove_frame_hook() {
  if (current_evaluator() == evaluate_hooked) {
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Main(), _PyEval_EvalFrameDefault);
  }
}

bool remove_abandoned_frame_hook() {
  // Finding a library takes long, and a debugger's hook stays for good.
  static _PyFrameEvalFunction not_dynamos = nullptr;
  static _PyFrameEvalFunction dynamos = nullptr;
  const _PyFrameEvalFunction evaluator = current_evaluator();
  if (!kCanHookFrames || !has_foreign_frame_hook() || evaluator == not_dynamos) {
    return false;
  }
  PyObject* dynamo = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._dynamo.eval_frame");
  if (dynamo == nullptr || !PyModule_Check(dynamo) || is_running(PyModule_GetDict(dynamo))) {
    return false;
  }
  if (evaluator != dynamos && !is_torchs(evaluator)) {
    not_dynamos = evaluator;
    return false;
  }
  dynamos = evaluator;
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Main(), _PyEval_EvalFrameDefault);
  return true;
}

bool has_foreign_frame_hook() {
  const _PyFrameEvalFunction evaluator = current_evaluator();
  return evaluator != _PyEval_EvalFrameDefault && evaluator != evaluate_hooked;
}

}  // namespace stoker::python
