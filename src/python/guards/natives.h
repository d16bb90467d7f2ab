#pragma once

// Note [Native code]
// Tracing cannot see into native code, so a call of it keeps a function from being replayed unless
// a table in natives/ lists it by name, with a rule that notes all that it reads and writes. Before
// a name is added, its source is read for four things: what it reads that is not among its
// arguments, what it changes, which arguments it calls, and whether it touches a tensor's memory
// without the dispatcher.
//
// Native objects are covered by the same tables. A fresh one can only have come from a listed
// function, and the type of a lasting one must be listed as having no state that goes unguarded.

#include <optional>
#include <string>
#include <string_view>

#include "python/cpython/objects.h"

namespace stoker::python {

struct RefusalText {
  /// Follows the name of the thing and a comma, such as "which reads the clock".
  std::string_view cause;
  std::string_view remedy;
};

/// A native callable.
struct Native {
  /// With its module and its class, such as "builtins.list.append".
  std::string name;
  /// The object that a method is bound to, or null.
  PyObject* self = nullptr;
  /// Whether it is a method that takes that object as its first argument.
  bool is_unbound = false;

  /// For a class, this is its nearest native base.
  static Native of(PyObject* callable);
};

/// The name of a native class, with its module.
std::string full_name(PyTypeObject* type);

/// What to tell the user about a function that is not listed.
RefusalText refusal_text_for_call(std::string_view name);
/// Nothing if a lasting object of this type has no state, or none that goes unguarded.
std::optional<RefusalText> refusal_text_for_state(PyTypeObject* type);

}  // namespace stoker::python
