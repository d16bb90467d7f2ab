#pragma once

// Questions about the arguments of a call.

#include <stoker/ir/call.h>

namespace stoker::ir {

/// Whether `holds` for an argument, or for an item of a list at any depth.
template <class Predicate>
// NOLINTNEXTLINE(misc-no-recursion): as deep as lists are nested
bool any_leaf(const Argument::List& arguments, const Predicate& holds) {
  for (const Argument& argument : arguments) {
    const auto* list = std::get_if<Argument::List>(&argument.value);
    if (list != nullptr ? any_leaf(*list, holds) : holds(argument)) {
      return true;
    }
  }
  return false;
}

inline bool has_opaque(const Argument::List& arguments) {
  return any_leaf(arguments, [](const Argument& argument) {
    return std::holds_alternative<Argument::Opaque>(argument.value);
  });
}

inline bool is_runtime_scalar(const Argument& argument) {
  const auto* operand = std::get_if<Argument::Operand>(&argument.value);
  return operand != nullptr && operand->is_number;
}

}  // namespace stoker::ir
