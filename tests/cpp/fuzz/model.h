#pragma once

// The network and the optimizers that a program trains with.

#include <torch/torch.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "program.h"

namespace stoker::fuzz {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;

/// Of the input and of the hidden layer, so that a statement can work on either.
inline constexpr int64_t kWidth = 4;
inline constexpr int64_t kOutputs = 2;
inline constexpr int64_t kDatasetRows = 64;

struct Network : nn::Module {
  explicit Network(const Program& program) {
    if (program.batch_norm) {
      // A small epsilon would magnify the rounding errors in a constant column.
      norm = register_module("norm", nn::BatchNorm1d(nn::BatchNorm1dOptions(kWidth).eps(0.01)));
      nn::init::uniform_(norm->bias, -0.5, 0.5);
    }
    to(torch::kDouble);
  }

  nn::Linear first = register_module("first", nn::Linear(kWidth, kWidth));
  nn::BatchNorm1d norm = nullptr;
  nn::Dropout dropout = register_module("dropout", nn::Dropout(0.25));
  nn::Linear last = register_module("last", nn::Linear(kWidth, kOutputs));
};

/// An optimizer of the user's own, whose `step` has an effect on the host.
struct CountingSgd : optim::SGD {
  using SGD::SGD;

  Tensor step(LossClosure closure) override {
    param_groups()[0].options().set_lr(0.1 / ++steps);
    return SGD::step(std::move(closure));
  }

  int steps = 0;
};

struct AnyOptimizer {
  std::shared_ptr<optim::Optimizer> optimizer;
  std::function<Tensor(optim::Optimizer::LossClosure)> step;
};

inline AnyOptimizer make_optimizer(const OptimizerChoice& choice,
                                   const std::vector<Tensor>& parameters) {
  const auto make = [&]<class Concrete>(std::type_identity<Concrete>, const auto& options) {
    const auto made = std::make_shared<Concrete>(parameters, options);
    return AnyOptimizer{made, [made, choice](const optim::Optimizer::LossClosure& closure) {
                          return choice.called_virtually ? made->step(closure)
                                                         : made->Concrete::step(closure);
                        }};
  };
  // With the default, a gradient that is only rounding error would move its parameter.
  constexpr double kEpsilon = 1e-3;
  const double momentum = choice.extras > 0 ? 0.8 : 0;
  const bool all = choice.extras == 2;
  const double decay = choice.extras == 1 ? 0.05 : 0;
  const auto sgd = optim::SGDOptions(0.05).momentum(momentum).weight_decay(decay).nesterov(all);
  switch (choice.algorithm) {
    case Algorithm::Sgd:
      return make(std::type_identity<optim::SGD>(), sgd);
    case Algorithm::Adam:
      return make(std::type_identity<optim::Adam>(),
                  optim::AdamOptions(0.02).eps(kEpsilon).weight_decay(decay).amsgrad(all));
    case Algorithm::AdamW:
      return make(std::type_identity<optim::AdamW>(),
                  optim::AdamWOptions(0.02).eps(kEpsilon).weight_decay(decay).amsgrad(all));
    case Algorithm::RmsProp:
      return make(std::type_identity<optim::RMSprop>(), optim::RMSpropOptions(0.003)
                                                            .eps(kEpsilon)
                                                            .weight_decay(decay)
                                                            .momentum(momentum)
                                                            .centered(all));
    case Algorithm::Adagrad:
      return make(
          std::type_identity<optim::Adagrad>(),
          optim::AdagradOptions(0.05).eps(kEpsilon).weight_decay(decay).lr_decay(0.1 * all));
    default:
      return make(std::type_identity<CountingSgd>(), sgd);
  }
}

}  // namespace stoker::fuzz
