// When a backward pass is skipped, and when it must not be. Each loss has one `mean`, by whose node
// the passes are counted.

#include "twins.h"

namespace stoker::test {
namespace {

TEST(Backward, IsWalkedOnce) {
  const Served served =
      expect_same([](Twin& t) { t.train([&](const Tensor& x) { return t.update(t.loss(x)); }); });
  EXPECT_EQ(served.walked_passes, 1);
}

TEST(Backward, IsSkippedAfterARead) {
  const Served served = expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor y = t.net->forward(x) * (t.call + 2.5);
      const double scale = y.abs().max().item<double>();
      return t.update(y.square().mean() / scale);
    });
  });
  EXPECT_EQ(served.walked_passes, 1);
}

TEST(Backward, TellsApartSavedTensorsThatWereOnceTheSame) {
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor other = t.call < 6 ? x : x.flip(0);
      t.see(other.sum().item<double>());
      const Tensor first = t.net->forward(x);
      t.see(first.sum().item<double>());
      const Tensor second = t.net->forward(other).sin();
      t.see(second.sum().item<double>());
      return t.update((first * second).mean());
    });
  });
}

TEST(Backward, AddsToGradientsThatAreThere) {
  const Served served = expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      t.loss(x).backward();
      return t.net->parameters()[0].grad();
    });
  });
  EXPECT_EQ(served.walked_passes, 2);
}

TEST(Backward, SeesWhichPartOfAParameterWasUsed) {
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      return t.update((t.net->parameters()[0].select(0, t.call % 2) * x).square().mean());
    });
  });
}

TEST(Backward, ReadsWhatTheHostHasWrittenToASavedTensor) {
  expect_same([](Twin& t) {
    std::vector<double> memory(3, 1);
    t.train([&](const Tensor& x) {
      const Tensor loss = t.loss(x * t.net->parameters()[0][0] *
                                 torch::from_blob(memory.data(), {3}, torch::kFloat64));
      memory[0] += t.call >= 6 ? 1 : 0;
      return t.update(loss);
    });
  });
}

TEST(Backward, ReadsWhatASavedTensorHasBeenSetTo) {
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor loss = t.loss(x);
      if (t.call >= 6) {
        x.set_data(x * 2);
      }
      return t.update(loss);
    });
  });
}

TEST(Backward, CallsAHookThatComesLate) {
  const Served served = expect_same([](Twin& t) {
    t.train([&](const Tensor& x) { return t.update(t.loss(x)); },
            [&] {
              if (t.call == 6) {
                t.net->parameters()[0].register_hook([&](const Tensor& g) { return g * t.call; });
              }
            });
  });
  EXPECT_EQ(served.walked_passes, 1 + kCalls - 6);
}

TEST(Backward, FreesTheGraph) {
  expect_same([](Twin& t) {
    const auto step = t.compile([&](const Tensor& x) {
      const Tensor loss = t.loss(x);
      loss.backward();
      return loss;
    });
    for (int call = 0; call < 5; ++call) {
      EXPECT_THAT([&] { step(random({4, 3})).backward(); },
                  testing::ThrowsMessage<c10::Error>(testing::HasSubstr("a second time")));
    }
  });
}

TEST(Forward, HasItsBackwardCompiledToo) {
  const Served served = expect_same([](Twin& t) {
    const auto forward = t.compile([&](const Tensor& x) { return t.loss(x * (t.call + 2)); });
    for (t.call = 0; t.call < kCalls; ++t.call) {
      t.see(t.update(forward(random({4, 3}))));
    }
  });
  EXPECT_EQ(served.stats.replays, 2 * (kCalls - 2)) << served.explanation;
}

}  // namespace
}  // namespace stoker::test
