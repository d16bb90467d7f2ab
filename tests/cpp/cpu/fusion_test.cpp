#include "cpu/plans.h"
#include "loops/describe.h"
#include "support/check.h"

namespace stoker::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

TEST(Fusion, InlinesThroughViewsThatSplitAnAxis) {
  const Planned plan = checked(R"(
    %x: f32[6,10] = input
    %b: f32[6] = input
    %rows: f32[6,10]{1,0} = view %b
    %sum = add %x, %rows
    %flat: f32[60] = view %sum
    %y = exp %flat
    return %y)");
  EXPECT_EQ(plan.steps(), 1);
  EXPECT_EQ(plan.arena_bytes(), 0);
}

TEST(Fusion, StoresAValueWhoseViewIsNotAffine) {
  EXPECT_GT(checked(R"(
    %x: f32[3,8]{1,3} = input
    %y: f32[3,8] = neg %x
    %z: f32[20] = view %y offset 3
    %w = exp %z
    return %w)")
                .arena_bytes(),
            0);
}

TEST(Fusion, GivesOneLoopSeveralResults) {
  const Planned plan = checked(R"(
    %x: f32[37,19] = input
    %t = tanh %x
    %square = mul %t, %t
    %rows = reduce %square add axes [1]
    %columns = reduce %t max axes [0]
    %e = exp %t
    return %rows, %columns, %e)");
  EXPECT_EQ(plan.steps(), 1);
  EXPECT_EQ(plan.arena_bytes(), 0);
}

TEST(Fusion, PassesMessagesWithoutATemporaryForTheEdges) {
  const std::string text = R"(
    %h: f32[NODES,64] = input
    %source: i64[4000] = input
    %target: i64[4000] = input
    %from: i64[4000,64]{1,0} = view %source
    %to: i64[4000,64]{1,0} = view %target
    %sent = gather %h, %from axis 0
    %gate = sigmoid %sent
    %zero: f32[NODES,64] = constant 0
    %a = scatter %zero, %to, %gate add axis 0
    %b = scatter %h, %from, %gate add axis 0
    return %a, %b)";
  // Threads take edges where a copy of the nodes is cheap, and columns where it is not.
  for (const int nodes : {50, 3000}) {
    const Planned plan =
        checked(with(text, "NODES", std::to_string(nodes)), {.low = -2, .high = nodes + 2});
    EXPECT_LT(plan.arena_bytes(), 4000 * 64 * 4 / 8);
    EXPECT_EQ(plan.plan().stages.back().tiling.threads(), 2);
    EXPECT_EQ(plan.plan().stages.back().commands[0].axis, nodes == 50 ? 0 : 1);
  }
}

TEST(Fusion, TransposesOperandsAndResultsBySquares) {
  for (const char* dtype : {"f32", "f64"}) {
    const Planned plan = checked(with(R"(
      %x: T[3,37,21] = input
      %y: T[3,37,21] = input
      %turned: T[3,37,21]{777,1,37} = input
      %sum = add %x, %y
      %product = mul %sum, %turned
      %back: T[3,37,21]{1,3,111} = convert %sum
      %across: T[3,37,21]{777,1,37} = neg %product
      return %product, %back, %across)",
                                      "T", dtype));
    int64_t transposes = 0;
    for (const cpu::Stage& stage : plan.plan().stages) {
      transposes += std::ranges::count_if(stage.commands, [](const cpu::Command& command) {
        return loops::name_of_loop(*command.step) == "transpose";
      });
    }
    EXPECT_EQ(transposes, 2);
  }
}

int64_t tanhs_in(const std::string& text) {
  int64_t count = 0;
  const Planned plan = checked(text, {.tolerance = 1000});
  for (const cpu::Stage& stage : plan.plan().stages) {
    count += std::ranges::count_if(stage.commands, [](const cpu::Command& command) {
      return command.step->loop() && loops::name_of_loop(*command.step).starts_with("tanh");
    });
  }
  return count;
}

