// Sweeps each rule of capture/scalar_rules.cpp against eager.

#include <gtest/gtest.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

#include <limits>

#include "capture/recording.h"
#include "capture/runtime_scalars.h"
#include "passes/lowering/stream_check.h"

namespace {

using stoker::capture::RuntimeScalar;
using torch::Scalar;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

enum Flags : uint8_t {
  kIntegers = 1,  ///< It takes integer tensors.
  kPoints = 2,    ///< And 0-dim ones.
  kSameBits = 4,  ///< Its lowering rounds as ATen does.
  kNoGradient = 8,
  kOneDerivative = 16,  ///< Its double backward needs the recorded value.
  kCallsAten = 32,
  kPointwise = kIntegers | kPoints,
  kExact = kPointwise | kSameBits,
};

struct Case {
  std::string name;
  std::string op;
  /// A position or a keyword.
  std::variant<int, std::string> where;
  int flags;
  std::function<Tensor(const Tensor& x, const Tensor& y, const Scalar& c)> call;
  int item = -1;
};

Tensor wrapped(const Scalar& c) { return at::native::wrapped_scalar_tensor(c); }
double real(const Scalar& c) { return c.toDouble(); }
Tensor channels(const Tensor& x) { return x.detach()[0].abs() + 1.1; }

Tensor batch_norm(const Tensor& x, const Tensor& y, bool training, double momentum, double eps) {
  const Tensor mean = channels(y);
  const Tensor variance = channels(x);
  const Tensor result =
      at::batch_norm(x, y[0], y[1], mean, variance, training, momentum, eps, true);
  return at::vstack({result, mean, variance});
}

#define CALL(result)                                                     \
  []([[maybe_unused]] const Tensor& x, [[maybe_unused]] const Tensor& y, \
     const Scalar& c) -> Tensor { return result; }
#define UPDATE(statement)             \
  CALL(([&] {                         \
    Tensors xs{x.clone(), y.clone()}; \
    statement;                        \
    return at::stack(xs);             \
  }()))

// clang-format off
const std::vector<Case> kCases{
    {"add", "add", 1, kExact, CALL(x + wrapped(c))},
    {"add_scalar", "add", 1, kExact, CALL(x + c)},
    {"add_in_place", "add_", 1, kExact, CALL(x.clone().add_(wrapped(c)))},
    {"add_alpha", "add", "alpha", kPointwise, CALL(x.add(y, c))},
    {"add_alpha_to_a_view", "add_", "alpha", kIntegers, CALL(x.clone()[1].add_(y[0], c))},
    {"sub", "sub", 1, kExact, CALL(x - wrapped(c))},
    {"sub_alpha", "sub", "alpha", kPointwise, CALL(x.sub(y, c))},
    {"subtract_alpha", "subtract", "alpha", kPointwise, CALL(x.subtract(y, c))},
    {"rsub", "rsub", 1, kExact, CALL(at::rsub(x, c))},
    {"rsub_alpha", "rsub", "alpha", kPointwise, CALL(at::rsub(x, y, c))},
    {"mul", "mul", 1, kExact, CALL(x * wrapped(c))},
    {"mul_first", "mul", 0, kPointwise, CALL(wrapped(c) * x)},
    {"mul_scalar", "mul", 1, kExact, CALL(x * c)},
    {"mul_in_place", "mul_", 1, kExact, CALL(x.clone().mul_(wrapped(c)))},
    {"multiply", "multiply", 1, kExact, CALL(x.multiply(c))},
    {"div", "div", 1, kExact, CALL(x / wrapped(c))},
    {"div_first", "div", 0, kPointwise, CALL(wrapped(c) / y)},
    {"div_scalar", "div", 1, kExact, CALL(x / c)},
    {"div_floor", "div", 1, kPointwise, CALL(x.div(wrapped(c), "floor"))},
    {"divide", "divide", 1, kExact, CALL(x.divide(c))},
    {"true_divide", "true_divide", 1, kExact, CALL(x.true_divide(wrapped(c)))},
    {"floor_divide", "floor_divide", 1, kPointwise | kNoGradient, CALL(x.floor_divide(c))},
    {"remainder", "remainder", 1, kPointwise, CALL(x.remainder(c))},
    {"fmod", "fmod", 1, kPointwise, CALL(x.fmod(c))},
    {"pow", "pow", 1, kPointwise, CALL(x.pow(c))},
    {"pow_in_place", "pow_", 1, kPointwise, CALL(x.abs().pow_(c))},
    {"pow_base", "pow", 0, kPointwise, CALL(at::pow(c, x))},
    {"lerp", "lerp", 2, kPoints, CALL(x.lerp(y, c))},
    {"lerp_in_place", "lerp_", 2, kPoints, CALL(x.clone().lerp_(y, c))},
    {"addcmul", "addcmul", "value", kPointwise, CALL(x.addcmul(x, y, c))},
    {"addcdiv", "addcdiv_", "value", kPoints, CALL(x.clone().addcdiv_(x, y, c))},
    {"addmm_alpha", "addmm", "alpha", kIntegers, CALL(x[0].addmm(x.t(), y, 2, c))},
    {"addmm_beta", "addmm", "beta", kIntegers, CALL(x[0].addmm(x.t(), y, c, 2))},
    {"baddbmm_alpha", "baddbmm", "alpha", 0, CALL(x[0].baddbmm(x.t().unsqueeze(0), y.unsqueeze(0), 1, c))},
    {"baddbmm_beta", "baddbmm", "beta", 0, CALL(x[0].baddbmm(x.t().unsqueeze(0), y.unsqueeze(0), c))},

    {"eq", "eq", 1, kExact, CALL(x == c)},
    {"ne", "ne", 1, kExact, CALL(x != c)},
    {"lt", "lt", 1, kExact, CALL(x < c)},
    {"le", "le", 1, kExact, CALL(x <= c)},
    {"gt", "gt", 1, kExact, CALL(x > c)},
    {"ge_in_place", "ge_", 1, kExact, CALL(x.clone().ge_(c))},
    {"clamp_low", "clamp", 1, kExact, CALL(x.clamp(c, 2))},
    {"clamp_high", "clamp_", "max", kExact, CALL(x.clone().clamp_({}, c))},
    {"clamp_min", "clamp_min", 1, kExact, CALL(x.clamp_min(c))},
    {"clamp_max", "clamp_max", 1, kExact, CALL(x.clamp_max(c))},
    {"clip", "clip", 2, kExact, CALL(x.clip(-1, c))},
    {"where_self", "where", 1, kExact, CALL(at::where(y > 0, c, x))},
    {"where_other", "where", 2, kExact, CALL(at::where(y > 0, x, c))},
    {"where_both", "where", 2, kExact, CALL(at::where(y > 0, 1.0, c))},
    {"masked_fill", "masked_fill", 2, kExact, CALL(x.masked_fill(y > 0, c))},

    {"fill", "fill_", 1, kExact, CALL(x.clone().fill_(c))},
    {"full", "full", 1, kExact, CALL(at::full({2, 3}, c, x.options()))},
    {"full_like", "full_like", 1, kExact, CALL(at::full_like(x.t(), c))},
    {"new_full", "new_full", 2, kExact, CALL(x.new_full({3}, c))},
    {"scalar_tensor", "scalar_tensor", 0, kExact, CALL(at::scalar_tensor(c, x.options()))},
    {"bernoulli", "bernoulli", 1, kExact | kNoGradient, CALL(x.bernoulli(real(c)))},
    {"bernoulli_in_place", "bernoulli_", 1, kExact, CALL(x.clone().bernoulli_(real(c)))},
    {"normal_mean", "normal_", 1, kPoints | kSameBits, CALL(x.clone().normal_(real(c), 2))},
    {"normal_deviation", "normal_", 2, kPoints | kSameBits, CALL(x.clone().normal_(1, real(c)))},
    {"normal_around", "normal", 1, kSameBits | kCallsAten, CALL(at::normal(x, real(c)))},
    {"uniform", "uniform_", 2, kSameBits | kCallsAten, CALL(x.clone().uniform_(-1, real(c)))},
    {"dropout", "dropout", 1, kPoints | kSameBits, CALL(at::dropout(x, real(c), true))},
    {"dropout_in_place", "dropout_", 1, kSameBits, UPDATE(at::dropout_(xs[0], real(c), true))},
    {"dropout_off", "dropout", 1, kSameBits, CALL(at::dropout(x * y, real(c), false))},
    {"feature_dropout", "feature_dropout", 1, kSameBits, CALL(at::feature_dropout(x.view({4, 3, 2}), real(c), true))},
    {"native_dropout", "native_dropout", 1, 0, CALL(std::get<0>(at::native_dropout(x, real(c), true)))},

    {"layer_norm", "layer_norm", 4, 0, CALL(at::layer_norm(x, {6}, y[0], y[1], real(c)))},
    {"group_norm", "group_norm", 4, 0, CALL(at::group_norm(x, 2, y[0], y[1], real(c)))},
    {"instance_norm", "instance_norm", 7, 0, CALL(at::instance_norm(x.view({2, 2, 6}), {}, {}, {}, {}, true, 0.1, real(c), true))},
    {"batch_norm_momentum", "batch_norm", 6, 0, CALL(batch_norm(x, y, true, real(c), 0.1))},
    {"batch_norm_eps", "batch_norm", 7, 0, CALL(batch_norm(x, y, true, 0.1, real(c)))},
    {"batch_norm_eval", "batch_norm", 7, 0, CALL(batch_norm(x, y, false, 0.1, real(c)))},
    {"huber_loss", "huber_loss", 3, kPoints, CALL(at::huber_loss(x, y, at::Reduction::Mean, real(c)))},
    {"smooth_l1_loss", "smooth_l1_loss", 3, kPoints, CALL(at::smooth_l1_loss(x, y, at::Reduction::None, real(c)))},
    {"leaky_relu", "leaky_relu", 1, kPoints, CALL(at::leaky_relu(x, c))},
    {"leaky_relu_in_place", "leaky_relu_", 1, 0, UPDATE(at::leaky_relu_(xs[0], c))},
    {"hardtanh", "hardtanh", 2, kPointwise, CALL(at::hardtanh(x, -2, c))},
    {"threshold", "threshold", 1, kPointwise, CALL(at::threshold(x, c, 3))},
    {"threshold_value", "threshold", 2, kPointwise, CALL(at::threshold(x, 1, c))},
    {"softplus_beta", "softplus", 1, kOneDerivative, CALL(at::softplus(x, c))},
    {"softplus_threshold", "softplus", 2, kOneDerivative, CALL(at::softplus(x, 1, c))},
    {"elu", "elu", 1, kOneDerivative, CALL(at::elu(x, c))},
    {"elu_in_place", "elu_", 1, kOneDerivative, UPDATE(at::elu_(xs[0], c))},

    {"foreach_add", "_foreach_add_", 1, kExact | kNoGradient, UPDATE(at::_foreach_add_({xs[0]}, c))},
    {"foreach_add_alpha", "_foreach_add_", "alpha", kPointwise | kNoGradient, UPDATE(at::_foreach_add_(xs, {y, x}, c))},
    {"foreach_sub", "_foreach_sub", 1, kExact | kNoGradient, CALL(at::_foreach_sub({x, y}, {2, c})[1]), 1},
    {"foreach_mul", "_foreach_mul", 1, kExact | kNoGradient, CALL(at::_foreach_mul({x, y}, c)[0])},
    {"foreach_div", "_foreach_div", 1, kExact | kNoGradient, CALL(at::_foreach_div({x, y}, std::vector<Scalar>{c, 2})[0]), 0},
    {"foreach_pow", "_foreach_pow", 1, kPointwise | kNoGradient, CALL(at::_foreach_pow({x, y}, c)[0])},
    {"foreach_pow_base", "_foreach_pow", 0, kPointwise | kNoGradient, CALL(at::_foreach_pow(c, {x, y})[0])},
    {"foreach_lerp", "_foreach_lerp_", 2, kPoints | kNoGradient, UPDATE(at::_foreach_lerp_(xs, {y, x}, c))},
    {"foreach_addcmul", "_foreach_addcmul_", 3, kPointwise | kNoGradient, UPDATE(at::_foreach_addcmul_(xs, {x, y}, {y, y}, c))},
    {"foreach_addcdiv", "_foreach_addcdiv_", 3, kPoints | kNoGradient, UPDATE(at::_foreach_addcdiv_(xs, {x, x}, {y, y}, {2, c})), 1},
    {"foreach_clamp_min", "_foreach_clamp_min", 1, kExact | kNoGradient, CALL(at::_foreach_clamp_min({x, y}, c)[0])},
    {"foreach_clamp_max", "_foreach_clamp_max", 1, kExact | kNoGradient, CALL(at::_foreach_clamp_max({x, y}, c)[0])},
    {"foreach_maximum", "_foreach_maximum", 1, kExact | kNoGradient, CALL(at::_foreach_maximum({x, y}, c)[0])},
    {"foreach_minimum", "_foreach_minimum", 1, kExact | kNoGradient, CALL(at::_foreach_minimum({x, y}, c)[0])},
};
// clang-format on

void PrintTo(const Case& entry, std::ostream* out) { *out << entry.name; }

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Values at which no op branches, and those at which some do or raise.
struct Values {
  std::vector<Scalar> ordinary;
  std::vector<Scalar> special;
};
const Values kReals{{0.3, 0.7, 0.45, 0.1, 0.9},
                    {1.0, 0.5, 2.0, 3.0, 1.5, -0.5, -1.0, -2.0, -0.3, 0.0, -0.0, 1e39, kInfinity,
                     std::numeric_limits<double>::quiet_NaN()}};
const Values kWholes{{4, 5, 6, 7, 8}, {1, 2, 3, -1, -2, 0, int64_t{1} << 40}};

struct Setting {
  at::ScalarType dtype = at::kFloat;
  const Values* values = &kReals;
  /// How often the result is differentiated.
  int order = 0;
  bool is_point = false;
  /// The compiled function is the forward alone.
  bool is_forward = false;
  std::string backend = "auto";
};

Tensors differentiate(const Tensor& result, const Tensors& inputs, int order) {
  Tensors all{result};
  for (Tensor root = result; order > 0 && root.requires_grad(); --order) {
    // Not linear, so that there is a second derivative, and uneven, so that a norm has a first.
    const Tensor weights = (at::arange(root.numel(), root.options()) % 7 + 1).view(root.sizes());
    const Tensors grads = torch::autograd::grad({(root * (root + 1) * weights).sum()}, inputs, {},
                                                order > 1, order > 1, /*allow_unused=*/true);
    root = grads[0].defined() ? grads[0] : at::zeros({});
    std::ranges::copy_if(grads, std::back_inserter(all), &Tensor::defined);
  }
  std::ranges::transform(all, all.begin(), [](const Tensor& t) { return t.detach(); });
  return all;
}

/// A case as a compiled function of its scalar, with the part of the host that goes with that.
class Sweep {
 public:
  Sweep(const Case& entry, Setting setting)
      : case_(entry),
        setting_(std::move(setting)),
        compiled_([this](const Tensor& x, const Tensor& y,
                         const Tensor& scalar) { return inside(x, y, scalar); },
                  {.backend = setting_.backend, .pure = true}) {}

