#include "cpu/specialize/fusion.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "cpu/specialize/pattern.h"
#include "ir/layout.h"
#include "loops/storage.h"
#include "passes/simplify.h"

namespace stoker::cpu {
namespace {

using ir::Op;
using ir::Value;

using FusionsByResult = std::unordered_map<Value, const Fusion*>;

FusionsByResult by_result(const std::vector<Fusion>& fusions) {
  FusionsByResult found;
  for (const Fusion& fusion : fusions) {
    for (const Value result : fusion.results) {
      found[result] = &fusion;
    }
  }
  return found;
}

bool is_plain_copy(const ir::Graph& graph, Value value) {
  return graph[value].op == Op::Convert &&
         graph.type(graph[value].operands[0]).dtype == graph.type(value).dtype;
}

/// The nodes that must move ahead of the first result. Empty if one cannot, as when the slope of a
/// loss depends on the loss.
std::optional<std::set<Value>> late_operands(const ir::Graph& graph, const Fusion& fusion) {
  // It keeps the search linear.
  constexpr size_t kMostMoved = 256;
  const Value first = std::ranges::min(fusion.results);
  std::set<Value> late;
  for (std::vector<Value> open = fusion.operands; !open.empty();) {
    const Value value = open.back();
    open.pop_back();
    if (value < first || !late.insert(value).second) {
      continue;
    }
    const ir::Node& node = graph[value];
    if (node.op == Op::Call || node.op == Op::Input || late.size() > kMostMoved ||
        std::ranges::count(fusion.results, value) > 0) {
      return std::nullopt;
    }
    open.insert(open.end(), node.operands.begin(), node.operands.end());
  }
  return late;
}

/// The values that are needed once all of `fusions` are made.
std::vector<bool> live_after(const ir::Graph& graph, const std::vector<Fusion>& fusions) {
  const FusionsByResult fused = by_result(fusions);
  std::vector<Value> open(graph.outputs().begin(), graph.outputs().end());
  for (const ir::Write& write : graph.writes()) {
    open.push_back(write.value);
  }
  for (Value value = 0; value < graph.size(); ++value) {
    if (ir::has_effect(graph[value])) {
      open.push_back(value);
    }
  }
  std::vector<bool> live(graph.size());
  while (!open.empty()) {
    const Value value = open.back();
    open.pop_back();
    if (!live[value]) {
      live[value] = true;
      const auto fusion = fused.find(value);
      const c10::ArrayRef<Value> operands = fusion != fused.end()
                                                ? c10::ArrayRef<Value>(fusion->second->operands)
                                                : c10::ArrayRef<Value>(graph[value].operands);
      open.insert(open.end(), operands.begin(), operands.end());
    }
  }
  return live;
}

class Fuser {
 public:
  Fuser(const ir::Graph& graph, const std::vector<Fusion>& fusions)
      : graph_(graph), fusions_(by_result(fusions)) {}

  void visit(ir::Rewriter& r, Value old) {
    if (const auto fusion = fusions_.find(old); fusion != fusions_.end() && !known_.contains(old)) {
      emit(r, *fusion->second);
    } else if (const std::optional<Scaled> follows = follow(r.builder(), old)) {
      known_[old] = *follows;
    }
    if (const auto found = known_.find(old); found != known_.end()) {
      r.replace(old, materialize(r.builder(), found->second, graph_.type(old)));
    }
  }

 private:
  void emit(ir::Rewriter& r, const Fusion& fusion) {
    for (const Value value : late_operands(graph_, fusion).value_or(std::set<Value>())) {
      if (!r.is_done(value)) {
        r.copy(value);
      }
    }
    const std::vector<Scaled> results = fusion.emit(r);
    for (size_t i = 0; i < results.size(); ++i) {
      known_[fusion.results[i]] = results[i];
    }
  }

