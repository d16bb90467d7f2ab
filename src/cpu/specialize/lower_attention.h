#pragma once

// Builds the native calls of attention.

#include <stoker/ir/builder.h>

#include "cpu/products/attention.h"

namespace stoker::cpu {

/// The operands of a call, as `products::kAttend` says, all in f32 or f64.
struct AttentionCall {
  ir::Value query;
  ir::Value key;
  ir::Value value;
  /// It broadcasts to the scores.
  std::optional<ir::Value> mask;
  std::optional<ir::Value> coins;
  products::AttentionOptions options;

  std::vector<ir::Value> forward(ir::Builder& builder, bool gives_logsumexp) const;
  std::vector<ir::Value> backward(ir::Builder& builder, ir::Value output_gradient) const;
};

/// A view with size 1 along each axis that `x` is broadcast along, but for the last.
ir::Value unbroadcast(ir::Builder& builder, ir::Value x);

/// These give the results of `aten::_scaled_dot_product_flash_attention_for_cpu` and of its
/// backward in any layout, or none if the call must stay with ATen.
std::vector<ir::Value> lower_attention(ir::Builder& builder, const jit::Target& target,
                                       const ir::CallSpec& spec,
                                       std::span<const ir::Value> operands);
std::vector<ir::Value> lower_attention_backward(ir::Builder& builder, const jit::Target& target,
                                                const ir::CallSpec& spec,
                                                std::span<const ir::Value> operands);

}  // namespace stoker::cpu
