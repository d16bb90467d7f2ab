// A step is a sequence of phases: the even ones are the user's own code, and the odd ones are
// backward passes. Each backward pass gets a cut of its own, for which all that precedes it is the
// forward. That includes earlier backward passes, as a double backward needs.
//
// What a compiled forward saves is all that it holds. Here it is the peak that counts, and a
// backward pass that began by recomputing the whole forward would not lower that. So the cut is
// given checkpoints to start from.

#include "passes/partition/rematerialize.h"

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/recomputation.h"
#include "ir/rewriter.h"
#include "passes/partition/checkpoints.h"
#include "passes/partition/choice.h"
#include "passes/partition/costs.h"
#include "passes/partition/on_demand.h"
#include "passes/simplify.h"

namespace stoker::passes {
namespace {

using ir::Op;
using ir::Value;

constexpr bool is_backward_phase(int phase) { return phase % 2 == 1; }

/// By node of `optimized`, ascending. A pass may give a node the origin of an earlier one.
std::vector<int> phases_of(const ir::Graph& captured, const ir::Graph& optimized) {
  std::unordered_map<const ir::Origin*, int> by_origin;
  int phase = 0;
  for (const ir::Node& node : captured.nodes()) {
    if (node.origin && !by_origin.contains(node.origin.get())) {
      phase += node.origin->autograd_node.empty() == is_backward_phase(phase) ? 1 : 0;
      by_origin[node.origin.get()] = phase;
    }
  }
  std::vector<int> phases;
  phase = 0;
  for (const ir::Node& node : optimized.nodes()) {
    phase = std::max(phase, node.operands.empty() ? 0 : by_origin[node.origin.get()]);
    phases.push_back(phase);
  }
  return phases;
}

bool accumulates_gradient(const ir::Node& node) {
  return node.origin && node.origin->autograd_node.ends_with("AccumulateGrad");
}

/// The values that are no activations: the step's inputs and results, and what the user's code
/// carries from one phase to another, such as gradients, new weights and a recurrent state.
std::vector<bool> lasting_values(const ir::Graph& graph, const std::vector<int>& phases) {
  std::vector<bool> lasts(graph.size());
  for (const auto values : {graph.inputs(), graph.outputs()}) {
    for (const Value value : values) {
      lasts[owner_of(graph, value)] = true;
    }
  }
  for (const ir::Write& write : graph.writes()) {
    lasts[owner_of(graph, write.value)] = true;
  }
  for (Value value = 0; value < graph.size(); ++value) {
    if (is_backward_phase(phases[value]) && !accumulates_gradient(graph[value])) {
      continue;
    }
    for (const Value operand : graph[value].operands) {
      const Value owner = owner_of(graph, operand);
      lasts[owner] = lasts[owner] || phases[owner] != phases[value];
    }
  }
  return lasts;
}

/// The products that nothing reads but an addition, which a backend makes part of the product.
/// Saving one ahead of its bias would undo that, and take as much memory.
std::vector<bool> fused_products(const ir::Graph& graph, const std::vector<int>& phases) {
  std::vector<int> readers(graph.size());
  std::vector<bool> fused(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    const ir::Node& node = graph[value];
    if (node.op == Op::View) {
      continue;
    }
    for (const Value operand : node.operands) {
      const Value owner = owner_of(graph, operand);
      fused[owner] = ++readers[owner] == 1 && graph[owner].op == Op::MatMul && node.op == Op::Add &&
                     !is_backward_phase(phases[value]) &&
                     node.type.numel() == graph.type(owner).numel();
    }
  }
  return fused;
}

class Rematerializer {
 public:
  Rematerializer(const ir::Graph& graph, std::vector<int> phases, double memory_budget)
      : graph_(graph),
        phases_(std::move(phases)),
        fused_(fused_products(graph, phases_)),
        rewriter_(graph) {
    // Last first: what a later pass saves costs an earlier one nothing.
    std::vector<bool> kept = lasting_values(graph_, phases_);
    for (int phase = phases_.back(); phase > 0; --phase) {
      if (is_backward_phase(phase) && std::ranges::binary_search(phases_, phase)) {
        const std::vector<bool>& saved = saved_[phase] = choose(phase, kept, memory_budget);
        for (Value value = 0; value < graph_.size(); ++value) {
          if (saved[value]) {
            kept[owner_of(graph_, value)] = true;
          }
        }
      }
    }
  }