  /// What `old` is, if it only rearranges or scales a result.
  std::optional<Scaled> follow(ir::Builder& b, Value old) const {
    const ir::Node& node = graph_[old];
    const auto multiple = as_multiple(graph_, old);
    if (!multiple && node.op != Op::View && !is_plain_copy(graph_, old)) {
      return std::nullopt;
    }
    const Value operand = multiple ? multiple->first : node.operands[0];
    const auto found = known_.find(operand);
    if (found == known_.end() || graph_.type(operand).dtype != node.type.dtype) {
      return std::nullopt;
    }
    const auto [value, factor] = found->second;
    const ir::Type now = b.type(value);
    const bool has_its_sizes = now.sizes == graph_.type(operand).sizes;
    if (node.op != Op::View) {
      return has_its_sizes
                 ? std::optional(Scaled{value, factor * (multiple ? multiple->second : 1)})
                 : std::nullopt;
    }
    if (!has_its_sizes && !graph_.type(operand).is_contiguous()) {
      return std::nullopt;
    }
    const auto window = ir::relocated(
        node.type.sizes, {node.get<ir::Window>().offset, node.type.strides},
        has_its_sizes ? graph_.type(operand) : ir::Type::contiguous(now.dtype, now.sizes), now,
        ir::Grounds::EvidentFacts);
    if (!window) {
      return std::nullopt;
    }
    return Scaled{b.view(value, {now.dtype, node.type.sizes, window->strides}, window->offset),
                  factor};
  }

  static Value materialize(ir::Builder& b, const Scaled& x, const ir::Type& type) {
    // Factors that cancel may miss 1 by the rounding of a double.
    const Value value = std::abs(x.factor - 1) < 0x1p-50
                            ? x.value
                            : b.pointwise(Op::Mul, {x.value, b.real(type.dtype, {}, x.factor)});
    return b.reshape(value, type.sizes);
  }

  const ir::Graph& graph_;
  FusionsByResult fusions_;
  std::unordered_map<Value, Scaled> known_;
};

}  // namespace

std::optional<ir::Graph> fuse(const ir::Graph& graph, std::vector<Fusion> fusions) {
  std::erase_if(fusions, [&](const Fusion& fusion) { return !late_operands(graph, fusion); });
  for (size_t dropped = 1; dropped > 0 && !fusions.empty();) {
    const std::vector<bool> live = live_after(graph, fusions);
    dropped = std::erase_if(fusions, [&](const Fusion& f) { return live[f.intermediate]; });
  }
  if (fusions.empty()) {
    return std::nullopt;
  }
  Fuser fuser(graph, fusions);
  return passes::remove_dead_code(
      ir::rewrite(graph, [&](ir::Rewriter& r, Value old) { fuser.visit(r, old); }));
}

Source Source::of(const ir::Graph& graph, Value value) {
  const auto [owner, offset] = loops::resolve_view(graph, value);
  Source source{owner, graph.type(value), offset};
  for (int64_t axis = 0; axis < source.type.rank(); ++axis) {
    source.type.strides[axis] *= source.type.sizes[axis] == 1 ? 0 : 1;
  }
  return source;
}

Source Source::transposed() const {
  Source other = *this;
  std::swap(other.type.sizes.end()[-2], other.type.sizes.back());
  std::swap(other.type.strides.end()[-2], other.type.strides.back());
  return other;
}

Source Source::earliest(const ir::Graph& graph) const {
  for (Source now = *this;;) {
    const ir::Node& node = graph[now.owner];
    const auto multiple = as_multiple(graph, now.owner);
    if (node.type.dtype != type.dtype || (!multiple && !is_plain_copy(graph, now.owner))) {
      return now;
    }
    const Source before = of(graph, multiple ? multiple->first : node.operands[0]);
    const auto window = ir::relocated(type.sizes, {now.offset, now.type.strides}, node.type,
                                      before.type, ir::Grounds::EvidentFacts);
    if (!window) {
      return now;
    }
    now = {before.owner,
           {type.dtype, type.sizes, window->strides},
           before.offset + window->offset,
           now.factor * (multiple ? multiple->second : 1)};
  }
}

Value Source::in(ir::Rewriter& rewriter) const {
  return rewriter.builder().view(rewriter.exact(owner), type, offset);
}

std::optional<std::pair<Value, double>> as_multiple(const ir::Graph& graph, Value value) {
  const ir::Node& node = graph[value];
  if (node.op != Op::Mul && node.op != Op::Div) {
    return std::nullopt;
  }
  const int side = node.op == Op::Mul && real_constant(graph, node.operands[0]) ? 0 : 1;
  const double number = real_constant(graph, node.operands[side]).value_or(0);
  // Far from overflow, in whatever order a few such factors are applied.
  if (!(std::abs(number) > 0x1p-20 && std::abs(number) < 0x1p20)) {
    return std::nullopt;
  }
  return std::pair(node.operands[1 - side], node.op == Op::Mul ? number : 1 / number);
}

}  // namespace stoker::cpu
