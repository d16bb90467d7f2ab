#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "capture/weak_tensor.h"
#include "driver/host.h"
#include "python/guards/objection.h"
#include "python/guards/trails.h"
#include "python/loan.h"

namespace stoker::python {

/// The user's callable, and what its recordings have taught.
struct Subject {
  py::object callable;
  /// Its code is not traced: it depends on its arguments alone.
  bool pure = false;
  Trails trails;
  std::vector<std::pair<std::string, capture::WeakTensor>> optimizer_state;
  Patience patience;
};

/// While one lives, `stoker.defer` on this thread adds to its list. Each item is a function, its
/// arguments and its keywords.
class DeferralScope {
 public:
  explicit DeferralScope(std::vector<py::object>& list);
  /// Has no list.
  DeferralScope();
  DeferralScope(const DeferralScope&) = delete;
  DeferralScope& operator=(const DeferralScope&) = delete;
  ~DeferralScope();

  /// Adds to the innermost scope's list, or runs the work now if there is none. A custom op has
  /// none, since it defers its work again in each replay.
  static void defer(const py::object& work);

 private:
  bool is_inside_custom_op() const;

  std::vector<py::object>* list_ = nullptr;
  /// The running frame when it began.
  PyFrameObject* frame_ = PyEval_GetFrame();
  DeferralScope* outer_;
};

/// Calls with the arguments, out of Dynamo's sight.
py::object invoke(PyObject* callable, const Arguments& arguments);

class Observer;

/// One call of a compiled function from Python.
class Call final : public driver::Call {
 public:
  Call(Subject& subject, const Arguments& arguments);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() override;

  void run() override;
  driver::Preparation prepare() override;
  driver::Observation observe() override;
  void complete() override;
  capture::Location locate() override;
  void unlocked(c10::function_ref<void()> work) override;
  driver::HookIdentity identify_hooks() override;
  void push_hooks(const driver::PackHook& pack) override;
  void warn(const capture::Location& where, const std::string& message) override;

  const Arguments arguments;
  py::object result;
  std::vector<py::object> deferred;
  bool was_observed = false;
  /// The lasting objects that the guard which last accepted this call needs to deliver it. Another
  /// thread may run that guard in between.
  c10::SmallVector<py::object, 4> lasting;
  /// The caller's modes, for a guard that is checked again in the middle of a replay.
  std::unique_ptr<at::ThreadLocalState> modes;
  /// Holds back what a custom op changed in a replay, until the next attempt comes to that op.
  std::unique_ptr<Loan> held_back;

 private:
  Subject& subject_;
  std::unique_ptr<Observer> observer_;
};

}  // namespace stoker::python
