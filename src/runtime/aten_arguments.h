#pragma once

// Between the arguments of a Call node and the dispatcher's boxed values.

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <stoker/ir/call.h>

#include <span>
#include <vector>

#include "runtime/custom_call.h"

namespace stoker::runtime {

/// The arguments of one call. Those that name no operand and no symbol are boxed once.
class BoxedArguments {
 public:
  /// Both must outlive it. Throws `std::invalid_argument` if they do not fit each other.
  BoxedArguments(const ir::CallSpec& spec, const c10::FunctionSchema& schema);

  torch::jit::Stack stack(std::span<const at::Tensor> operands) const;
  const CallContext& context() const { return context_; }

 private:
  const ir::CallSpec& spec_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack fixed_;
  std::vector<size_t> varying_;
  CallContext context_;
};

/// What an op returned, with lists replaced by their elements.
std::vector<c10::IValue> flattened(torch::jit::Stack returns);

/// Whether a returned host value is `expected`. Floats compare by their bits, but NaN equals NaN.
bool is_expected(const c10::IValue& returned, const ir::Argument& expected);

}  // namespace stoker::runtime