  ir::Graph run() && {
    for (Value value = 0; value < graph_.size(); ++value) {
      if (value > 0 && phases_[value] != phases_[value - 1]) {
        recomputed_.clear();
      }
      if (is_backward_phase(phases_[value])) {
        recompute_operands(value);
      }
      rewriter_.replace(value, add(graph_[value]));
    }
    return remove_dead_code(std::move(rewriter_).finish());
  }

 private:
  std::vector<bool> choose(int phase, const std::vector<bool>& kept, double memory_budget) const {
    std::vector<Role> roles(graph_.size());
    for (Value value = 0; value < graph_.size() && phases_[value] <= phase; ++value) {
      roles[value] = phases_[value] < phase
                         ? Role{.in_forward = true, .kept = kept[value], .fused = fused_[value]}
                         : Role{.backward_only = true, .backward_root = true};
    }
    claim_shared_work(roles);
    for (const Value checkpoint : choose_checkpoints(graph_, roles)) {
      roles[checkpoint].kept = true;
    }
    return choose_saved(graph_, roles, memory_budget);
  }

  /// Two passes through a retained graph have work in common, such as the derivative of an
  /// activation, which the simplifier has left to the first. This gives the second its own again.
  void claim_shared_work(std::vector<Role>& roles) const {
    std::vector<bool> is_derived(graph_.size());
    for (Value value = 0; value < graph_.size() && roles[value].in_forward; ++value) {
      is_derived[value] = is_backward_phase(phases_[value]) && is_fusible(graph_[value]) &&
                          !roles[value].kept &&
                          std::ranges::all_of(graph_[value].operands, [&](Value x) {
                            return is_derived[x] || !is_backward_phase(phases_[x]);
                          });
    }
    std::vector<bool> needed(graph_.size());
    for (Value value = graph_.size(); value-- > 0;) {
      Role& role = roles[value];
      if (role.kept || !(needed[value] || role.backward_root)) {
        continue;
      }
      role.backward_only = role.backward_only || is_derived[value];
      for (const Value operand : graph_[value].operands) {
        needed[operand] = true;
        is_derived[operand] = is_derived[operand] && role.backward_only;
      }
    }
  }

  void recompute_operands(Value reader) {
    const std::vector<bool>& saved = saved_.at(phases_[reader]);
    const auto is_available = [&](Value x) {
      const bool is_source = graph_[x].operands.empty() && is_fusible(graph_[x]);
      return phases_[x] == phases_[reader] || saved[x] || is_source || recomputed_.contains(x);
    };
    for (const Value operand : graph_[reader].operands) {
      if (!is_available(operand)) {
        compute_on_demand(graph_, operand, is_available,
                          [&](Value x) { recomputed_[x] = add(copy_of(x)); });
      }
    }
  }

  /// See Note [Recomputed nodes].
  ir::Node copy_of(Value original) {
    ir::Node node = graph_[original];
    ir::OriginRef& marked = marked_origins_[node.origin.get()];
    if (!marked) {
      ir::Origin origin = node.origin ? *node.origin : ir::Origin{};
      origin.autograd_node = ir::kRecomputation;
      marked = std::make_shared<const ir::Origin>(std::move(origin));
    }
    node.origin = marked;
    // The original has passed on the same operands, so the copy cannot fail.
    if (node.op == Op::Call && node.call().effect != ir::Effect::None) {
      auto spec = std::make_shared<ir::CallSpec>(node.call());
      spec->effect = ir::Effect::None;
      node.attribute = ir::CallRef(std::move(spec));
    }
    return node;
  }

  /// Adds a node of the old graph, reading what this phase has recomputed in place of originals.
  Value add(ir::Node node) {
    for (Value& operand : node.operands) {
      const auto again = recomputed_.find(operand);
      operand = again != recomputed_.end() ? again->second : rewriter_(operand);
    }
    return rewriter_.builder().add(std::move(node));
  }

  const ir::Graph& graph_;
  std::vector<int> phases_;
  std::vector<bool> fused_;
  /// By phase, and then by value.
  std::unordered_map<int, std::vector<bool>> saved_;
  ir::Rewriter rewriter_;
  std::unordered_map<Value, Value> recomputed_;
  std::unordered_map<const ir::Origin*, ir::OriginRef> marked_origins_;
};

}  // namespace

ir::Graph rematerialize(const ir::Graph& captured, ir::Graph optimized, double memory_budget) {
  if (memory_budget >= 1) {
    return optimized;
  }
  std::vector<int> phases = phases_of(captured, optimized);
  if (std::ranges::none_of(phases, is_backward_phase)) {
    return optimized;
  }
  return Rematerializer(optimized, std::move(phases), memory_budget).run();
}

}  // namespace stoker::passes
