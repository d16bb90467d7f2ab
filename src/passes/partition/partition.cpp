#include "passes/partition/partition.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ir/rewriter.h"
#include "ir/symbols.h"
#include "passes/partition/choice.h"
#include "passes/partition/costs.h"
#include "passes/partition/on_demand.h"
#include "support/check.h"

namespace stoker::passes {
namespace {

using ir::Op;
using ir::Value;
using Saved = Partition::Saved;

/// The graph with its inputs in front, and one more where the backward begins. Passes keep inputs,
/// and keep the order of what they do not move, so that one marks the boundary afterwards too.
ir::Graph with_boundary_input(const Joint& joint) {
  const ir::Graph& graph = joint.graph;
  ir::Rewriter rewriter(graph);
  for (const Value input : graph.inputs()) {
    rewriter.copy(input);
  }
  for (Value value = 0; value <= graph.size(); ++value) {
    if (value == joint.first_backward_node) {
      rewriter.builder().input(ir::Type::contiguous(ir::DType::Bool, {0}));
    }
    if (value < graph.size() && !rewriter.is_done(value)) {
      rewriter.copy(value);
    }
  }
  return std::move(rewriter).finish();
}

/// Extends `marked` to whatever the marked nodes depend on, but not through those in `given`.
void mark_operands(const ir::Graph& graph, std::vector<bool>& marked,
                   const std::vector<bool>& given = {}) {
  for (Value value = graph.size(); value-- > 0;) {
    if (marked[value] && (given.empty() || !given[value])) {
      for (const Value operand : graph[value].operands) {
        marked[operand] = true;
      }
    }
  }
}

/// The nodes that mention a symbol which gets its value from a call after `boundary`.
std::vector<bool> sized_after(const ir::Graph& graph, Value boundary) {
  std::vector<bool> marked(graph.size());
  std::vector<int> late;
  for (Value value = boundary; value < graph.size(); ++value) {
    if (graph[value].op == Op::Call) {
      std::ranges::copy(graph[value].call().defines, std::back_inserter(late));
    }
    marked[value] = !late.empty() &&
                    std::ranges::find_first_of(late, ir::symbols_in(graph[value])) != late.end();
  }
  return marked;
}

/// What one half of the joint graph must deliver.
struct Half {
  std::span<const Value> inputs;
  std::span<const Value> outputs;
  /// With the inputs numbered within this half.
  std::vector<ir::Write> writes;
  /// Outputs, written values and effects.
  std::vector<bool> roots;
};

class Splitter {
 public:
  /// `graph` is the joint one, optimised, with its boundary marked.
  Splitter(const Joint& joint, ir::Graph graph)
      : graph_(std::move(graph)),
        boundary_(graph_.inputs().back()),
        forward_(half({0, joint.forward_inputs}, {0, joint.forward_outputs}, {0, boundary_})),
        backward_(half({joint.forward_inputs, std::ssize(joint.graph.inputs())},
                       {joint.forward_outputs, std::ssize(graph_.outputs())},
                       {boundary_, graph_.size()})) {
    for (int64_t i = 0; i < joint.forward_outputs; ++i) {
      if (joint.output_is_kept[i]) {
        kept_.insert({forward_.outputs[i], {Saved::From::Output, i}});
      }
    }
    // An input that the forward overwrites no longer holds the value that the graph means by it.
    std::vector<bool> readable = joint.input_is_kept;
    for (const ir::Write& write : forward_.writes) {
      readable[write.input] = false;
    }
    for (int64_t i = 0; i < joint.forward_inputs; ++i) {
      if (readable[i]) {
        kept_[forward_.inputs[i]] = {Saved::From::Input, i};
      }
    }
  }

  Partition split(double memory_budget) const {
    const std::vector<Role> known = roles();
    const std::vector<bool> is_saved = choose_saved(graph_, known, memory_budget);
    Partition partition;
    std::vector<Value> saved;
    std::vector<Value> added_outputs;
    for (Value value = 0; value < graph_.size(); ++value) {
      if (!is_saved[value]) {
        continue;
      }
      saved.push_back(value);
      if (const auto found = kept_.find(value); found != kept_.end()) {
        partition.saved.push_back(found->second);
      } else {
        partition.saved.push_back(
            {Saved::From::Output, std::ssize(forward_.outputs) + std::ssize(added_outputs)});
        added_outputs.push_back(value);
      }
    }
    partition.forward = forward_graph(added_outputs);
    partition.backward = backward_graph(saved, is_saved, known);
    return partition;
  }

 private:
  /// The end is excluded.
  struct Range {
    int64_t begin;
    int64_t end;
  };

