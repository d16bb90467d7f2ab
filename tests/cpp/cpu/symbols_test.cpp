// Graphs with symbols, compiled at some sizes and run at others.

#include <numeric>
#include <set>
#include <thread>

#include "cpu/plans.h"
#include "cpu/run/plan_cache.h"
#include "symbolic.h"

namespace stoker::test {
namespace {

/// A layer with a bias and a softmax, and the mean gradients of its weight and its bias.
const std::string kTraining = R"(
    %x: f32[s0,24] = input
    %w: f32[24,45]{1,24} = input
    %b: f32[45] = input
    %product = matmul %x, %w
    %bias: f32[s0,45]{0,1} = view %b
    %scores = add %product, %bias
    %top = reduce %scores max axes [1]
    %tops: f32[s0,45]{1,0} = view %top
    %shifted = sub %scores, %tops
    %e = exp %shifted
    %total = reduce %e add axes [1]
    %totals: f32[s0,45]{1,0} = view %total
    %p = div %e, %totals
    %rows: i64[] = extent s0
    %count: f32[] = convert %rows
    %counts: f32[s0,45]{0,0} = view %count
    %mean = div %p, %counts
    %turned: f32[24,s0]{1,24} = view %x
    %dw = matmul %turned, %mean
    %db = reduce %mean add axes [0]
    return %dw, %db)";

/// The plans of a graph for two threads. They are not run.
class Plans {
 public:
  Plans(const ir::Dims& hints, std::string_view text) : env_(hints) {
    const ir::SizeScope scope(env_);
    graph_ = ir::parse(text);
    lowered_ = cpu::lower_and_fuse(graph_, true, kernels_);
    std::vector<int> symbols(hints.size());
    std::iota(symbols.begin(), symbols.end(), 0);
    cache_.emplace(lowered_, cpu::Interface::of(graph_, lowered_), symbols);
  }

  std::shared_ptr<const cpu::Plan> at(const ir::Dims& values) {
    return cache_->plan_for(2, values, kernels_);
  }

