#include "python/cpython/tracing.h"

#include <memory>
#include <string_view>
#include <unordered_map>
#include <utility>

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

/// Has the calling thread raise the error at its next instruction.
void raise_later(py::error_already_set error) {
  struct Deferred {
    py::error_already_set error;
    unsigned long thread = PyThread_get_thread_ident();
  };
  // This runs on the main thread. Another can be sent only a class.
  const auto raise = [](void* pointer) {
    const std::unique_ptr<Deferred> deferred(static_cast<Deferred*>(pointer));
    if (deferred->thread != PyThread_get_thread_ident()) {
      PyThreadState_SetAsyncExc(deferred->thread, deferred->error.type().ptr());
      return 0;
    }
    deferred->error.restore();
    return -1;
  };
  Py_AddPendingCall(raise, std::make_unique<Deferred>(Deferred{std::move(error)}).release());
}

/// Debuggers put functions of their own in the place of `sys.settrace`.
PyObject* native_set_trace() {
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "sys");
  PyMethodDef* method = PyModule_GetDef(module)->m_methods;
  while (std::string_view(method->ml_name) != "settrace") {
    ++method;
  }
  return checked(PyCFunction_New(method, module)).release().ptr();
}

/// The switch runs the audit hooks, and `PyEval_SetTrace` would drop a Ctrl-C that lands in one. An
/// error that comes twice is a hook's refusal.
bool switch_tracing(bool on) {
  static PyObject* const set_trace = native_set_trace();
  const auto succeeds = [on] {
    // Any object will do for a function.
    return bool(py::reinterpret_steal<py::object>(
        PyObject_CallOneArg(set_trace, on ? set_trace : Py_None)));
  };
  if (succeeds()) {
    return true;
  }
  py::error_already_set interruption;
  if (succeeds()) {
    raise_later(std::move(interruption));
    return true;
  }
  PyErr_WriteUnraisable(set_trace);
  return false;
}

}  // namespace

TraceFunction TraceFunction::current() {
  const PyThreadState* thread = PyThreadState_Get();
  return {thread->c_tracefunc == ignore_event ? nullptr : thread->c_tracefunc,
          borrow(thread->c_traceobj)};
}

void TraceFunction::install() const {
  static int64_t times_switched_off = 0;
  PyThreadState* thread = PyThreadState_Get();
  const bool is_on = thread->c_tracefunc != nullptr;
  const bool is_wanted =
      function != nullptr || (is_on && ++times_switched_off > kMostTimesSwitchedOff);
  if ((is_on == is_wanted || switch_tracing(is_wanted)) && is_wanted) {
    thread->c_tracefunc = function != nullptr ? function : ignore_event;
    Py_XSETREF(thread->c_traceobj, Py_XNewRef(argument.ptr()));
  }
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
