#pragma once

#include <stoker/ir/builder.h>

namespace stoker::ir {

/// What `random %seed` stands for in a file of format version 1: `count` multiples of 2^-24 in
/// [0, 1), each a hash of the seed, an i64[], and of its own position.
Value hashed_uniform(Builder& builder, Value seed, int64_t count);

}  // namespace stoker::ir
