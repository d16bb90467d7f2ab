#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/export.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

#include <thread>

#include <fstream>

#include "optim/stock_check.h"
#include "reseal.h"
#include "runtime/warning_log.h"
#include "temporary_folder.h"

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using torch::Tensor;
using namespace torch::optim;

using MakeOptimizer = std::function<std::unique_ptr<Optimizer>(std::vector<Tensor>)>;

template <class Kind, class Options>
MakeOptimizer optimizer(const Options& options) {
  return [=](const std::vector<Tensor>& parameters) {
    const std::vector<OptimizerParamGroup> groups{
        std::vector(parameters.begin(), parameters.begin() + 2),
        std::vector(parameters.begin() + 2, parameters.end())};
    return std::make_unique<Kind>(groups, options);
  };
}

/// In float64, so that rounding cannot hide a wrong rule.
struct Trainer {
  explicit Trainer(const MakeOptimizer& make) {
    torch::manual_seed(0);
    net->push_back(torch::nn::Linear(torch::nn::LinearOptions(3, 4).bias(false)));
    net->push_back(torch::nn::BatchNorm1d(4));
    net->push_back(torch::nn::Tanh());
    net->push_back(torch::nn::Linear(4, 1));
    net->to(torch::kFloat64);
    optimizer = make(net->parameters());
  }

  Tensor step(const Tensor& x) {
    optimizer->zero_grad();
    const Tensor loss = (net->forward(x) - x.slice(1, 0, 1)).square().mean();
    loss.backward();
    optimizer->step();
    return loss.detach();
  }

  stoker::Compiled<Tensor(const Tensor&)> compiled(bool pure) {
    return stoker::compile(
        [this](const Tensor& x) { return step(x); },
        {.modules = {net}, .optimizers = {optimizer.get()}, .fullgraph = true, .pure = pure});
  }

  torch::nn::Sequential net;
  std::unique_ptr<Optimizer> optimizer;
};

Tensor batch() { return torch::randn({8, 3}, torch::kFloat64); }

void expect_same_model(const Trainer& actual, const Trainer& expected) {
  for (const auto& item : expected.net->named_parameters()) {
    EXPECT_TRUE(actual.net->named_parameters()[item.key()].allclose(*item, 1e-7)) << item.key();
  }
  for (const auto& item : expected.net->named_buffers()) {
    EXPECT_TRUE(actual.net->named_buffers()[item.key()].allclose(*item, 1e-7)) << item.key();
  }
}

TEST(MemoryBudget, HasAPureStepRecompute) {
  const auto deep = [] {
    Trainer trainer(optimizer<SGD>(SGDOptions(0.01)));
    for (int layer = 0; layer < 12; ++layer) {
      trainer.net->push_back(torch::nn::Linear(layer == 0 ? 1 : 8, 8));
      trainer.net->push_back(torch::nn::Tanh());
    }
    trainer.net->to(torch::kFloat64);
    trainer.optimizer = std::make_unique<SGD>(trainer.net->parameters(), 0.01);
    return trainer;
  };
  Trainer trainer = deep();
  Trainer eager = deep();
  const auto step = stoker::compile([&](const Tensor& x) { return trainer.step(x); },
                                    {.modules = {trainer.net},
                                     .optimizers = {trainer.optimizer.get()},
                                     .fullgraph = true,
                                     .memory_budget = 0,
                                     .pure = true});
  for (int i = 0; i < 6; ++i) {
    const Tensor x = batch();
    EXPECT_TRUE(step(x).allclose(eager.step(x), 1e-7));
  }
  EXPECT_GT(step.stats().replays, 0);
  EXPECT_THAT(step.graph(), HasSubstr("Recomputation"));
  expect_same_model(trainer, eager);
}

/// By default, and with `.pure`.
struct Compile : testing::TestWithParam<bool> {
  static bool pure() { return GetParam(); }
};
INSTANTIATE_TEST_SUITE_P(Pure, Compile, testing::Bool());
using Export = Compile;
INSTANTIATE_TEST_SUITE_P(Pure, Export, testing::Bool());