  stoker::Stats stats() const { return compiled_.stats(); }

  /// Returns false if eager raises.
  bool compare(const Scalar& number) {
    SCOPED_TRACE(testing::Message() << "at " << number << " in " << setting_.dtype << ", order "
                                    << setting_.order << (setting_.is_point ? ", 0-dim" : "")
                                    << (setting_.is_forward ? ", forward" : ""));
    number_ = number;
    const auto [expected, error] = attempt([this](auto&&... all) { return inside(all...); });
    const auto [actual, actual_error] = attempt(compiled_);
    EXPECT_EQ(actual_error, error);
    EXPECT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
      EXPECT_EQ(actual[i].dtype(), expected[i].dtype());
      EXPECT_EQ(actual[i].strides(), expected[i].strides());
      EXPECT_TRUE(is_close(actual[i], expected[i])) << "result " << i << ":\n"
                                                    << actual[i] << "\nbut eager gives\n"
                                                    << expected[i];
    }
    return error.empty();
  }

  /// Records at some ordinary values, and expects another to replay. Returns false if eager raises.
  bool warm_up(bool must_replay) {
    const std::vector<Scalar>& values = setting_.values->ordinary;
    if (!std::ranges::all_of(values, [&](const Scalar& c) { return compare(c); })) {
      return false;
    }
    expect_replay(must_replay);
    return true;
  }

