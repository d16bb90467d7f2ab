// Steps whose sizes differ from call to call.

#include <stoker/export.h>

#include <thread>

#include "temporary_folder.h"
#include "twins.h"

namespace stoker::test {
namespace {

using testing::HasSubstr;

/// No two alike, and none a size of the network.
constexpr std::array<int64_t, 16> kRows = {7,  12, 9,  23, 14, 31, 10, 19,
                                           26, 11, 37, 16, 41, 8,  29, 20};
constexpr std::array<int64_t, 16> kLengths = {13, 6,  22, 17, 27, 15, 18, 33,
                                              21, 25, 24, 35, 28, 30, 32, 34};
constexpr int kWarmCalls = 11;

using Batch = std::function<Tensor(int call)>;

Tensor rows(int call) { return random({kRows[call], 3}); }
Tensor sequences(int call) { return random({kRows[call], kLengths[call], 3}); }

/// Returns what the last calls, each at a size never seen, added to the counters.
Stats expect_same_at_new_sizes(const std::function<Tensor(Twin&, const Tensor&)>& body,
                               const Batch& batch = rows,
                               const Options& options = {.backend = "reference"}) {
  Stats warm;
  const Served served = expect_same([&](Twin& twin) {
    Options own = options;
    own.modules = {twin.net};
    own.optimizers = {&*twin.adam};
    const auto step = twin.compile([&](const Tensor& x) { return body(twin, x); }, own);
    for (twin.call = 0; twin.call < std::ssize(kRows); ++twin.call) {
      warm = twin.call == kWarmCalls ? twin.compiled->stats() : warm;
      const Tensor result = step(batch(twin.call));
      twin.see(result);
      twin.see(torch::tensor(result.strides()));
    }
  });
  const Stats& all = served.stats;
  EXPECT_EQ(all.recordings, warm.recordings) << served.explanation;
  EXPECT_EQ(all.eager_calls, warm.eager_calls) << served.explanation;
  EXPECT_EQ(all.kernels_built, warm.kernels_built);
  return {.replays = all.replays + all.spot_checks - warm.replays - warm.spot_checks};
}

constexpr int64_t kLastCalls = std::ssize(kRows) - kWarmCalls;

Tensor train(Twin& twin, const Tensor& x) { return twin.update(twin.loss(x)); }

TEST(Sizes, OneProgramServesEveryBatch) {
  EXPECT_EQ(expect_same_at_new_sizes(train).replays, kLastCalls);
  EXPECT_EQ(expect_same_at_new_sizes(train, sequences, {}).replays, kLastCalls);
}

TEST(Sizes, ThoseOfAPureFunctionAreSymbols) {
  EXPECT_EQ(expect_same_at_new_sizes(train, sequences, {.pure = true}).replays, kLastCalls);
}

TEST(Sizes, ViewsAndArgumentsFollowThem) {
  const auto attend = [](Twin& twin, const Tensor& x) {
    const int64_t batch = x.size(0);
    const int64_t length = x.size(1) - 1;
    const Tensor h = twin.net->forward(x.view({-1, 3})).view({batch, -1, 2}).narrow(1, 1, length);
    const Tensor steps = torch::arange(length);
    const Tensor scores =
        h.matmul(h.transpose(1, 2)).masked_fill(steps.unsqueeze(0) > steps.unsqueeze(1), -INFINITY);
    const Tensor mixed = scores.softmax(-1).matmul(h) + torch::ones({batch, length, 2});
    twin.update(mixed.select(1, -1).square().sum() / batch);
    return mixed.detach().transpose(0, 1).cos();
  };
  EXPECT_EQ(expect_same_at_new_sizes(attend, sequences).replays, kLastCalls);
}

TEST(Sizes, ResultsHaveThoseOfTheirRule) {
  const auto shrink = [](Twin& twin, const Tensor& x) {
    const Tensor image = twin.net->forward(x).permute({2, 0, 1}).unsqueeze(0).contiguous();
    const Tensor pooled = torch::avg_pool2d(image, {2, 2}, {2, 2});
    twin.see(torch::tensor(pooled.sizes()));
    return twin.update(torch::cat({pooled, pooled}, 2).square().mean());
  };
  EXPECT_GE(expect_same_at_new_sizes(shrink, sequences).replays, kLastCalls);
}

TEST(Sizes, SegmentsAfterACountServeEveryCount) {
  const auto choose = [](Twin& twin, const Tensor& x) {
    const Tensor chosen = torch::nonzero(torch::arange(x.size(0)) % 3 != 1).view({-1});
    return train(twin, x.index_select(0, chosen));
  };
  EXPECT_EQ(expect_same_at_new_sizes(choose).replays, 2 * kLastCalls);
  const auto mask = [](Twin& twin, const Tensor& x) {
    const Tensor chosen = twin.net->forward(x).index({torch::arange(x.size(0)) % 3 != 1});
    return twin.update(chosen.square().mean());
  };
  EXPECT_EQ(expect_same_at_new_sizes(mask).replays, 2 * kLastCalls);
}

TEST(Sizes, ManySegmentsOfFixedSizesEachGetAProgram) {
  constexpr int kSegments = 12;
  const Served served = expect_same([](Twin& twin) {
    twin.train([&](Tensor x) {
      for (int segment = 0; segment < kSegments; ++segment) {
        x = segment % 2 == 0 ? x.sin() : torch::cat({x, x.narrow(0, 0, 1)});
        twin.see(x.sum().item<double>());
      }
      return x;
    });
  });
  EXPECT_GE(served.stats.replays + served.stats.spot_checks, kSegments * (kCalls - 3))
      << served.explanation;
}

TEST(Sizes, AnOpWithNoRuleRunsOnItsOwn) {
  const Served served = expect_same([](Twin& twin) {
    const auto step = twin.compile([&](const Tensor& x) {
      return twin.update(torch::pdist(twin.net->forward(x).tanh()).mean());
    });
    for (int64_t count = 6; count < 60; ++count) {
      twin.see(step(random({count, 3})));
    }
  });
  EXPECT_GE(served.stats.replays, 20) << served.explanation;
}

TEST(Sizes, AGuessThatFailsCostsOnlyARecording) {
  expect_same([](Twin& twin) {
    const auto step = twin.compile([&](const Tensor& x) {
      const int64_t kept = std::min<int64_t>(x.size(0), 15);
      return twin.update(twin.net->forward(x).narrow(0, 0, kept).square().mean());
    });
    for (const int64_t count : {7, 8, 9, 10, 11, 20, 12, 21, 22, 23, 5, 3, 2, 1, 0, 1, 13, 24}) {
      twin.see(step(random({count, 3})).nan_to_num());
    }
  });
}

TEST(Sizes, ThoseThatDoNotFitThrowInTime) {
  expect_same([](Twin& twin) {
    Tensor other;
    const auto step = twin.compile([&](const Tensor& x) {
      try {
        return train(twin, x.sin() + other);
      } catch (const c10::Error&) {
        return x.sum();
      }
    });
    for (int call = 0; call < std::ssize(kRows); ++call) {
      other = random({call < 8 || call % 3 == 0 ? kRows[call] : call % 3, 3});
      twin.see(step(rows(call)));
    }
  });
}

TEST(Sizes, ABackwardPassIsSkippedAtThoseThatRecur) {
  const Served served = expect_same([](Twin& twin) {
    const auto step = twin.compile([&](const Tensor& x) { return train(twin, x); });
    for (int call = 0; call < 40; ++call) {
      twin.see(step(rows(call % 5)));
    }
  });
  EXPECT_LE(served.walked_passes, 10);
}

TEST(Sizes, AForwardAndItsBackwardPassServeThemAll) {
  for (const bool pure : {false, true}) {
    const Served served = expect_same([&](Twin& twin) {
      const auto forward =
          twin.compile([&](const Tensor& x) { return twin.loss(x); },
                       {.modules = {twin.net}, .backend = "reference", .pure = pure});
      for (int call = 0; call < std::ssize(kRows); ++call) {
        twin.see(twin.update(forward(rows(call))));
      }
    });
    EXPECT_GE(served.stats.replays, 10) << served.explanation;
  }
}

TEST(Sizes, ThreadsShareTheProgramsForThem) {
  const auto body = [](const Tensor& x) { return x.sin().view({-1}).cumsum(0) / x.size(0); };
  const auto f = stoker::compile(body, {.backend = "reference"});
  const auto call_often = [&](int64_t first) {
    for (int64_t count = first; count < 120; count += 3) {
      const Tensor x = random({count, 3});
      EXPECT_TRUE(f(x).allclose(body(x), 1e-9));
    }
  };
  {
    const std::array threads{std::jthread(call_often, 4), std::jthread(call_often, 5),
                             std::jthread(call_often, 6)};
  }
  EXPECT_GT(f.stats().replays, 60) << f.explain();
}

class SizesExport : public testing::Test {
 protected:
  LoadedStep exported(bool pure, int last_calls) {
    const auto step =
        twin.compile([&](const Tensor& x) { return train(twin, x); },
                     {.modules = {twin.net}, .optimizers = {&*twin.adam}, .pure = pure});
    for (int call = 0; call < 8 + last_calls; ++call) {
      step(rows(std::min(call, 8)));
    }
    twin.compiled->export_to(folder.path() / "step");
    return load(folder.path() / "step");
  }

  Twin twin{/*is_compiled=*/true};
  TemporaryFolder folder;
};

TEST_F(SizesExport, APureFunctionKeepsItsSymbols) {
  const LoadedStep loaded = exported(/*pure=*/true, 1);
  for (int call = 9; call < 12; ++call) {
    const Tensor x = rows(call);
    EXPECT_TRUE(loaded({x})[0].allclose(train(twin, x), 1e-9));
  }
}

TEST_F(SizesExport, AnyOtherHasThoseOfItsLastTwoCalls) {
  EXPECT_THAT([&] { exported(/*pure=*/false, 1); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("its sizes change")));
  const LoadedStep loaded = exported(/*pure=*/false, 2);
  const Tensor x = rows(8);
  EXPECT_TRUE(loaded({x})[0].allclose(train(twin, x), 1e-9));
  EXPECT_ANY_THROW(loaded({rows(9)}));
}

}  // namespace
}  // namespace stoker::test
