// The C++ API on the simulated accelerator of examples/accelerator.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/compiled_autograd.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

#include <cstring>

#include <stoker/backend_tools.h>
#include "capture/runtime_scalars.h"
#include "hardware.h"

namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using torch::Tensor;

const c10::Device kDevice(sim::kType, 0);

void seed_device(uint64_t seed) {
  at::Generator(at::globalContext().defaultGenerator(kDevice)).set_current_seed(seed);
}

/// Calls it until it would have been compiled.
template <class Function>
void warm(Function& function) {
  for (int call = 0; call < 8; ++call) {
    function(torch::ones(4, kDevice));
  }
}

/// The parameters after some steps, in float64 so that rounding cannot hide a wrong rule.
Tensor train(bool compiles, bool pure = false) {
  torch::manual_seed(0);
  seed_device(0);
  torch::nn::Sequential net(torch::nn::Linear(3, 4), torch::nn::Dropout(0.2), torch::nn::Tanh(),
                            torch::nn::Linear(4, 1));
  net->to(kDevice, torch::kFloat64);
  torch::optim::AdamW optimizer(net->parameters(), 0.01);
  const auto step = [&](const Tensor& x) {
    optimizer.zero_grad();
    const Tensor loss = net->forward(x).square().mean();
    loss.backward();
    optimizer.step();
    return loss.detach();
  };
  auto compiled = stoker::compile(
      step, {.modules = {net}, .optimizers = {&optimizer}, .fullgraph = true, .pure = pure});
  for (int call = 0; call < 10; ++call) {
    optimizer.param_groups()[0].options().set_lr(0.01 / (call + 1));
    const Tensor x = torch::randn({8, 3}, torch::dtype(torch::kFloat64).device(kDevice));
    const int64_t waits = sim::synchronizations();
    compiles ? compiled(x) : step(x);
    EXPECT_TRUE(call < 5 || sim::synchronizations() == waits);
  }
  EXPECT_TRUE(!compiles || compiled.stats().replays >= 5) << compiled.explain();
  return torch::nn::utils::parameters_to_vector(net->parameters()).cpu();
}

TEST(Simulation, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Tensor x = torch::ones(4, kDevice);
  EXPECT_DEATH(std::printf("%f", *x.const_data_ptr<float>()), "");
}

TEST(Simulation, WorkRunsLate) {
  const Tensor x = torch::ones(4, kDevice);
  const Tensor seen = torch::zeros(4).copy_(x + 1, /*non_blocking=*/true);
  EXPECT_EQ(seen.sum().item<float>(), 0);
  sim::synchronize(sim::record(sim::current_stream()));
  EXPECT_EQ(seen.sum().item<float>(), 8);
}

TEST(Device, TrainsAsEagerDoes) {
  EXPECT_TRUE(train(true).allclose(train(false), 1e-7));
  EXPECT_TRUE(train(true, /*pure=*/true).allclose(train(false), 1e-7));
}

TEST(Device, DeferredOpsKeepTheirOrderWithSeedsAndKernelsThatAreLaunchedByHand) {
  const auto run = [](bool compiles) {
    const Tensor kept = torch::zeros(4, kDevice);
    void* const kept_memory = kept.mutable_data_ptr();
    float next = 0;
    const auto set = [&](void* memory) {
      sim::launch(sim::current_stream(), [memory, value = ++next] {
        std::memcpy(sim::mapped(memory), &value, sizeof(value));
      });
    };
    const auto body = [&](const Tensor& x) {
      const Tensor noise = torch::rand_like(x);
      seed_device(static_cast<int>(next));
      const Tensor y = x + noise + torch::rand_like(x);
      set(y.mutable_data_ptr());
      const Tensor before = kept * y;
      set(kept_memory);
      return before + kept;
    };
    const auto f = stoker::compile(body, {.fullgraph = true});
    seed_device(0);
    Tensor sum = torch::zeros(4);
    for (int call = 0; call < 6; ++call) {
      sum += (compiles ? f(torch::ones(4, kDevice)) : body(torch::ones(4, kDevice))).cpu();
    }
    EXPECT_EQ(f.stats().replays > 0, compiles);
    return sum;
  };
  EXPECT_TRUE(run(true).allclose(run(false)));
}

TEST(Device, SeedingItsGeneratorAloneIsNoticed) {
  auto f = stoker::compile(
      [](const Tensor& x) {
        seed_device(3);
        return torch::rand_like(x);
      },
      {.fullgraph = true, .pure = true});
  EXPECT_THAT([&] { warm(f); }, ThrowsMessage<stoker::Unsupported>(HasSubstr("seeds")));
}

