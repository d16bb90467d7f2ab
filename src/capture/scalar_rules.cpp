// The rows restate ATen's composites and derivative formulas, as far as those touch a number.
// tests/cpp/scalars sweeps each against eager.

#include "capture/scalar_rules.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

namespace stoker::capture {
namespace {

/// From a generic lambda that serves doubles and tensors.
template <class Generic>
constexpr ScalarFunction function_of(Generic /*function*/) {
  return {.on_host = [](double x) -> double { return Generic()(x); },
          .in_program = [](const at::Tensor& x) -> at::Tensor { return Generic()(x); }};
}

constexpr auto kComplement = function_of([](auto x) { return 1 - x; });
constexpr auto kLessOne = function_of([](auto x) { return x - 1; });
constexpr auto kDropoutScale = function_of([](auto p) { return 1 / (1 - p); });
constexpr ScalarFunction kLogarithm{.on_host = [](double x) { return std::log(x); },
                                    .in_program = [](const at::Tensor& x) { return x.log(); },
                                    .is_exact = false};

constexpr auto kNonzero = function_of([](auto x) { return x != 0; });
constexpr auto kPositive = function_of([](auto x) { return x > 0; });
constexpr auto kProperFraction = function_of([](auto p) { return p * (1 - p) > 0; });

constexpr ScalarUse kFactor{"mul", "other"};
constexpr ScalarUse kFactorUnlessOne{.op = "mul", .argument = "other", .skips_one = true};
constexpr ScalarUse kKeptShare{"bernoulli", "p", kComplement};
constexpr ScalarUse kKeptDivisor{"div", "other", kComplement};

std::vector<ScalarRule> make_scalar_rules() {
  // clang-format off
  return {
      // Arithmetic.
      {"add", "other"},
      {"sub", "other"},
      {"rsub", "other"},
      {.op = "add", .argument = "alpha", .derivative = {kFactorUnlessOne}},
      {.op = "sub", .argument = "alpha", .derivative = {kFactorUnlessOne}},
      {.op = "rsub", .argument = "alpha", .derivative = {kFactorUnlessOne}},
      {.op = "mul", .derivative = {kFactor}},
      {.op = "div", .derivative = {{"div"}}},
      {"floor_divide", "other"},
      {"remainder", "other"},
      {"fmod", "other"},
      {.op = "subtract", .parts = {{"sub"}}},
      {.op = "multiply", .parts = {{"mul"}}},
      {.op = "divide", .parts = {{"div"}}},
      {.op = "true_divide", .parts = {{"div"}}},
      {.op = "pow", .argument = "exponent", .derivative = {{"pow", "exponent", kLessOne}, kFactor},
       .derivative_domain = kNonzero},
      {.op = "pow", .argument = "self", .derivative = {{"mul", "other", kLogarithm}},
       .derivative_domain = kNonzero},
      {.op = "lerp", .derivative = {{"mul", "other", kComplement}, kFactor}},
      {.op = "addcmul", .derivative = {kFactor}},
      {.op = "addcdiv", .derivative = {{"fill", "value"}, kFactor}},
      {.op = "addmm", .argument = "alpha", .derivative = {kFactorUnlessOne}, .domain = kNonzero},
      {.op = "addmm", .argument = "beta", .derivative = {kFactorUnlessOne}},
      {.op = "baddbmm", .argument = "alpha", .derivative = {kFactorUnlessOne}, .domain = kNonzero},
      {.op = "baddbmm", .argument = "beta", .derivative = {kFactorUnlessOne}},

      // Comparing and choosing. Versions of torch differ on whether a bound has a gradient.
      {"eq"}, {"ne"}, {"lt"}, {"le"}, {"gt"}, {"ge"},
      {.op = "clamp", .argument = "min", .derivative = {{"ge", "other"}, {"gt", "other"}}},
      {.op = "clamp", .argument = "max", .derivative = {{"le", "other"}, {"lt", "other"}}},
      {.op = "clamp_min", .derivative = {{"ge", "other"}, {"gt", "other"}}},
      {.op = "clamp_max", .derivative = {{"le", "other"}, {"lt", "other"}}},
      {.op = "clip", .parts = {{"clamp"}}},
      {.op = "where", .parts = {{"scalar_tensor", "s"}}},
      {"masked_fill"},

      // Filling and drawing.
      {"fill"}, {"full"}, {"full_like"}, {"new_full"}, {"scalar_tensor"},
      {"bernoulli"}, {"normal"}, {"uniform"},
      {.op = "dropout", .parts = {kKeptShare, kKeptDivisor, {"native_dropout"}},
       .domain = kProperFraction, .may_ignore = true},
      {.op = "feature_dropout", .parts = {kKeptShare, kKeptDivisor},
       .domain = kProperFraction, .may_ignore = true},
      {.op = "native_dropout",
       .derivative = {{"native_dropout_backward", "scale", kDropoutScale},
                      {"mul", "other", kDropoutScale}},
       .domain = kProperFraction},
      {.op = "native_dropout_backward", .derivative = {kFactor}},

      // Normalisation.
      {.op = "layer_norm", .parts = {{"native_layer_norm"}}},
      {"native_layer_norm"},
      {.op = "group_norm", .parts = {{"native_group_norm"}}},
      {.op = "native_group_norm", .derivative = {{"sub", "other"}}},
      {.op = "instance_norm", .parts = {{"batch_norm"}}},
      {.op = "batch_norm", .parts = {{"_batch_norm_impl_index"}, {"native_batch_norm"}}},
      {.op = "_batch_norm_impl_index", .argument = "momentum",
       .parts = {{"native_batch_norm"}, {"cudnn_batch_norm", "exponential_average_factor"}}},
      {.op = "_batch_norm_impl_index", .argument = "eps",
       .parts = {{"native_batch_norm"}, {"cudnn_batch_norm", "epsilon"}}, .domain = kPositive},
      {"native_batch_norm", "momentum"},
      {.op = "native_batch_norm", .argument = "eps", .derivative = {{"native_batch_norm_backward"}}},
      {.op = "native_batch_norm_backward", .derivative = {{"add", "other"}}},
      {"cudnn_batch_norm", "exponential_average_factor"},
      {.op = "cudnn_batch_norm", .argument = "epsilon",
       .derivative = {{"cudnn_batch_norm_backward"}, {"native_batch_norm_backward", "eps"}}},
      {.op = "cudnn_batch_norm_backward", .derivative = {kAnyUse}},

      // Losses.
      {.op = "huber_loss", .derivative = {{"huber_loss_backward"}}},
      {.op = "huber_loss_backward", .derivative = {{"huber_loss_backward"}, {"lt", "other"}}},
      {.op = "smooth_l1_loss", .derivative = {{"smooth_l1_loss_backward"}}, .domain = kPositive},
      {.op = "smooth_l1_loss_backward",
       .derivative = {{"smooth_l1_loss_backward"}, {"lt", "other"}, {"div", "other"}},
       .domain = kPositive},

      // Activations.
      {.op = "leaky_relu", .derivative = {{"leaky_relu_backward"}}},
      {.op = "leaky_relu_backward", .derivative = {{"leaky_relu_backward"}}},
      {.op = "hardtanh", .derivative = {{"hardtanh_backward"}}},
      {.op = "hardtanh_backward", .derivative = {{"hardtanh_backward"}}},
      {.op = "threshold", .argument = "threshold", .derivative = {{"threshold_backward"}}},
      {"threshold", "value"},
      {.op = "threshold_backward", .derivative = {{"threshold_backward"}}},
      {.op = "softplus", .derivative = {{"softplus_backward"}}},
      {.op = "softplus_backward", .derivative = {kAnyUse}},
      {.op = "elu", .derivative = {{"elu_backward"}}},
      {.op = "elu_backward", .derivative = {kAnyUse}},

      // Lists of tensors, which optimizers update without gradients.
      {.op = "_foreach_add", .derivative = {kAnyUse}},
      {.op = "_foreach_sub", .derivative = {kAnyUse}},
      {.op = "_foreach_mul", .derivative = {kAnyUse}},
      {.op = "_foreach_div", .derivative = {kAnyUse}},
      {.op = "_foreach_pow", .derivative = {kAnyUse}},
      {.op = "_foreach_lerp", .derivative = {kAnyUse}},
      {.op = "_foreach_addcmul", .derivative = {kAnyUse}},
      {.op = "_foreach_addcdiv", .derivative = {kAnyUse}},
      {.op = "_foreach_clamp_min", .derivative = {kAnyUse}},
      {.op = "_foreach_clamp_max", .derivative = {kAnyUse}},
      {.op = "_foreach_maximum", .derivative = {kAnyUse}},
      {.op = "_foreach_minimum", .derivative = {kAnyUse}},
  };
  // clang-format on
}

const std::vector<ScalarRule>& scalar_rules() {
  static const std::vector<ScalarRule> rules = make_scalar_rules();
  return rules;
}

}  // namespace

std::string_view rule_name(std::string_view op) {
  constexpr std::string_view kLibrary = "aten::";
  if (!op.starts_with(kLibrary)) {
    return {};
  }
  op.remove_prefix(kLibrary.size());
  op.remove_suffix(op.ends_with('_') ? 1 : 0);
  return op;
}

bool has_scalar_rule(std::string_view name) {
  return std::ranges::count(scalar_rules(), name, &ScalarRule::op) > 0;
}

const ScalarRule* find_scalar_rule(std::string_view name, std::string_view argument) {
  const auto found = std::ranges::find_if(scalar_rules(), [&](const ScalarRule& rule) {
    return rule.op == name && (rule.argument.empty() || rule.argument == argument);
  });
  return found != scalar_rules().end() ? &*found : nullptr;
}

}  // namespace stoker::capture
