#pragma once

// Which calls go on the tape. See Note [The tape] and Note [Host calls].

#include <optional>
#include <span>
#include <string>

#include "python/guards/calls.h"

namespace stoker::python {

/// Puts the call on the tape, or else sees to the values among its arguments. A result means that
/// the reader has nothing more to note.
std::optional<Continuation> follow_call(Reader& reader, const CallSite& site);

/// For a call that stays off the tape: the shadows of its arguments go to the Python function that
/// it runs, or are pinned.
void pass_arguments(Reader& reader, const CallSite& site);

/// The running instruction is about to make the call. If a logged call stands in for it, `slot`
/// gets an object that gives its outcome.
Continuation begin_taped_call(Reader& reader, TapedCall call, PyObject*& slot);

/// What the operands of a call are, taken together.
struct Survey {
  /// Whether they are only numbers, strings, arrays and containers of those.
  bool is_data = true;
  bool varies = false;

  static Survey of(TapeWriter& tape, std::span<const Operand> operands,
                   bool allows_tensors = false);
};

/// An argument of an op, at a position or under a keyword.
struct OpArgument {
  Operand operand;
  int position = -1;
  PyObject* keyword = nullptr;
};

/// The instruction is about to call the op, which may take these as run-time scalars. Those that it
/// does not take are pinned.
void lend_to_op(Reader& reader, const std::string& op, std::span<const OpArgument> arguments);

}  // namespace stoker::python
