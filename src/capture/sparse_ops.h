#pragma once

// How a recording runs ops on sparse tensors. See Note [Sparse tensors].

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace stoker::capture {

class Recorder;

/// Whether it takes or makes a sparse tensor, and has no operand that programs cannot take.
bool is_sparse_op(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Below autograd: runs such an op as dense ones, which the recorder sees, and leaves its returns
/// on `stack`. Returns false if it has not run the op, which is then a composite or is refused.
/// `run_kernel` runs the op itself, unseen.
bool record_sparse_op(Recorder& recorder, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                      c10::function_ref<void()> run_kernel);

}  // namespace stoker::capture
