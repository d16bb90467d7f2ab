// Activation functions, each beside its backward.

#include <numbers>

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

/// The normal distribution function, exact or in its tanh approximation, as 0.5 + 0.5 * this.
Expr gelu_gate(Expr x, std::string_view approximation) {
  if (approximation == "tanh") {
    return tanh(x * fma(square(x), kSqrtTwoOverPi * kGeluCubic, kSqrtTwoOverPi));
  }
  return erf(x * kSqrtHalf);
}

Expr gelu(Expr x, std::string_view approximation) {
  return x * fma(gelu_gate(x, approximation), 0.5, 0.5);
}

Expr gelu_backward(Expr grad, Expr x, std::string_view approximation) {
  const Expr gate = gelu_gate(x, approximation);
  const Expr density = approximation == "tanh"
                           ? fma(-gate, gate, 1) * fma(square(x), 1.5 * kSqrtTwoOverPi * kGeluCubic,
                                                       0.5 * kSqrtTwoOverPi)
                           : exp(square(x) * -0.5) * (0.5 * kSqrtTwoOverPi);
  return grad * fma(x, density, fma(gate, 0.5, 0.5));
}

Expr silu_backward(Expr grad, Expr x) {
  const Expr gate = sigmoid(x);
  return grad * gate * fma(x, 1 - gate, 1);
}

Expr mish_backward(Expr grad, Expr x) {
  const Expr gate = tanh(log1p(exp(x)));
  return grad * fma(x * sigmoid(x), fma(-gate, gate, 1), gate);
}

Expr elu(Expr x, InRange<Number> alpha, InRange<Number> scale, InRange<Number> input_scale) {
  return where(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale);
}

/// A result tells on which side of zero the input was, unless the slope is negative.
void require_invertible(Number slope) {
  require(slope, [](auto s) { return s >= 0; }, "the slope of an in-place activation is negative");
}

Expr elu_backward(Expr grad, InRange<Number> alpha, InRange<Number> scale,
                  InRange<Number> input_scale, bool is_result, Expr x) {
  if (is_result) {
    require_invertible(alpha);
  }
  const Expr slope = is_result ? x + alpha * scale : exp(x * input_scale) * (alpha * scale);
  return where(x <= 0, grad * input_scale * slope, grad * scale);
}

Expr leaky_relu_backward(Expr grad, Expr x, InRange<Number> slope, bool is_result) {
  if (is_result) {
    require_invertible(slope);
  }
  return where(x > 0, grad, grad * slope);
}

Expr softplus(Expr x, InRange<Number> beta, InRange<Number> threshold) {
  return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
}

// Note [Odds]
// Some of ATen's backwards compute a sigmoid as odds / (odds + 1). That reaches 0 and 1 later than
// `sigmoid` does, so their rules take the same form.

Expr softplus_backward(Expr grad, Expr x, InRange<Number> beta, InRange<Number> threshold) {
  const Expr odds = exp(x * beta);
  return where(x * beta > threshold, grad, grad * odds / (odds + 1));
}

Expr hardtanh_backward(Expr grad, Expr x, InRange<Number> low, InRange<Number> high) {
  for (const Number& bound : {low, high}) {
    // ATen's vector and scalar loops disagree there.
    require(bound, [](auto b) { return b <= kInfinity; }, "a bound is NaN");
  }
  return where((x > low) & (x < high), grad, 0);
}

Expr hardswish_backward(Expr grad, Expr x) {
  return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad));
}

/// `value` where `x` lies further than `lambda` from zero, and 0 elsewhere.
Expr beyond(Expr value, Expr x, double lambda) {
  return where(abs(x) <= x.scalar(lambda), 0, value);
}

Expr softshrink(Expr x, double lambda) {
  return where(x > lambda, x - lambda, where(x < -lambda, x + lambda, x * 0));
}