TEST(Device, AKernelThatIsLaunchedByHandIsNoticed) {
  float next = 0;
  auto f = stoker::compile(
      [&](const Tensor& x) {
        const Tensor y = torch::empty(4, kDevice);
        sim::launch(sim::current_stream(), [memory = y.mutable_data_ptr(), value = ++next] {
          std::memcpy(sim::mapped(memory), &value, sizeof(value));
        });
        return x + y;
      },
      {.fullgraph = true, .pure = true});
  EXPECT_THROW(warm(f), stoker::Unsupported);
}

/// Takes no graph that has an `exp`.
class WithoutExp final : public stoker::Backend {
  std::unique_ptr<stoker::Executable> compile(
      std::shared_ptr<const stoker::ir::Graph> graph) override {
    if (std::ranges::count(graph->nodes(), stoker::ir::Op::Exp, &stoker::ir::Node::op) > 0) {
      throw stoker::Unsupported("this model of the device has no exp");
    }
    return whole_->compile(std::move(graph));
  }

  std::unique_ptr<stoker::Backend> whole_ = stoker::make_backend("sim");
};

Tensor grow(const Tensor& x) { return x.mul_(0.5).add_(x.sin().exp()).sum(); }

TEST(Device, WhatABackendDoesNotSupportIsARefusal) {
  stoker::register_backend(
      "without_exp", [] { return std::make_unique<WithoutExp>(); }, sim::kType);
  auto f = stoker::compile([](const Tensor& x) { return grow(x); },
                           {.fullgraph = true, .backend = "without_exp"});
  EXPECT_THAT([&] { warm(f); }, ThrowsMessage<stoker::Unsupported>(
                                    HasSubstr("because this model of the device has no exp")));
}

TEST(Device, AFallbackRunsWhatABackendLacks) {
  const auto supports = [](const stoker::ir::Graph& graph, stoker::ir::Value value) {
    return graph[value].op != stoker::ir::Op::Exp;
  };
  stoker::register_backend(
      "completed", [=] { return stoker::with_fallback(std::make_unique<WithoutExp>(), supports); },
      sim::kType);
  auto f = stoker::compile([](const Tensor& x) { return grow(x); },
                           {.fullgraph = true, .backend = "completed"});
  const Tensor ours = torch::ones(4, kDevice);
  const Tensor eagers = torch::ones(4, kDevice);
  for (int call = 0; call < 5; ++call) {
    EXPECT_TRUE(f(ours).allclose(grow(eagers)) && ours.allclose(eagers));
  }
  EXPECT_EQ(f.stats().replays, 3);
}

TEST(Device, CompiledAutogradReplays) {
  const Tensor weight = torch::ones(4, kDevice).requires_grad_();
  const stoker::CompiledAutograd scope({.fullgraph = true});
  for (int call = 0; call < 5; ++call) {
    (weight * 2).square().sum().backward();
  }
  EXPECT_GT(scope.stats().replays, 0);
  EXPECT_TRUE(weight.grad().cpu().equal(torch::full(4, 40.0)));
}

TEST(Device, TakesARuntimeScalarFromEitherSide) {
  for (const c10::Device side : {c10::Device(torch::kCPU), kDevice}) {
    double number = 0;
    const auto step = [&](const Tensor& x, const Tensor& scalar) {
      const stoker::capture::RuntimeScalar varying{
          .position = 1, .number = number, .take = [&] { return scalar; }};
      const stoker::capture::ScalarScope dropout("aten::dropout", {varying});
      const Tensor leaf = x.detach().requires_grad_();
      const Tensor kept = torch::dropout(leaf, number, /*train=*/true);
      const stoker::capture::ScalarScope power("aten::pow", {varying});
      return torch::autograd::grad({kept.add(1).pow(number).sum()}, {leaf})[0];
    };
    const auto compiled = stoker::compile(step, {.fullgraph = true, .pure = true});
    for (int call = 1; call <= 6; ++call) {
      number = call / 8.0;
      const Tensor x = torch::rand({20}).to(kDevice);
      const Tensor scalar = torch::scalar_tensor(number, torch::kFloat64).to(side);
      seed_device(call);
      const Tensor expected = step(x, scalar).cpu();
      seed_device(call);
      EXPECT_TRUE(compiled(x, scalar).cpu().allclose(expected));
    }
    EXPECT_EQ(compiled.stats().replays, 4) << compiled.explain();
  }
}

}  // namespace