TEST_P(Export, TrainsOnAndGivesTheWeightsBack) {
  Trainer trainer(optimizer<Adam>(AdamOptions(0.01)));
  Trainer receiver(optimizer<Adam>(AdamOptions(0.01)));
  const auto step = trainer.compiled(pure());
  for (int i = 0; i < 6; ++i) {
    step(batch());
  }
  const stoker::test::TemporaryFolder folder;
  step.export_to(folder.path() / "step");
  const stoker::LoadedStep loaded = stoker::load(folder.path() / "step");
  for (int i = 0; i < 3; ++i) {
    const Tensor x = batch();
    EXPECT_TRUE(loaded({x})[0].allclose(trainer.step(x), 1e-7));
  }
  EXPECT_THAT(loaded.copy_to(*receiver.net), testing::IsEmpty());
  expect_same_model(receiver, trainer);
}

TEST_P(Export, TakesTheProgramOfTheNextCallOrSaysWhyNot) {
  torch::nn::BatchNorm1d norm(torch::nn::BatchNorm1dOptions(3).affine(false));
  norm->to(torch::kFloat64);
  const auto step = stoker::compile([&](const Tensor& x) { return norm(x); },
                                    {.modules = {norm}, .pure = pure()});
  const auto deferring = stoker::compile(
      [](const Tensor& x) {
        stoker::defer([] {});
        return x + 1;
      },
      {.pure = pure()});
  const stoker::test::TemporaryFolder folder;
  const auto expect_refusal = [&](const auto& function, const char* cause) {
    EXPECT_THAT([&] { function.export_to(folder.path() / "step"); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(cause)));
  };
  for (int i = 0; i < 5; ++i) {
    step(batch());
    deferring(batch());
  }
  expect_refusal(deferring, "the work that it defers");
  norm->eval();
  expect_refusal(step, "is now in evaluation mode");
  for (int i = 0; i < 5; ++i) {
    step(batch());
  }
  norm->train();
  step.export_to(folder.path() / "step");
  const Tensor x = batch();
  EXPECT_TRUE(stoker::load(folder.path() / "step")({x})[0].allclose(norm(x), 1e-7));
}

TEST(Load, AFileMayNotCallAnOpThatNoRecordingHolds) {
  const stoker::test::TemporaryFolder folder;
  std::string header = "STOKER\r\n\1";
  header.resize(64);
  std::ofstream(folder.path() / "step")
      << stoker::test::resealed(header + "arguments 1\nblocks 0\n%0: f32[2] = input\n" +
                                "%1 = call %0 aten::resize_($0, [9], none) -> ()\nreturn\n");
  EXPECT_THAT([&] { stoker::load(folder.path() / "step"); },
              testing::ThrowsMessage<std::invalid_argument>(
                  testing::HasSubstr("aten::resize_ is not among the ops")));
}

class EachOptimizer : public testing::TestWithParam<std::tuple<bool, MakeOptimizer>> {};

TEST_P(EachOptimizer, FollowsASchedulerAndHandsItsStateBack) {
  const auto& [pure, make] = GetParam();
  Trainer eager(make);
  Trainer trainer(make);
  StepLR eager_schedule(*eager.optimizer, 2, 0.7);
  StepLR schedule(*trainer.optimizer, 2, 0.7);
  const auto step = trainer.compiled(pure);
  for (int i = 0; i < 10; ++i) {
    const Tensor x = batch();
    // An eager step in between finds the state, and leaves it, as a replay does.
    EXPECT_TRUE((i == 7 ? trainer.step(x) : step(x)).allclose(eager.step(x), 1e-7)) << i;
    eager_schedule.step();
    schedule.step();
  }
  expect_same_model(trainer, eager);
  EXPECT_GE(step.stats().replays, 6) << step.explain();
  const auto bumps_version = [](const Trainer& owner, const auto& run) {
    const int64_t before = owner.net->parameters()[0]._version();
    run(batch());
    return owner.net->parameters()[0]._version() != before;
  };
  EXPECT_EQ(bumps_version(trainer, step),
            bumps_version(eager, [&](const Tensor& x) { eager.step(x); }));
}

