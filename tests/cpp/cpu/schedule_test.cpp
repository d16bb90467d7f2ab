#include <thread>

#include "cpu/plans.h"
#include "loops/allocation.h"

namespace stoker::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// A layer with a softmax, and the gradients of its weight and its bias.
const std::string kLayer = R"(
    %x: f32[ROWS,24] = input
    %w: f32[24,WIDTH]{1,24} = input
    %scores = matmul %x, %w  @ "dir/model.py":12 "aten::mm"
    %top = reduce %scores max axes [1]
    %tops: f32[ROWS,WIDTH]{1,0} = view %top
    %shifted = sub %scores, %tops
    %e = exp %shifted  @ "dir/model.py":13 "aten::_softmax"
    %total = reduce %e add axes [1]
    %totals: f32[ROWS,WIDTH]{1,0} = view %total
    %p = div %e, %totals
    %scale: f32[ROWS,WIDTH] = constant SCALE
    %scaled = mul %p, %scale
    %turned: f32[24,ROWS]{1,24} = view %x
    %dw = matmul %turned, %scaled
    %db = reduce %scaled add axes [0]
    return %dw, %db)";

std::string layer(int rows, int width = 45, double scale = 0.01) {
  return with(with(with(kLayer, "ROWS", std::to_string(rows)), "WIDTH", std::to_string(width)),
              "SCALE", std::to_string(scale));
}

