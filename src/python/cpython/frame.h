#pragma once

// The inside of a running Python frame.

#include <span>
#include <string>

#include "python/cpython/slot.h"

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
  std::span<Slot> stack() const;
  Slot* stack_bottom() const;
  /// The variables that the frame itself defines, arguments first, cells included.
  std::span<Slot> variables() const;
  /// The cell that the argument of `LOAD_DEREF` stands for, and the variable's name.
  PyObject* cell(int argument) const;
  PyObject* cell_name(int argument) const;

  /// Whether an `except` or a `finally` of this frame would see an error of the instruction.
  bool is_in_try() const;

  /// Whether a trace function gets an event before each of its lines.
  void report_lines(bool on) const;

 private:
  PyFrameObject* frame_;
};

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
