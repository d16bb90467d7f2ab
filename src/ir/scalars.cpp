#include "ir/scalars.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "support/check.h"

namespace stoker::ir {
namespace {

/// Computes in f64, where the ints that are allowed are exact.
class ScalarFormulas {
 public:
  explicit ScalarFormulas(Builder& builder) : builder_(builder) {}

  Value of_two(ScalarOp op, Value a, Value b, bool are_ints) {
    using enum ScalarOp;
    switch (op) {
      case Add:
        return with(Op::Add, a, b);
      case Sub:
        return with(Op::Sub, a, b);
      case Mul:
        return with(Op::Mul, a, b);
      case Div:
        return with(Op::Div, a, divisor(b));
      case FloorDiv:
        return with(Op::Round, with(Op::Div, with(Op::Sub, a, modulo(a, b)), b));
      case Mod:
        return modulo(a, b);
      case Pow:
        return are_ints ? whole_power(a, b) : in_range(with(Op::Pow, a, b), a, b);
      case Min:
        return with(Op::Select, with(Op::Lt, b, a), b, a);
      case Max:
        return with(Op::Select, with(Op::Lt, a, b), b, a);
      case Lt:
        return with(Op::Lt, a, b);
      case Le:
        return with(Op::Le, a, b);
      case Gt:
        return with(Op::Lt, b, a);
      case Ge:
        return with(Op::Le, b, a);
      case Eq:
        return with(Op::Eq, a, b);
      default:
        return with(Op::Ne, a, b);
    }
  }

  Value of_one(ScalarOp op, Value x) {
    using enum ScalarOp;
    switch (op) {
      case Neg:
        return with(Op::Neg, x);
      case Abs:
        return with(Op::Abs, x);
      case Truth:
        return with(Op::Ne, x, number(0));
      case Not:
        return with(Op::Eq, x, number(0));
      case IsNan:
        return with(Op::Ne, x, x);
      case IsInf:
        return is_infinite(x);
      case IsFinite:
        return is_finite(x);
      case Int:
        return with(Op::Trunc, x);
      case Floor:
        return with(Op::Floor, x);
      case Ceil:
        return with(Op::Ceil, x);
      case Round:
        return with(Op::Round, x);
      case Sqrt:
        return in_range(with(Op::Sqrt, x), x, x);
      case Exp:
        return in_range(with(Op::Exp, x), x, x);
      case Log:
        return logarithm(x);
      case Log2:
        return with(Op::Div, logarithm(x), number(std::numbers::ln2));
      case Log10:
        return with(Op::Div, logarithm(x), number(std::numbers::ln10));
      case Log1p:
        return in_range(with(Op::Log1p, x), x, x);
      case Sin:
        return in_range(with(Op::Sin, x), x, x);
      case Cos:
        return in_range(with(Op::Cos, x), x, x);
      case Tanh:
        return with(Op::Tanh, x);
      default:
        return x;
    }
  }

  /// `x`, a whole number in f64, after a check that it is exact.
  Value whole(Value x) {
    builder_.check(with(Op::Lt, with(Op::Abs, x), number(0x1p53)), "an integer is too large");
    return x;
  }

 private:
  template <class... Operands>
  Value with(Op op, Operands... operands) {
    return builder_.pointwise(op, {operands...});
  }
  Value number(double value) { return builder_.real(DType::F64, {}, value); }
  Value infinity() { return number(std::numeric_limits<double>::infinity()); }
  Value is_finite(Value x) { return with(Op::Lt, with(Op::Abs, x), infinity()); }
  Value is_infinite(Value x) { return with(Op::Eq, with(Op::Abs, x), infinity()); }

  Value divisor(Value x) {
    builder_.check(with(Op::Ne, x, number(0)), "a number is divided by zero");
    return x;
  }

  /// Takes the sign of the divisor.
  Value modulo(Value a, Value b) {
    const Value rest = with(Op::Rem, a, divisor(b));
    const Value zero = number(0);
    const Value has_other_sign = with(Op::Xor, with(Op::Lt, rest, zero), with(Op::Lt, b, zero));
    return with(Op::Select, with(Op::And, with(Op::Ne, rest, zero), has_other_sign),
                with(Op::Add, rest, b), rest);
  }

  /// Python passes on a NaN, and raises for most other results that are not finite.
  Value in_range(Value result, Value a, Value b) {
    const Value has_nan = with(Op::Or, with(Op::Ne, a, a), with(Op::Ne, b, b));
    builder_.check(with(Op::Or, is_finite(result), has_nan), "a number is out of range");
    return result;
  }

  Value logarithm(Value x) { return in_range(with(Op::Log, x), x, x); }

  Value whole_power(Value base, Value exponent) {
    builder_.check(with(Op::Le, number(0), exponent), "an integer has a negative exponent");
    const Value power = with(Op::Round, with(Op::Pow, base, exponent));
    // Rounding has mended the error of `Pow` up to here.
    builder_.check(with(Op::Lt, with(Op::Abs, power), number(0x1p44)), "an integer is too large");
    return power;
  }

  Builder& builder_;
};

bool gives_an_int(ScalarOp op, bool of_ints) {
  using enum ScalarOp;
  return (op >= Int && op <= Round) || (of_ints && op != Div && op <= Abs);
}

}  // namespace

bool may_raise(ScalarOp op) {
  using enum ScalarOp;
  return (op >= Div && op <= Pow) || (op >= Int && op != Tanh);
}

Value apply(Builder& builder, ScalarOp op, std::span<const Value> operands) {
  STOKER_ASSERT(operands.size() == arity(op), "a scalar op has ", operands.size(), " operands");
  ScalarFormulas formulas(builder);
  const auto is_int = [&](Value x) { return !is_float(builder.type(x).dtype); };
  const auto widened = [&](Value x) {
    const bool may_be_large = builder.type(x).dtype == DType::I64;
    const Value wide = builder.convert(x, DType::F64);
    return may_be_large ? formulas.whole(wide) : wide;
  };
  const bool of_ints = std::ranges::all_of(operands, is_int);
  const Value first = widened(operands.front());
  const Value result = arity(op) == 1 ? formulas.of_one(op, first)
                                      : formulas.of_two(op, first, widened(operands[1]), of_ints);
  return builder.type(result).dtype == DType::F64 && gives_an_int(op, of_ints)
             ? builder.convert(formulas.whole(result), DType::I64)
             : result;
}

}  // namespace stoker::ir
