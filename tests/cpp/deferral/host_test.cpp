// What the function's own code sees and does.

#include <ATen/DLConvertor.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

#include <future>
#include <sstream>
#include <thread>

#include "runtime/warning_log.h"
#include "twins.h"

namespace stoker::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Numbers, CostNoRecording) {
  const Served served = expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      t.adam->param_groups()[0].options().set_lr(0.1 / (t.call + 1));
      const Tensor y = torch::dropout(t.net->forward(x / (2 + t.call)), 0.1 + 0.01 * t.call, true);
      return t.update(y.clamp(-0.1 * (t.call + 2), 1).abs().mean() * (0.3 * t.call + 0.2));
    });
  });
  EXPECT_EQ(served.stats.recordings, 2) << served.explanation;
  EXPECT_EQ(served.stats.replays, kCalls - 2);
  EXPECT_EQ(served.walked_passes, 1);
}

TEST(Numbers, OneWithNoRuleThatKeepsChangingCostsOnlyItsOp) {
  const Served served = expect_same([](Twin& t) {
    const auto step = t.compile([&](const Tensor& x) {
      return t.update(t.loss(x + torch::linspace(0, t.call, 3, torch::kFloat64)));
    });
    for (t.call = 0; t.call < 30; ++t.call) {
      t.see(step(random({4, 3})));
    }
  });
  EXPECT_GE(served.stats.replays, 20) << served.explanation;
}

TEST(Reads, SeeAParameterWhoseUpdateIsPending) {
  const std::function<double(const Tensor&)> reads[] = {
      [](const Tensor& p) { return p[0].item<double>(); },
      [](const Tensor& p) { return *p.data_ptr<double>(); },
      [](const Tensor& p) { return *p.const_data_ptr<double>(); },
      [](const Tensor& p) { return *static_cast<const double*>(p.const_data_ptr()); },
      [](const Tensor& p) { return p.accessor<double, 1>()[0]; },
      [](const Tensor& p) {
        std::stringstream text;
        text << p[0];
        return std::stod(text.str());
      },
      [](const Tensor& p) {
        std::stringstream file;
        torch::save(p, file);
        Tensor loaded;
        torch::load(loaded, file);
        return loaded[0].item<double>();
      }};
  for (const auto& read : reads) {
    const Served served = expect_same([&](Twin& t) {
      t.train([&](const Tensor& x) {
        const Tensor loss = t.update(t.loss(x));
        t.see(read(t.net->parameters()[1]));
        return loss;
      });
    });
    EXPECT_EQ(served.stats.eager_calls, 0);
    EXPECT_GE(served.stats.replays, kCalls - 4) << served.explanation;
  }
}

TEST(Reads, ThroughAPointerTakenBeforeCompiling) {
  expect_same([](Twin& t) {
    const Tensor buffer = torch::zeros(3, torch::kFloat64);
    auto* const memory = buffer.data_ptr<double>();
    t.train([&](const Tensor& x) {
      buffer.add_(x[0]);
      const Tensor before = x + buffer;
      memory[1] = memory[0];
      return t.update(t.loss(before * buffer));
    });
  });
}

TEST(Reads, ThroughDLPack) {
  expect_same([](Twin& t) {
    const Tensor buffer = torch::zeros(3, torch::kFloat64);
    DLManagedTensor* const shared = at::toDLPack(buffer);
    t.train([&](const Tensor& x) {
      buffer.add_(x[0]);
      t.see(*static_cast<double*>(shared->dl_tensor.data));
      return x;
    });
    shared->deleter(shared);
  });
}

TEST(Reads, ABlobMayBeRefilledAndFreed) {
  const Served served = expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      Tensor sum = x;
      {
        std::vector<double> memory(3, t.call);
        const Tensor blob = torch::from_blob(memory.data(), {3}, torch::kFloat64);
        sum = sum + blob;
        memory[0] = -1;
        sum = sum * blob;
        std::ranges::fill(memory, NAN);
      }
      return t.update(t.loss(sum));
    });
  });
  EXPECT_EQ(served.stats.replays, kCalls - 2);
}

TEST(Reads, AreNamedByExplain) {
  const Served served = expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor loss = t.loss(x);
      return t.update(loss / loss.item<double>());
    });
  });
  EXPECT_THAT(served.explanation, HasSubstr("split for aten::_local_scalar_dense"));
}

TEST(Threads, AnotherReadsAResultAndWritesAnInput) {
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor y = x.exp();
      const Tensor z = x * 2;
      if (t.call % 4 == 3) {
        t.see(std::async([&] { return y.sum().item<double>(); }).get());
      }
      if (t.call % 4 == 2) {
        std::thread([&] { x.zero_(); }).join();
      }
      return t.update(t.loss(y + z + x));
    });
  });
}