  Half half(Range inputs, Range outputs, Range nodes) const {
    Half part{.inputs = graph_.inputs().first(inputs.end).subspan(inputs.begin),
              .outputs = graph_.outputs().first(outputs.end).subspan(outputs.begin),
              .roots = std::vector<bool>(graph_.size())};
    for (const Value output : part.outputs) {
      part.roots[output] = true;
    }
    for (const auto [input, value] : graph_.writes()) {
      if (input >= inputs.begin && input < inputs.end) {
        part.writes.push_back({input - inputs.begin, value});
        part.roots[value] = true;
      }
    }
    for (auto value = static_cast<Value>(nodes.begin); value < nodes.end; ++value) {
      part.roots[value] = part.roots[value] || ir::has_effect(graph_[value]);
    }
    return part;
  }

  std::vector<Role> roles() const {
    std::vector<bool> in_forward = forward_.roots;
    mark_operands(graph_, in_forward);
    const std::vector<bool> is_sized_late = sized_after(graph_, boundary_);
    std::vector<Role> roles(graph_.size());
    for (const Value input : backward_.inputs) {
      roles[input].backward_only = true;
    }
    for (Value value = 0; value < graph_.size(); ++value) {
      const ir::Node& node = graph_[value];
      Role& role = roles[value];
      role.in_forward = in_forward[value];
      role.backward_root = backward_.roots[value];
      role.kept = kept_.contains(value);
      // Of the backward's own work, only what is cheap may move, as a comparison does to save a
      // mask. The rest stays, so that what the user chose to checkpoint is still recomputed.
      const bool stays =
          value > boundary_ && !role.in_forward && !is_fusible(node) && node.op != Op::Result;
      role.backward_only =
          role.backward_only || stays || is_sized_late[value] ||
          std::ranges::any_of(node.operands, [&](Value x) { return roles[x].backward_only; });
      STOKER_ASSERT(!(role.in_forward && role.backward_only),
                    "the forward needs an input of the backward");
    }
    return roles;
  }

  ir::Type saved_type(Value value) const {
    return ir::Type::dense_like(graph_.type(value).dtype, graph_.type(value));
  }

  static ir::Graph finish(ir::Rewriter& rewriter, const Half& part, int64_t first_input,
                          std::span<const Value> more_outputs = {}) {
    std::vector<Value> outputs;
    for (const Value output : part.outputs) {
      outputs.push_back(rewriter.exact(output));
    }
    outputs.insert(outputs.end(), more_outputs.begin(), more_outputs.end());
    std::vector<ir::Write> writes;
    for (const auto [input, value] : part.writes) {
      writes.push_back({first_input + input, rewriter(value)});
    }
    return std::move(rewriter.builder()).finish(std::move(outputs), std::move(writes));
  }

  ir::Graph forward_graph(std::vector<Value> saved) const {
    std::vector<bool> needed = forward_.roots;
    for (const auto values : {forward_.inputs, std::span<const Value>(saved)}) {
      for (const Value value : values) {
        needed[value] = true;
      }
    }
    mark_operands(graph_, needed);
    ir::Rewriter rewriter(graph_);
    for (Value value = 0; value < graph_.size(); ++value) {
      if (needed[value]) {
        rewriter.copy(value);
      }
    }
    for (Value& value : saved) {
      rewriter.builder().set_origin(graph_[value].origin);
      value = rewriter.builder().with_type(rewriter(value), saved_type(value));
    }
    return finish(rewriter, forward_, 0, saved);
  }

  ir::Graph backward_graph(const std::vector<Value>& saved, const std::vector<bool>& is_saved,
                           const std::vector<Role>& roles) const {
    ir::Rewriter rewriter(graph_);
    for (const Value value : saved) {
      rewriter.replace(value, rewriter.builder().input(saved_type(value)));
    }
    for (const Value input : backward_.inputs) {
      rewriter.copy(input);
    }
    std::vector<bool> needed = backward_.roots;
    mark_operands(graph_, needed, is_saved);
    const auto is_available = [&](Value x) { return !needed[x] || rewriter.is_done(x); };
    for (Value value = 0; value < graph_.size(); ++value) {
      if (needed[value] && (roles[value].backward_only || backward_.roots[value])) {
        compute_on_demand(graph_, value, is_available, [&](Value x) { rewriter.copy(x); });
      }
    }
    return finish(rewriter, backward_, std::ssize(saved));
  }

  ir::Graph graph_;
  Value boundary_;
  Half forward_;
  Half backward_;
  /// The values that the backward may read in the caller's own tensors.
  std::unordered_map<Value, Saved> kept_;
};

}  // namespace

Partition partition(const Joint& captured, double memory_budget,
                    c10::function_ref<ir::Graph(const ir::Graph&)> optimizer) {
  STOKER_ASSERT(std::ssize(captured.input_is_kept) == captured.forward_inputs &&
                std::ssize(captured.output_is_kept) == captured.forward_outputs &&
                captured.first_backward_node <= captured.graph.size());
  return Splitter(captured, optimizer(with_boundary_input(captured))).split(memory_budget);
}

}  // namespace stoker::passes