  void expect_replay(bool must_replay) {
    const stoker::Stats before = stats();
    compare(setting_.values == &kReals ? Scalar(0.625) : Scalar(9));
    if (must_replay) {
      EXPECT_GT(stats().replays, before.replays) << compiled_.explain();
      EXPECT_EQ(stats().recordings + stats().eager_calls, before.recordings + before.eager_calls)
          << compiled_.explain();
    }
  }

 private:
  Tensors inside(const Tensor& x, const Tensor& y, const Tensor& scalar) const {
    bool is_taken = false;
    RuntimeScalar announced{.item = case_.item, .number = number_, .take = [&] {
                              is_taken = true;
                              return scalar;
                            }};
    if (const int* position = std::get_if<int>(&case_.where)) {
      announced.position = *position;
    } else {
      announced.keyword = std::get<std::string>(case_.where);
    }
    const Tensor result = [&] {
      const stoker::capture::ScalarScope scope("aten::" + case_.op, {announced});
      return case_.call(x, y, number_);
    }();
    if (!is_taken) {
      stoker::capture::check_contents(scalar);
    }
    return setting_.is_forward ? Tensors{result} : differentiate(result, {x, y}, setting_.order);
  }

  /// The results and the generator's state, or the error.
  template <class Function>
  std::pair<Tensors, std::string> attempt(const Function& function) const {
    // Quarters, which hit the bounds that are swept. `y` has no zero.
    const Tensor steps = at::arange(24, at::kDouble).view({4, 6});
    const double unit = at::isFloatingType(setting_.dtype) ? 0.25 : 1;
    Tensors inputs{((steps * 7) % 24 - 10) * unit, ((steps * 5) % 24 * 2 - 19) * unit};
    for (Tensor& input : inputs) {
      input = (setting_.is_point ? input[0][3] : input).to(setting_.dtype, false, /*copy=*/true);
      input.requires_grad_(setting_.order > 0);
    }
    torch::manual_seed(1);
    try {
      Tensors results = function(inputs[0], inputs[1], at::scalar_tensor(number_, number_.type()));
      if (setting_.is_forward) {
        results = differentiate(results[0], inputs, setting_.order);
      }
      results.push_back(at::detail::getDefaultCPUGenerator().get_state());
      return {results, ""};
    } catch (const c10::Error& error) {
      return {{}, error.msg()};
    } catch (const std::exception& error) {
      return {{}, error.what()};
    }
  }

