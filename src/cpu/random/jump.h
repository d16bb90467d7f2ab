#pragma once

// Note [Jumping ahead]
// Every bit of the twister's words obeys one linear recurrence, of degree 19,937. If x^n is c(x)
// modulo its polynomial, the word n places on is the xor of the words i places on, for each term
// x^i of c. So a thread reaches any place in the stream by making 20,000 words and adding them up,
// which takes as long as making 600,000 more.

#include "cpu/random/kernels.h"

namespace stoker::cpu::random {

/// Replaces the block at `words` by the one `blocks` further on. The first jump of each length
/// costs a millisecond more, and keeps 2.5 KB for good.
void jump(const Kernels& kernels, uint32_t* words, int64_t blocks);

}  // namespace stoker::cpu::random
