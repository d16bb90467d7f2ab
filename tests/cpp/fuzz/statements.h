#pragma once

// Every statement that a program can hold, in families.
//
// A statement must be defined in plain libtorch after any others, though it may throw there. It
// keeps the shape of `value`, and keeps NaN and infinity out of the loss. It causes no error that
// depends on a tensor's contents, since a compiled step may report one later in the call.

#include <span>

#include "program.h"

namespace stoker::fuzz {

/// For branches on values. No statement computes it exactly, as many do 0.
inline constexpr double kThreshold = 0.0123;

using Kinds = std::span<const StatementKind>;

Kinds number_statements();
Kinds capture_statements();
Kinds batch_statements();
Kinds alias_statements();
Kinds mode_and_draw_statements();
Kinds read_statements();
Kinds raw_memory_statements();
Kinds autograd_statements();
Kinds update_statements();
Kinds throw_statements();

}  // namespace stoker::fuzz