TEST(Threads, ParallelForRunsOpsOnPendingTensors) {
  const int threads = at::get_num_threads();
  at::set_num_threads(2);
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor y = x.sin();
      if (t.call >= 6) {
        at::parallel_for(0, 4, 1, [&](int64_t begin, int64_t end) {
          y.slice(0, begin, end).mul_(x.slice(0, begin, end));
        });
      }
      return t.update(t.loss(y));
    });
  });
  at::set_num_threads(threads);
}

TEST(Threads, LaunchInheritsNothingThatHarms) {
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      std::promise<Tensor> made;
      at::launch([&] { made.set_value(torch::ones(3, torch::kFloat64) * 2); });
      return t.update(t.loss(x * made.get_future().get()));
    });
  });
}

TEST(Threads, TwoAddToTheSameGradient) {
  const Tensor weight = torch::ones(3, torch::requires_grad());
  const auto step = stoker::compile([&](const Tensor& x) { (weight * x).sum().backward(); },
                                    {.backend = "reference"});
  const auto work = [&] {
    for (int i = 0; i < 500; ++i) {
      step(torch::ones(3));
    }
  };
  std::thread other(work);
  work();
  other.join();
  EXPECT_TRUE(weight.grad().equal(torch::full(3, 1000.0F))) << weight.grad();
  EXPECT_GT(step.stats().replays, 0);
}

TEST(Errors, ABadIndexInTheBatchThrowsWhereEagerDoes) {
  expect_same([](Twin& t) {
    int finished = 0;
    const auto step = t.compile([&](const Tensor& labels) {
      const Tensor scores = t.net->forward(torch::ones({4, 3}, torch::kFloat64));
      const Tensor loss = t.update(torch::nn::functional::cross_entropy(scores, labels));
      ++finished;
      return loss;
    });
    for (int call = 0; call < kCalls; ++call) {
      const Tensor labels = torch::full({4}, call == 6 ? 7 : call % 2, torch::kLong);
      if (call == 6) {
        EXPECT_THROW(step(labels), c10::IndexError);
      } else {
        t.see(step(labels));
      }
    }
    t.see(finished);
  });
}

TEST(Errors, SoDoesOneThatIsComputedFromTheBatch) {
  const std::function<Tensor(const Tensor&, const Tensor&)> lookups[] = {
      [](const Tensor& table, const Tensor& rows) { return table.index({rows}); },
      [](const Tensor& table, const Tensor& rows) { return table.index_select(0, rows - 1); },
      [](const Tensor& table, const Tensor& rows) { return table.index_add(0, rows, table); },
      [](const Tensor& table, const Tensor& rows) {
        return torch::embedding(table, rows.to(torch::kInt));
      }};
  for (const auto& look_up : lookups) {
    expect_same([&](Twin& t) {
      Tensor carried = random({4, 3});
      const auto step = t.compile([&](const Tensor& rows) {
        carried = 0.5 * carried + look_up(carried, rows);
        return t.update(t.loss(carried));
      });
      for (int call = 0; call < kCalls; ++call) {
        if (call == 6) {
          EXPECT_THROW(step(torch::full({4}, 9, torch::kLong)), std::exception);
        } else {
          t.see(step(torch::randint(1, 4, {4}, torch::kLong)));
        }
      }
    });
  }
}

/// Zeros, unless the batch is far off. They come from floats, and so cannot be foreseen.
Tensor rows_of(const Tensor& x) { return (x.select(1, 0) / 20).to(torch::kLong); }

TEST(Errors, ALateOneLeavesTheStateAsEagerDoesAndTheNextIsInTime) {
  expect_same([](Twin& t) {
    Tensor mean = torch::zeros(3, torch::kFloat64);
    int finished = 0;
    const auto step = t.compile([&](const Tensor& x) {
      mean = 0.5 * mean + x.mean(0);
      const Tensor loss = t.update(t.loss(x.index_select(0, rows_of(x)) - mean));
      finished += t.call > 6 ? 1 : 0;
      return loss;
    });
    for (t.call = 0; t.call < kCalls; ++t.call) {
      if (t.call == 6 || t.call == 9) {
        EXPECT_THAT([&] { step(random({4, 3}) + 200); },
                    ThrowsMessage<c10::Error>(HasSubstr("out of")));
      } else {
        t.see(step(random({4, 3})));
      }
    }
    t.see(finished);
  });
}

TEST(Errors, AResultThatWasNeverComputedSaysSoWhenItIsUsed) {
  std::vector<Tensor> kept;
  const auto f =
      stoker::compile([&](const Tensor& x) { kept = {x.index_select(0, rows_of(x)), x + 1}; });
  for (int call = 0; call < 4; ++call) {
    f(torch::ones({1, 1}));
  }
  EXPECT_EQ(f.stats().replays, 2);
  EXPECT_THROW(f(torch::full({1, 1}, 99.0F)), c10::Error);
  EXPECT_EQ(kept[1].item<float>(), 100);
  const Tensor lost = kept[0];
  EXPECT_THAT([&] { lost.sum(); }, ThrowsMessage<c10::Error>(HasSubstr("has no value")));
  EXPECT_THAT([&] { f(lost); }, ThrowsMessage<c10::Error>(HasSubstr("has no value")));
}

