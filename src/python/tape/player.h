#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <string>

#include "driver/host/host.h"
#include "python/snapshot/guard_table.h"
#include "python/tape/host_log.h"
#include "python/tape/tape.h"

namespace stoker::python {

/// One value for each instruction of a tape. Null for those that have not run.
using TapeValues = c10::SmallVector<py::object, 8>;

/// Runs a tape for one call. See Note [The tape].
class TapePlayer {
 public:
  TapePlayer(const Tape& tape, GuardTable& table, TapeValues& values, HostLog& log)
      : tape_(tape), table_(table), values_(values), log_(log) {}

  /// Takes the objects of a stage from the table, which has just found them.
  void load(int stage);
  /// After the first stage is loaded. Returns the instruction at which it failed, or `kNoValue`.
  /// See `driver::HostGuard::begin`. Without `so_far`, sizes are those of the recording.
  ValueId run_prologue(const Arguments& arguments, driver::Tensors& tensors,
                       driver::ArgumentsSoFar* so_far);
  std::vector<driver::HostMemory> memory_of_arrays() const;
  /// What failed at that instruction.
  std::string difference(ValueId failed, const Arguments& arguments) const;

  struct Delivery {
    py::object result;
    std::vector<py::object> deferred;
  };
  /// `is_recorded` says that the user's code has just run, and only the tensors are others.
  Delivery run_epilogue(std::span<const at::Tensor> tensors, bool is_recorded);

 private:
  py::object call(const Tape::Instruction& instruction, Recipe::Builder& builder);
  bool run_early(ValueId id, const Arguments& arguments, driver::Tensors& tensors);
  bool load_size(ValueId id, driver::ArgumentsSoFar* so_far);
  bool run_early_call(ValueId id, const Arguments& arguments);
  bool run_unknown_code(ValueId id, const Arguments& arguments, Recipe::Builder& builder);
  HostLog::Call& make_or_take(const Tape::Instruction& instruction, Recipe::Builder& builder);
  py::object run_late_call(const Tape::Instruction& instruction, Recipe::Builder& builder);
  std::vector<py::object> relied_on(const Tape::Instruction& instruction) const;

  const Tape& tape_;
  GuardTable& table_;
  TapeValues& values_;
  HostLog& log_;
};

/// A 0-dim tensor on the CPU, of float64 for a float and of int64 for an int. Undefined if the
/// number is neither, or too large.
at::Tensor tensor_of_number(PyObject* number);
/// The memory that an array covers.
driver::HostMemory memory_of_array(PyObject* array);

}  // namespace stoker::python
