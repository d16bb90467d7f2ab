// Note [The cut]
// Each node that the backward could use is two vertices: its computation and its value. Whatever
// lies on the sink's side is present in the backward. Three kinds of edges can be cut:
//
//   source      -> computation   the time to compute the node again
//   computation -> value         the time to store the value, plus a price for each byte held
//   value       -> computation   of each user; unbounded, since a computation needs its operands
//
// So a minimum cut is the quickest plan at a given price of memory. A budget below 1 is met by
// searching for the lowest price at which the plan fits. One large value, such as a language
// model's logits, can make that plan save far less than the budget allows; the search is then
// repeated with that value ruled out.

#include "passes/partition/choice.h"

#include <algorithm>
#include <cmath>

#include "ir/rules.h"
#include "passes/partition/costs.h"
#include "passes/partition/min_cut.h"

namespace stoker::passes {
namespace {

using ir::Op;
using ir::Value;

constexpr double kUnbounded = FlowNetwork::kUnbounded;
/// The price of a saved byte: it is newly allocated memory that has left the cache by the time it
/// is read.
constexpr double kBasePrice = 2;
/// The prices that are searched: from one at which memory hardly counts, to one that recomputes a
/// product over a million terms.
constexpr double kLowestPrice = 0.1;
constexpr double kHighestPrice = 1e6;
/// Bisections of the logarithm of the price, which leave it within 2%.
constexpr int kSearchSteps = 10;
/// How often the search is made, at most, and the share of the budget that ends it sooner.
constexpr int kRounds = 4;
constexpr double kFullEnough = 0.85;
/// The first node's bytes are this much more expensive than the last's, since they are held for
/// longer. It also lets a budget fall between equal layers, which would otherwise all change at one
/// price.
constexpr double kLiveRangeSurcharge = 0.5;

/// How the users of a value, directly or through views, take it.
struct Uses {
  bool stored_for_forward = false;
  bool stored_for_backward = false;
  bool layout_is_seen = false;
};

std::vector<Uses> uses_in(const ir::Graph& graph, const std::vector<Role>& roles) {
  std::vector<Uses> uses(graph.size());
  for (const Value output : graph.outputs()) {
    uses[output].layout_is_seen = true;
  }
  for (Value value = 0; value < graph.size(); ++value) {
    const ir::Node& node = graph[value];
    const bool is_call = node.op == Op::Call || node.op == Op::Group || node.op == Op::Transfer;
    for (const Value operand : node.operands) {
      uses[operand].layout_is_seen |= is_call || node.op == Op::Update;
      if (is_call || node.op == Op::MatMul) {
        Uses& owner = uses[owner_of(graph, operand)];
        (roles[value].in_forward ? owner.stored_for_forward : owner.stored_for_backward) = true;
      }
    }
  }
  return uses;
}

/// A node that either side could compute, or that the backward could get from the forward.
struct Candidate {
  Value value;
  /// The backward reads it directly.
  bool is_wanted = false;
  bool is_cheap = false;
  /// It is in memory anyway, so how it was computed does not matter.
  bool is_given = false;
  double recomputing = 0;
  double storing = kUnbounded;
  double bytes = 0;
};

struct Plan {
  std::vector<bool> saved;
  double bytes = 0;
  double time = 0;
};

class Planner {
 public:
  Planner(const ir::Graph& graph, const std::vector<Role>& roles)
      : graph_(graph), index_(graph.size()) {
    const std::vector<Uses> uses = uses_in(graph, roles);
    std::vector<bool> needed(graph.size());
    std::vector<bool> wanted(graph.size());
    for (Value value = graph.size(); value-- > 0;) {
      const Role& role = roles[value];
      if (!needed[value] && !role.backward_root) {
        continue;
      }
      if (!role.backward_only) {
        index_[value] = candidates_.size();
        candidates_.push_back(appraise(value, role, uses[value]));
        candidates_.back().is_wanted = wanted[value] || role.backward_root;
        if (candidates_.back().is_given) {
          continue;
        }
      }
      for (const Value operand : graph[value].operands) {
        needed[operand] = true;
        wanted[operand] = wanted[operand] || role.backward_only;
      }
    }
  }

