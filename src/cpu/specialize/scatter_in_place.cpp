#include "cpu/specialize/scatter_in_place.h"

#include <unordered_map>

#include "cpu/products/native_call.h"
#include "cpu/specialize/pattern.h"
#include "ir/rewriter.h"
#include "passes/simplify.h"

namespace stoker::cpu {
namespace {

using ir::Op;
using ir::Value;

/// Only such a value is free of any promise about the order of its sums.
bool is_from_product(const ir::Graph& graph, Value value) {
  while (graph[value].op == Op::Convert || graph[value].op == Op::View) {
    value = graph[value].operands[0];
  }
  const ir::Node& node = graph[value];
  return node.op == Op::MatMul ||
         (node.op == Op::Result && graph[node.operands[0]].op == Op::Call &&
          products::is_native(graph[node.operands[0]].call()));
}

}  // namespace

std::optional<ir::Graph> scatter_into_products(const ir::Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const ir::Node& node : graph.nodes()) {
    for (const Value operand : node.operands) {
      ++uses[operand];
    }
  }
  // For each such sum, which of its operands is the scatter.
  std::unordered_map<Value, int> sums;
  for (Value value = 0; value < graph.size(); ++value) {
    const ir::Node& sum = graph[value];
    for (int side = 0; sum.op == Op::Add && side < 2; ++side) {
      const ir::Node& scatter = graph[sum.operands[side]];
      if (scatter.op == Op::Scatter && scatter.get<ir::Along>().combine == ir::Combine::Add &&
          real_constant(graph, scatter.operands[0]) == 0.0 && uses[sum.operands[side]] == 1 &&
          is_from_product(graph, sum.operands[1 - side])) {
        sums[value] = side;
      }
    }
  }
  if (sums.empty()) {
    return std::nullopt;
  }
  return passes::remove_dead_code(ir::rewrite(graph, [&](ir::Rewriter& r, Value old) {
    if (const auto found = sums.find(old); found != sums.end()) {
      const auto& operands = graph[old].operands;
      const ir::Node& scatter = graph[operands[found->second]];
      r.builder().set_origin(scatter.origin);
      r.replace(old, r.builder().scatter(r(operands[1 - found->second]), r(scatter.operands[1]),
                                         r(scatter.operands[2]), scatter.get<ir::Along>().axis,
                                         ir::Combine::Add));
    }
  }));
}

}  // namespace stoker::cpu
