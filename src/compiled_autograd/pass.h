#pragma once

#include "compiled_autograd/scope.h"

namespace stoker::compiled_autograd {

/// Runs one backward pass as a task of the real engine, with runs of nodes as programs and host
/// code between them, in the engine's order. The request makes no graph, and its first gradient is
/// defined. See Note [Taking over a backward pass].
variable_list run_compiled_pass(Scope& scope, BackwardRequest request);

}  // namespace stoker::compiled_autograd
