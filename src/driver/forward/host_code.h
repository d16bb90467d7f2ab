#pragma once

#include "driver/forward/compiled_backward.h"

namespace stoker::driver {

/// Null unless the node is the only one of a replayed forward.
const CompiledBackward* as_compiled(Node& node);

/// Why the node has to run as host code, such as "has hooks". Null if a program can stand for it.
const char* why_host_code(Node& node);

}  // namespace stoker::driver
