#include "passes/partition/checkpoints.h"

#include <algorithm>
#include <deque>
#include <numbers>
#include <numeric>

#include "ir/rules.h"
#include "passes/partition/costs.h"

namespace stoker::passes {
namespace {

using ir::Value;

/// The limits on a segment that are tried: from all activations, down to this share of them.
constexpr double kSmallestShare = 1.0 / 256;

/// A division of the nodes. Position i lies ahead of node i.
struct Division {
  /// Where each segment but the first begins, descending.
  std::vector<Value> boundaries;
  /// Those of the checkpoints and of one segment.
  double peak_bytes = 0;
};

class Divider {
 public:
  Divider(const ir::Graph& graph, const std::vector<Role>& roles)
      : graph_(graph),
        end_(std::ranges::find_if(roles, &Role::backward_root) - roles.begin()),
        activations_(end_),
        last_reader_(end_),
        crossing_(end_ + 1) {
    const std::vector<bool> saved = choose_saved(graph, roles, /*memory_budget=*/1);
    std::vector<bool> needed(graph.size());
    for (Value value = graph.size(); value-- > 0;) {
      if (roles[value].kept || !(needed[value] || roles[value].backward_root)) {
        continue;
      }
      for (const Value operand : graph[value].operands) {
        needed[operand] = true;
        if (!roles[value].backward_only && graph[value].op != ir::Op::View) {
          Value& reader = last_reader_[owner_of(graph, operand)];
          reader = std::max(reader, value);
        }
      }
      if (value < end_) {
        activations_[value] = saved[value] ? bytes_of(value) : 0;
      }
    }
    for (Value value = 0; value < end_; ++value) {
      if (last_reader_[value] > value && !roles[value].kept) {
        crossing_[value + 1] += bytes_of(value);
        crossing_[last_reader_[value] + 1] -= bytes_of(value);
      }
    }
    std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
  }

  std::vector<Value> checkpoints() const {
    const std::vector<Value> boundaries = best_division().boundaries;
    std::vector<Value> kept;
    auto next = boundaries.rbegin();
    for (Value value = 0; value < end_; ++value) {
      next = std::find_if(next, boundaries.rend(), [&](Value at) { return at > value; });
      const bool is_in_last = next == boundaries.rend();
      if (is_in_last ? activations_[value] > 0
                     : last_reader_[value] >= *next && bytes_of(value) > 0) {
        kept.push_back(value);
      }
    }
    return kept;
  }

 private:
  /// Sources are there anyway, or cost nothing to make again.
  double bytes_of(Value value) const {
    const ir::Node& node = graph_[value];
    return ir::has_value(node.op) && !node.operands.empty()
               ? estimate(node.type.numel() * byte_size(node.type.dtype))
               : 0;
  }

  Division best_division() const {
    const double total = std::accumulate(activations_.begin(), activations_.end(), 0.0);
    Division best{.peak_bytes = total};
    for (double limit = total; limit > kSmallestShare * total;) {
      limit /= std::numbers::sqrt2;
      if (Division division = divide(limit); division.peak_bytes < best.peak_bytes) {
        best = std::move(division);
      }
    }
    return best;
  }

  /// The fewest bytes of checkpoints with which no segment has more than `limit` bytes of
  /// activations: a shortest path, whose candidates for the previous boundary slide along.
  Division divide(double limit) const {
    std::vector<double> before(end_ + 1);
    std::vector<double> cost(end_ + 1);
    std::vector<Value> previous(end_ + 1);
    std::deque<Value> starts{0};
    for (Value at = 1; at <= end_; ++at) {
      // No boundary makes one large value smaller, such as a language model's logits, and it is no
      // reason for the other segments to be as large.
      before[at] = before[at - 1] + std::min(activations_[at - 1], limit / 2);
      while (starts.size() > 1 && before[at] - before[starts.front()] > limit) {
        starts.pop_front();
      }
      previous[at] = starts.front();
      cost[at] = cost[previous[at]] + crossing_[at];
      if (at < end_ && graph_[at].op != ir::Op::Result) {
        // Of two that cost the same, the earlier makes for fewer segments.
        while (!starts.empty() && cost[starts.back()] > cost[at]) {
          starts.pop_back();
        }
        starts.push_back(at);
      }
    }
    Division division{.peak_bytes = cost[end_] + limit};
    for (Value at = previous[end_]; at > 0; at = previous[at]) {
      division.boundaries.push_back(at);
    }
    return division;
  }

  const ir::Graph& graph_;
  /// Where the backward pass begins.
  Value end_;
  /// By value: its bytes if the default budget saves it, and the last node ahead of the backward
  /// pass that reads it and might be recomputed.
  std::vector<double> activations_;
  std::vector<Value> last_reader_;
  /// By position: the bytes that a boundary there would keep.
  std::vector<double> crossing_;
};

}  // namespace

std::vector<Value> choose_checkpoints(const ir::Graph& graph, const std::vector<Role>& roles) {
  return Divider(graph, roles).checkpoints();
}

}  // namespace stoker::passes
