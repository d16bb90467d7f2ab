#include "loops/recompute.h"

#include <algorithm>
#include <set>

#include "loops/sizes.h"
#include "loops/step.h"

namespace stoker::loops {
namespace {

using ir::Op;
using ir::Value;

/// Writing a vector to memory and reading it back takes about as long as two transcendental
/// functions and the arithmetic around them.
constexpr int kBudget = 40;
/// Without this bound, the state of a recurrence would be computed again from many steps back.
constexpr size_t kMostStreams = 4;
/// Streams of this size come from main memory. With four of them, summing ResNet-50's residuals
/// again took 3% of its step.
constexpr int64_t kHugeBytes = int64_t{4} << 20;
constexpr size_t kMostHugeStreams = 2;
/// A product needs its operand in memory, so computing that again costs a pass of its own, and pays
/// only between a forward and a backward.
constexpr int32_t kFarForProducts = 5;

}  // namespace

struct Recomputation::Expense {
  int cost = 0;
  /// The stored values that are read, except the small ones.
  std::set<Value> streams;
};

Recomputation::Recomputation(const ir::Graph& graph, const Storage& storage)
    : times_(storage.times), least_distances_(graph.size()) {
  for (Value value = 0; value < graph.size(); ++value) {
    const int32_t far = storage.multiplied[value] ? kFarForProducts : kFar;
    if (!storage.stored[value] || storage.required[value] ||
        distance(value, storage.last_reader[value]) < far) {
      continue;
    }
    Expense expense{.cost = cost_of(graph[value].op)};
    const bool follows = std::ranges::all_of(graph[value].operands, [&](Value operand) {
      return is_available(graph, storage, resolve_view(graph, operand).owner, value, expense);
    });
    least_distances_[value] = follows ? far : 0;
  }
}

int32_t Recomputation::distance(Value value, Value reader) const {
  return times_[reader] - times_[value];
}

bool Recomputation::is_available(const ir::Graph& graph, const Storage& storage, Value value,
                                 Value target, Expense& expense) const {
  const ir::Node& node = graph[value];
  if (storage.stored[value] && !applies(value, storage.last_reader[target])) {
    if (4 * estimate(node.type.bytes()) <= estimate(graph.type(target).bytes())) {
      return true;
    }
    expense.streams.insert(value);
    const bool is_huge = estimate(graph.type(target).bytes()) > kHugeBytes;
    return expense.streams.size() <= (is_huge ? kMostHugeStreams : kMostStreams) &&
           (node.op == Op::Input ||
            distance(storage.last_reader[value], storage.last_reader[target]) < kFar);
  }
  expense.cost += node.operands.empty() ? 0 : cost_of(node.op);
  return expense.cost <= kBudget && std::ranges::all_of(node.operands, [&](Value operand) {
           return is_available(graph, storage, resolve_view(graph, operand).owner, target, expense);
         });
}

bool Recomputation::applies(Value value, Value reader) const {
  return !least_distances_.empty() && least_distances_[value] > 0 &&
         distance(value, reader) >= least_distances_[value];
}

bool gains_from_recomputation(const ir::Graph& graph, int64_t cache_bytes) {
  return std::ranges::any_of(graph.nodes(), [&](const ir::Node& node) {
    return ir::is_pointwise(node.op) && (!node.type.is_static() || node.type.bytes() > cache_bytes);
  });
}

}  // namespace stoker::loops
