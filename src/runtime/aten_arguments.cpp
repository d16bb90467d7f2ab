#include "runtime/aten_arguments.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/jit_type.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "ir/traits.h"
#include "runtime/plain_dispatch.h"
#include "support/check.h"

namespace stoker::runtime {
namespace {

using ir::Argument;

bool names_an_operand(const Argument& argument) {
  const auto* list = std::get_if<Argument::List>(&argument.value);
  return list != nullptr ? std::ranges::any_of(*list, names_an_operand)
                         : std::holds_alternative<Argument::Operand>(argument.value);
}

bool names_a_symbol(const Argument& argument) {
  const auto* list = std::get_if<Argument::List>(&argument.value);
  return list != nullptr ? std::ranges::any_of(*list, names_a_symbol)
                         : std::holds_alternative<ir::Size>(argument.value);
}

/// Boxes an argument as the type that the schema declares for it.
class Boxer {
 public:
  Boxer(c10::TypePtr declared, std::span<const at::Tensor> operands)
      : type_(std::move(declared)), operands_(operands) {
    if (const auto* optional = type_->castRaw<c10::OptionalType>()) {
      optional_ = true;
      type_ = c10::TypePtr(optional->getElementType());
    }
  }

  c10::IValue box(const Argument& argument) const { return std::visit(*this, argument.value); }

  c10::IValue operator()(std::monostate /*nothing*/) const {
    return wants_tensor() && !optional_ ? c10::IValue(at::Tensor()) : c10::IValue();
  }
  c10::IValue operator()(bool flag) const { return number(flag); }
  c10::IValue operator()(int64_t integer) const { return number(integer); }
  c10::IValue operator()(ir::Size size) const { return number(static_cast<int64_t>(size)); }
  c10::IValue operator()(double real) const { return number(real); }
  c10::IValue operator()(std::complex<double> z) const { return number(c10::complex<double>(z)); }
  c10::IValue operator()(const std::string& text) const { return text; }
  c10::IValue operator()(ir::Device device) const { return c10::Device(device); }
  c10::IValue operator()(Argument::Operand operand) const {
    const at::Tensor& tensor = operands_[operand.index];
    return operand.is_number ? number(tensor.item()) : tensor;
  }
  c10::IValue operator()(const Argument::Opaque& opaque) const {
    return *static_cast<const c10::IValue*>(opaque.ivalue.get());
  }
  c10::IValue operator()(const Argument::List& items) const {
    const auto* declared = type_->castRaw<c10::ListType>();
    const c10::TypePtr element =
        declared != nullptr ? declared->getElementType() : c10::AnyType::get();
    const Boxer boxer(element, operands_);
    c10::impl::GenericList list(element);
    list.reserve(items.size());
    for (const Argument& item : items) {
      list.push_back(boxer.box(item));
    }
    return list;
  }

 private:
  bool wants_tensor() const { return type_->kind() == c10::TypeKind::TensorType; }

  c10::IValue number(const c10::Scalar& scalar) const {
    return wants_tensor() ? c10::IValue(at::native::wrapped_scalar_tensor(scalar))
                          : c10::IValue(scalar);
  }

  c10::TypePtr type_;
  std::span<const at::Tensor> operands_;
  bool optional_ = false;
};

void flatten_into(std::vector<c10::IValue>& leaves, c10::IValue value) {
  if (!value.isList()) {
    leaves.push_back(std::move(value));
    return;
  }
  for (const c10::IValue& item : value.toListRef()) {
    flatten_into(leaves, item);
  }
}

}  // namespace

BoxedArguments::BoxedArguments(const ir::CallSpec& spec, const c10::FunctionSchema& schema)
    : spec_(spec), schema_(schema), fixed_(schema.arguments().size()) {
  if (ir::is_custom_op(spec.name) && spec.arguments.size() == fixed_.size() + 1) {
    context_ = CallContext::from_argument(spec.arguments.back());
  } else if (spec.arguments.size() != fixed_.size()) {
    throw std::invalid_argument(concat(spec.arguments.size(), " arguments do not fit ", schema));
  }
  const PlainDispatch plain;
  for (size_t i = 0; i < fixed_.size(); ++i) {
    if (names_an_operand(spec.arguments[i]) || names_a_symbol(spec.arguments[i])) {
      varying_.push_back(i);
    } else {
      fixed_[i] = Boxer(schema.arguments()[i].type(), {}).box(spec.arguments[i]);
    }
  }
}

torch::jit::Stack BoxedArguments::stack(std::span<const at::Tensor> operands) const {
  torch::jit::Stack stack;
  stack.reserve(fixed_.size() + spec_.returns.size());
  stack.assign(fixed_.begin(), fixed_.end());
  for (const size_t i : varying_) {
    stack[i] = Boxer(schema_.arguments()[i].type(), operands).box(spec_.arguments[i]);
  }
  return stack;
}

std::vector<c10::IValue> flattened(torch::jit::Stack returns) {
  if (std::ranges::none_of(returns, &c10::IValue::isList)) {
    return returns;
  }
  std::vector<c10::IValue> leaves;
  for (c10::IValue& value : returns) {
    flatten_into(leaves, std::move(value));
  }
  return leaves;
}

bool is_expected(const c10::IValue& returned, const Argument& expected) {
  if (returned.isDouble()) {
    const auto* real = std::get_if<double>(&expected.value);
    return Argument{returned.toDouble()} == expected ||
           (real != nullptr && std::isnan(*real) && std::isnan(returned.toDouble()));
  }
  return !names_an_operand(expected) && !returned.isTensor() &&
         returned == Boxer(c10::AnyType::get(), {}).box(expected);
}

}  // namespace stoker::runtime
