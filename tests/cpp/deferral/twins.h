#pragma once

// Runs one scenario in plain libtorch and compiled, and compares what each saw.

#include <ATen/record_function.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

#include <functional>
#include <optional>
#include <vector>

namespace stoker::test {

using torch::Tensor;

constexpr int kCalls = 12;

/// In float64, so that rounding cannot hide a fault.
inline Tensor random(c10::IntArrayRef sizes) { return torch::randn(sizes, torch::kFloat64); }

class Twin {
 public:
  using Body = std::function<Tensor(const Tensor&)>;

  explicit Twin(bool is_compiled) : is_compiled_(is_compiled) {
    net->to(torch::kFloat64);
    adam.emplace(net->parameters(), 0.01);
  }

  /// Calls the body on a new batch each time.
  void train(const Body& body, const std::function<void()>& before = [] {}) {
    const Body step = compile(body);
    for (call = 0; call < kCalls; ++call) {
      before();
      see(step(random({4, 3})));
    }
  }

  Body compile(const Body& body, Options options = {.backend = "reference"}) {
    compiled = stoker::compile(body, std::move(options));
    return is_compiled_ ? Body(*compiled) : body;
  }

  Tensor loss(const Tensor& x) { return net->forward(x).square().mean(); }

  Tensor update(const Tensor& loss) {
    adam->zero_grad();
    loss.backward();
    adam->step();
    return loss.detach();
  }

  void see(const Tensor& tensor) {
    seen.push_back(tensor.detach().to(torch::kFloat64, false, true));
  }
  void see(double number) { seen.push_back(torch::scalar_tensor(number, torch::kFloat64)); }

  int call = 0;
  torch::nn::Sequential net{torch::nn::Linear(3, 5), torch::nn::Tanh(), torch::nn::Linear(5, 2)};
  std::optional<torch::optim::Adam> adam;
  std::vector<Tensor> seen;
  std::optional<Compiled<Tensor(const Tensor&)>> compiled;

 private:
  bool is_compiled_;
};

struct Served {
  Stats stats;
  std::string explanation;
  /// How many backward passes the engine ran.
  int walked_passes = 0;
};

inline Served expect_same(const std::function<void(Twin&)>& scenario) {
  static int passes = 0;
  const auto run = [&](bool is_compiled) {
    torch::manual_seed(0);
    auto twin = std::make_unique<Twin>(is_compiled);
    passes = 0;
    scenario(*twin);
    for (const Tensor& parameter : twin->net->parameters()) {
      twin->see(parameter);
    }
    return twin;
  };
  const auto count = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& node)
                                     -> std::unique_ptr<at::ObserverContext> {
        passes += std::string_view(node.name()) == "MeanBackward0" ? 1 : 0;
        return nullptr;
      }).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  const auto expected = run(false);
  const auto actual = run(true);
  at::removeCallback(count);
  EXPECT_EQ(actual->seen.size(), expected->seen.size());
  for (size_t i = 0; i < std::min(actual->seen.size(), expected->seen.size()); ++i) {
    EXPECT_TRUE(actual->seen[i].allclose(expected->seen[i], 1e-9, 1e-12, /*equal_nan=*/true))
        << "value " << i << " is\n"
        << actual->seen[i] << "\nand not\n"
        << expected->seen[i];
  }
  const Served served{actual->compiled->stats(), actual->compiled->explain(), passes};
  EXPECT_GT(served.stats.replays + served.stats.spot_checks, 0) << served.explanation;
  return served;
}

}  // namespace stoker::test
