#pragma once

// What fusion asks of symbolic sizes. No answer reads a hint or leaves a guard, so the steps of a
// graph hold for all sizes, and its kernels are the same whichever were recorded. See Note [Sizes].

#include "ir/polynomial.h"

namespace stoker::loops {

/// For choices of speed: a constant as it is, and any other size as if its symbols were fairly
/// large. That is never so small as to pass for 0, 1 or a short axis.
int64_t estimate(ir::Size size);
ir::Dims estimates(const ir::Sizes& sizes);

struct Division {
  ir::Size quotient;
  ir::Size remainder;
};
/// Of a size that is not negative by a positive one. Neither part is negative. Where no quotient is
/// evident it is 0, so whoever needs a remainder below `b` must check for that.
Division divide(ir::Size a, ir::Size b);

}  // namespace stoker::loops
