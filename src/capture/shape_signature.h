#pragma once

// Note [Shape signatures]
// Most ops only need some sizes to be equal, and give results that are made of the same sizes. A
// signature says which, much as the equation of an `einsum` does:
//
//   "mat1: m k, mat2: k n, self: ~ m n -> m n"
//
// It names arguments that are tensors, integers or lists of them, and then has each return.
//
//   n    one axis. Those with the same letter must be equal
//   S    any number of axes. An argument has at most one such letter that is new
//   L    the same, but as many as lie before the axis `dim`
//   S1   as many axes as S, each of size 1
//   2    an axis of that size
//   ~    first in an argument: it is broadcast to what follows
//   ?    in a return: a size that only the kernel knows, which becomes a new symbol
//
// An argument that is None is passed over. Alternatives are separated by `|`, and the first that
// fits counts. Arguments may be left out only for an op that has no lowering, and so checks them
// when it runs.

#include <string_view>

#include "capture/shape_rules.h"

namespace stoker::capture {

Shapes apply_signature(std::string_view signature, ShapeCall& call);

}  // namespace stoker::capture
