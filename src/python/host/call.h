#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "capture/weak_tensor.h"
#include "driver/host/host.h"
#include "python/guards/access_paths.h"
#include "python/guards/call_tree.h"
#include "python/snapshot/refusal.h"
#include "python/snapshot/state_rollback.h"
#include "python/tape/player.h"
#include "python/tape/variation.h"

namespace stoker::python {

/// Each is the position of an argument, and an axis of that, unless it is an int.
using VaryingSizes = std::vector<std::pair<Py_ssize_t, std::optional<int64_t>>>;

/// The user's callable, and what has been learnt from its recordings.
struct UserFunction {
  /// May be null. See `Invocation`.
  py::object callable;
  /// Its code is not traced: it depends on its arguments alone.
  bool pure = false;
  /// Those that are known to vary from the start.
  VaryingSizes varying_sizes;
  AccessPaths access_paths;
  std::shared_ptr<Variation> variation = std::make_shared<Variation>();
  std::vector<std::pair<std::string, capture::WeakTensor>> optimizer_state;
  /// Whether `stoker.defer` may put work off until the end of a call. It may not where the user has
  /// marked no such end.
  bool defers = true;
};

/// While one lives, `stoker.defer` on this thread adds to its list. Each item is a function, its
/// arguments and its keywords.
class DeferralScope {
 public:
  explicit DeferralScope(std::vector<py::object>& list);
  /// Has a list only if the function defers.
  DeferralScope(const UserFunction& function, std::vector<py::object>& list);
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

/// Calls with the arguments, with Dynamo paused.
py::object invoke(PyObject* callable, const Arguments& arguments);

class Observer;
struct Memo;

/// One call of a compiled function from Python.
class PythonCall : public driver::Call {
 public:
  PythonCall(UserFunction& function, const Arguments& arguments);
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;
  ~PythonCall() override;

  void run() override;
  uint64_t shapes() override;
  bool is_nested() override;
  driver::Preparation prepare(driver::HostGuard* model) override;
  driver::Observation observe() override;
  void complete() override;
  capture::Location locate() override;
  void unlocked(c10::function_ref<void()> work) override;
  bool guards_function_modes() override;
  driver::HookIdentity identify_hooks() override;
  void push_hooks(const driver::PackHook& pack) override;
  void warn(const capture::Location& where, const std::string& message) override;

  /// What a recording of this call has shown: its calls, and what stood in the way in them.
  virtual void note_calls(const CallTree& /*calls*/, std::span<const HostRefusal> /*refusals*/) {}
  /// The recording has ended early, after `note_calls`. The rest of the call runs while the result
  /// lives.
  virtual std::shared_ptr<void> descend_from_here(const capture::Refusal& /*refusal*/) {
    return nullptr;
  }

  const Arguments arguments;
  py::object result;
  std::vector<py::object> deferred;
  bool was_observed = false;
  /// Of the tape whose guard last accepted this call. Another thread may run that guard in between.
  TapeValues values;
  HostLog log;
  std::shared_ptr<Memo> memo;
  /// Of the tape that came furthest before it failed: how far, and why.
  ValueId tape_progress = kNoValue;
  std::string tape_failure;
  /// The caller's modes, for a guard that is checked again in the middle of a replay.
  std::unique_ptr<at::ThreadLocalState> modes;
  /// Rolls back what a custom op changed in a replay, until the next attempt reaches that op.
  std::unique_ptr<StateRollback> custom_op_rollback;

 protected:
  /// Runs the user's code, and nothing else.
  virtual py::object call_user() { return invoke(function_.callable.ptr(), arguments); }

 private:
  py::object retry();

  UserFunction& function_;
  std::unique_ptr<Observer> observer_;
};

}  // namespace stoker::python
