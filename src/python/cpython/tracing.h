#pragma once

// Note [Events for instructions]
// Calls, returns and exceptions come to a trace function, which each thread has for itself. Up to
// Python 3.11 so do the instructions of a frame that asks for them.
//
// From Python 3.12 it is code that is instrumented, and not a frame. Python 3.13 takes the
// instrumentation off as soon as any frame of that code does not want it, be that an inner call of
// the same function or another thread's. So instructions are asked of `sys.monitoring` instead, by
// a tool of our own, which hands them on to the trace function.

#include <unordered_map>

#include "python/cpython/frame.h"

namespace stoker::python {

/// This thread's trace function.
struct TraceFunction {
  Py_tracefunc function = nullptr;
  py::object argument;

  static TraceFunction current();
  void install() const;
};

/// Whether the thread is inside a trace function, as at a debugger's prompt, and gets no events.
bool is_inside_trace_function();
/// Whether there is a debugger that works by `sys.monitoring`, as pdb does from Python 3.14.
bool has_monitoring_debugger();

/// Gets a trace function an event before each instruction of some frames. It may get those of other
/// frames too. See Note [Events for instructions].
class InstructionEvents {
 public:
  /// From Python 3.12, `PyTrace_OPCODE` is left to a debugger that asks for it.
  static constexpr int kEvent = PY_MINOR_VERSION >= 12 ? -1 : PyTrace_OPCODE;

  /// The function is the same throughout a process.
  explicit InstructionEvents(Py_tracefunc function);
  InstructionEvents(const InstructionEvents&) = delete;
  InstructionEvents& operator=(const InstructionEvents&) = delete;
  ~InstructionEvents();

  void start(const Frame& frame);
  static void stop(const Frame& frame);

 private:
  /// Code stays instrumented as long as this lives, since each change rewrites all of it.
  std::unordered_map<PyObject*, py::object> codes_;
};

}  // namespace stoker::python
