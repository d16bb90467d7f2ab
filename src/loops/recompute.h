#pragma once

// Rematerialisation: which stored values a distant step computes again. A backward pass reads what
// the forward pass made; where that follows from values that it reads anyway, such as the result of
// a GELU or a norm, or the gate on each edge of a graph, computing it again costs no more than
// fetching it, and frees its memory in between.

#include "loops/storage.h"

namespace stoker::loops {

class Recomputation {
 public:
  /// Computes nothing again.
  Recomputation() = default;
  Recomputation(const ir::Graph& graph, const Storage& storage);

  /// Whether the step of `reader` computes `value`, although that is stored.
  bool applies(ir::Value value, ir::Value reader) const;

 private:
  struct Expense;

  int32_t distance(ir::Value value, ir::Value reader) const;
  /// Whether `value` is still live at the last reader of `target`, or can be recomputed there
  /// within the budget. Adds the cost of that to `expense`.
  bool is_available(const ir::Graph& graph, const Storage& storage, ir::Value value,
                    ir::Value target, Expense& expense) const;

  /// As in `Storage`.
  std::vector<int32_t> times_;
  /// From how far off a reader computes the value again, or 0 if none does.
  std::vector<int32_t> least_distances_;
};

/// Whether the graph has values that may outgrow a core's cache, without which nothing is gained.
bool gains_from_recomputation(const ir::Graph& graph, int64_t cache_bytes);

}  // namespace stoker::loops
