#pragma once

#include <stoker/ir/graph.h>

#include <optional>

namespace stoker::cpu {

/// A weight that is both an embedding and a projection has the gradient `product + scatter(0,
/// rows)`. This makes it `scatter(product, rows)`, which needs no second table. Empty if there is
/// none.
std::optional<ir::Graph> scatter_into_products(const ir::Graph& graph);

}  // namespace stoker::cpu
