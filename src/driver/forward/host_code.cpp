#include "driver/forward/host_code.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "engine/nodes.h"

namespace stoker::driver {

const CompiledBackward* as_compiled(Node& node) {
  const auto* ours = engine::exactly<CallNode>(node);
  return ours == nullptr ? nullptr : dynamic_cast<const CompiledBackward*>(ours->whole_call());
}

const char* why_host_code(Node& node) {
  if (!node.post_hooks().empty() || node.tensor_post_acc_grad_hooks() != nullptr) {
    return "has hooks that follow it";
  }
  if (engine::exactly<torch::autograd::AccumulateGrad>(node) != nullptr ||
      engine::is_built_in(engine::innermost(node))) {
    return nullptr;
  }
  if (const auto* compiled = as_compiled(node)) {
    return compiled->inline_key() != 0 ? nullptr : "has no program to inline for this pass";
  }
  if (const auto* ours = engine::exactly<CallNode>(node)) {
    return ours->whole_call() != nullptr ? "belongs to a forward that is still being recorded"
                                         : "belongs to a forward with several results";
  }
  return "is a custom backward";
}

}  // namespace stoker::driver
