#pragma once

// Scaled dot-product attention, a few queries at a time, so that the scores never leave the cache.

#include "cpu/products/native_call.h"

namespace stoker::cpu::products {

// Operands are [batch, heads, positions, features], with any strides; several query heads may share
// one of keys and values. The optional mask is [batch, heads, queries, keys], and is added to the
// scores. The arguments are the scale, which is positive or else empty for the usual one, and
// whether attention is causal.

/// (query, key, value, optional mask) -> (output, logsumexp: [batch, heads, queries, 1]).
constexpr std::string_view kAttend = "stoker::attend";
/// (query, key, value, logsumexp, output gradient, optional mask) -> the gradients of the query,
/// and of the key and the value for each query head.
constexpr std::string_view kAttendBack = "stoker::attend_back";

NativeRoutine make_attend(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                          jit::KernelBatch& kernels);

/// These give the results of `aten::_scaled_dot_product_flash_attention_for_cpu` and of its
/// backward in any layout, or none if the call must stay with ATen.
std::vector<ir::Value> lower_attention(ir::Builder& builder, const ir::CallSpec& spec,
                                       std::span<const ir::Value> operands);
std::vector<ir::Value> lower_attention_backward(ir::Builder& builder, const ir::CallSpec& spec,
                                                std::span<const ir::Value> operands);

}  // namespace stoker::cpu::products
