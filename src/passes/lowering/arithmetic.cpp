// Pointwise arithmetic, comparisons and logic, on every dtype.

#include <cmath>

#include "ir/number.h"
#include "passes/lowering/rule.h"
#include "support/torch_behaviour.h"

namespace stoker::passes::lowering {
namespace {

using ir::Op;

/// Some of ATen's kernels round a number to a half float, although they compute in f32.
Number rounded_beside(Expr x, Number number) {
  if (!is_half(x.dtype())) {
    return number;
  }
  return number.is_constant()
             ? Number(ir::normalized(x.dtype(), {.real = number.constant().real()}).real)
             : Number(number.scalar().to(x.dtype()).to(DType::F64));
}

Number scale_of(Expr x, Number alpha) {
  return x.type().device.is_cpu() ? rounded_beside(x, alpha) : alpha;
}

Expr add_scaled(Expr a, Expr b, InRange<Number> alpha) {
  return alpha.is(1) ? a + b : fma(b, scale_of(a, alpha), a);
}

Expr subtract_scaled(Expr a, Expr b, InRange<Number> alpha) {
  return alpha.is(1) ? a - b : fma(b, -scale_of(a, alpha).to(widen(b.dtype()), b.builder()), a);
}

/// The bool tensor that `x` is a conversion of, if it is one.
OptionalExpr mask_behind(Expr x) {
  while (x.builder()[x.value()].op == Op::Convert) {
    x = x.sibling(x.builder()[x.value()].operands[0]);
  }
  return x.dtype() == DType::Bool ? OptionalExpr(x) : std::nullopt;
}

// Dropout divides its mask by a number, which has only two possible quotients.
Expr divide(Expr a, Expr b) {
  const OptionalExpr mask = b.rank() == 0 ? mask_behind(a) : std::nullopt;
  return mask ? where(*mask, 1 / b, 0 / b) : a / b;
}

Expr nonzero_divisor(Expr b) {
  if (!is_float(b.dtype())) {
    check(ne(b, 0), "integer division by zero");
  }
  return b;
}

/// Whether a remainder that has the dividend's sign lies on the other side of zero from `divisor`.
Expr opposes(Expr remainder, Expr divisor) {
  return ne(remainder, 0) & ne(remainder < 0, divisor < 0);
}

Expr remainder(Expr a, Expr b) {
  const Expr rest = a % nonzero_divisor(b);
  return where(opposes(rest, b), rest + b, rest);
}

// Python's algorithm: floor(a / b) is off by one when the quotient rounds up to a whole number.
Expr floor_divide(Expr a, Expr b) {
  const Expr rest = a % nonzero_divisor(b);
  const Expr quotient = a / b;
  if (!is_float(a.dtype())) {
    return where(opposes(rest, b), quotient - 1, quotient);
  }
  const Expr exact = (a - rest) / b;
  const Expr lowered = where(opposes(rest, b), exact - 1, exact);
  const Expr whole = floor(lowered);
  const Expr nearest = where(lowered - whole > 0.5, whole + 1, whole);
  const Expr zero = copysign(quotient.scalar(0), quotient);
  return where(eq(b, 0), quotient, where(eq(lowered, 0), zero, nearest));
}

Expr divide_rounding(Expr a, Expr b, std::string_view mode) {
  if (mode == "floor") {
    return floor_divide(a, b);
  }
  return rounded(Op::Trunc, (a / nonzero_divisor(b)).to(a.dtype()));
}

Expr true_divide(Expr a, Expr b, std::optional<std::string_view> mode) {
  decline_unless(!mode);
  return divide(a, b);
}

Expr pow_tensor(Expr a, Expr b) {
  decline_unless(is_float(a.dtype()));
  return pow(a, b);
}

Expr pow_scalar(const Call& call, Expr x, InRange<Number> exponent) {
  decline_unless(x.dtype() != DType::Bool);
  // ATen's CPU kernel for f16 makes no special case of the roots.
  if (x.dtype() == DType::F16 && x.type().device.is_cpu() && !exponent.is(2)) {
    return pow(x, rounded_beside(x, exponent));
  }
  return power(is_float(x.dtype()) ? x : x.to(call.dtype()), rounded_beside(x, exponent));
}

// Starting from the nearer end makes a weight of 0 or 1 exact.
Expr lerp(Expr start, Expr end, InRange<Expr> weight) {
  const Expr near_start = abs(weight) < 0.5;
  return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

Expr clamp_between(Expr x, std::optional<InRange<Expr>> low, std::optional<InRange<Expr>> high) {
  x = low ? maximum(x, *low) : x;
  return high ? minimum(x, *high) : x;
}

Expr clamp_unless_nan(Expr x, std::optional<InRange<Number>> low,
                      std::optional<InRange<Number>> high) {
  decline_unless(clamp_ignores_a_lone_nan() && is_float(x.dtype()) &&
                 low.has_value() != high.has_value());
  const Expr bound = low.value_or(high.value_or(InRange<Number>())).to(x.dtype(), x.builder());
  return where(is_nan(bound), x, low ? maximum(x, bound) : minimum(x, bound));
}

Expr sign(Expr x) {
  const DType dtype = widen(x.dtype());
  return dtype == DType::Bool ? x : (x > 0).to(dtype) - (x < 0).to(dtype);
}

Expr round_decimals(Expr x, int64_t decimals) {
  decline_unless(is_float(x.dtype()));
  const double scale = std::pow(10.0, static_cast<double>(std::abs(decimals)));
  return decimals < 0 ? rounded(Op::Round, x / scale) * scale
                      : rounded(Op::Round, x * scale) / scale;
}

Expr equals_infinity(Expr x, double infinity) {
  return is_float(x.dtype()) ? eq(x, infinity) : x.to(DType::Bool).scalar(false);
}

Expr nan_to_num(Expr x, std::optional<double> nan, std::optional<double> above,
                std::optional<double> below) {
  const double largest = largest_finite(x.dtype());
  Expr y = where(equals_infinity(x, kInfinity), above.value_or(largest), x);
  y = where(equals_infinity(x, -kInfinity), below.value_or(-largest), y);
  return where(is_nan(x), nan.value_or(0), y);
}

Expr next_after(Expr from, Expr toward) {
  const Expr bits = bits_of(from);
  const Expr stepped = where(eq(from < toward, from > 0), bits + 1, bits - 1);
  const Expr least = (bits_of(toward) ^ bits_of(abs(toward).to(from.dtype()))) | 1;
  const Expr next = where(eq(from, 0), least, stepped).bitcast(from.dtype());
  return where(is_nan(from) | is_nan(toward), from + toward, where(eq(from, toward), toward, next));
}

Expr shift_left(Expr a, Expr b) { return a << b; }
Expr shift_right(Expr a, Expr b) { return a >> b; }
Expr larger(Expr a, InRange<Expr> b) { return maximum(a, b); }
Expr smaller(Expr a, InRange<Expr> b) { return minimum(a, b); }
Expr truth(Expr x) { return x.to(DType::Bool); }

Expr masked_fill(Expr x, Expr mask, Expr value) {
  return where(mask, fill_value(value, x.dtype()), x);
}

}  // namespace

void add_arithmetic_rules(Rules& rules) {
  // clang-format off
  rules.add(Promotion::Common, {
      {"add", add_scaled},
      {"add", [](Expr a, Expr b) { return a + b; }},
      {"sub", subtract_scaled},
      {"sub", [](Expr a, Expr b) { return a - b; }},
      {"rsub", [](Expr a, Expr b, InRange<Number> alpha) { return subtract_scaled(b, a, alpha); }},
      {"neg", [](Expr x) { return -x; }},
      {"abs", abs},
      {"sign", sign},
      {"sgn", sign},
      {"remainder", remainder},
      {"fmod", [](Expr a, Expr b) { return a % nonzero_divisor(b); }},
      {"addcmul", [](Expr x, Expr a, Expr b, InRange<Number> k) { return fma(a * k, b, x); }},
      {"addcdiv", [](Expr x, Expr a, Expr b, InRange<Number> k) { return x + a * k / b; }},

      {"floor", floor},
      {"ceil", [](Expr x) { return rounded(Op::Ceil, x); }},
      {"trunc", [](Expr x) { return rounded(Op::Trunc, x); }},
      {"frac", [](Expr x) { return x - rounded(Op::Trunc, x); }},
      {"round", [](Expr x) { return rounded(Op::Round, x); }},
      {"round", round_decimals},

      {"maximum", larger},
      {"minimum", smaller},
      {"clamp_min", larger},
      {"clamp_max", smaller},
      {"clamp", clamp_unless_nan},
      {"clamp", clamp_between},
      {"fmax", [](Expr a, Expr b) { return where(is_nan(a) | (a < b), b, a); }},
      {"fmin", [](Expr a, Expr b) { return where(is_nan(a) | (b < a), b, a); }},
      {"heaviside", [](Expr x, Expr at_zero) { return where(eq(x, 0), at_zero, x > 0); }},
      {"nan_to_num", nan_to_num},
      {"nextafter", next_after},

      {"eq", [](Expr a, Expr b) { return eq(a, b); }},
      {"ne", [](Expr a, Expr b) { return ne(a, b); }},
      {"lt", [](Expr a, Expr b) { return a < b; }},
      {"le", [](Expr a, Expr b) { return a <= b; }},
      {"gt", [](Expr a, Expr b) { return a > b; }},
      {"ge", [](Expr a, Expr b) { return a >= b; }},
      {"isnan", is_nan},
      {"isposinf", [](Expr x) { return equals_infinity(x, kInfinity); }},
      {"isneginf", [](Expr x) { return equals_infinity(x, -kInfinity); }},
      {"isinf", [](Expr x) { return equals_infinity(is_float(x.dtype()) ? abs(x) : x, kInfinity); }},
      {"signbit", [](Expr x) { return (is_float(x.dtype()) ? bits_of(x) : x) < 0; }},

      {"bitwise_not", [](Expr x) { return ~x; }},
      {"bitwise_and", [](Expr a, Expr b) { return a & b; }},
      {"bitwise_or", [](Expr a, Expr b) { return a | b; }},
      {"bitwise_xor", [](Expr a, Expr b) { return a ^ b; }},
      {"bitwise_left_shift", shift_left},
      {"bitwise_right_shift", shift_right},
      {"__lshift__", shift_left},
      {"__ilshift__", shift_left},
      {"__rshift__", shift_right},
      {"__irshift__", shift_right},
  });
  rules.add(Promotion::Real, {
      {"div", divide},
      {"div", true_divide},
      {"reciprocal", [](Expr x) { return 1 / x; }},
      {"copysign", copysign},
  });
  rules.add(Promotion::Wide, {
      {"mul", [](Expr a, Expr b) { return a * b; }},
      {"div", divide_rounding},
      {"floor_divide", floor_divide},
      {"lerp", lerp},
      {"pow", pow_scalar},
      {"pow", pow_tensor},
  });
  rules.add({
      {"logical_not", [](Expr x) { return ~truth(x); }},
      {"logical_and", [](Expr a, Expr b) { return truth(a) & truth(b); }},
      {"logical_or", [](Expr a, Expr b) { return truth(a) | truth(b); }},
      {"logical_xor", [](Expr a, Expr b) { return truth(a) ^ truth(b); }},
      {"where", [](const Call& call, Expr condition, Expr a, Expr b) {
         return where(condition, a.to(call.dtype()), b.to(call.dtype()));
       }},
      {"masked_fill", [](Expr x, Expr mask, InRange<Number> value) { return where(mask, value, x); }},
      {"masked_fill", masked_fill},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
