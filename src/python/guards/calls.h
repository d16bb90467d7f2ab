#pragma once

// Note [Calls that no instruction makes]
// A Python function is traced whoever calls it. A native one is seen only where an instruction
// calls it, but the interpreter and other native code call them too. Each such way is covered:
//  - A callback that is on the operand stack, as in `map(float, xs)`, is replaced by a *relay*: a
//    Python function that calls it, so that its calls are instructions after all.
//  - Where the arguments are known, as for `__getattr__ = dict.get`, the call is noted as if an
//    instruction made it.
//  - Otherwise, as for a hook that is already registered, it is noted as an *open* call, with the
//    arguments that are known. That is refused unless its rule needs no others.

#include <span>

#include "python/guards/reader.h"

namespace stoker::python {

/// The positional arguments and then the others. For a method, the object comes first.
using Operands = std::span<PyObject* const>;

/// Whether calling it runs only the Python code that makes a tuple of its arguments.
bool is_named_tuple(PyObject* callable);

/// Native code takes the items of `iterable` one by one, and only keeps them.
Continuation note_iteration(Reader& reader, PyObject* iterable);

/// Notes what the native part of a call is about to read and write, or refuses the recording.
Continuation note_call(Reader& reader, PyObject* callable, Operands arguments,
                       bool is_open = false);
/// As `note_call`, for `attribute` as a class holds it, bound to an instance of that class.
Continuation note_method_call(Reader& reader, PyObject* attribute, PyObject* self,
                              Operands arguments, bool is_open = false);
/// Native code may call `callback`, with any arguments, if it can be called.
void note_callback(Reader& reader, PyObject* callback);

/// The slots of the operand stack that a call takes.
struct CallSite {
  Slot& callable;
  std::span<Slot> arguments;
  /// A tuple that names the last of the arguments, or null.
  PyObject* keywords = nullptr;
};

/// As `note_call`, but may put something else in the place of the callable or of a callback.
Continuation note_or_divert_call(Reader& reader, const CallSite& site);
/// Replaces the callback in a slot of a frame with a relay, if it needs one.
void relay(Slot& slot);

/// `result` is the slot of the operand stack that holds what the instruction gave.
void note_result(Reader& reader, const Continuation& continuation, Slot& result);
/// For a call whose result stays in native code.
void note_unseen_result(Reader& reader, const Continuation& continuation);

}  // namespace stoker::python
