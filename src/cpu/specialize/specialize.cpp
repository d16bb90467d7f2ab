#include "cpu/specialize/specialize.h"

#include <algorithm>
#include <array>

#include "cpu/specialize/find_attention.h"
#include "cpu/specialize/find_cross_entropy.h"
#include "cpu/specialize/lower_attention.h"
#include "cpu/specialize/lower_convolution.h"
#include "cpu/specialize/scatter_in_place.h"
#include "ir/rewriter.h"
#include "loops/sizes.h"

namespace stoker::cpu {
namespace {

struct Rule {
  std::string_view name;
  /// Declines by returning no results.
  std::vector<ir::Value> (*lower)(ir::Builder&, const jit::Target&, const ir::CallSpec&,
                                  std::span<const ir::Value>);
};

constexpr std::array kRules{
    Rule{"aten::convolution", lower_convolution},
    Rule{"aten::convolution_backward", lower_convolution_backward},
    Rule{"aten::_scaled_dot_product_flash_attention_for_cpu", lower_attention},
    Rule{"aten::_scaled_dot_product_flash_attention_for_cpu_backward", lower_attention_backward},
};

const Rule* rule_for(const ir::Graph& graph, const ir::Node& node, const jit::Target& target) {
  if (node.op != ir::Op::Call || !node.call().overload.empty() || node.call().exact) {
    return nullptr;
  }
  const Rule* rule = std::ranges::find(kRules, node.call().name, &Rule::name);
  const auto suits = [&](const ir::Type& type) {
    return ir::is_float(type.dtype) && type.numel() != 0 &&
           !(target.has_bf16_tiles && type.dtype == ir::DType::BF16);
  };
  return rule != kRules.end() && std::ranges::all_of(node.call().results, suits) &&
                 std::ranges::all_of(node.operands,
                                     [&](ir::Value x) { return suits(graph.type(x)); })
             ? rule
             : nullptr;
}

/// Where the processor multiplies bfloat16 in a way that generated code does not, ATen's product is
/// several times faster, which pays for a call unless the product is small.
bool is_left_to_aten(const ir::Graph& graph, const ir::Node& node, const jit::Target& target) {
  constexpr int64_t kLeastMultiplyAdds = int64_t{1} << 18;
  if (!target.has_other_bf16_products() || node.op != ir::Op::MatMul || node.type.rank() > 3) {
    return false;
  }
  const ir::Type& a = graph.type(node.operands[0]);
  return a.dtype == ir::DType::BF16 && a.numel() != 0 &&
         loops::estimate(node.type.sizes.back()) >= kLeastMultiplyAdds / loops::estimate(a.numel());
}

ir::Value multiply_in_aten(ir::Builder& builder, const ir::Type& result,
                           std::span<const ir::Value> operands) {
  using Operand = ir::Argument::Operand;
  const ir::Value product = products::add_native_call(
      builder, result.rank() == 2 ? "aten::mm" : "aten::bmm", operands,
      {{Operand{0}}, {Operand{1}}}, {ir::Type::contiguous(ir::DType::BF16, result.sizes)})[0];
  return builder.convert(product, result.dtype);
}

}  // namespace

Specialized specialize(std::shared_ptr<const ir::Graph> graph, const jit::Target& target) {
  const auto adopt = [&](std::optional<ir::Graph> changed) {
    graph = changed ? std::make_shared<const ir::Graph>(*std::move(changed)) : graph;
  };
  adopt(fuse(*graph, find_attention(*graph)));
  adopt(fuse(*graph, find_cross_entropy(*graph, target)));
  adopt(scatter_into_products(*graph));
  const auto changes = [&](const ir::Node& node) {
    return rule_for(*graph, node, target) != nullptr || is_left_to_aten(*graph, node, target);
  };
  if (std::ranges::none_of(graph->nodes(), changes)) {
    return {graph};
  }
  std::vector<ir::Value> short_sums;
  ir::Graph lowered = ir::rewrite(*graph, [&](ir::Rewriter& r, ir::Value old) {
    const ir::Node& node = (*graph)[old];
    if (!changes(node)) {
      return;
    }
    ir::Builder& builder = r.builder();
    std::vector<ir::Value> operands;
    for (const ir::Value operand : node.operands) {
      operands.push_back(r(operand));
    }
    if (node.op == ir::Op::MatMul) {
      r.replace(old, multiply_in_aten(builder, node.type, operands));
      return;
    }
    const Rule& rule = *rule_for(*graph, node, target);
    const ir::Value first = builder.size();
    if (auto results = rule.lower(builder, target, node.call(), operands); !results.empty()) {
      r.replace_results(old, std::move(results));
    }
    for (ir::Value added = first; rule.lower == lower_convolution && added < builder.size();
         ++added) {
      if (builder[added].op == ir::Op::MatMul) {
        short_sums.push_back(added);
      }
    }
  });
  return {std::make_shared<const ir::Graph>(std::move(lowered)), std::move(short_sums)};
}

}  // namespace stoker::cpu
