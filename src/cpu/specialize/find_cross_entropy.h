#pragma once

#include "cpu/specialize/fusion.h"
#include "jit/target.h"

namespace stoker::cpu {

/// A product with an optional bias whose only use is a cross-entropy, and its backward, where the
/// logits are too large for the caches.
std::vector<Fusion> find_cross_entropy(const ir::Graph& graph, const jit::Target& target);

}  // namespace stoker::cpu
