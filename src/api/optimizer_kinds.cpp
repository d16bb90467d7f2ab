#include "api/optimizer_kinds.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <mutex>

#include "optim/stock_check.h"

namespace stoker::api {
namespace {

using namespace torch::optim;
using enum optim::Hyper;

template <class Options>
GroupOptions read(const OptimizerOptions& erased) {
  const auto& options = static_cast<const Options&>(erased);
  GroupOptions group;
  auto& [flags, numbers] = group;
  numbers[lr] = options.lr();
  numbers[weight_decay] = options.weight_decay();
  if constexpr (std::is_same_v<Options, SGDOptions>) {
    numbers[momentum] = options.momentum();
    numbers[dampening] = options.dampening();
    flags.has_momentum = options.momentum() != 0;
    flags.nesterov = options.nesterov();
  } else if constexpr (std::is_same_v<Options, RMSpropOptions>) {
    numbers[eps] = options.eps();
    numbers[alpha] = options.alpha();
    numbers[momentum] = options.momentum();
    flags.has_momentum = options.momentum() > 0;
    flags.centered = options.centered();
  } else if constexpr (std::is_same_v<Options, AdagradOptions>) {
    numbers[eps] = options.eps();
    numbers[lr_decay] = options.lr_decay();
  } else {
    numbers[eps] = options.eps();
    std::tie(numbers[beta1], numbers[beta2]) = options.betas();
    flags.amsgrad = options.amsgrad();
    flags.decoupled_decay = std::is_same_v<Options, AdamWOptions>;
  }
  flags.decays = options.weight_decay() != 0;
  return group;
}

/// The inverse of `read`.
template <class Options>
Options make_options(const optim::Flags& flags, const optim::PerHyper<double>& numbers) {
  Options options(numbers[lr]);
  options.weight_decay(numbers[weight_decay]);
  if constexpr (std::is_same_v<Options, SGDOptions>) {
    options.momentum(numbers[momentum]).dampening(numbers[dampening]).nesterov(flags.nesterov);
  } else if constexpr (std::is_same_v<Options, RMSpropOptions>) {
    options.eps(numbers[eps]).alpha(numbers[alpha]).momentum(numbers[momentum]);
    options.centered(flags.centered);
  } else if constexpr (std::is_same_v<Options, AdagradOptions>) {
    options.eps(numbers[eps]).lr_decay(numbers[lr_decay]);
  } else {
    options.eps(numbers[eps]).betas({numbers[beta1], numbers[beta2]}).amsgrad(flags.amsgrad);
  }
  return options;
}

template <class State>
StateFields fields(OptimizerParamState& erased) {
  auto& state = static_cast<State&>(erased);
  if constexpr (std::is_same_v<State, SGDParamState>) {
    return {nullptr, {&state.momentum_buffer()}};
  } else if constexpr (std::is_same_v<State, RMSpropParamState>) {
    return {&state.step(), {&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()}};
  } else if constexpr (std::is_same_v<State, AdagradParamState>) {
    return {&state.step(), {&state.sum()}};
  } else {
    return {&state.step(), {&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()}};
  }
}

template <class State>
std::unique_ptr<OptimizerParamState> make_state() {
  return std::make_unique<State>();
}

template <class Stock, class Options>
optim::Parameter run_stock(const OptimizerKind& kind, const optim::Flags& flags,
                           const optim::Sample& sample) {
  // The constructor rejects some options that a group may be given later.
  Stock optimizer(std::vector{sample.value}, Options(sample.numbers[lr]));
  optimizer.param_groups()[0].set_options(
      std::make_unique<Options>(make_options<Options>(flags, sample.numbers)));
  for (const at::Tensor& gradient : sample.gradients) {
    sample.value.mutable_grad() = gradient;
    optimizer.step();
  }
  optim::Parameter parameter{sample.value, sample.value.grad()};
  if (!optimizer.state().empty()) {
    const StateFields state = kind.fields(*optimizer.state().begin()->second);
    std::ranges::transform(state.buffers, parameter.buffers.begin(), [](const at::Tensor* buffer) {
      return buffer != nullptr ? *buffer : at::Tensor();
    });
    if (state.step != nullptr) {
      parameter.counters.step = at::scalar_tensor(*state.step, at::kDouble);
    }
  }
  return parameter;
}

template <class Stock, class Options>
std::optional<std::string> check(const OptimizerKind& kind, const optim::Flags& flags) {
  static std::mutex mutex;
  static std::vector<optim::Flags> passed;
  const std::scoped_lock lock(mutex);
  if (std::ranges::count(passed, flags) != 0) {
    return std::nullopt;
  }
  auto difference = optim::check_against_stock(
      kind.rule, flags, at::kCPU,
      [&](const optim::Sample& sample) { return run_stock<Stock, Options>(kind, flags, sample); });
  if (!difference) {
    passed.push_back(flags);
  }
  return difference;
}

template <class Stock, class Options, class State>
const OptimizerKind* match(const Optimizer& optimizer) {
  constexpr std::string_view rule = std::is_same_v<Stock, SGD>       ? "SGD"
                                    : std::is_same_v<Stock, RMSprop> ? "RMSprop"
                                    : std::is_same_v<Stock, Adagrad> ? "Adagrad"
                                                                     : "Adam";
  // Adagrad makes its state when it is constructed.
  static const OptimizerKind kind{
      optim::rule_named(rule), read<Options>,
      fields<State>,           std::is_same_v<Stock, Adagrad> ? nullptr : make_state<State>,
      check<Stock, Options>,   typeid(Stock)};
  return dynamic_cast<const Stock*>(&optimizer) != nullptr ? &kind : nullptr;
}

}  // namespace

const OptimizerKind* kind_of(const Optimizer& optimizer) {
  for (const auto matcher :
       {match<Adam, AdamOptions, AdamParamState>, match<AdamW, AdamWOptions, AdamWParamState>,
        match<SGD, SGDOptions, SGDParamState>, match<RMSprop, RMSpropOptions, RMSpropParamState>,
        match<Adagrad, AdagradOptions, AdagradParamState>}) {
    if (const OptimizerKind* kind = matcher(optimizer)) {
      return kind;
    }
  }
  return nullptr;
}

std::unique_ptr<OptimizerParamState> make_zero_state(const OptimizerKind& kind,
                                                     const optim::Flags& flags,
                                                     const at::Tensor& value) {
  std::unique_ptr<OptimizerParamState> state = kind.make_state();
  const std::array<bool, 3> needs = kind.rule.needs(flags);
  for (size_t i = 0; i < needs.size(); ++i) {
    if (needs[i]) {
      *kind.fields(*state).buffers[i] = at::zeros_like(value);
    }
  }
  return state;
}

}  // namespace stoker::api
