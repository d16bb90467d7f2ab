#pragma once

// What a call means for the values of the tape. See Note [The tape] and Note [Host calls].

#include <optional>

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
Continuation begin_taped_call(Reader& reader, TapedCall call, Slot& slot);

}  // namespace stoker::python