TEST(Chains, TakeATileThroughProductsAndReductions) {
  const Planned plan = checked(layer(20'001));
  EXPECT_EQ(plan.stages(), 1);
  EXPECT_EQ(plan.plan().stages[0].tiling.threads(), 2);
  EXPECT_LT(plan.arena_bytes(), 20'001 * 45 * 4 / 8);
}

TEST(Chains, ClearAndFillAndApplyAnEmbeddingsGradientTogether) {
  const std::string step = R"(
    %table: f32[5003,20] = input
    %ids: i64[ROWS] = input
    %rows: f32[ROWS,20] = input
    %zeros: f32[5003,20]{0,0} = constant 0.0
    %index: i64[ROWS,20]{1,0} = view %ids
    %gradient = scatter %zeros, %index, %rows add axis 0
    %next = sub %table, %gradient
    write %table = %next
    return %gradient)";
  const Planned few = checked(with(step, "ROWS", "300"));
  EXPECT_EQ(few.stages(), 1);
  EXPECT_EQ(few.plan().stages[0].tiling.threads(), 2);
  EXPECT_GT(Planned(with(step, "ROWS", "30000")).stages(), 1);
}

TEST(Chains, KeepSmallWorkOnOneThread) {
  EXPECT_EQ(checked(layer(9)).plan().stages[0].tiling.threads(), 1);
}

TEST(Chains, EndWhereAStepNeedsEveryRow) {
  EXPECT_EQ(checked(R"(
    %x: f32[5000,20] = input
    %top = reduce %x max axes [0]
    %tops: f32[5000,20]{0,1} = view %top
    %y = sub %x, %tops
    return %y)")
                .stages(),
            2);
}

TEST(Chains, LetAResultTakeThePlaceOfADyingOperand) {
  EXPECT_LT(checked(R"(
    %x: f32[5000,20] = input
    %e = exp %x
    %top = reduce %e max axes [0]
    %tops: f32[5000,20]{0,1} = view %top
    %y = div %e, %tops
    return %y)")
                .arena_bytes(),
            4096);
}

/// Two products of one transposed weight, with a scan between them to end the chain.
const std::string kUnrolled = R"(
    %x: f32[96,200] = input
    %w: f32[200,200]{1,200} = input
    %first = matmul %x, %w
    %sums = scan %first add axis 0
    %doubled = add %w, %w
    %second = matmul %sums, SECOND
    return %second)";

size_t packs_of(const Planned& plan) {
  size_t count = 0;
  for (const cpu::Stage& stage : plan.plan().stages) {
    count += stage.packs.size();
  }
  return count;
}

TEST(Chains, ShareOnePackedWeight) {
  EXPECT_EQ(packs_of(checked(with(kUnrolled, "SECOND", "%w"), {.tolerance = 1000})), 1);
  EXPECT_NE(packs_of(checked(with(kUnrolled, "SECOND", "%doubled"), {.tolerance = 1000})), 1);
}

TEST(Threads, MayChangeBetweenRunsAndGiveTheSameBitsForOneCount) {
  const auto graph = std::make_shared<const ir::Graph>(ir::parse(layer(3001)));
  Buffers inputs = random_inputs(*graph);
  const Buffers expected = run("reference", *graph, inputs).outputs;
  const auto backend = make_backend("cpu");
  const auto executable = backend->compile(graph);
  const auto run_once = [&] {
    Buffers outputs{Buffer(expected[0].type), Buffer(expected[1].type)};
    executable->run(std::array<void*, 2>{inputs[0].bytes.data(), inputs[1].bytes.data()},
                    std::array<void*, 2>{outputs[0].bytes.data(), outputs[1].bytes.data()});
    return outputs;
  };
  for (const int threads : {1, 3, 2}) {
    const ThreadCount count(threads);
    EXPECT_TRUE(agree(run_once(), expected, 1));
    EXPECT_TRUE(agree(run_once(), run_once(), 0));
  }
  std::vector<std::jthread> callers;
  for (int i = 0; i < 3; ++i) {
    callers.emplace_back([&] {
      for (int call = 0; call < 5; ++call) {
        EXPECT_TRUE(agree(run_once(), expected, 1));
      }
    });
  }
}

TEST(Reductions, StayAccurateOnLongAxes) {
  for (const char* shape : {"f32[2000000,1]", "f32[250000,8]"}) {
    const ir::Graph graph =
        ir::parse(std::string("%x: ") + shape + " = input\n%s = reduce %x add axes [0]\nreturn %s");
    const Results results = run("cpu", graph, {Buffer(graph.type(0), std::vector(2'000'000, 0.1))});
    const double exact = double{0.1F} * static_cast<double>(graph.type(0).sizes[0]);
    EXPECT_NEAR(results.outputs[0][0] / exact, 1, 1.3e-6);
  }
}

TEST(Reductions, PropagateSpecialValues) {
  for (const char* combine : {"add", "mul", "min", "max"}) {
    EXPECT_TRUE(matches_reference(with(R"(
      %x: f32[40,5] = input
      %y: f32[2,43] = input
      %rows = reduce %x HOW axes [1]
      %columns = reduce %y HOW axes [0]
      %running = scan %x HOW axis 1
      return %rows, %columns, %running)",
                                       "HOW", combine),
                                  "cpu", {.special_values = true}));
  }
}