INSTANTIATE_TEST_SUITE_P(
    Stock, EachOptimizer,
    testing::Combine(
        testing::Bool(),
        testing::Values(
            optimizer<SGD>(SGDOptions(0.1)),
            optimizer<SGD>(SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1)),
            optimizer<SGD>(SGDOptions(0.1).momentum(0.9).nesterov(true)),
            optimizer<Adam>(AdamOptions(0.05)),
            optimizer<Adam>(AdamOptions(0.05).betas({0.4, 0.6}).amsgrad(true).weight_decay(0.1)),
            optimizer<AdamW>(AdamWOptions(0.05).weight_decay(0.2)),
            optimizer<RMSprop>(RMSpropOptions(0.01)),
            optimizer<RMSprop>(RMSpropOptions(0.01).centered(true).momentum(0.5).weight_decay(0.1)),
            optimizer<Adagrad>(AdagradOptions(0.1).lr_decay(0.2).initial_accumulator_value(0.5)))));

TEST_P(Compile, SeesEvalFreezingAndANewLayer) {
  const MakeOptimizer adam = optimizer<Adam>(AdamOptions(0.05));
  Trainer eager(adam);
  Trainer trainer(adam);
  const auto step = trainer.compiled(pure());
  const std::function<void(torch::nn::Sequential&)> changes[] = {
      [](auto& net) { net->eval(); }, [](auto& net) { net->parameters()[1].requires_grad_(false); },
      [](auto& net) { net->parameters()[1].requires_grad_(true); },
      [](auto& net) { net->push_back(torch::nn::Tanh()); }};
  for (const auto& change : changes) {
    change(eager.net);
    change(trainer.net);
    const int64_t replays = step.stats().replays;
    for (int i = 0; i < 6; ++i) {
      const Tensor x = batch();
      EXPECT_TRUE(step(x).allclose(eager.step(x), 1e-7));
    }
    EXPECT_GT(step.stats().replays, replays) << step.explain();
  }
  expect_same_model(trainer, eager);
  EXPECT_THAT(step.explain(), HasSubstr(pure() ? "other submodules" : "ran tanh after addmm"));
}

TEST_P(Compile, ClippingThroughTheOptimizerIsNotAStep) {
  const auto train = [](bool compiled) {
    Trainer trainer(optimizer<SGD>(SGDOptions(0.1)));
    const auto body = [&](const Tensor& x) {
      trainer.optimizer->zero_grad();
      trainer.net->forward(x).square().sum().backward();
      const torch::NoGradGuard no_grad;
      torch::nn::utils::clip_grad_value_(trainer.optimizer->param_groups()[0].params(), 0.01);
      trainer.optimizer->step();
    };
    const auto step = stoker::compile(
        body, {.modules = {trainer.net}, .optimizers = {trainer.optimizer.get()}, .pure = pure()});
    for (int i = 0; i < 5; ++i) {
      compiled ? step(batch()) : body(batch());
    }
    EXPECT_EQ(step.stats().replays > 0, compiled) << step.explain();
    return trainer.net->parameters()[0];
  };
  EXPECT_TRUE(train(true).allclose(train(false), 1e-7));
}

TEST_P(Compile, TakesAndReturnsStructures) {
  const auto f = stoker::compile(
      [](const std::vector<Tensor>& xs, std::optional<Tensor> bias, double scale) {
        const Tensor sum = torch::stack(xs).sum(0) * scale;
        return std::tuple{bias ? sum + *bias : sum, xs.size(), std::vector{-sum, Tensor()}};
      },
      {.fullgraph = true, .pure = pure()});
  for (int i = 0; i < 16; ++i) {
    const std::vector<Tensor> xs(i < 4 ? 1 : 2, torch::randn(3));
    const auto bias = i < 8 ? std::nullopt : std::optional(torch::ones(3));
    const double scale = i < 12 ? 2 : 3;
    const auto [value, count, rest] = f(xs, bias, scale);
    const Tensor sum = xs[0] * (scale * xs.size());
    EXPECT_TRUE(value.allclose(bias ? sum + 1 : sum));
    EXPECT_EQ(count, xs.size());
    EXPECT_TRUE(rest[0].allclose(-sum));
    EXPECT_FALSE(rest[1].defined());
  }
  EXPECT_GE(f.stats().replays, 4);
  EXPECT_THAT(f.explain(), HasSubstr("was 2 and is now 3"));
  EXPECT_THAT(f.graph("captured"), HasSubstr("mul"));
}

