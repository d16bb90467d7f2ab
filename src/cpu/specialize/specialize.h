#pragma once

#include <stoker/ir/graph.h>

#include <memory>
#include <vector>

#include "jit/target.h"

namespace stoker::cpu {

struct Specialized {
  /// For this backend alone.
  std::shared_ptr<const ir::Graph> graph;
  /// The products of forward convolutions, ascending. See Note [Short sums].
  std::vector<ir::Value> short_sums;
};

/// Turns what this backend runs faster in one piece into native calls, the ATen calls that it runs
/// faster into those and primitives, and the products that ATen runs faster into calls. The graph
/// is `graph` itself if nothing changes.
Specialized specialize(std::shared_ptr<const ir::Graph> graph, const jit::Target& target);

}  // namespace stoker::cpu
