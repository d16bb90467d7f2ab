#pragma once

// How the values of the tape reach ops, as run-time scalars, and the handlers that stand in for
// ops.

#include <span>
#include <string>

#include "python/guards/reader.h"

namespace stoker::python {

/// An argument of an op, at a position or under a keyword.
struct OpArgument {
  Operand operand;
  int position = -1;
  PyObject* keyword = nullptr;
};

/// The instruction is about to call the op, which may take these as run-time scalars. Those that it
/// does not take are pinned.
void lend_to_op(Reader& reader, const std::string& op, std::span<const OpArgument> arguments);

/// Whether an op that is given this would call a `__torch_function__`.
bool is_diverted_by(PyObject* argument);
/// The instruction is about to call an op that does. The values follow their objects there.
void pass_to_handler(Reader& reader, std::span<const OpArgument> arguments);

}  // namespace stoker::python