  /// See Note [The cut].
  Plan plan(double price, bool only_cheap) const {
    const auto computation = [&](Value value) { return 2 * index_[value]; };
    const auto result = [&](Value value) { return 2 * index_[value] + 1; };
    const auto source = static_cast<FlowNetwork::Vertex>(2 * candidates_.size());
    const FlowNetwork::Vertex sink = source + 1;
    FlowNetwork network(sink + 1);
    for (const Candidate& c : candidates_) {
      const double age = 1 - static_cast<double>(c.value) / graph_.size();
      network.connect(source, computation(c.value),
                      c.is_given || (only_cheap && !c.is_cheap) ? kUnbounded : c.recomputing);
      network.connect(computation(c.value), result(c.value),
                      c.storing + price * c.bytes * (1 + kLiveRangeSurcharge * age));
      if (!c.is_given) {
        for (const Value operand : graph_[c.value].operands) {
          network.connect(result(operand), computation(c.value), kUnbounded);
        }
      }
      if (c.is_wanted) {
        network.connect(result(c.value), sink, kUnbounded);
      }
    }
    const std::vector<bool> forward_side = std::move(network).cut(source, sink);

    // Users come first, so this finds just the values that the backward reaches.
    Plan plan{.saved = std::vector<bool>(graph_.size())};
    std::vector<bool> reached(graph_.size());
    for (const Candidate& c : candidates_) {
      if (!c.is_wanted && !reached[c.value]) {
        continue;
      }
      if (forward_side[computation(c.value)]) {
        plan.saved[c.value] = true;
        plan.bytes += c.bytes;
        plan.time += c.storing;
        continue;
      }
      plan.time += c.recomputing;
      for (const Value operand : graph_[c.value].operands) {
        reached[operand] = true;
      }
    }
    return plan;
  }

  /// Forbids saving the largest value that `larger` saves and `smaller` does not, if there is one.
  bool rule_out_largest(const Plan& larger, const Plan& smaller) {
    const auto gain = [&](const Candidate& c) {
      return larger.saved[c.value] && !smaller.saved[c.value] ? c.bytes : 0;
    };
    const auto largest = std::ranges::max_element(candidates_, {}, gain);
    if (largest == candidates_.end() || gain(*largest) == 0) {
      return false;
    }
    largest->storing = kUnbounded;
    return true;
  }

 private:
  /// A view is worth saving, as a copy, only if it is a small part of its owner.
  bool can_be_saved(const ir::Node& node, const Uses& uses) const {
    if (node.op == Op::View) {
      return !uses.layout_is_seen &&
             estimate(node.type.numel()) < estimate(graph_.type(node.operands[0]).numel());
    }
    return ir::has_value(node.op) && !(node.operands.empty() && is_fusible(node));
  }

  Candidate appraise(Value value, const Role& role, const Uses& uses) const {
    const ir::Node& node = graph_[value];
    const double bytes = estimate(node.type.numel() * byte_size(node.type.dtype));
    const bool computes = !node.operands.empty() && node.op != Op::View;
    Candidate c{.value = value, .is_cheap = is_fusible(node) || node.op == Op::Result};
    // What the forward has no use for is computed once, on whichever side.
    if (role.in_forward || node.op == Op::Input) {
      const bool stored_again = computes && (uses.stored_for_backward || !is_fusible(node));
      c.recomputing = recomputation_time(graph_, node) + (stored_again ? bytes : 0);
    }
    if (role.kept) {
      c.storing = 0;
      c.is_given = computes;
    } else if (!role.fused && can_be_saved(node, uses)) {
      const bool stored_anyway = computes && (uses.stored_for_forward || !is_fusible(node));
      c.storing = stored_anyway ? bytes : 2 * bytes;
      c.bytes = bytes;
    }
    return c;
  }

  const ir::Graph& graph_;
  /// In descending order of value.
  std::vector<Candidate> candidates_;
  std::vector<FlowNetwork::Vertex> index_;
};

/// The plans on either side of the lowest price at which no more than `target` bytes are saved.
struct Bracket {
  Plan too_large;
  Plan fitting;
};

Bracket search(const Planner& planner, double target, Bracket bracket) {
  double too_low = kLowestPrice;
  double enough = kHighestPrice;
  for (int step = 0; step < kSearchSteps; ++step) {
    const double price = std::sqrt(too_low * enough);
    Plan plan = planner.plan(price, /*only_cheap=*/false);
    const bool fits = plan.bytes <= target;
    (fits ? enough : too_low) = price;
    (fits ? bracket.fitting : bracket.too_large) = std::move(plan);
  }
  return bracket;
}

}  // namespace

std::vector<bool> choose_saved(const ir::Graph& graph, const std::vector<Role>& roles,
                               double memory_budget) {
  Planner planner(graph, roles);
  Plan quickest = planner.plan(kBasePrice, /*only_cheap=*/true);
  if (quickest.bytes <= memory_budget * quickest.bytes) {
    return std::move(quickest.saved);
  }
  Plan best = planner.plan(kHighestPrice, /*only_cheap=*/false);
  // If even the smallest plan is too large, look for the quickest one that is as small.
  const double target = std::max(memory_budget * quickest.bytes, best.bytes);
  for (int round = 0; round < kRounds; ++round) {
    const Bracket bracket = search(planner, target, {quickest, best});
    if (bracket.fitting.time < best.time) {
      best = bracket.fitting;
    }
    if (best.bytes >= kFullEnough * target ||
        !planner.rule_out_largest(bracket.too_large, bracket.fitting)) {
      break;
    }
  }
  return std::move(best.saved);
}

}  // namespace stoker::passes
