#pragma once

// What the recorder needs to know of an op, where its schema says too little or the wrong thing.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>
#include <stoker/ir/call.h>

#include <optional>
#include <vector>

#include "ir/traits.h"

namespace stoker::capture {

using ir::Trait;

c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                        const torch::jit::Stack& stack);

template <class Visit>
void for_each_leaf(c10::ArrayRef<c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      for_each_leaf(value.toListRef(), visit);
    } else {
      visit(value);
    }
  }
}

/// Whether the value is a tensor, other than an undefined one or a wrapped number.
bool is_operand(const c10::IValue& value);
std::vector<at::Tensor> operands_among(c10::ArrayRef<c10::IValue> values);
/// Whose kernel an op on these arguments runs: the first device with a backend that one of them
/// names, or else is on. Failing that, the CPU.
ir::Device device_of(c10::ArrayRef<c10::IValue> arguments);
/// Whether autograd would follow an op on these arguments, in either direction.
bool needs_gradient(c10::ArrayRef<c10::IValue> arguments);

/// As `ir::has_trait`, with what the op's schema and tags add.
bool has_trait(const c10::OperatorHandle& op, Trait trait);
/// See Note [Custom ops].
inline bool is_custom(const c10::OperatorHandle& op) {
  return ir::is_custom_op(op.operator_name().name);
}
/// Whether the op's only kernel for the device is one that runs above autograd and calls other ops.
bool is_composite(const c10::OperatorHandle& op, ir::Device device);
/// A custom composite that is not written in Python, as a plain `m.def("name", function)` makes.
/// It may reach memory without the dispatcher, where Python code would be seen to.
bool is_native_composite(const c10::OperatorHandle& op, ir::Device device);
bool has_native_autograd_kernel(const c10::OperatorHandle& op, ir::Device device);
/// Whether the parameter is a `Scalar`, or an optional one, or a list of them.
bool is_scalar(const c10::Argument& parameter);
bool mutates_argument(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                      size_t position);
/// If not, its schema says whether an op of ATen's mutates it.
bool may_mutate_unmarked(const c10::Argument& argument);
/// See `Trait::HidesDropoutState`.
bool draws_from_hidden_state(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

ir::Effect effect_of(const c10::OperatorHandle& op);

/// The IR's form of a value, with `operand` numbering the tensors in it. None if it has no form.
/// A wrapped number that `operand` does not number is a constant.
std::optional<ir::Argument> to_argument(
    const c10::IValue& value, c10::function_ref<std::optional<int>(const at::Tensor&)> operand);

}  // namespace stoker::capture
