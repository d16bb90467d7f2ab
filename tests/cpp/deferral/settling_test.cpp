// Steps whose calls differ in ways that must not keep them from being replayed.

#include "twins.h"

namespace stoker::test {
namespace {

constexpr int kManyCalls = 80;

Stats settle(const std::function<Twin::Body(Twin&)>& make_body) {
  const Served served = expect_same([&](Twin& t) {
    const auto step = t.compile(make_body(t));
    for (t.call = 0; t.call < kManyCalls; ++t.call) {
      t.see(step(random({4, 3})));
    }
  });
  EXPECT_EQ(served.stats.eager_calls, 0) << served.explanation;
  EXPECT_LE(served.stats.recordings, 16) << served.explanation;
  return served.stats;
}

TEST(Settling, SamplesOfAReplayBufferWithDuplicates) {
  settle([](Twin& t) {
    return [&t, buffer = random({30, 3}).unbind()](const Tensor& /*x*/) {
      std::vector<Tensor> batch;
      for (int i = 0; i < 16; ++i) {
        batch.push_back(buffer[torch::randint(30, {}).item<int64_t>()]);
      }
      return t.update(t.loss(torch::stack(batch)));
    };
  });
}

TEST(Settling, ARingBuffer) {
  settle([](Twin& t) {
    return [&t, ring = random({kManyCalls, 3})](const Tensor& x) {
      ring[t.call].copy_(x[0]);
      return t.update(t.loss(x - ring.mean(0)));
    };
  });
}

TEST(Settling, ASliceOfADataSetThatIsAlsoReadWhole) {
  const Stats stats = settle([](Twin& t) {
    return [&t, data = random({kManyCalls + 4, 3})](const Tensor& /*x*/) {
      return t.update(t.loss(data.narrow(0, t.call + 1, 2) - data.mean(0)));
    };
  });
  EXPECT_EQ(stats.recordings, 2);
}

TEST(Settling, TheTurnsOfALoopInsideOneCallShareAProgram) {
  for (const bool reads : {false, true}) {
    const Served served = expect_same([&](Twin& t) {
      t.compile([&](const Tensor& x) {
        for (int turn = 0; turn < 200; ++turn) {
          const Tensor loss = t.loss(x);
          t.see(reads ? loss.item<double>() : 0);
          t.update(loss);
        }
        return x;
      })(random({4, 3}));
    });
    EXPECT_LE(served.walked_passes, reads ? 4 : 50) << served.explanation;
  }
}

TEST(Settling, BatchesThatTheHostHasDroppedAreNotAllKept) {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  std::vector<Tensor> batches;
  int64_t most_alive = 0;
  const auto f = stoker::compile([&] {
    Tensor sum = torch::zeros({});
    for (; !batches.empty(); batches.pop_back()) {
      sum = sum + batches.back()[0];
      const int64_t alive =
          std::ranges::count(storages, false, [](auto& s) { return s.expired(); });
      most_alive = std::max(most_alive, alive - std::ssize(batches));
    }
    return sum;
  });
  for (int call = 0; call < 3; ++call) {
    for (int i = 0; i < 40; ++i) {
      batches.push_back(torch::ones(1 << 20));
      storages.push_back(
          batches.back().unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl());
    }
    EXPECT_EQ(f().item<float>(), 40);
  }
  EXPECT_LE(most_alive, 10);
  EXPECT_GT(f.stats().replays, 0);
}

}  // namespace
}  // namespace stoker::test