TEST(Endings, AFunctionMayBeCalledByTheDestructorOfAThreadLocal) {
  struct CallsLast {
    ~CallsLast() { *result = (*function)(torch::ones({8, 8})).item<float>(); }
    const Compiled<Tensor(const Tensor&)>* function;
    float* result;
  };
  for (const bool pure : {false, true}) {
    const auto f = stoker::compile([](const Tensor& x) { return x.mm(x).sum(); }, {.pure = pure});
    float result = 0;
    std::thread([&] {
      thread_local const CallsLast last{&f, &result};
      for (int call = 0; call < 4; ++call) {
        f(torch::ones({8, 8}));
      }
    }).join();
    EXPECT_EQ(result, 512);
    EXPECT_EQ(f.stats().replays, 2);
  }
}

TEST(Endings, ExitInsideTheFunctionRunsItsOpsFirst) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto train = [] {
    static const Tensor count = torch::zeros({});
    std::atexit([] { std::_Exit(count.item<int>()); });
    int calls = 0;
    const auto f = stoker::compile([&] {
      count.add_(1);
      if (++calls == 5) {
        std::exit(0);
      }
    });
    while (f.stats().replays < 3) {
      f();
    }
  };
  EXPECT_EXIT(train(), testing::ExitedWithCode(5), "");
}

TEST(Modes, MayChangeInsideTheFunction) {
  expect_same([](Twin& t) {
    t.train([&](const Tensor& x) {
      const Tensor before = torch::ones(3) / 3;
      torch::set_default_dtype(caffe2::TypeMeta::Make<double>());
      const Tensor during = torch::ones(3) / 3;
      torch::set_default_dtype(caffe2::TypeMeta::Make<float>());
      const Tensor frozen = [&] {
        const torch::InferenceMode inference;
        return t.net->forward(x).sum();
      }();
      return t.update(t.loss(x + before + during + frozen));
    });
  });
}

TEST(Modes, AutocastKeepsItsCastsAcrossARead) {
  const Tensor weight = torch::ones({2, 2}, torch::requires_grad());
  const auto f = stoker::compile([&](const Tensor& x) {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    at::autocast::increment_nesting();
    const Tensor first = x.mm(weight);
    EXPECT_EQ(first.sum().item<float>(), 8);
    const Tensor second = x.mm(weight);
    at::autocast::decrement_nesting();
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(at::kCPU, false);
    EXPECT_EQ(first.grad_fn()->next_edge(1).function, second.grad_fn()->next_edge(1).function);
    return second;
  });
  for (int call = 0; call < 4; ++call) {
    EXPECT_EQ(f(torch::ones({2, 2})).scalar_type(), torch::kBFloat16);
  }
  EXPECT_GT(f.stats().replays, 0);
}

TEST(Nesting, AnInnerFunctionIsAPartOfTheOuter) {
  for (const bool pure : {false, true}) {
    const Served served = expect_same([&](Twin& t) {
      const auto inner =
          stoker::compile([&](const Tensor& x) { return t.loss(x); }, {.pure = pure});
      t.train([&](const Tensor& x) { return t.update(inner(x)); });
    });
    EXPECT_EQ(served.stats.replays, kCalls - 2);
  }
}

TEST(SparseTensors, RunEagerlyBetweenProgramsUnlessThatIsForbidden) {
  const auto body = [](const Tensor& x) { return (x.exp().to_sparse() * 2).to_dense().sin(); };
  expect_same([&](Twin& t) { t.train(body); });
  EXPECT_THAT([&] { stoker::compile(body, {.fullgraph = true})(torch::ones(2)); },
              ThrowsMessage<Unsupported>(HasSubstr("layout Sparse")));
}

TEST(Policy, CallsThatNeverRepeatRunEagerlyWithAWarning) {
  const auto f = stoker::compile([](Tensor x, int turns) {
    for (; turns > 0; --turns) {
      x = x.sin();
    }
    return x.sum();
  });
  const runtime::WarningLog log(runtime::WarningLog::kMute);
  for (int turns = 1; turns <= 100; ++turns) {
    EXPECT_EQ(f(torch::zeros(2), turns).item<float>(), 0);
  }
  ASSERT_EQ(log.warnings().size(), 1);
  EXPECT_THAT(log.warnings()[0].msg(), HasSubstr("its calls keep differing"));
  EXPECT_GT(f.stats().eager_calls, 0);
}

}  // namespace
}  // namespace stoker::test