  /// With the tolerances of `torch.testing.assert_close`, against the largest finite element.
  bool is_close(const Tensor& actual, const Tensor& expected) const {
    const bool is_exact = at::globalContext().deterministicAlgorithms() ||
                          ((case_.flags & kSameBits) != 0 && setting_.order == 0);
    const double tolerance = is_exact || !expected.is_floating_point() ? 0
                             : expected.dtype() == at::kDouble         ? 1e-7
                             : expected.dtype() == at::kFloat          ? 1.3e-6
                                                                       : 1.6e-2;
    const double scale = expected.to(at::kDouble).nan_to_num(0, 0, 0).abs().max().item<double>();
    return actual.allclose(expected, 0, tolerance * scale, /*equal_nan=*/true);
  }

  const Case& case_;
  Setting setting_;
  Scalar number_;
  stoker::Compiled<Tensors(const Tensor&, const Tensor&, const Tensor&)> compiled_;
};

class Rule : public testing::TestWithParam<Case> {
 protected:
  static bool has(Flags flag) { return (GetParam().flags & flag) != 0; }
  static int gradients() { return has(kNoGradient) ? 0 : 1; }

  static void sweep(const Setting& setting, bool must_replay = true) {
    Sweep sweep(GetParam(), setting);
    must_replay = sweep.warm_up(must_replay) && must_replay;
    for (const Scalar& number : setting.values->special) {
      sweep.compare(number);
      sweep.expect_replay(must_replay);
    }
  }
};