TEST_P(Compile, ReturnsANumberAndDefersWork) {
  std::vector<float> log;
  const auto f = stoker::compile(
      [&](const Tensor& x) {
        stoker::defer([&](const Tensor& top) { log.push_back(top.item<float>()); }, x.max());
        return x.sum().item<double>();
      },
      {.fullgraph = true, .pure = pure()});
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(f(torch::full({3}, i * 1.0)), 3 * i);
  }
  EXPECT_THAT(log, testing::ElementsAre(0, 1, 2, 3, 4));
  EXPECT_EQ(f.stats().replays, 3);
}

TEST_P(Compile, ANumberThatOnlyHappensToBeReturnedStaysChecked) {
  const auto f = stoker::compile([](const Tensor& x) { return x.sum().item<int>() > 0 ? 1 : -1; },
                                 {.pure = pure()});
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(f(torch::ones(1, torch::kLong)), 1);
  }
  EXPECT_GT(f.stats().replays, 0);
  EXPECT_EQ(f(torch::full(1, 7, torch::kLong)), 1);
}

TEST_P(Compile, ForwardHasABackwardAndASecondDerivative) {
  torch::nn::Linear layer(3, 3);
  const auto body = [&](const Tensor& x) { return layer(x).sin().sum(); };
  const auto f = stoker::compile(body, {.modules = {layer}, .fullgraph = true, .pure = pure()});
  for (int i = 0; i < 7; ++i) {
    const Tensor x = torch::randn({2, 3}, torch::requires_grad());
    const auto derivative = [&](const Tensor& y) {
      const Tensor slope = torch::autograd::grad({y}, {x}, {}, std::nullopt, i == 6)[0];
      return i == 6 ? torch::autograd::grad({slope.sum()}, {x})[0] : slope;
    };
    EXPECT_TRUE(derivative(f(x)).allclose(derivative(body(x)), 1e-4, 1e-6)) << i;
  }
  EXPECT_GT(f.stats().replays, 0) << f.explain();
}

TEST_P(Compile, IsCalledFromSeveralThreads) {
  const auto f = stoker::compile([](const Tensor& x) { return (x.exp() * 2).softmax(0) + x; },
                                 {.pure = pure()});
  const auto work = [&] {
    for (int i = 0; i < 100; ++i) {
      const Tensor x = torch::randn(50);
      EXPECT_TRUE(f(x).allclose((x.exp() * 2).softmax(0) + x, 1e-4, 1e-5));
    }
  };
  std::thread other(work);
  work();
  other.join();
  EXPECT_GT(f.stats().replays, 0);
}

TEST_P(Compile, AnErrorLeavesTheOptimizerAsItWas) {
  Trainer trainer(optimizer<Adam>(AdamOptions(0.05)));
  EXPECT_THAT([&] { trainer.compiled(pure())(torch::ones({2, 9}, torch::kFloat64)); },
              ThrowsMessage<c10::Error>(HasSubstr("mat1 and mat2")));
  EXPECT_TRUE(trainer.optimizer->state().empty());
}

TEST(Pure, RefusesASchedulerInsideTheFunction) {
  Trainer trainer(optimizer<SGD>(SGDOptions(0.1)));
  StepLR schedule(*trainer.optimizer, 1, 0.5);
  const auto step = stoker::compile(
      [&](const Tensor& x) {
        trainer.step(x);
        schedule.step();
      },
      {.modules = {trainer.net},
       .optimizers = {trainer.optimizer.get()},
       .fullgraph = true,
       .pure = true});
  const auto train = [&] {
    for (int i = 0; i < 8; ++i) {
      step(batch());
    }
  };
  EXPECT_THAT(train, ThrowsMessage<stoker::Unsupported>(HasSubstr("stoker::defer")));
}

