#include "passes/decompose.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "ir/rewriter.h"
#include "ir/rules.h"
#include "ir/traits.h"
#include "passes/channels_last.h"
#include "passes/lowering/variants.h"

namespace stoker::passes {
namespace {

/// The results of the call itself, which goes away if none of them is read.
std::vector<ir::Value> call_without_effect(ir::Rewriter& rewriter, ir::Value old) {
  auto spec = std::make_shared<ir::CallSpec>(rewriter.source()[old].call());
  spec->effect = ir::Effect::None;
  const ir::Node translated = rewriter.translate(old);
  return rewriter.builder().call(std::move(spec), translated.operands);
}

void lower_or_keep(ir::Rewriter& rewriter, ir::Value old) {
  const ir::Node& node = rewriter.source()[old];
  if (node.op != ir::Op::Call || !node.call().defines.empty() ||
      (!node.call().exact && keep_channels_last(rewriter, old))) {
    return;
  }
  std::vector<ir::Value> operands;
  for (const ir::Value operand : node.operands) {
    operands.push_back(rewriter(operand));
  }
  if (const auto lowered = lowering::lower_call(rewriter.builder(), node.call(), operands,
                                                ir::device_of(rewriter.source(), old))) {
    std::vector<ir::Value> results = std::ranges::count(*lowered, std::optional<ir::Value>()) > 0
                                         ? call_without_effect(rewriter, old)
                                         : std::vector<ir::Value>(lowered->size());
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = (*lowered)[i].value_or(results[i]);
    }
    rewriter.replace_results(old, std::move(results));
  } else if (node.call().effect == ir::Effect::Check && ir::cannot_fail(node.call())) {
    rewriter.replace_results(old, call_without_effect(rewriter, old));
  }
}

}  // namespace

ir::Graph decompose(const ir::Graph& graph) { return ir::rewrite(graph, lower_or_keep); }

}  // namespace stoker::passes
