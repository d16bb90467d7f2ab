#pragma once

// Decides which values live in memory. The others are computed inside the loops that use them.

#include <stoker/ir/graph.h>

#include <unordered_map>
#include <vector>

namespace stoker::loops {

/// Where a value's elements are: a view resolved, or any other value as it is.
struct ResolvedView {
  ir::Value owner;
  /// In elements of the value.
  ir::Size offset;
};
ResolvedView resolve_view(const ir::Graph& graph, ir::Value value);

/// Whether a value lays out all of its owner's memory, once.
bool covers_owner(const ir::Graph& graph, ir::Value value);

/// Whether a loop can compute single elements of the op's result.
bool is_inlinable(ir::Op op);

/// An Add that is fused, as the addend, into the product that gives one of its operands.
struct ProductSum {
  ir::Value product;
  ir::Value addend;
  /// Along the product's dimensions, which the sum may see through a view.
  ir::Sizes addend_strides;
};

/// A distance, counted in products and calls, at which a value has left the cache.
constexpr int32_t kFar = 2;

struct Storage {
  /// By value. Views, constants and `Empty` are never stored.
  std::vector<bool> stored;
  /// Whether it must stay in memory. If not, it is stored only because several loops, or products
  /// and calls, use it, and may be rematerialised.
  std::vector<bool> required;
  /// Whether a product or a call reads it.
  std::vector<bool> multiplied;
  /// How many products and calls precede it. Loops take negligible time by comparison.
  std::vector<int32_t> times;
  /// The last stored value whose step uses it.
  std::vector<ir::Value> last_reader;
  std::unordered_map<ir::Value, ProductSum> product_sums;
};

/// A value is stored if something needs its memory, if a broadcast or a second loop would repeat
/// work that is not cheap, if the loop that uses it has grown too large, or if that lets a scatter
/// work in place. With `recomputes`, so
/// is an expensive value whose one loop runs much later, and `Recomputation` then weighs that
/// against its operands.
Storage choose_storage(const ir::Graph& graph, bool recomputes);

}  // namespace stoker::loops
