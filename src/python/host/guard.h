#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "driver/host/host.h"
#include "python/guards/reader.h"
#include "python/guards/warnings.h"
#include "python/host/state_paths.h"
#include "python/optim/optimizers.h"
#include "python/snapshot/guard_table.h"
#include "python/tape/variation.h"

namespace stoker::python {

class PythonCall;

/// Leaves it to the policy whether the refusal is final.
inline driver::Replayability replayability_of(const std::optional<HostRefusal>& refusal) {
  if (!refusal) {
    return {};
  }
  return {.refusal = refusal->reason,
          .recurrence = {{refusal->subject, refusal->may_settle}},
          .is_harmless = refusal->is_harmless};
}

/// The values of one replay's tape that a rerun needs. It may be destroyed without the GIL.
struct Memo {
  TapeValues values;

  Memo() = default;
  Memo(const Memo&) = delete;
  Memo& operator=(const Memo&) = delete;
  ~Memo();
};

/// What the Python side of a recording leaves behind. Only the destructor may be called without the
/// GIL, besides the methods that `driver::HostGuard` says are.
class Guard final : public driver::HostGuard {
 public:
  /// For running the function again, and for watching its backward pass.
  struct Forward {
    PyObject* callable = nullptr;
    bool pure = false;
    /// Builds the tuple of the call's arguments around other tensors.
    Recipe arguments;
    Py_ssize_t positional = 0;
    PyObject* keywords = nullptr;
    /// See default_device.h.
    PyObject* default_devices = nullptr;
    /// The objects that the forward pass knew to be lasting, and what it made.
    std::unordered_map<PyObject*, EntryId> lasting;
    /// The same for objects that it reached by weak references, which must not be kept alive.
    std::vector<std::pair<PyObject*, EntryId>> weakly_lasting;
    Reader::Fresh fresh;
  };

  /// A load, with its value in the latest call, and whether the call before that had another.
  struct LatestNumber {
    ValueId load;
    py::object number;
    bool has_changed = true;
  };

  struct Parts {
    KeepAlive keep;
    GuardTable table;
    std::vector<EntryId> arguments;
    std::unique_ptr<OptimizerGuard> optimizers;
    Tape tape;
    std::shared_ptr<Variation> variation;
    int64_t generation = 0;
    std::optional<Forward> forward;
    StatePaths paths;
    /// Whether it calls custom ops that run Python code.
    bool has_custom_ops = false;
    /// The places that it writes, if it writes any before such an op. See custom_ops.h.
    std::vector<EntryId> written;
    WarningEvents warnings;
    /// The numbers among the arguments that the tape loads.
    std::vector<LatestNumber> latest_numbers;
  };

  explicit Guard(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard() override;

  bool accepts(driver::Call& call, driver::Tensors& arguments) override;
  driver::Prologue begin(driver::Call& call, driver::Tensors& arguments,
                         driver::ArgumentsSoFar& so_far) override;
  std::string why_not(driver::Call& call) override;
  std::optional<std::string> changed_state() override;
  std::function<void()> watch_custom_op(driver::Call& call, c10::function_ref<void()> op) override;
  void deliver(driver::Call& call, std::span<at::Tensor> results) override;

  driver::Tensors rerun(std::span<const at::Tensor> arguments, const void* memo) override;
  driver::WatchedBackward watch_backward(c10::function_ref<void()> backward) override;

  /// What varied in its recording, for a call with these arguments that it accepts.
  Variation variation(const Arguments& arguments);
  /// Between calls: the values of the tape's prologue, which must have no effects. Its numbers are
  /// those of the latest call where they are arguments. Throws if a guard on them fails.
  TapeValues present_values();
  const Parts& parts() const { return *parts_; }
  int traverse(visitproc visit, void* argument) const;

 private:
  /// The objects in the places where others would have been accepted too, by entry.
  using Found = std::vector<py::object>;

  std::optional<std::string> change_in_optimizers() const;
  Forward& forward();
  void restore_inputs(StateRollback& rollback, py::list& values, const TapeValues& memo,
                      std::span<const at::Tensor> tensors);
  /// Sums up a backward pass that was watched. `state_holds` may be empty, and is called with the
  /// GIL.
  driver::WatchedBackward conclude(std::optional<HostRefusal> refusal, WarningEvents warnings,
                                   std::function<bool()> state_holds);
  void run_custom_op(PythonCall& call, c10::function_ref<void()> op);
  /// Empty if the call would no longer be accepted.
  std::optional<Found> find_objects(const PythonCall& call);

  std::unique_ptr<Parts> parts_;
};

}  // namespace stoker::python
