#include "python/call.h"

#include <utility>

#include "python/guards/frame.h"
#include "python/observer.h"

namespace stoker::python {
namespace {

thread_local DeferralScope* innermost = nullptr;

}  // namespace

DeferralScope::DeferralScope(std::vector<py::object>& list)
    : list_(&list), outer_(std::exchange(innermost, this)) {}
DeferralScope::DeferralScope() : outer_(std::exchange(innermost, this)) {}
DeferralScope::~DeferralScope() { innermost = outer_; }

/// Outside a recording, only the frames tell.
bool DeferralScope::is_inside_custom_op() const {
  if (is_in_kernel() || ops_are_recorded()) {
    return is_in_kernel();
  }
  static const py::handle ask = imported("stoker._tracing", "calls_custom_op");
  const DynamoPause pause;
  const auto object = [](PyFrameObject* frame) {
    return frame == nullptr ? py::none() : borrow(reinterpret_cast<PyObject*>(frame));
  };
  return ask(object(PyEval_GetFrame()), object(frame_)).cast<bool>();
}

void DeferralScope::defer(const py::object& work) {
  if (innermost != nullptr && innermost->list_ != nullptr && !innermost->is_inside_custom_op()) {
    innermost->list_->push_back(work);
    return;
  }
  const DynamoPause pause;
  PyObject** parts = PySequence_Fast_ITEMS(work.ptr());
  checked(PyObject_Call(parts[0], parts[1], parts[2]));
}

py::object invoke(PyObject* callable, const Arguments& arguments) {
  const DynamoPause pause;
  return checked(
      PyObject_Vectorcall(callable, arguments.values, arguments.positional, arguments.keywords));
}

Call::Call(Subject& subject, const Arguments& arguments)
    : arguments(arguments), subject_(subject) {}
Call::~Call() = default;

void Call::run() {
  try {
    const DeferralScope scope(deferred);
    result = invoke(subject_.callable.ptr(), arguments);
  } catch (...) {
    complete();
    throw;
  }
  complete();
}

driver::Preparation Call::prepare() {
  observer_ = std::make_unique<Observer>(subject_, *this);
  return observer_->prepare();
}

driver::Observation Call::observe() {
  was_observed = true;
  return std::exchange(observer_, nullptr)->observe();
}

void Call::complete() {
  for (const py::object& work : std::exchange(deferred, {})) {
    DeferralScope::defer(work);
  }
}

capture::Location Call::locate() {
  const py::gil_scoped_acquire gil;
  return running_line();
}

void Call::unlocked(c10::function_ref<void()> work) {
  const py::gil_scoped_release released;
  work();
}

void Call::warn(const capture::Location& where, const std::string& message) {
  static PyObject* const category = imported("stoker._C", "EagerWarning");
  const DynamoPause pause;
  check(PyErr_WarnExplicit(category, message.c_str(), where.file.c_str(), where.line, nullptr,
                           nullptr));
}

}  // namespace stoker::python
