#pragma once

// Note [Recomputed nodes]
// A node that a backward pass computes again to save memory could run as early as its original,
// and would then save nothing. So its origin says what it is, and a backend that reorders work
// keeps it behind what precedes it in the graph. Results do not depend on that.

#include <stoker/ir/graph.h>

#include <string_view>

namespace stoker::ir {

/// The `autograd_node` of such an origin. The rest is the original's.
constexpr std::string_view kRecomputation = "Recomputation";

inline bool is_recomputation(const Origin* origin) {
  return origin != nullptr && origin->autograd_node == kRecomputation;
}

}  // namespace stoker::ir
