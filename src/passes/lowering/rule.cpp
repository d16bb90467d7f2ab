#include "passes/lowering/rule.h"

#include <array>
#include <cmath>

#include "ir/arguments.h"
#include "ir/symbols.h"

namespace stoker::passes::lowering {
namespace {

using ir::Argument;

template <class T>
const T& expect(const Argument& argument) {
  decline_unless(std::holds_alternative<T>(argument.value));
  return std::get<T>(argument.value);
}

/// The dtype that holds a number argument as it is.
DType natural_dtype(const Argument& number) {
  if (std::holds_alternative<bool>(number.value)) {
    return DType::Bool;
  }
  return std::holds_alternative<int64_t>(number.value) ? DType::I64 : DType::F64;
}

int category_of(DType dtype) { return is_float(dtype) ? 2 : int{is_integer(dtype)}; }

/// Whether every integer compares with `number` in f32 as it does in f64.
bool compares_alike_in_any_float(double number) {
  const auto narrow = static_cast<float>(number);
  return !std::isfinite(number) ||
         (std::abs(number) < 0x1p24 && (narrow == number || narrow != std::trunc(narrow)));
}

}  // namespace

const ir::Type& Call::result(size_t index) const {
  decline_unless(wants(index));
  return *results_[index];
}

Expr Call::full(Number number) const { return filled(*builder_, result(), number); }

Expr Call::runtime_scalar(const Argument& argument) const {
  return ir::is_runtime_scalar(argument)
             ? Expr(*builder_, operands_[std::get<Argument::Operand>(argument.value).index])
             : Expr();
}

Generator& Call::generator() const {
  decline_unless(generator_ != nullptr);
  return *generator_;
}

// A graph does not hold the default dtype, but a float result shows it. That leaves comparisons of
// integers with a float, which are covered where the default makes no difference.
DType Call::default_float() const {
  if (is_float(dtype())) {
    return dtype();
  }
  for (const Argument& argument : arguments_) {
    const auto* number = std::get_if<double>(&argument.value);
    decline_unless(number == nullptr || compares_alike_in_any_float(*number));
    decline_unless(!ir::is_runtime_scalar(argument));
  }
  return DType::F32;
}

void Call::choose_dtype(Promotion promotion, uint32_t promoted) {
  // Tensors with axes, 0-dim tensors and numbers. A later tier counts only if its category (bool,
  // integer, float) is higher.
  std::array<std::optional<DType>, 3> tiers;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if ((promoted >> i & 1U) == 0 || std::holds_alternative<std::monostate>(arguments_[i].value)) {
      continue;
    }
    size_t tier = 2;
    DType dtype = natural_dtype(arguments_[i]);
    if (const auto* operand = std::get_if<Argument::Operand>(&arguments_[i].value)) {
      const ir::Type& type = builder_->type(operands_[operand->index]);
      tier = operand->is_number ? 2 : size_t{type.rank() == 0};
      dtype = type.dtype;
    }
    tiers[tier] = promote(tiers[tier].value_or(dtype), dtype);
  }
  DType common = DType::Bool;
  for (size_t tier = 0; tier < tiers.size(); ++tier) {
    const DType dtype = tiers[tier].value_or(DType::Bool);
    if (category_of(dtype) > category_of(common)) {
      common = tier == 2 && is_float(dtype) ? default_float() : dtype;
    }
  }
  if (promotion == Promotion::Real && !is_float(common)) {
    common = default_float();
  }
  tensor_dtype_ = common;
  scalar_dtype_ = promotion == Promotion::Common ? common : widen(common);
}

void Call::read(const Argument& argument, Expr& out) const {
  const auto scalar_dtype = &argument == arguments_.data() ? tensor_dtype_ : scalar_dtype_;
  if (const auto* operand = std::get_if<Argument::Operand>(&argument.value)) {
    out = Expr(*builder_, operands_[operand->index]);
    out = out.to((out.rank() > 0 ? tensor_dtype_ : scalar_dtype).value_or(out.dtype()));
    return;
  }
  Scalar number;
  read(argument, number);
  const DType dtype = scalar_dtype.value_or(natural_dtype(argument));
  out = constant(*builder_, ir::Type::contiguous(dtype, {}), number);
}

void Call::read(const Argument& argument, Number& out) const {
  if (const Expr scalar = runtime_scalar(argument); scalar.defined()) {
    out = Number(scalar);
    return;
  }
  Scalar constant;
  read(argument, constant);
  out = constant;
}

void Call::read(const Argument& argument, Scalar& out) {
  if (const auto* flag = std::get_if<bool>(&argument.value)) {
    out = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&argument.value)) {
    out = *integer;
  } else {
    out = expect<double>(argument);
  }
}

void Call::read(const Argument& argument, double& out) {
  Scalar number;
  read(argument, number);
  out = number.real();
}

void Call::read(const Argument& argument, int64_t& out) { out = expect<int64_t>(argument); }

void Call::read(const Argument& argument, bool& out) { out = expect<bool>(argument); }

void Call::read(const Argument& argument, std::string_view& out) {
  out = expect<std::string>(argument);
}

void Call::read(const Argument& argument, Dims& out) {
  for (const Argument& item : list_of(argument)) {
    out.push_back(expect<int64_t>(item));
  }
}

void Call::read(const Argument& argument, Size& out) {
  const std::optional<Size> size = ir::size_in(argument);
  decline_unless(size.has_value());
  out = *size;
}

void Call::read(const Argument& argument, Sizes& out) {
  for (const Argument& item : list_of(argument)) {
    read(item, out.emplace_back());
  }
}

const Argument::List& Call::list_of(const Argument& argument) {
  return expect<Argument::List>(argument);
}

std::optional<Results> Rule::apply(Call call) const {
  if (takes_more_ ? call.arguments_.size() < arity_ : call.arguments_.size() != arity_) {
    return std::nullopt;
  }
  try {
    if (promotion_ != Promotion::None) {
      call.choose_dtype(promotion_, promoted_);
    }
    return invoke_(call);
  } catch (const Declined&) {
    return std::nullopt;
  }
}

const Rules& Rules::all() {
  static const Rules rules = [] {
    Rules tables;
    add_activation_rules(tables);
    add_arithmetic_rules(tables);
    add_copy_rules(tables);
    add_factory_rules(tables);
    add_function_rules(tables);
    add_indexing_rules(tables);
    add_loss_rules(tables);
    add_loss_scaling_rules(tables);
    add_norm_rules(tables);
    add_pooling_rules(tables);
    add_product_rules(tables);
    add_random_rules(tables);
    add_recurrent_rules(tables);
    add_reduction_rules(tables);
    add_resampling_rules(tables);
    add_sorting_rules(tables);
    return tables;
  }();
  return rules;
}

void Rules::add(Promotion promotion, std::initializer_list<Rule> rules) {
  for (const Rule& rule : rules) {
    rules_[rule.name_].emplace_back(rule).promotion_ = promotion;
  }
}

std::span<const Rule> Rules::named(std::string_view name) const {
  const auto found = rules_.find(name);
  return found == rules_.end() ? std::span<const Rule>() : found->second;
}

}  // namespace stoker::passes::lowering