TEST(Kernels, ServeNewSizesAndScalars) {
  const auto backend = make_backend("cpu");
  const auto compile = [&](const std::string& text) {
    return backend->compile(std::make_shared<const ir::Graph>(ir::parse(text)));
  };
  compile(layer(64, 32));
  for (const auto& [rows, width] : {std::pair(5, 7), {100'000, 45}, {33, 2000}}) {
    const auto executable = compile(layer(rows, width, 1.0 / rows));
    EXPECT_EQ(executable->kernels_built() + executable->kernels_loaded(), 0) << rows;
  }
}

TEST(Kernels, AreGeneratedForEveryInstructionSet) {
  for (const jit::Isa isa : {jit::Isa::Sse4, jit::Isa::Avx2, jit::Isa::Avx512, jit::Isa::Neon}) {
    Planned plan(R"(
      %x: bf16[30,21]{1,30} = input
      %keep: bool[30,21] = input
      %index: i64[30,21] = input
      %state: u8[5056] = input
      %wide: f32[30,21] = convert %x
      %first = call %state stoker::draw_coins(630, 0.5, none) -> (u8[86], u8[5056]) stateful pure
      %bits = result %first 0
      %next = result %first 1
      %second = call %next stoker::draw_words(630, none) -> (i32[630], u8[5056]) stateful pure
      %words = result %second 0
      %coins: bool[630] = unpack %bits
      %kept = select %coins, %words, %words
      %draws: f32[630] = convert %kept
      %noise: f32[30,21] = view %draws
      %picked = gather %noise, %index axis 1
      %mixed = select %keep, %wide, %picked
      %t = tanh %mixed
      %rows = reduce %t add axes [1]
      %spread = scatter %noise, %index, %t max axis 0
      %narrow: f16[30,21] = convert %t
      return %rows, %spread, %narrow)",
                 isa);
    EXPECT_NO_THROW(plan.build_kernels());
  }
}

TEST(Describe, NamesLoopsSourceLinesAndMemory) {
  const auto backend = make_backend("cpu");
  EXPECT_THAT(backend->compile(std::make_shared<const ir::Graph>(ir::parse(layer(64))))->describe(),
              AllOf(HasSubstr("2 products and 0 ATen calls"), HasSubstr("arena: "),
                    HasSubstr("loop exp_sum [64,45]"), HasSubstr("from _softmax at model.py:13")));
}

TEST(Packing, PlacesInAnOutputOnlyWhatDiesBeforeThatIsWritten) {
  const std::string text = R"(
    %x: f32[256,256] = input
    %sums = scan %x add axis 0
    %top = reduce %sums max axes [0]
    %tops: f32[256,256]{0,1} = view %top
    %result = scan %SOURCE max axis 1
    return %result, %top)";
  EXPECT_LT(checked(with(text, "SOURCE", "tops"), {.tolerance = 1000}).arena_bytes(), 4096);
  EXPECT_GE(checked(with(text, "SOURCE", "sums"), {.tolerance = 1000}).arena_bytes(), 256 << 10);
}

TEST(Packing, ReusesOneIdleBufferInTurn) {
  constexpr int64_t kBytes = 1 << 20;
  std::vector<loops::Allocation> allocations{{kBytes, 0, 1}, {kBytes, 2, 3}, {kBytes / 2, 3, 4}};
  loops::reuse_idle_buffers(allocations,
                            std::array{loops::IdleBuffer{.bytes = kBytes, .until = 5}});
  EXPECT_THAT(loops::bytes_alive(allocations, 5),
              testing::ElementsAre(0, 0, 0, kBytes / 2, kBytes / 2, 0));
}

TEST(Packing, MakesALargeOutputOfSmallOperandsLast) {
  EXPECT_LT(checked(R"(
    %a: f32[600,4] = input
    %b: f32[4,600] = input
    %x: f32[500,500] = input
    %w: f32[600,600] = input
    %gradient = matmul %a, %b
    %sums = scan %x add axis 0
    %top = reduce %sums max axes [0]
    %ranked = scan %top max axis 0
    %first: f32[600,600]{0,0} = view %ranked
    %scaled = mul %gradient, %first
    %updated = add %w, %scaled
    return %gradient, %updated)",
                    {.tolerance = 1000})
                .arena_bytes(),
            100 << 10);
}

TEST(Packing, NeverOverlapsWhatIsAliveTogether) {
  std::mt19937 random(1);
  std::vector<loops::Allocation> allocations;
  int64_t sum = 0;
  for (int i = 0; i < 400; ++i) {
    const auto first = static_cast<int32_t>(random() % 200);
    allocations.push_back(
        {int64_t{1} << (random() % 22), first, first + static_cast<int32_t>(random() % 12)});
    sum += allocations.back().bytes;
  }
  const int64_t size = loops::pack_allocations(allocations);
  EXPECT_LT(size, sum / 4);
  for (const loops::Allocation& a : allocations) {
    EXPECT_TRUE(a.offset % 64 == 0 && a.offset + a.bytes <= size);
    for (const loops::Allocation& b : allocations) {
      EXPECT_TRUE(&a == &b || a.last < b.first || b.last < a.first ||
                  a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset);
    }
  }
}

}  // namespace
}  // namespace stoker::test