TEST_P(Rule, ReplaysWithOtherValues) {
  for (const Values* values : {&kReals, &kWholes}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      sweep({.dtype = dtype, .values = values});
    }
    sweep({.dtype = at::kDouble, .values = values, .order = gradients()});
    if (has(kIntegers)) {
      sweep({.dtype = at::kInt, .values = values});
    }
    if (has(kPoints)) {
      sweep({.values = values, .order = gradients(), .is_point = true});
    }
  }
}

TEST_P(Rule, ReachesLaterBackwardPasses) {
  if (!has(kNoGradient)) {
    sweep({.dtype = at::kDouble, .order = 1, .is_forward = true, .backend = "reference"});
    sweep({.dtype = at::kDouble, .order = 2, .backend = "reference"}, !has(kOneDerivative));
  }
}

TEST_P(Rule, KeepsNoBranchThatItWasRecordedIn) {
  for (const Scalar& special : kReals.special) {
    Sweep sweep(GetParam(), {.dtype = at::kDouble, .order = gradients(), .backend = "reference"});
    for (const Scalar& number : {special, special, special, Scalar(0.3)}) {
      sweep.compare(number);
    }
  }
}

TEST_P(Rule, KeepsEagersBitsWhenDeterministic) {
  at::globalContext().setDeterministicAlgorithms(true, false);
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    sweep({.dtype = dtype, .order = gradients(), .backend = "reference"},
          /*must_replay=*/GetParam().name != "pow_base");
  }
  at::globalContext().setDeterministicAlgorithms(false, false);
}

TEST_P(Rule, NeedsNoCallOfAten) {
  Sweep sweep(GetParam(),
              {.dtype = has(kSameBits) ? at::kFloat : at::kDouble, .order = gradients()});
  sweep.warm_up(/*must_replay=*/true);
  // Without AVX2, as on AArch64, ATen's normal numbers come from libm, and are left to it.
  using namespace stoker::passes::lowering;
  const bool draws_otherwise =
      GetParam().op == "normal_" && !matches_aten(Distribution::Normal, stoker::ir::DType::F32);
  EXPECT_EQ(sweep.stats().aten_calls > 0, has(kCallsAten) || draws_otherwise);
}

INSTANTIATE_TEST_SUITE_P(RuntimeScalars, Rule, testing::ValuesIn(kCases),
                         [](const auto& info) { return info.param.name; });

}  // namespace
