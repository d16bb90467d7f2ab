#include <gtest/gtest.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

namespace {

using torch::Tensor;

class CompiledForward : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Pure, CompiledForward, testing::Bool());

TEST_P(CompiledForward, GivesTheWholeGradientOfAResultThatAnotherWasComputedFrom) {
  const auto forward = stoker::compile(
      [](const Tensor& x) {
        const Tensor hidden = x.sin();
        return std::tuple(3 * hidden, hidden);
      },
      {.pure = GetParam()});
  for (int i = 0; i < 6; ++i) {
    const Tensor x = torch::randn({3}, torch::requires_grad());
    const auto [y, hidden] = forward(x);
    const bool looks = i % 5 == 0;
    if (looks) {
      hidden.register_hook([](const Tensor& gradient) { return gradient.square(); });
    }
    (y + hidden).sum().backward();
    EXPECT_TRUE(torch::allclose(x.grad(), (looks ? 16 : 4) * x.cos()));
  }
  EXPECT_GT(forward.stats().replays, 0);
}

TEST_P(CompiledForward, RerunsInTheTrainingModeOfItsCall) {
  torch::nn::Dropout dropout(0.5);
  const auto forward = stoker::compile([&](const Tensor& x) { return dropout(x); },
                                       {.modules = {dropout}, .pure = GetParam()});
  for (int i = 0; i < 5; ++i) {
    dropout->train();
    const Tensor x = torch::ones({64}, torch::requires_grad());
    const Tensor y = forward(x);
    dropout->eval();
    const auto gradients = torch::autograd::grad({y.sum()}, {x}, {}, {}, /*create_graph=*/i == 4);
    EXPECT_TRUE(torch::equal(gradients[0], y));
    EXPECT_FALSE(dropout->is_training());
  }
  EXPECT_GT(forward.stats().replays, 0);
}

}  // namespace
