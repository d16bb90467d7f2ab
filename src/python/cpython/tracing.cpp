#include "python/cpython/tracing.h"

#include <unordered_map>

#include "python/cpython/internals.h"

namespace stoker::python {

namespace {

/// From Python 3.13, tracing can be switched on and off only 2^23 times in a process, and a replay
/// may trace a custom op. So after half of those it stays on, with a function that does nothing.
constexpr int64_t kMostTimesSwitchedOff = PY_MINOR_VERSION >= 13 ? int64_t{1} << 22 : INT64_MAX;

int ignore_event(PyObject* /*argument*/, PyFrameObject* /*frame*/, int /*event*/,
                 PyObject* /*detail*/) {
  return 0;
}

}  // namespace

TraceFunction TraceFunction::current() {
  const PyThreadState* thread = PyThreadState_Get();
  return {thread->c_tracefunc == ignore_event ? nullptr : thread->c_tracefunc,
          borrow(thread->c_traceobj)};
}

void TraceFunction::install() const {
  static int64_t times_switched_off = 0;
  const bool stays_on = function == nullptr && PyThreadState_Get()->c_tracefunc != nullptr &&
                        ++times_switched_off > kMostTimesSwitchedOff;
  PyEval_SetTrace(stays_on ? ignore_event : function, argument.ptr());
}

bool is_inside_trace_function() { return PyThreadState_Get()->tracing != 0; }

#if PY_VERSION_HEX >= 0x030C0000

namespace {

Py_tracefunc receiver_of_instructions = nullptr;

PyObject* hand_on_instruction(PyObject* /*self*/, PyObject* const* /*values*/,
                              Py_ssize_t /*count*/) {
  const PyThreadState* thread = PyThreadState_Get();
  if (thread->c_tracefunc == receiver_of_instructions &&
      receiver_of_instructions(thread->c_traceobj, PyEval_GetFrame(), InstructionEvents::kEvent,
                               Py_None) != 0) {
    return nullptr;
  }
  Py_RETURN_NONE;
}

/// Our tool of `sys.monitoring`. The GIL guards it, and it is never destroyed.
class MonitoringTool {
 public:
  static MonitoringTool& instance() {
    static MonitoringTool& tool = *new MonitoringTool();
    return tool;
  }

  bool is_taken(int id) const { return !get_tool_(id).is_none(); }

  /// With no id to be had, no instruction is reported.
  void subscribe(py::handle code) {
    if (subscribers_[code.ptr()]++ == 0 && has_id()) {
      check(set_events(code, instructions_) ? 0 : -1);
    }
  }

  void unsubscribe(py::handle code) noexcept {
    if (const auto found = subscribers_.find(code.ptr()); --found->second == 0) {
      subscribers_.erase(found);
      const py::error_scope pending;
      if (id_ >= 0 && !set_events(code, 0)) {
        PyErr_Clear();
      }
    }
  }

 private:
  /// Ids 3 and 4 are for anyone. The others are meant for optimizers, profilers and coverage.
  bool has_id() {
    static PyMethodDef method = {
        "instruction", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(hand_on_instruction)),
        METH_FASTCALL, nullptr};
    for (const int id : {4, 3, 5, 2, 1}) {
      if (id_ < 0 && !is_taken(id)) {
        module_.attr("use_tool_id")(id, "stoker");
        module_.attr("register_callback")(id, instructions_,
                                          checked(PyCFunction_New(&method, nullptr)));
        id_ = id;
      }
    }
    return id_ >= 0;
  }

  bool set_events(py::handle code, int events) const {
    PyObject* result = PyObject_CallFunction(set_events_.ptr(), "iOi", id_, code.ptr(), events);
    Py_XDECREF(result);
    return result != nullptr;
  }

  py::handle module_ = imported_already("sys", "monitoring");
  py::object get_tool_ = module_.attr("get_tool");
  py::object set_events_ = module_.attr("set_local_events");
  int instructions_ = module_.attr("events").attr("INSTRUCTION").cast<int>();
  int id_ = -1;
  std::unordered_map<PyObject*, int> subscribers_;
};

}  // namespace

bool has_monitoring_debugger() {
  constexpr int kDebuggersId = 0;
  return MonitoringTool::instance().is_taken(kDebuggersId);
}

InstructionEvents::InstructionEvents(Py_tracefunc function) { receiver_of_instructions = function; }

InstructionEvents::~InstructionEvents() {
  for (const auto& [address, code] : codes_) {
    MonitoringTool::instance().unsubscribe(code);
  }
}

void InstructionEvents::start(const Frame& frame) {
  if (const py::handle code = reinterpret_cast<PyObject*>(frame.code());
      codes_.try_emplace(code.ptr(), borrow(code)).second) {
    MonitoringTool::instance().subscribe(code);
  }
}

void InstructionEvents::stop(const Frame& /*frame*/) {}

#else

bool has_monitoring_debugger() { return false; }

InstructionEvents::InstructionEvents(Py_tracefunc /*function*/) {}
InstructionEvents::~InstructionEvents() = default;

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void InstructionEvents::start(const Frame& frame) {
  reinterpret_cast<PyFrameObject*>(frame.object())->f_trace_opcodes = 1;
}

void InstructionEvents::stop(const Frame& frame) {
  reinterpret_cast<PyFrameObject*>(frame.object())->f_trace_opcodes = 0;
}

#endif

}  // namespace stoker::python