TEST(Fusion, RecomputesForADistantProductAnActivationWhoseInputIsKept) {
  std::string text = R"(
    %x: f64[8,8] = input
    %w: f64[8,8] = input
    %h = matmul %x, %w
    %a0 = tanh %h
    )";
  for (int layer = 0; layer < 26; ++layer) {
    text += concat("%a", layer + 1, " = matmul %a", layer, ", %w\n");
  }
  text += R"(
    %turned: f64[8,8]{1,8} = view %a0
    %dw = matmul %turned, %a26
    %dh = mul %dw, %OTHER
    return %dh)";
  EXPECT_EQ(tanhs_in(with(text, "OTHER", "h")), 2);
  EXPECT_EQ(tanhs_in(with(text, "OTHER", "x")), 1);
}

TEST(Fusion, RecomputesForADistantLoopWhatFollowsFromItsOtherOperands) {
  const std::string text = R"(
    %x: f32[64,64] = input
    %w: f32[64,64]{1,64} = input
    %turned: f32[64,64]{1,64} = view %x
    %h = matmul %turned, %w
    %t = tanh %h
    %top = reduce %t max axes [0,1]
    %tops: f32[64,64]{0,0} = view %top
    %a = matmul %tops, %w
    %b = matmul %a, %w
    %dt = mul %b, %t
    %dh = mul %dt, %OTHER
    return %dh)";
  EXPECT_EQ(tanhs_in(with(text, "OTHER", "h")), 2);
  EXPECT_EQ(tanhs_in(with(text, "OTHER", "x")), 1);
}

TEST(Fusion, ComputesOnlyTheElementsThatAreGathered) {
  EXPECT_EQ(checked(R"(
    %x: f32[9,100] = input
    %label: i64[9,1] = input
    %e = exp %x
    %picked = gather %e, %label axis 1
    return %picked)",
                    {.high = 99})
                .arena_bytes(),
            0);
}

TEST(Fusion, ConcatenatesStraightIntoTheOutput) {
  const Planned plan = checked(R"(
    %x: f32[5,11] = input
    %t = tanh %x
    %n = neg %t
    %all: f32[5,22] = empty
    %left = update %all, %t strides [22,1]
    %both = update %left, %n offset 11 strides [22,1]
    return %both)");
  EXPECT_EQ(plan.steps(), 1);
  EXPECT_EQ(plan.arena_bytes(), 0);
}

TEST(Fusion, LetsAProductAddItsBias) {
  EXPECT_EQ(checked(R"(
    %x: f32[7,5] = input
    %w: f32[5,9]{1,5} = input
    %b: f32[9] = input
    %p = matmul %x, %w
    %bias: f32[7,9]{0,1} = view %b
    %y = add %p, %bias
    return %y)")
                .steps(),
            1);
}

TEST(Fusion, CutsALongChainOfStencils) {
  std::string text = "%v0: f32[64] = input\n";
  for (int i = 0; i < 40; ++i) {
    std::string step =
        "%aI: f32[N] = view %vI\n %bI: f32[N] = view %vI offset 1\n %vJ = max %aI, %bI\n";
    step = std::regex_replace(step, std::regex("I"), std::to_string(i));
    text += with(std::regex_replace(step, std::regex("J"), std::to_string(i + 1)), "N",
                 std::to_string(63 - i));
  }
  EXPECT_TRUE(matches_reference(text + "return %v40"));
}

