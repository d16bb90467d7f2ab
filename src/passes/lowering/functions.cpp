// Elementary and special functions. One is composed from primitives only where the composition is
// accurate to a few units in the last place over the whole line.

#include <numbers>

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

using std::numbers::ln2;
using std::numbers::pi;

/// Above this, 1 + x * x is x * x in any float, and may overflow.
constexpr double kHuge = 0x1p28;

/// `x` in f64, for a formula that needs bits or range to spare. So f64 itself is declined.
Expr with_spare_bits(Expr x) {
  decline_unless(x.dtype() != DType::F64);
  return x.to(DType::F64);
}

/// sqrt(1 - x * x), without cancellation near 1.
Expr other_leg(Expr x) { return sqrt((1 - x) * (1 + x)); }

/// exp(x) / 2, which is finite for a little longer than exp(x).
Expr half_exp(Expr x) {
  const Expr root = exp(x * 0.5);
  return root * 0.5 * root;
}

Expr sinh(Expr x) {
  const Expr size = abs(x);
  const Expr e = expm1(size);
  return copysign(where(size < 20, (e + e / (e + 1)) * 0.5, half_exp(size)), x);
}

/// 1 + 2 sinh(x / 2)^2, which rounds above 1 wherever the exact result does.
Expr cosh(Expr x) {
  const Expr e = expm1(abs(x) * 0.5);
  const Expr twice = e + where(e < kInfinity, e / (e + 1), 1);
  return fma(twice * 0.5, twice, 1);
}

Expr asinh(Expr x) {
  const Expr size = abs(x);
  const Expr moderate = log1p(size + square(x) / (1 + sqrt(fma(x, x, 1))));
  return copysign(where(size < kHuge, moderate, log(size) + ln2), x);
}

Expr acosh(Expr x) {
  const Expr excess = x - 1;
  return where(x < kHuge, log1p(excess + sqrt(excess) * sqrt(x + 1)), log(x) + ln2);
}

Expr atanh(Expr x) {
  const Expr size = abs(x);
  return copysign(log1p(2 * size / (1 - size)) * 0.5, x);
}

Expr hypot(Expr a, Expr b) {
  const Expr length = sqrt(square(with_spare_bits(a)) + square(with_spare_bits(b)));
  return where(eq(abs(a), kInfinity) | eq(abs(b), kInfinity), kInfinity, length);
}

Expr sinc(Expr x) {
  const Expr angle = x * pi;
  return where(eq(x, 0), 1, sin(angle) / angle);
}

Expr logit(Expr x, std::optional<double> eps) {
  if (eps && *eps >= 0) {
    const Expr high = 1 - x.scalar(*eps).widened();
    x = where(x < *eps, *eps, where(x > high, high, x));
  }
  return log(x / (1 - x));
}

Expr logit_backward(Expr grad, Expr x, std::optional<double> eps) {
  const bool clamps = eps && *eps >= 0;
  const Expr low = x.widened().scalar(clamps ? *eps : 0);
  const double outside = clamps ? 0 : std::numeric_limits<double>::quiet_NaN();
  return where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x)));
}

/// x * logarithm, where a zero `x` gives zero except for a NaN in the logarithm's argument `y`.
Expr times_logarithm(Expr x, Expr y, Expr logarithm) {
  return where(eq(x, 0) & eq(y, y), 0, x * logarithm);
}

/// The logarithm of a sum of two powers, where `scale` is the natural logarithm of the base.
Expr log_add(Expr a, Expr b, double scale) {
  // Equal infinities have no difference.
  const Expr gap = where(eq(a, b), 0, abs(a - b));
  return maximum(a, b) + log1p(exp(gap * -scale)) / scale;
}

Expr entropy(Expr x) { return where(x < 0, -kInfinity, where(eq(x, 0), 0, -x * log(x))); }

}  // namespace

void add_function_rules(Rules& rules) {
  // clang-format off
  rules.add(Promotion::Real, {
      {"sqrt", sqrt},
      {"rsqrt", rsqrt},
      {"hypot", hypot},
      {"exp", exp},
      {"expm1", expm1},
      {"exp2", [](Expr x) { return pow(2, x); }},
      {"ldexp", [](Expr x, Expr n) { return with_spare_bits(x) * pow(2, with_spare_bits(n)); }},
      {"log", log},
      {"log1p", log1p},
      // The spare bits make these exact at the powers of their bases.
      {"log2", [](Expr x) { return log(with_spare_bits(x)) * std::numbers::log2e; }},
      {"log10", [](Expr x) { return log(with_spare_bits(x)) * std::numbers::log10e; }},
      {"logaddexp", [](Expr a, Expr b) { return log_add(a, b, 1); }},
      {"logaddexp2", [](Expr a, Expr b) { return log_add(a, b, ln2); }},
      {"xlogy", [](Expr x, Expr y) { return times_logarithm(x, y, log(y)); }},
      {"special_xlog1py", [](Expr x, Expr y) { return times_logarithm(x, y, log1p(y)); }},
      {"special_entr", entropy},
      {"logit", logit},
      {"logit_backward", logit_backward},
      {"erf", erf},

      {"sin", sin},
      {"cos", cos},
      {"tan", [](Expr x) { return sin(x) / cos(x); }},
      {"sinc", sinc},
      {"asin", [](Expr x) { return atan2(x, other_leg(x)); }},
      {"acos", [](Expr x) { return atan2(other_leg(x), x); }},
      {"atan", [](Expr x) { return atan2(x, 1); }},
      {"atan2", [](Expr y, Expr x) { return atan2(y, x); }},
      {"deg2rad", [](Expr x) { return x * (pi / 180); }},
      {"rad2deg", [](Expr x) { return x * (180 / pi); }},

      {"sinh", sinh},
      {"cosh", cosh},
      {"tanh", tanh},
      {"asinh", asinh},
      {"acosh", acosh},
      {"atanh", atanh},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
