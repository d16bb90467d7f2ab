#pragma once

#include <memory>
#include <vector>

#include "python/snapshot/state_rollback.h"
#include "python/tape/tape.h"

namespace stoker::python {

/// Whether it is an array that has one reference, and owns its memory.
bool is_own_array(PyObject* object);

/// The host calls that have been made for one call of a function, so that no later attempt at it
/// makes them again. See Note [Host calls].
class HostLog {
 public:
  struct Call {
    Effect effect = Effect::kUnknown;
    /// What it returned, or else what it raised.
    py::object result;
    py::object error;
    /// Hides what it changed, until the next attempt reaches it.
    std::unique_ptr<StateRollback> rollback;
    /// Whether the result is an array that nothing else could reach.
    bool is_own_array = false;
    /// For a rerun: the instruction that made it.
    const Tape::Instruction* instruction = nullptr;

    /// The result, for an attempt that may write to it. Throws the error.
    py::object outcome() const;
  };

  /// The log stands in for the calls with at least this effect.
  explicit HostLog(Effect least = Effect::kReadsClock) : least_(least) {}

  /// Begins another attempt. Undoes the speculative draws of the last.
  void rewind();
  bool empty() const { return calls_.empty(); }
  bool has_more() const { return next_ < calls_.size(); }
  /// In a rerun that has come to `line`, the instruction that the next call stands in for.
  /// Otherwise null.
  const Tape::Instruction* next_instruction(const Line& line) const;
  /// A rerun with no symbols has left some calls off its tape, since to it a size is a constant.
  /// Passes over those before `line`, and returns how many they are.
  size_t skip_to(const Line& line);
  /// The logged call that stands in for this one, or null if it has to be made.
  Call* take(Effect effect);
  Call& add(Call call);
  /// A speculative draw is about to advance the generator.
  void save(PyObject* generator);

 private:
  size_t position_for(const Line& line) const;

  Effect least_;
  std::vector<Call> calls_;
  size_t next_ = 0;
  /// Each generator, with the function that restores it.
  std::vector<std::pair<py::object, py::object>> generators_;
};

}  // namespace stoker::python
