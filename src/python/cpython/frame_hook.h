#pragma once

// The interpreter's hook for evaluating frames (PEP 523). There is one for all threads, and Dynamo
// and some debuggers use it too. We take it only while it is free, and give back only our own. One
// who takes it from us may put ours back later, or pass frames on to it.

#include <c10/util/SmallVector.h>

#include <span>

#include "python/cpython/slot.h"
#include "python/cpython/version.h"

namespace stoker::python {

/// Serving a frame takes its function.
constexpr bool kCanHookFrames = kFramesKnowTheirFunction;

/// A frame that is about to start, or a generator's that is about to go on. It must end by
/// `evaluate` or by `discard`.
class NewFrame {
 public:
  NewFrame(PyThreadState* thread, void* frame, int is_thrown_into)
      : thread_(thread), frame_(frame), is_thrown_into_(is_thrown_into) {}

  PyCodeObject* code() const;
  /// Null at the bottom of the stack.
  PyCodeObject* caller() const;
  PyObject* function() const;
  /// Arguments first.
  std::span<Slot> variables() const;
  /// Whether no other thread has a state in the interpreter.
  bool is_on_only_thread() const;

  /// The call that made the frame, with the function as its first argument. It borrows from the
  /// frame. The code must be that of an ordinary function.
  struct Call {
    c10::SmallVector<PyObject*, 8> values;
    Py_ssize_t positional = 0;
    py::object keywords;

    Arguments arguments() const { return {values.data(), positional, keywords.ptr()}; }
  };
  Call call() const;

  /// Returns what the frame returns, or null with an error set.
  PyObject* evaluate();
  /// Does nothing after `evaluate`. Keeps any error that is set.
  void discard();

 private:
  PyThreadState* thread_;
  /// Null once it has ended.
  void* frame_;
  int is_thrown_into_;
};

/// Whether calling a function with this code runs it to its end, and may be done again with the
/// same arguments. That is not so for generators, comprehensions and the bodies of modules and
/// classes.
bool is_ordinary_function(PyCodeObject* code);

using FrameHook = PyObject* (*)(NewFrame&);

/// Returns false if the hook is another's. It may be called without the GIL, and may take it.
bool install_frame_hook(FrameHook hook);
void remove_frame_hook();
/// Dynamo leaves its hook in for good once compiling has raised an error. This takes it out, unless
/// a thread is inside Dynamo. The next call of a function that it has compiled puts it back.
bool remove_abandoned_frame_hook();
bool has_foreign_frame_hook();

}  // namespace stoker::python
