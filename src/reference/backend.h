#pragma once

#include <stoker/backend.h>

namespace stoker::reference {

/// The backend that compiles nothing. See runtime/interpreter.h.
std::unique_ptr<Backend> make_backend();

}  // namespace stoker::reference