 private:
  ir::ShapeEnv env_;
  ir::Graph graph_;
  jit::KernelBatch kernels_{jit::Target::of(jit::Isa::Avx2)};
  loops::LoweredGraph lowered_;
  std::optional<cpu::PlanCache> cache_;
};

TEST(Symbols, OneExecutableServesEverySize) {
  const Symbolic step({700}, kTraining);
  for (const int64_t rows : {700, 2, 3, 17, 701, 1399, 350, 9001, 48, 700}) {
    EXPECT_TRUE(step.matches_reference({rows}));
  }
}

TEST(Symbols, APlanIsThatOfItsSizesAlone) {
  Plans plans({3000}, kTraining);
  for (const int64_t rows : {3000, 5003, 1777, 4001, 20'001}) {
    const auto bound = plans.at({rows});
    const Planned alone(with(with(kTraining, "extent", "constant"), "s0", std::to_string(rows)));
    ASSERT_EQ(bound->stages.size(), 1);
    EXPECT_EQ(bound->stages[0].commands.size(), alone.plan().stages[0].commands.size());
    EXPECT_EQ(bound->stages[0].tiling.bounds, alone.plan().stages[0].tiling.bounds);
    EXPECT_EQ(bound->arena_bytes, alone.arena_bytes());
  }
}

TEST(Symbols, PlansAreFewAndNeverReboundWhileHeld) {
  Plans plans({100}, kTraining);
  const auto held = plans.at({100});
  std::vector<std::weak_ptr<const cpu::Plan>> all;
  for (int64_t i = 0; i < 2000; ++i) {
    const int64_t rows = (int64_t{2} << (i * 7 % 30)) + i;
    const auto plan = plans.at({rows});
    ASSERT_EQ(plan->values, ir::Dims{rows});
    all.push_back(plan);
  }
  EXPECT_EQ(held->values, ir::Dims{100});
  std::set<const cpu::Plan*> alive;
  for (const auto& plan : all) {
    alive.insert(plan.lock().get());
  }
  EXPECT_LE(alive.size(), 20);
}

TEST(Symbols, KernelsDoNotDependOnTheSizesSeen) {
  const Symbolic first({2}, kTraining);
  for (const int64_t rows : {3, 24, 45, 100'000}) {
    const Symbolic later({rows}, kTraining);
    EXPECT_EQ(later.executable().kernels_built() + later.executable().kernels_loaded(), 0) << rows;
  }
}

TEST(Symbols, ASizeGivesTheSameBitsAfterOthers) {
  const Symbolic step({3000}, kTraining);
  const Buffers inputs = random_inputs(step.graph_at({2500}));
  const Results first = step.run({2500}, inputs);
  for (const int64_t rows : {1400, 4100, 5, 3000}) {
    step.run({rows}, random_inputs(step.graph_at({rows})));
  }
  EXPECT_TRUE(agree(step.run({2500}, inputs), first, 0));
}

TEST(Symbols, ThreadsMayRunAtDifferentSizesAtOnce) {
  const Symbolic step({500}, kTraining);
  std::vector<std::jthread> callers;
  for (int64_t caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (int64_t i = 0; i < 8; ++i) {
        EXPECT_TRUE(step.matches_reference({100 + (caller * 97) + (i % 3 * 200)}));
      }
    });
  }
}

TEST(Symbols, LongColumnsAndBatchesOfProductsTakeSymbolicStrides) {
  const Symbolic step({3, 40, 5}, R"(
    %x: f32[s0,s1,s2] = input
    %sums = reduce %x add axes [1]
    %turned: f32[s0,s2,s1]{s1*s2,1,s2} = view %x
    %gram = matmul %turned, %x
    %e = tanh %gram
    %copy: f32[s0,s2,s1] = convert %turned
    %running = scan %x add axis 1
    return %sums, %e, %copy, %running)");
  for (const ir::Dims& values : std::vector<ir::Dims>{{16, 600, 9}, {2, 2, 2}, {40, 30, 33}}) {
    EXPECT_TRUE(step.matches_reference(values, {.tolerance = 30}));
  }
}

TEST(Symbols, DrawsTakeTheirCountAtRunTime) {
  const Symbolic step({10}, R"(
    %state: u8[5056] = input
    %first = call %state stoker::draw_coins(7*s0, 0.3, none) -> (u8[((7*s0+7)//8)+7], u8[5056]) stateful pure
    %bits = result %first 0
    %next = result %first 1
    %second = call %next stoker::draw_words(s0, none) -> (i32[s0], u8[5056]) stateful pure
    %words = result %second 0
    %keep: bool[7*s0] = unpack %bits
    return %keep, %words)");
  for (const int64_t rows : {2, 10, 333, 5001}) {
    const ir::Graph graph = step.graph_at({rows});
    Buffers inputs = random_inputs(graph, {.high = 255});
    // After the seed: the words that are left, that it is seeded, and the next word.
    const std::array<int32_t, 4> position{1, 1, 624, 0};
    std::memcpy(&inputs[0].bytes[8], position.data(), sizeof position);
    const Results results = step.run({rows}, inputs);
    EXPECT_EQ(results.outcome.aten_calls, 0);
    EXPECT_TRUE(agree(results, run("reference", graph, inputs), 0));
  }
}

TEST(Symbols, ADerivedExtentMayBeOne) {
  const Symbolic step({9}, R"(
    %x: f32[s0,20] = input
    %later: f32[s0-1,20] = view %x offset 20
    %earlier: f32[s0-1,20] = view %x
    %steps = sub %later, %earlier
    %sums = reduce %steps add axes [0]
    return %steps, %sums)");
  EXPECT_TRUE(step.matches_reference({2}));
  EXPECT_TRUE(step.matches_reference({3000}, {.tolerance = 10}));
}

}  // namespace
}  // namespace stoker::test
