#include "passes/partition/on_demand.h"

#include <algorithm>
#include <vector>

namespace stoker::passes {

void compute_on_demand(const ir::Graph& graph, ir::Value root,
                       c10::function_ref<bool(ir::Value)> is_available,
                       c10::function_ref<void(ir::Value)> compute) {
  const auto reads_result = [&](ir::Value value, ir::Value call) {
    return value < graph.size() && graph[value].op == ir::Op::Result &&
           graph[value].operands[0] == call;
  };
  for (std::vector<ir::Value> pending{root}; !pending.empty();) {
    const ir::Value value = pending.back();
    const auto& operands = graph[value].operands;
    const auto* missing = std::ranges::find_if_not(operands, is_available);
    if (!is_available(value) && missing != operands.end()) {
      pending.push_back(*missing);
      continue;
    }
    pending.pop_back();
    for (ir::Value next = value; next == value || reads_result(next, value); ++next) {
      if (!is_available(next)) {
        compute(next);
      }
    }
  }
}

}  // namespace stoker::passes
