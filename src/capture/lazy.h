#pragma once

// Autograd's formulas make tensors whose memory does not hold their values: conjugates and
// negations that are only a flag, and, in forward mode, zeros and shapes with no memory at all.

#include <ATen/core/dispatch/Dispatcher.h>

namespace stoker::capture {

/// Whether the op works on shapes alone, and so leaves nothing to record.
bool touches_no_memory(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// A tensor that holds the values of `tensor` in its memory, made by ops that a recorder can see.
at::Tensor materialized(const at::Tensor& tensor);

constexpr const char* kLazyKind = "a lazily conjugated, negated or zero tensor";

inline bool is_lazy(const at::Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor();
}

}  // namespace stoker::capture
