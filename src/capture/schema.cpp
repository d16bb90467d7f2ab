#include "capture/schema.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "capture/collectives.h"
#include "capture/dispatch.h"
#include "capture/sizes.h"
#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

using namespace std::string_view_literals;

bool returns_a_view(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  return returns.size() == 1 && returns[0].alias_info() != nullptr &&
         !returns[0].alias_info()->isWrite() && !schema.is_mutable();
}

ir::Argument number_argument(const c10::Scalar& number) {
  if (number.isBoolean()) {
    return {number.toBool()};
  }
  if (number.isComplex()) {
    return {static_cast<std::complex<double>>(number.toComplexDouble())};
  }
  return number.isFloatingPoint() ? ir::Argument{number.toDouble()} : ir::Argument{number.toLong()};
}

/// The dispatcher tells where a kernel comes from only in its text form, as in
/// "Autograd[alias]: registered at ops.py:4 :: (none) [ boxed ]".
bool has_native_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  if (!op.hasKernelForDispatchKey(key) || op.isKernelFallthroughKernel(key)) {
    return false;
  }
  const std::string state = op.dumpState();
  const size_t begin = state.find(concat('\n', key, c10::isAliasDispatchKey(key) ? '[' : ':'));
  if (begin == std::string::npos) {
    return true;
  }
  const std::string line = state.substr(begin, state.find('\n', begin + 1) - begin);
  // A script, or a prompt such as "<stdin>". Some versions give Python's kernels no file.
  constexpr std::array kPythonFiles{".py:"sv, ">:"sv, "/dev/null:"sv};
  return std::ranges::none_of(
      kPythonFiles, [&](std::string_view file) { return line.find(file) != std::string::npos; });
}

}  // namespace

c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                        const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

bool is_operand(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

std::vector<at::Tensor> operands_among(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> operands;
  for_each_leaf(values, [&](const c10::IValue& value) {
    if (is_operand(value)) {
      operands.push_back(value.toTensor());
    }
  });
  return operands;
}

ir::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  ir::Device found;
  const auto consider = [&](c10::Device device) {
    if (found.is_cpu() && !device.is_cpu() && runtime::has_backend(device.type())) {
      found = runtime::with_index(device);
    }
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) {
      consider(argument.toDevice());
    }
  }
  for_each_leaf(arguments, [&](const c10::IValue& value) {
    if (is_operand(value)) {
      consider(value.toTensor().device());
    }
  });
  return found;
}

bool needs_gradient(c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(operands_among(arguments), [](const at::Tensor& operand) {
    return (operand.requires_grad() && c10::GradMode::is_enabled()) ||
           operand._fw_grad(/*level=*/0).defined();
  });
}

bool has_trait(const c10::OperatorHandle& op, Trait trait) {
  const std::string& name = op.operator_name().name;
  if (ir::has_trait(name, trait)) {
    return true;
  }
  switch (trait) {
    case Trait::View:
      return ir::has_trait(name, Trait::Aten) &&
             (returns_a_view(op.schema()) || op.hasTag(at::Tag::inplace_view));
    case Trait::SizesFromValues:
      return op.hasTag(at::Tag::dynamic_output_shape);
    case Trait::Random:
      // What any other op calls is not seen.
      return ir::has_trait(name, Trait::Aten) ? op.hasTag(at::Tag::nondeterministic_seeded)
                                              : !ir::has_trait(name, Trait::Collective);
    default:
      return false;
  }
}

bool is_composite(const c10::OperatorHandle& op, ir::Device device) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(runtime::dispatch_key_of(device)) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
}

bool is_native_composite(const c10::OperatorHandle& op, ir::Device device) {
  return is_custom(op) && is_composite(op, device) &&
         has_native_kernel(op, c10::DispatchKey::CompositeImplicitAutograd);
}

bool has_native_autograd_kernel(const c10::OperatorHandle& op, ir::Device device) {
  return is_native_composite(op, device) || has_native_kernel(op, c10::DispatchKey::Autograd) ||
         has_native_kernel(op, c10::getAutogradKeyFromBackend(
                                   c10::toBackendComponent(runtime::dispatch_key_of(device))));
}

bool is_scalar(const c10::Argument& parameter) {
  c10::TypePtr type = parameter.type();
  while (!type->containedTypes().empty() && type->kind() != c10::TypeKind::NumberType) {
    type = type->containedType(0);
  }
  return type->kind() == c10::TypeKind::NumberType;
}

bool mutates_argument(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                      size_t position) {
  const c10::Argument& argument = op.schema().arguments()[position];
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
    return true;
  }
  if (position == 0 && has_trait(op, Trait::WritesFirstArgument)) {
    return true;
  }
  if (!may_mutate_unmarked(argument)) {
    return false;
  }
  if (argument.name() == "reserve") {
    return has_trait(op, Trait::WritesReserve);
  }
  return has_trait(op, Trait::UpdatesRunningStats) ||
         (has_trait(op, Trait::UpdatesRunningStatsInTraining) &&
          arguments[op.schema().argumentIndexWithName("training").value()].toBool());
}

bool may_mutate_unmarked(const c10::Argument& argument) {
  return argument.name() == "reserve" || argument.name().starts_with("running_");
}

bool draws_from_hidden_state(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto argument = [&](const char* name) {
    return arguments[op.schema().argumentIndexWithName(name).value()];
  };
  return has_trait(op, Trait::HidesDropoutState) && argument("train").toBool() &&
         argument("dropout").toDouble() > 0;
}

ir::Effect effect_of(const c10::OperatorHandle& op) {
  return is_custom(op) || has_trait(op, Trait::SideEffect) ? ir::Effect::Ordered
                                                           : ir::Effect::Check;
}

std::optional<ir::Argument> to_argument(
    const c10::IValue& value, c10::function_ref<std::optional<int>(const at::Tensor&)> operand) {
  if (value.isNone() || value.isGenerator()) {
    return ir::Argument{};
  }
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) {
      return ir::Argument{};
    }
    if (const std::optional<int> index = operand(tensor)) {
      return ir::Argument{ir::Argument::Operand{
          .index = *index, .is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number()}};
    }
    const NoInterception no_interception;
    return number_argument(tensor.item());
  }
  if (value.isDouble() || value.isInt() || value.isBool() || value.isComplexDouble()) {
    return number_argument(value.toScalar());
  }
  if (const std::optional<ir::Size> size =
          value.isSymInt() ? size_of(*value.toSymInt().toSymNodeImplUnowned()) : std::nullopt) {
    return ir::argument_of(*size);
  }
  if (value.isString()) {
    return ir::Argument{value.toStringRef()};
  }
  if (value.isDevice() && runtime::has_backend(value.toDevice().type())) {
    return ir::Argument{runtime::with_index(value.toDevice())};
  }
  if (value.isList()) {
    ir::Argument::List list;
    for (const c10::IValue& item : value.toListRef()) {
      std::optional<ir::Argument> argument = to_argument(item, operand);
      if (!argument) {
        return std::nullopt;
      }
      list.push_back(std::move(*argument));
    }
    return ir::Argument{std::move(list)};
  }
  return collective_argument(value);
}

}  // namespace stoker::capture
