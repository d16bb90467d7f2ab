#pragma once

// Some native functions would hide what becomes of a value. These put Python code that does the
// same in the callee's slot, where the tracer can follow it. That code is in stoker/_in_python.py.

#include "python/guards/call_kinds.h"
#include "python/guards/reader.h"

namespace stoker::python {

/// For one that would pin sizes, or make of them an int that is none. Returns whether it did.
bool expose_sizes(Reader& reader, const Callee& callee, Slot& slot);
/// For the other values, once the call is known to stay off the tape.
void expose_values(const TapeWriter& tape, const Callee& callee, Slot& slot);

}  // namespace stoker::python
