#include "cpu/specialize/pattern.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "ir/hash.h"
#include "ir/recomputation.h"
#include "loops/storage.h"

namespace stoker::cpu {
namespace {

using ir::Op;
using ir::Value;
using PatternKind = Pattern::Kind;

/// The owner of a view, if that has its elements in the order in which `seen` reads them.
std::optional<Value> owner_in_order(const ir::Graph& graph, Value view, const ir::Type& seen) {
  const auto [owner, offset] = loops::resolve_view(graph, view);
  const ir::Type& type = graph.type(owner);
  return owner != view && offset == 0 && type.dtype == seen.dtype && seen.is_contiguous() &&
                 type.is_contiguous() && type.numel() == seen.numel()
             ? std::optional(unreshaped(graph, owner))
             : std::nullopt;
}

class Matcher {
 public:
  Matcher(const ir::Graph& graph, const Originals& originals, ir::Size columns)
      : graph_(graph), originals_(originals), columns_(columns) {}

  /// Leaves the captures as they were if it fails.
  bool matches(const Pattern& pattern, Value value) {
    const Captures before = captures_;
    const bool found = matches_node(pattern, unreshaped(graph_, value));
    captures_ = found ? captures_ : before;
    return found;
  }

  const Captures& captures() const { return captures_; }

 private:
  bool matches_node(const Pattern& pattern, Value value) {
    const ir::Node& node = graph_[value];
    switch (pattern.kind) {
      case PatternKind::Any:
        return true;
      case PatternKind::Capture:
        if (const std::optional<Value> known = captures_.at(pattern.slot)) {
          return originals_(*known) == originals_(value);
        }
        captures_.at(pattern.slot) = value;
        return matches(pattern.parts[0], value);
      case PatternKind::Constant:
        return real_constant(graph_, value) == pattern.number;
      case PatternKind::Op:
        return node.op == pattern.op &&
               (all_match(pattern.parts, node.operands) ||
                (ir::info(node.op).commutative && node.operands.size() == 2 &&
                 all_match(pattern.parts, {node.operands[1], node.operands[0]})));
      case PatternKind::RowReduction:
        return node.op == Op::Reduce &&
               node.get<ir::Reduction>() ==
                   ir::Reduction{pattern.combine, {node.type.rank() - 1}} &&
               graph_.type(node.operands[0]).sizes.back() == columns_ &&
               matches(pattern.parts[0], node.operands[0]);
      case PatternKind::PerRow:
        return matches_per_row(pattern.parts[0], value);
      case PatternKind::Either:
        break;
    }
    return matches(pattern.parts[0], value) || matches(pattern.parts[1], value);
  }

  bool all_match(const std::vector<Pattern>& patterns, c10::ArrayRef<Value> values) {
    const Captures before = captures_;
    const bool found = std::ranges::equal(
        patterns, values, [&](const Pattern& pattern, Value x) { return matches(pattern, x); });
    captures_ = found ? captures_ : before;
    return found;
  }

  bool matches_per_row(const Pattern& pattern, Value value) {
    ir::Type rows = graph_.type(value);
    if (rows.rank() == 0 || rows.sizes.back() != columns_ || rows.strides.back() != 0) {
      return false;
    }
    rows.sizes.back() = 1;
    const std::optional<Value> owner = owner_in_order(graph_, value, rows);
    return owner && matches(pattern, *owner);
  }

  const ir::Graph& graph_;
  const Originals& originals_;
  ir::Size columns_;
  Captures captures_;
};

Pattern row_reduction(ir::Combine combine, Pattern x) {
  return {.kind = PatternKind::RowReduction, .parts = {std::move(x)}, .combine = combine};
}

}  // namespace

Pattern capture(int slot, Pattern pattern) {
  return {.kind = PatternKind::Capture, .parts = {std::move(pattern)}, .slot = slot};
}
Pattern constant(double number) { return {.kind = PatternKind::Constant, .number = number}; }
Pattern apply(Op op, std::vector<Pattern> operands) {
  return {.kind = PatternKind::Op, .parts = std::move(operands), .op = op};
}
Pattern row_max(Pattern x) { return row_reduction(ir::Combine::Max, std::move(x)); }
Pattern row_sum(Pattern x) { return row_reduction(ir::Combine::Add, std::move(x)); }
Pattern per_row(Pattern x) { return {.kind = PatternKind::PerRow, .parts = {std::move(x)}}; }
Pattern either(Pattern first, Pattern second) {
  return {.kind = PatternKind::Either, .parts = {std::move(first), std::move(second)}};
}

Originals::Originals(const ir::Graph& graph) {
  const auto is_recomputed = [](const ir::Node& node) {
    return ir::is_recomputation(node.origin.get());
  };
  if (std::ranges::none_of(graph.nodes(), is_recomputed)) {
    return;
  }
  const auto hash = [](const ir::Node& node) { return ir::hash(node); };
  std::unordered_map<ir::Node, Value, decltype(hash), decltype(&ir::equivalent)> firsts(
      graph.size(), hash, ir::equivalent);
  for (ir::Node node : graph.nodes()) {
    const auto value = static_cast<Value>(originals_.size());
    std::ranges::transform(node.operands, node.operands.begin(), std::cref(*this));
    // Two such calls may give different results.
    const bool is_unique = node.op == Op::Call && node.call().effect == ir::Effect::Ordered;
    originals_.push_back(is_unique ? value : firsts.try_emplace(node, value).first->second);
  }
}

std::optional<Captures> match(const ir::Graph& graph, const Originals& originals,
                              const Pattern& pattern, Value value, ir::Size columns) {
  Matcher matcher(graph, originals, columns);
  return matcher.matches(pattern, value) ? std::optional(matcher.captures()) : std::nullopt;
}

Value unreshaped(const ir::Graph& graph, Value value) {
  while (graph[value].op == Op::Convert &&
         graph.type(graph[value].operands[0]).dtype == graph.type(value).dtype) {
    value = graph[value].operands[0];
  }
  return owner_in_order(graph, value, graph.type(value)).value_or(value);
}

std::optional<Value> untransposed(const ir::Graph& graph, Value value) {
  ir::Type seen = graph.type(value);
  std::swap(seen.sizes.end()[-2], seen.sizes.back());
  std::swap(seen.strides.end()[-2], seen.strides.back());
  return owner_in_order(graph, value, seen);
}

std::optional<double> real_constant(const ir::Graph& graph, Value value) {
  const ir::Node& node = graph[value];
  return node.op == Op::Constant && ir::is_float(node.type.dtype)
             ? std::optional(node.get<ir::Number>().real)
             : std::nullopt;
}

}  // namespace stoker::cpu
