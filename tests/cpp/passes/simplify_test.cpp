#include "passes/simplify.h"

#include <stoker/ir/builder.h>

#include "differential.h"
#include "ir/rules.h"

namespace stoker::test {
namespace {

constexpr std::string_view kInputs = R"(
  %x: f32[4,6] = input
  %y: f32[4,6] = input
  %half: f32[4,3] = input
  %row: f32[6] = input
  %n: i64[4] = input
  %flag: bool[4,6] = input
)";

ir::Graph simplified(const ir::Graph& graph) {
  return passes::remove_dead_code(passes::simplify(graph));
}

/// Statements are separated by semicolons.
ir::Graph graph_of(std::string body) {
  std::ranges::replace(body, ';', '\n');
  return ir::parse(std::string(kInputs) + body);
}

void expect_becomes(const std::string& before, const std::string& after) {
  const ir::Graph result = simplified(graph_of(before));
  EXPECT_EQ(ir::to_text(result), ir::to_text(graph_of(after))) << before;
  EXPECT_TRUE(means_the_same(graph_of(before), result, {.special_values = true, .tolerance = 0}));
}

void expect_unchanged(const std::string& text) { expect_becomes(text, text); }

std::string constant(const std::string& number) {
  return "%c: f32[4,6]{0,0} = constant " + number + ";";
}

TEST(Simplify, DropsNeutralOperands) {
  expect_becomes(constant("1") + "%r = mul %c, %x; return %r", "return %x");
  expect_becomes(constant("-0.0") + "%r = add %x, %c; return %r", "return %x");
  expect_becomes(constant("0") + "%r = sub %x, %c; return %r", "return %x");
  expect_becomes(constant("-inf") + "%r = max %x, %c; return %r", "return %x");
  expect_becomes(constant("-1") + "%r = fma %x, %c, %y; return %r", "%r = sub %y, %x; return %r");
  expect_becomes(constant("4") + "%r = div %x, %c; return %r",
                 constant("0.25") + "%r = mul %x, %c; return %r");
}

TEST(Simplify, KeepsWhatNanInfinityAndSignedZeroNeed) {
  expect_unchanged(constant("0") + "%r = add %x, %c; return %r");
  expect_unchanged(constant("0") + "%r = mul %x, %c; return %r");
  expect_unchanged(constant("0") + "%r = sub %c, %x; return %r");
  expect_unchanged(constant("3") + "%r = div %x, %c; return %r");
  expect_unchanged("%r = sub %x, %x; %e = eq %x, %x; return %r, %e");
}

TEST(Simplify, ShortensOnlyLosslessConversions) {
  expect_becomes("%w: f64[4,6] = convert %x; %r: f32[4,6] = convert %w; return %r", "return %x");
  expect_unchanged("%h: bf16[4,6] = convert %x; %r: f32[4,6] = convert %h; return %r");
  expect_unchanged("%b: u8[4] = convert %n; %r: i64[4] = convert %b; return %r");
}

TEST(Simplify, DropsATransferThereAndBack) {
  const std::string there = "%x: f64[] on cuda:0 = input\n%there: f64[] = transfer %x\n";
  const auto simplified = [&](const std::string& device) {
    const std::string rest =
        "%on: f64[] on " + device + " = transfer %there\n%r = neg %on\nreturn %r";
    return ir::to_text(passes::remove_dead_code(passes::simplify(ir::parse(there + rest))));
  };
  EXPECT_EQ(simplified("cuda:0").find("transfer"), std::string::npos);
  EXPECT_NE(simplified("cuda:1").find("transfer"), std::string::npos);
}

TEST(Simplify, ACopyStaysOnlyWhereItsLayoutIsSeen) {
  const std::string copy = "%t: f32[4,6]{1,4} = convert %x;";
  expect_becomes(copy + "%v: f32[6]{4} = view %t offset 1; %r = exp %v; return %r",
                 "%v: f32[6] = view %x offset 6; %r = exp %v; return %r");
  expect_unchanged(copy + "%v: f32[24] = view %t; return %v");
  expect_unchanged(copy + "%c = call %t aten::neg($0) -> (f32[4,6]); return");
}

TEST(Simplify, AMaskBecomesAChoiceOfTwoNumbers) {
  expect_becomes(
      "%m: f32[4,6] = convert %flag;" + constant("0.8") + "%r = div %m, %c; return %r",
      constant("1.25") + "%z: f32[4,6]{0,0} = constant 0; %r = select %flag, %c, %z; return %r");
}

TEST(Simplify, FoldsEveryOpAsTheReferenceComputesIt) {
  using ir::DType;
  const std::vector<ir::Number> numbers{{0.0, 0},          {-0.0, -1},  {0.1, 7},
                                        {-2.5, INT64_MIN}, {3e38, 200}, {NAN, 64}};
  for (const DType dtype :
       {DType::Bool, DType::U8, DType::I8, DType::I64, DType::F32, DType::F64}) {
    ir::Builder b;
    std::vector<ir::Value> outputs;
    for (auto op = ir::Op::Neg; op <= ir::Op::Fma;
         op = static_cast<ir::Op>(static_cast<int>(op) + 1)) {
      for (size_t i = 0; i < numbers.size() * numbers.size(); ++i) {
        ir::Node node{.op = op,
                      .type = ir::Type::contiguous(is_comparison(op) ? DType::Bool : dtype, {})};
        for (int k = 0; k < info(op).arity; ++k) {
          node.operands.push_back(
              b.constant(ir::Type::contiguous(dtype, {}),
                         numbers[k == 1 ? i / numbers.size() : i % numbers.size()]));
        }
        if (!ir::fault_in(node, b.nodes())) {
          outputs.push_back(b.add(node));
        }
      }
    }
    const ir::Graph graph = std::move(b).finish(outputs);
    const ir::Graph folded = simplified(graph);
    EXPECT_EQ(std::ranges::count(folded.nodes(), ir::Op::Div, &ir::Node::op), 0);
    EXPECT_TRUE(means_the_same(graph, folded, {.tolerance = 0}));
  }
}

TEST(Simplify, ComputesBroadcastsOnce) {
  expect_becomes(
      "%b: f32[4,6]{0,1} = view %row; %e = neg %b; %r = mul %x, %e; return %r",
      "%s: f32[1,6]{0,1} = view %row; %e: f32[1,6] = neg %s; %b: f32[4,6]{0,1} = view %e;"
      "%r = mul %x, %b; return %r");
}

TEST(Simplify, ProvesChecksOnCountedIndices) {
  const auto below = [](const std::string& limit) {
    return "%i: i64[4] = iota; %k: i64[4]{0} = constant " + limit +
           "; %ok = lt %i, %k; %c = check %ok \"range\"; return";
  };
  expect_becomes(below("4"), "return");
  expect_unchanged(below("3"));
  expect_unchanged("%k: i64[4]{0} = constant 1; %m = add %n, %k; %ok = lt %n, %m; return %ok");
  expect_becomes("%i: i64[4] = iota; %g = gather %row, %i axis 0; return %g",
                 "%v: f32[4] = view %row; return %v");
  expect_unchanged("%i: i64[7] = iota; %g = gather %row, %i axis 0; return %g");
}

TEST(Simplify, ReadsThroughUpdates) {
  const std::string left = "%u = update %x, %half strides [6,1];";
  expect_becomes(left + "%v: f32[4,3]{6,1} = view %u; %r = neg %v; return %r",
                 "%r = neg %half; return %r");
  expect_becomes(left + "%v: f32[4,3]{6,1} = view %u offset 3; %r = neg %v; return %r",
                 "%v: f32[4,3]{6,1} = view %x offset 3; %r = neg %v; return %r");
  expect_unchanged(left + "%v: f32[4,3]{6,1} = view %u offset 2; %r = neg %v; return %r");
  expect_unchanged(left + "%v: f32[3,3]{6,1} = view %u offset 4; %r = neg %v; return %r");
}

TEST(Simplify, DropsNeedlessUpdates) {
  expect_becomes("%u = update %x, %y strides [6,1]; write %x = %u; return",
                 "write %x = %y; return");
  expect_becomes(
      "%v: f32[6] = view %x offset 6; %u = update %x, %v offset 6 strides [1]; write %x = %u; "
      "return",
      "return");
  expect_unchanged(
      "%v: f32[6] = view %x offset 6; %u = update %x, %v strides [1]; write %x = %u; return");
  const auto both_halves = [](const std::string& base) {
    return "%u = update " + base +
           ", %half strides [6,1]; %w = update %u, %half offset 3 strides [6,1]; return %w";
  };
  expect_becomes(both_halves("%x"), "%e: f32[4,6] = empty;" + both_halves("%e"));
}

TEST(Simplify, AddsTheGradientsOfSlicesInPlace) {
  const std::string padded =
      "%z: f32[4,6] = constant 0; %a = update %z, %half strides [6,1]; %b = update %z, %row offset "
      "6 strides [1];"
      "%c = update %z, %half offset 3 strides [6,1];";
  for (const char* sum :
       {"%s = add %a, %c; return %s", "%s = add %a, %b; %t = add %s, %c; return %t",
        "%s = add %x, %a; %t = add %b, %s; return %t"}) {
    const ir::Graph graph = graph_of(padded + sum);
    const ir::Graph result = simplified(graph);
    EXPECT_EQ(result[result.outputs()[0]].op, ir::Op::Update);
    for (uint64_t seed = 0; seed < 50; ++seed) {
      ASSERT_TRUE(
          means_the_same(graph, result, {.seed = seed, .special_values = true, .tolerance = 0}));
    }
  }
}

TEST(Simplify, MergesEqualNodesButNoEffects) {
  expect_becomes("%a = exp %x; %b = exp %x; %r = mul %a, %b; return %r",
                 "%a = exp %x; %r = mul %a, %a; return %r");
  const auto call = [](const std::string& name, const std::string& effect) {
    return name + " = call %x aten::neg($0) -> (f32[4,6]) " + effect + ";";
  };
  expect_becomes(call("%a", "pure") + "return", "return");
  expect_becomes(call("%a", "checked") + call("%b", "checked") + "return",
                 call("%a", "checked") + "return");
  expect_unchanged(call("%a", "ordered") + call("%b", "ordered") + "return");
}

TEST(Simplify, LeavesRecomputationInTheBackwardAlone) {
  expect_unchanged(
      R"(%big: f32[2000] = input; %a = neg %big @ "f.py":1; %b = neg %big @ "f.py":1 in "MulBackward0"; return %a, %b)");
}

}  // namespace
}  // namespace stoker::test
