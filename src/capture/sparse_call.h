#pragma once

// Sparse tensors as a recording's rules make and use them. See Note [Sparse tensors].

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "capture/shape_rules.h"
#include "runtime/sparse.h"

namespace stoker::capture {

/// With sizes that may be symbolic.
at::Tensor assemble_sparse(c10::Layout layout, c10::SymIntArrayRef sizes,
                           std::span<const at::Tensor> parts, bool is_coalesced);

/// Whether `runtime::kOnSparse` can stand for such a call.
bool can_call_on_sparse(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
/// Calls the op through `runtime::kOnSparse`. Unless it is told the `sizes` of the result, it pins
/// those of the operands. The numbers of their entries stay symbols all the same.
at::Tensor call_on_sparse(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                          std::optional<c10::SymIntArrayRef> sizes);

/// The shape rule of `runtime::kOnSparse`. The entries of a sparse result are counted.
Shapes sparse_result(ShapeCall& call);

}  // namespace stoker::capture