TEST(Pure, ASpotCheckNamesABrokenPromise) {
  double scale = 2;
  const auto f = stoker::compile([&](const Tensor& x) { return x * scale; }, {.pure = true});
  const stoker::runtime::WarningLog log(stoker::runtime::WarningLog::kMute);
  for (int i = 0; log.warnings().empty(); ++i) {
    ASSERT_LT(i, 10'000);
    scale = f.stats().replays > 0 ? 3 : 2;
    f(torch::ones(2));
  }
  EXPECT_THAT(log.warnings()[0].msg(),
              testing::AllOf(HasSubstr("breaks the promise of `.pure = true`"), HasSubstr("mul")));
  EXPECT_EQ(f(torch::ones({})).item<float>(), 3);
}

TEST_P(Compile, ARateSetInsideTheFunctionTakesEffectAtOnce) {
  const auto train = [](bool compiled) {
    Trainer trainer(optimizer<SGD>(SGDOptions(0.1)));
    const auto body = [&](const Tensor& x, double rate) {
      trainer.optimizer->param_groups()[0].options().set_lr(rate);
      trainer.step(x);
    };
    const auto step = stoker::compile(
        body, {.modules = {trainer.net}, .optimizers = {trainer.optimizer.get()}, .pure = pure()});
    for (const double rate : {0.1, 0.1, 0.1, 0.1, 0.001, 0.001, 0.1, 0.1, 0.001}) {
      compiled ? step(batch(), rate) : body(batch(), rate);
    }
    EXPECT_EQ(step.stats().replays > 0, compiled) << step.explain();
    return trainer.net->parameters()[0];
  };
  EXPECT_TRUE(train(true).allclose(train(false), 1e-7));
}

TEST_P(Compile, UpdatesAParameterThatIsListedTwiceAsTorchDoes) {
  for (const MakeOptimizer& make : {optimizer<SGD>(SGDOptions(0.1).momentum(0.9).weight_decay(0.1)),
                                    optimizer<Adam>(AdamOptions(0.05))}) {
    const auto twice = [&](std::vector<Tensor> parameters) {
      parameters.push_back(parameters.back());
      return make(parameters);
    };
    Trainer eager(twice);
    Trainer trainer(twice);
    const auto step = trainer.compiled(pure());
    for (int i = 0; i < 7; ++i) {
      const Tensor x = batch();
      EXPECT_TRUE(step(x).allclose(eager.step(x), 1e-7)) << i;
    }
    expect_same_model(trainer, eager);
    EXPECT_GT(step.stats().replays, 0) << step.explain();
  }
}

TEST(StockCheck, NamesWhatAnotherTorchWouldComputeDifferently) {
  namespace optim = stoker::optim;
  const auto check = [](double scale) {
    return optim::check_against_stock(
        optim::rule_named("SGD"), {}, at::kCPU, [=](const optim::Sample& sample) {
          for (const Tensor& gradient : sample.gradients) {
            sample.value.sub_(gradient, sample.numbers[optim::Hyper::lr] * scale);
          }
          return optim::Parameter{sample.value, sample.gradients.back()};
        });
  };
  EXPECT_EQ(check(1), std::nullopt);
  EXPECT_THAT(check(1.001), testing::Optional(HasSubstr("another parameter")));
}

TEST(Options, NamesAWrongOption) {
  const auto with = [](const stoker::Options& options) {
    return [=] { stoker::compile([] {}, options); };
  };
  using std::invalid_argument;
  EXPECT_THAT(with({.rng = "quick"}), ThrowsMessage<invalid_argument>(HasSubstr("quick")));
  EXPECT_THAT(with({.backend = "tpu"}), ThrowsMessage<invalid_argument>(HasSubstr("tpu")));
  EXPECT_THAT(with({.optimizers = {nullptr}}),
              ThrowsMessage<invalid_argument>(HasSubstr("optimizers[0] is null")));
}

}  // namespace
