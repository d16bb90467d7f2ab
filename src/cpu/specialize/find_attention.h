#pragma once

#include "cpu/specialize/fusion.h"

namespace stoker::cpu {

/// Attention that is spelled out, by PyTorch where it has dropout or by the user, and its backward:
/// a product, an optional scale, an optional mask, a softmax, optional dropout, and a product.
std::vector<Fusion> find_attention(const ir::Graph& graph);

}  // namespace stoker::cpu
