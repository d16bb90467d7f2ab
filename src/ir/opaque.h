#pragma once

#include <stoker/ir/call.h>

namespace stoker::ir {

// NOLINTNEXTLINE(misc-no-recursion): as deep as lists are nested
inline bool has_opaque(const Argument::List& arguments) {
  for (const Argument& argument : arguments) {
    const auto* list = std::get_if<Argument::List>(&argument.value);
    if (list != nullptr ? has_opaque(*list)
                        : std::holds_alternative<Argument::Opaque>(argument.value)) {
      return true;
    }
  }
  return false;
}

}  // namespace stoker::ir