TEST(Fusion, InlinesGroups) {
  EXPECT_TRUE(matches_reference(R"(
    %x: f32[2,3] = input
    %outer = group %x {
      %a: f32[2,3] = input
      %inner = group %a {
        %b: f32[2,3] = input
        %e = exp %b
        return %e
      }
      %r = result %inner 0
      return %r, %a
    }
    %first = result %outer 0
    %second = result %outer 1
    %y = add %first, %second
    return %y, %second)"));
}

TEST(Fusion, TakesEmptyTensors) {
  EXPECT_TRUE(matches_reference(R"(
    %x: f32[3,0] = input
    %w: f32[0,2] = input
    %e = exp %x
    %sum = reduce %e add axes [1]
    %largest = reduce %e max axes [1]
    %p = matmul %e, %w
    %fine = lt %x, %e
    %c = check %fine "never"
    write %x = %e
    return %e, %sum, %largest, %p)"));
}

TEST(Fusion, CopiesAndReinterpretsEveryDtype) {
  for (const char* dtype :
       {"bool", "u8", "i16", "f16", "bf16", "i64", "f64", "u16", "c64", "c128"}) {
    EXPECT_TRUE(matches_reference(with(R"(
      %x: T[5,11] = input
      %turned: T[11,5]{1,11} = view %x
      %tail: T[44] = view %x offset 11
      return %x, %turned, %tail)",
                                       "T", dtype)));
  }
  EXPECT_TRUE(matches_reference(R"(
    %x: f32[9] = input
    %y = neg %x
    %halves: i16[17] = view %y offset 1
    %z = not %halves
    return %z)"));
}

constexpr std::string_view kMomentum = R"(
    %p: f32[300,41] = input
    %m: f32[300,41] = input
    %g: f32[300,41] = input
    %faster = add %m, %g
    %moved = sub %p, %faster
)";

TEST(Writes, UpdateAParameterAndItsStateInOnePass) {
  const Planned plan =
      checked(std::string(kMomentum) + "write %p = %moved\nwrite %m = %faster\nreturn");
  EXPECT_EQ(plan.steps(), 1);
  EXPECT_EQ(plan.arena_bytes(), 0);
}

TEST(Writes, WaitForALaterCheck) {
  const std::string text = std::string(kMomentum) + R"(
    %limit: f32[300,41] = constant LIMIT
    %fine = lt %CHECKED, %limit
    %c = check %fine "too large"
    write %p = %moved
    write %m = %faster
    return)";
  for (const char* limit : {"1", "100"}) {
    EXPECT_LT(checked(with(with(text, "LIMIT", limit), "CHECKED", "p")).arena_bytes(), 1024);
    EXPECT_TRUE(matches_reference(with(with(text, "LIMIT", limit), "CHECKED", "moved")));
  }
}

TEST(Writes, KeepOldContentsForTheirReaders) {
  EXPECT_TRUE(matches_reference(R"(
    %a: f32[20,20] = input
    %b: f32[20,20] = input
    %c: f32[20,20] = input
    %turned: f32[20,20]{1,20} = view %c
    %new: f32[20,20] = neg %turned
    %late = matmul %new, %c
    write %a = %b
    write %b = %a
    write %c = %new
    return %late)"));
}

TEST(Writes, ScatterIntoATableThatWasGatheredFrom) {
  const Planned plan = checked(R"(
    %table: f32[5000,16] = input
    %ids: i64[40] = input
    %rows: i64[40,16]{1,0} = view %ids
    %old = gather %table, %rows axis 0
    %step = cos %old
    %once = scatter %table, %rows, %step add axis 0
    %again = gather %once, %rows axis 0
    %twice = scatter %once, %rows, %again add axis 0
    write %table = %twice
    return)",
                               {.high = 4999});
  EXPECT_LT(plan.arena_bytes(), 5000 * 16);
}

TEST(Writes, ChangeOnlyTheWindowOfALargeInput) {
  const Planned plan = checked(R"(
    %cache: f32[1000,8] = input
    %row: f32[8] = input
    %new = update %cache, %row offset 16 strides [1]
    write %cache = %new
    return)");
  EXPECT_EQ(plan.steps(), 1);
  EXPECT_EQ(plan.arena_bytes(), 0);
}

TEST(Calls, SeeTheirLayoutAndMutateOnlyWhatIsDead) {
  const std::string text = R"(
    %x: f32[4,6] = input
    %two: f32[4,6]{0,1} = constant 2
    %e = exp %x
    %c = call %e, %two aten::mul_.Tensor($0, $1) -> (f32[4,6]) mutates [0] returns (ignored)
    %doubled = result %c 0
    %y = add %doubled, %OTHER
    return %y)";
  EXPECT_LT(checked(with(text, "OTHER", "x")).arena_bytes(),
            checked(with(text, "OTHER", "e")).arena_bytes());
}

TEST(Calls, FailWithTheUsersLineAndWriteNothing) {
  const ir::Graph graph = ir::parse(R"(
    %x: f32[2,2] = input
    %n = neg %x
    %c = call %x aten::cholesky_inverse($0, false) -> (f32[2,2]{1,2})  @ "model.py":7
    write %x = %n
    return)");
  const Results results = run("cpu", graph, {Buffer(graph.type(0), {0, 1, 2, 0})});
  EXPECT_THAT(results.outcome.failure, Optional(HasSubstr("model.py:7")));
  EXPECT_THAT(results.inputs[0].values(), ElementsAre(0, 1, 2, 0));
}

}  // namespace
}  // namespace stoker::test
