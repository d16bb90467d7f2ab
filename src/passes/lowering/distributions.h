#pragma once

// ATen's distributions, bit for bit, as arithmetic on the generator's words. Each gives the
// elements of a dense tensor in the order of its memory, and declines what it does not cover.

#include "passes/lowering/generator.h"

namespace stoker::passes::lowering {

Expr bernoulli(Generator& generator, Size count, Number p);
/// `p` is a vector of probabilities.
Expr bernoulli(Generator& generator, Expr p);
Expr uniform(Generator& generator, DType dtype, Size count, double low, double high);
/// Only for a contiguous tensor: ATen fills any other by a different method. Gives f32 for half
/// floats.
Expr normal(Generator& generator, DType dtype, Size count, Number mean, Number deviation);

}  // namespace stoker::passes::lowering
