#include "passes/decompose.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/rewriter.h"
#include "passes/channels_last.h"
#include "passes/lowering/variants.h"

namespace stoker::passes {
namespace {

/// Ops that fail only on their operands' types. Having run once when recorded, they cannot fail.
constexpr auto kTotalOps = std::to_array<std::string_view>({
    "aten::_adaptive_avg_pool2d",
    "aten::_adaptive_avg_pool2d_backward",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward",
    "aten::adaptive_max_pool2d",
    "aten::avg_pool2d",
    "aten::avg_pool2d_backward",
    "aten::bmm",
    "aten::convolution",
    "aten::convolution_backward",
    "aten::digamma",
    "aten::erfc",
    "aten::erfinv",
    "aten::grid_sampler_2d",
    "aten::grid_sampler_2d_backward",
    "aten::lgamma",
    "aten::max_pool2d_with_indices",
    "aten::max_pool3d_with_indices",
    "aten::mkldnn_rnn_layer",
    "aten::mkldnn_rnn_layer_backward",
    "aten::mm",
    "aten::sort",
    "aten::topk",
    "aten::upsample_bicubic2d",
    "aten::upsample_bicubic2d_backward",
});

/// The results of the call itself, which goes away if none of them is read.
std::vector<ir::Value> call_without_effect(ir::Rewriter& rewriter, ir::Value old) {
  auto spec = std::make_shared<ir::CallSpec>(rewriter.source()[old].call());
  spec->effect = ir::Effect::None;
  const ir::Node translated = rewriter.translate(old);
  return rewriter.builder().call(std::move(spec), translated.operands);
}

void lower_or_keep(ir::Rewriter& rewriter, ir::Value old) {
  const ir::Node& node = rewriter.source()[old];
  if (node.op != ir::Op::Call || (!node.call().exact && keep_channels_last(rewriter, old))) {
    return;
  }
  std::vector<ir::Value> operands;
  for (const ir::Value operand : node.operands) {
    operands.push_back(rewriter(operand));
  }
  if (const auto lowered = lowering::lower_call(rewriter.builder(), node.call(), operands)) {
    std::vector<ir::Value> results = std::ranges::count(*lowered, std::optional<ir::Value>()) > 0
                                         ? call_without_effect(rewriter, old)
                                         : std::vector<ir::Value>(lowered->size());
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = (*lowered)[i].value_or(results[i]);
    }
    rewriter.replace_results(old, std::move(results));
  } else if (node.call().effect == ir::Effect::Check &&
             std::ranges::find(kTotalOps, node.call().name) != kTotalOps.end()) {
    rewriter.replace_results(old, call_without_effect(rewriter, old));
  }
}

}  // namespace

ir::Graph decompose(const ir::Graph& graph) { return ir::rewrite(graph, lower_or_keep); }

}  // namespace stoker::passes
