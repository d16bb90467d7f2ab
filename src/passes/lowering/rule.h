#pragma once

// A rule is a plain function whose parameters spell out the schema of an op's functional form, so
// `{"softplus", [](Expr x, double beta, double threshold) { ... }}` is a whole table row.
//
// Overloads are told apart by their arguments, not by their names: a call gets the first rule of
// its name that takes its arguments and does not decline. The in-place, `out=` and `_foreach_`
// forms of an op are served by the same rule.
//
// An `Expr` or a `Number` takes a run-time scalar, and a `Scalar` or a `double` declines it.
// Likewise a `Size` or `Sizes` takes a symbolic size, and an `int64_t` or `Dims` declines it.

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "passes/lowering/expr.h"
#include "passes/lowering/generator.h"

namespace stoker::passes::lowering {

/// A parameter whose argument does not matter, usually because the result's type tells the same.
struct Unused {};
/// As the last parameter: any number of arguments that do not matter.
struct Rest {};

/// An `Expr` or a `Number` that ATen converts to the result's dtype, throwing if it overflows. The
/// recording has shown that a constant does not, and a run-time scalar gets a check.
template <class T>
struct InRange : T {};

using OptionalExpr = std::optional<Expr>;
using OptionalDims = std::optional<Dims>;

/// What a rule returns: one expression for each of the op's returns, then the new contents of any
/// other operands that it mutates. Each is converted to the true dtype afterwards, and
/// reshaped if it has the right number of elements or else broadcast.
using Results = c10::SmallVector<Expr, 3>;

/// How the `Expr` arguments of a rule are converted before it sees them.
enum class Promotion : uint8_t {
  None,
  /// To their common dtype, as `torch.result_type` finds it.
  Common,
  /// As `Common`, but beside half floats a number or a 0-dim tensor keeps f32 precision, unless
  /// it comes first.
  Wide,
  /// As `Wide`, and integers become floats.
  Real,
};

/// One call of an op's functional form. A rule that needs it takes it as its first parameter.
class Call {
 public:
  /// `results` has one entry for each return; an undefined return's is null. So is `generator`,
  /// unless the call draws.
  Call(ir::Builder& builder, std::span<const ir::Value> operands,
       std::span<const ir::Argument> arguments, std::span<const ir::Type* const> results,
       Generator* generator)
      : builder_(&builder),
        operands_(operands),
        arguments_(arguments),
        results_(results),
        generator_(generator) {}

  bool wants(size_t index) const { return index < results_.size() && results_[index] != nullptr; }
  const ir::Type& result(size_t index = 0) const;
  DType dtype() const { return result().dtype; }
  /// Tensors of the first result's type.
  Expr full(Number number) const;
  Expr empty() const { return {*builder_, builder_->empty(result())}; }
  Generator& generator() const;

 private:
  friend class Rule;

  /// Takes `promotion` to apply to the arguments whose bits are set in `promoted`.
  void choose_dtype(Promotion promotion, uint32_t promoted);
  DType default_float() const;
  /// Undefined unless the argument is one.
  Expr runtime_scalar(const ir::Argument& argument) const;

  // Each declines an argument of another kind.
  void read(const ir::Argument& argument, Expr& out) const;
  void read(const ir::Argument& argument, Number& out) const;
  static void read(const ir::Argument& argument, Scalar& out);
  static void read(const ir::Argument& argument, double& out);
  static void read(const ir::Argument& argument, int64_t& out);
  static void read(const ir::Argument& argument, bool& out);
  static void read(const ir::Argument& argument, std::string_view& out);
  static void read(const ir::Argument& argument, Dims& out);
  static void read(const ir::Argument& argument, Size& out);
  static void read(const ir::Argument& argument, Sizes& out);
  static void read(const ir::Argument& /*argument*/, Unused& /*out*/) {}
  static const ir::Argument::List& list_of(const ir::Argument& argument);

  template <class T>
  void read(const ir::Argument& argument, std::optional<T>& out) const {
    if (!std::holds_alternative<std::monostate>(argument.value)) {
      read(argument, out.emplace());
    }
  }

  template <class T>
  void read(const ir::Argument& argument, InRange<T>& out) const {
    read(argument, static_cast<T&>(out));
    if (const Expr scalar = runtime_scalar(argument); scalar.defined()) {
      check_range(scalar, dtype());
    }
  }

  template <class T>
  void read(const ir::Argument& argument, std::vector<T>& out) const {
    for (const ir::Argument& item : list_of(argument)) {
      read(item, out.emplace_back());
    }
  }

  /// The value of the next parameter, whose argument, if it has one, is at `position`.
  template <class T>
  T next(size_t& position) const {
    if constexpr (std::is_same_v<T, Call>) {
      return *this;
    } else if constexpr (std::is_same_v<T, Rest>) {
      return {};
    } else {
      T value{};
      read(arguments_[position++], value);
      return value;
    }
  }

  ir::Builder* builder_;
  std::span<const ir::Value> operands_;
  std::span<const ir::Argument> arguments_;
  std::span<const ir::Type* const> results_;
  Generator* generator_;
  /// What `Expr` arguments are converted to: those with axes, and those without.
  std::optional<DType> tensor_dtype_;
  std::optional<DType> scalar_dtype_;
};

class Rule {
 public:
  /// `name` lacks the "aten::".
  template <class Function>
  Rule(std::string_view name, Function function) : name_(name) {
    bind(+function);
  }

  /// Empty if the rule does not cover the call.
  std::optional<Results> apply(Call call) const;

 private:
  friend class Rules;

  template <class Result, class... Parameters>
  void bind(Result (*function)(Parameters...)) {
    (declare<std::decay_t<Parameters>>(), ...);
    invoke_ = [function](const Call& call) {
      size_t position = 0;
      // Braces evaluate from left to right.
      std::tuple<std::decay_t<Parameters>...> values{
          call.next<std::decay_t<Parameters>>(position)...};
      return Results{std::apply(function, std::move(values))};
    };
  }

  template <class T>
  void declare() {
    if constexpr (std::is_same_v<T, Rest>) {
      takes_more_ = true;
    } else if constexpr (!std::is_same_v<T, Call>) {
      promoted_ |= uint32_t{std::is_convertible_v<T, OptionalExpr>} << arity_++;
    }
  }

  std::string_view name_;
  std::function<Results(const Call&)> invoke_;
  size_t arity_ = 0;
  bool takes_more_ = false;
  uint32_t promoted_ = 0;
  Promotion promotion_ = Promotion::None;
};

class Rules {
 public:
  /// Every table below.
  static const Rules& all();

  void add(std::initializer_list<Rule> rules) { add(Promotion::None, rules); }
  void add(Promotion promotion, std::initializer_list<Rule> rules);

  std::span<const Rule> named(std::string_view name) const;

 private:
  std::unordered_map<std::string_view, std::vector<Rule>> rules_;
};

void add_activation_rules(Rules& rules);
void add_arithmetic_rules(Rules& rules);
void add_copy_rules(Rules& rules);
void add_factory_rules(Rules& rules);
void add_function_rules(Rules& rules);
void add_indexing_rules(Rules& rules);
void add_loss_rules(Rules& rules);
void add_loss_scaling_rules(Rules& rules);
void add_norm_rules(Rules& rules);
void add_pooling_rules(Rules& rules);
void add_product_rules(Rules& rules);
void add_random_rules(Rules& rules);
void add_recurrent_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_resampling_rules(Rules& rules);
void add_sorting_rules(Rules& rules);

}  // namespace stoker::passes::lowering
