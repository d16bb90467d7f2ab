#include "python/host/call.h"

#include <torch/csrc/autograd/python_variable.h>

#include <utility>

#include "capture/recording.h"
#include "python/cpython/frame.h"
#include "python/guards/arguments.h"
#include "python/host/default_device.h"
#include "python/host/observer.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

thread_local DeferralScope* deferral_scope = nullptr;

void run_now(const py::object& work) {
  const DynamoPause pause;
  PyObject** parts = PySequence_Fast_ITEMS(work.ptr());
  checked(PyObject_Call(parts[0], parts[1], parts[2]));
}

}  // namespace

DeferralScope::DeferralScope(std::vector<py::object>& list)
    : list_(&list), outer_(std::exchange(deferral_scope, this)) {}
DeferralScope::DeferralScope(const UserFunction& function, std::vector<py::object>& list)
    : list_(function.defers ? &list : nullptr), outer_(std::exchange(deferral_scope, this)) {}
DeferralScope::DeferralScope() : outer_(std::exchange(deferral_scope, this)) {}
DeferralScope::~DeferralScope() { deferral_scope = outer_; }

/// Outside a recording, only the Python stack shows this.
bool DeferralScope::is_inside_custom_op() const {
  if (is_in_custom_op() || ops_are_recorded()) {
    return is_in_custom_op();
  }
  static const py::handle ask = imported("stoker._tracing", "calls_custom_op");
  const DynamoPause pause;
  const auto object = [](PyFrameObject* frame) {
    return frame == nullptr ? py::none() : borrow(reinterpret_cast<PyObject*>(frame));
  };
  return ask(object(PyEval_GetFrame()), object(frame_)).cast<bool>();
}

void DeferralScope::defer(const py::object& work) {
  if (deferral_scope != nullptr && deferral_scope->list_ != nullptr &&
      !deferral_scope->is_inside_custom_op()) {
    deferral_scope->list_->push_back(work);
    return;
  }
  if (deferral_scope != nullptr && deferral_scope->list_ == nullptr) {
    capture::refuse({.cause = "it calls stoker.defer outside any compiled function",
                     .remedy = "Compile the step with stoker.compile."});
  }
  run_now(work);
}

py::object invoke(PyObject* callable, const Arguments& arguments) {
  const DynamoPause pause;
  const auto [function, rest] = Invocation(callable, arguments);
  return checked(PyObject_Vectorcall(function, rest.values, rest.positional, rest.keywords));
}

PythonCall::PythonCall(UserFunction& function, const Arguments& arguments)
    : arguments(arguments), function_(function) {}
PythonCall::~PythonCall() = default;

/// Runs the user's code, without the host calls that a failed attempt has made.
py::object PythonCall::retry() {
  Snapshot snapshot;
  Reader::Fresh fresh;
  Reader reader(snapshot, fresh);
  Variation variation = function_.variation->without_places();
  add_arguments(snapshot, function_.callable.ptr(), arguments);
  snapshot.adopt(Invocation(function_.callable.ptr(), arguments).callable, nullptr);
  reader.tape().start({.variation = &variation, .log = &log});
  return invoke_traced(reader, reader.keep, function_.callable.ptr(), arguments,
                       {.ends_with_log = true})
      .object;
}

bool PythonCall::is_nested() { return Tracer::is_retrying(); }

void PythonCall::run() {
  try {
    const DeferralScope scope(function_, deferred);
    log.rewind();
    result = log.has_more() ? retry() : call_user();
  } catch (...) {
    complete();
    throw;
  }
  complete();
}

uint64_t PythonCall::shapes() {
  uint64_t hash = 0;
  const auto add = [&hash](PyObject* tensor) {
    hash = driver::hash_of_shapes({&THPVariable_Unpack(tensor), 1}, hash);
  };
  sample_tensors(arguments, add);
  function_.access_paths.list_rebound(arguments, add);
  return hash;
}

driver::Preparation PythonCall::prepare(driver::HostGuard* model) {
  log.rewind();
  observer_ = std::make_unique<Observer>(function_, *this, dynamic_cast<Guard*>(model));
  return observer_->prepare();
}

driver::Observation PythonCall::observe() {
  was_observed = true;
  return std::exchange(observer_, nullptr)->observe();
}

void PythonCall::complete() {
  for (const py::object& work : std::exchange(deferred, {})) {
    DeferralScope::defer(work);
  }
}

capture::Location PythonCall::locate() {
  const py::gil_scoped_acquire gil;
  capture::Location location = running_line();
  location.call = Tracer::running_call();
  return location;
}

void PythonCall::unlocked(c10::function_ref<void()> work) {
  const py::gil_scoped_release released;
  work();
}

bool PythonCall::guards_function_modes() { return !default_devices().is_none(); }

void PythonCall::warn(const capture::Location& where, const std::string& message) {
  static PyObject* const category = imported("stoker._C", "EagerWarning");
  const DynamoPause pause;
  check(PyErr_WarnExplicit(category, message.c_str(), where.file.c_str(), where.line, nullptr,
                           nullptr));
}

}  // namespace stoker::python
