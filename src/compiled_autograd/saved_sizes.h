#pragma once

// The sizes that PyTorch's nodes keep as members, and that a recording may replace with symbols.

#include <c10/core/SymInt.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace stoker::compiled_autograd {

/// Lets `visit` change each, in the order in which `compiled_args` collects them.
void visit_sizes(torch::autograd::Node& node, c10::function_ref<void(c10::SymInt&)> visit);

/// For each saved tensor that has been collected: the tensor that its node will unpack it from.
void visit_saved_data(
    torch::dynamo::autograd::TensorArgs& collected,
    c10::function_ref<void(const at::Tensor& unpacked, const at::Tensor& data)> visit);

}  // namespace stoker::compiled_autograd