Expr log_sigmoid_backward(Expr grad, Expr x, Unused /*buffer*/) {
  // See Note [Odds].
  const Expr odds = exp(-abs(x));
  const Expr lesser = odds / (odds + 1);
  return grad * where(x < 0, 1 - lesser, lesser);
}

Results prelu_backward(Expr grad, Expr x, Expr weight) {
  return {where(x > 0, grad, grad * weight), where(x > 0, 0, grad * x)};
}

Expr glu(Expr x, int64_t dim) {
  const int64_t axis = x.axis(dim);
  const Size half = x.size(axis) / 2;
  return x.slice(axis, 0, half) * sigmoid(x.slice(axis, half, half));
}

Expr glu_backward(const Call& call, Expr grad, Expr x, int64_t dim) {
  const int64_t axis = x.axis(dim);
  const Size half = x.size(axis) / 2;
  const Expr gate = sigmoid(x.slice(axis, half, half));
  const Expr first = Part(call.empty()).slice(axis, 0, half).replaced_with(grad * gate);
  return Part(first)
      .slice(axis, half, half)
      .replaced_with((1 - gate) * gate * x.slice(axis, 0, half) * grad);
}

}  // namespace

void add_activation_rules(Rules& rules) {
  // clang-format off
  rules.add(Promotion::Real, {
      {"sigmoid", sigmoid},
      {"sigmoid_backward", [](Expr grad, Expr y) { return grad * (1 - y) * y; }},
      {"tanh_backward", [](Expr grad, Expr y) { return grad * fma(-y, y, 1); }},
      {"gelu", gelu},
      {"gelu_backward", gelu_backward},
      {"silu", [](Expr x) { return x * sigmoid(x); }},
      {"silu_backward", silu_backward},
      {"mish", [](Expr x) { return x * tanh(log1p(exp(x))); }},
      {"mish_backward", mish_backward},
      {"elu", elu},
      {"celu", [](Expr x, double alpha) { return elu(x, {alpha}, {1}, {1 / alpha}); }},
      {"elu_backward", elu_backward},
      {"softplus", softplus},
      {"softplus_backward", softplus_backward},
      {"log_sigmoid_forward", [](Expr x) { return Results{log_sigmoid(x), exp(-abs(x))}; }},
      {"log_sigmoid_backward", log_sigmoid_backward},
      {"glu", glu},
      {"glu_backward", glu_backward},
  });
  rules.add(Promotion::Common, {
      {"relu", [](Expr x) { return maximum(x, 0); }},
      {"threshold", [](Expr x, InRange<Number> edge, InRange<Number> value) { return where(x <= edge, value, x); }},
      {"threshold_backward", [](Expr grad, Expr x, InRange<Number> edge) {
         return where(x <= edge, 0, grad);
       }},
      {"leaky_relu", [](Expr x, InRange<Number> slope) { return where(x > 0, x, x * slope); }},
      {"leaky_relu_backward", leaky_relu_backward},
      {"_prelu_kernel", [](Expr x, Expr weight) { return where(x > 0, x, x * weight); }},
      {"_prelu_kernel_backward", prelu_backward},
      {"hardtanh", [](Expr x, InRange<Number> low, InRange<Number> high) { return clamp(x, low, high); }},
      {"hardtanh_backward", hardtanh_backward},
      {"hardsigmoid", [](Expr x) { return clamp(x + 3, 0, 6) / 6; }},
      {"hardsigmoid_backward", [](Expr grad, Expr x) {
         return where(abs(x) < 3, grad * (1.0 / 6), 0);
       }},
      {"hardswish", [](Expr x) { return x * clamp(x + 3, 0, 6) / 6; }},
      {"hardswish_backward", hardswish_backward},
      {"hardshrink", [](Expr x, double lambda) { return beyond(x, x, lambda); }},
      {"hardshrink_backward", beyond},
      {"softshrink", softshrink},
      {"softshrink_backward", beyond},
      {"native_dropout_backward", [](Expr grad, Expr mask, Number scale) {
         return grad * mask * scale;
       }},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
