#pragma once

// The inside of a running Python frame. Only frame.cpp and frame_hook.cpp use CPython's private
// headers.

#include <span>
#include <string>

#include "python/cpython/objects.h"

namespace stoker::python {

/// A view that is valid during one event of a trace function.
class Frame {
 public:
  explicit Frame(PyFrameObject* frame) : frame_(frame) {}

  PyObject* object() const { return reinterpret_cast<PyObject*>(frame_); }
  PyCodeObject* code() const;
  /// The code of the frame that called it, or null.
  PyCodeObject* caller() const;
  /// Null in Python 3.10.
  PyObject* function() const;
  /// Such as "Thread.__init__". Python 3.10 has none, so there the first argument gives the class.
  std::string qualified_name() const;
  PyObject* globals() const;
  PyObject* builtins() const;
  /// In bytes, of the instruction that is about to run.
  int offset() const;

  /// The operand stack, bottom first. Slots may be null.
  std::span<PyObject*> stack() const;
  PyObject** stack_bottom() const;
  /// The variables that the frame itself defines, arguments first, cells included.
  std::span<PyObject*> variables() const;
  /// The cell that the argument of `LOAD_DEREF` stands for, and the variable's name.
  PyObject* cell(int argument) const;
  PyObject* cell_name(int argument) const;

  /// Whether an `except` or a `finally` of this frame would see an error of the instruction.
  bool is_in_try() const;

  /// Asks for an event before each instruction, or no longer does.
  void report_instructions(bool on) const;
  void report_lines(bool on) const;

 private:
  PyFrameObject* frame_;
};

/// The instructions as they were compiled, before the interpreter specialised any.
py::bytes bytecode_of(PyCodeObject* code);

/// This thread's trace function.
struct TraceFunction {
  Py_tracefunc function = nullptr;
  py::object argument;

  static TraceFunction current();
  void install() const;
};

/// Whether the thread is inside a trace function, as at a debugger's prompt, and gets no events.
bool is_inside_trace_function();

/// While one lives, Dynamo does not take over the frames that start on this thread.
class DynamoPause {
 public:
  DynamoPause();
  DynamoPause(const DynamoPause&) = delete;
  DynamoPause& operator=(const DynamoPause&) = delete;
  ~DynamoPause();

 private:
  py::object callback_;
};

}  // namespace stoker::python
