// The passes on graphs with symbols. The sweep in tests/conformance covers the breadth of the ops.

#include <gmock/gmock.h>

#include "call_graph.h"
#include "differential.h"
#include "ir/layout.h"
#include "ir/symbols.h"
#include "passes/lowering/stream_check.h"
#include "passes/partition/partition.h"
#include "passes/pipeline.h"
#include "support/check.h"

namespace stoker::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using Values = std::vector<int64_t>;

const Values kHints{12, 20};
/// Small and large, odd and even, equal, and in either order.
const std::vector<Values> kOtherValues{{12, 20}, {4, 4}, {5, 7}, {9, 4}, {33, 18}};

/// Statements are separated by semicolons.
ir::Graph symbolic_graph(std::string text) {
  std::ranges::replace(text, ';', '\n');
  return ir::parse(text);
}

/// Optimises once, and expects the result to be right, and its guards to hold, for other values.
std::string optimized_for_any_size(const std::string& text, double tolerance = 1) {
  ir::ShapeEnv env(kHints);
  std::optional<ir::SizeScope> scope(std::in_place, env);
  const ir::Graph graph = symbolic_graph(text);
  const ir::Graph optimized = passes::optimize(graph);
  scope.reset();
  for (const Values& values : kOtherValues) {
    const ir::Guard* failing = ir::first_failing(env.guards(), values);
    EXPECT_EQ(failing != nullptr ? ir::to_text(*failing) : "", "") << text;
    EXPECT_TRUE(means_the_same(ir::specialized(graph, values), ir::specialized(optimized, values),
                               {.special_values = tolerance == 0, .tolerance = tolerance}));
  }
  return ir::to_text(optimized);
}

std::string one_call(const std::vector<std::string>& operands, const std::string& call,
                     const std::vector<std::string>& results) {
  return ir::to_text(call_graph(operands, call, results));
}

void expect_generated(const std::vector<std::string>& operands, const std::string& call,
                      const std::vector<std::string>& results) {
  EXPECT_THAT(optimized_for_any_size(one_call(operands, call, results)), Not(HasSubstr("= call")));
}

TEST(SymbolicLowering, CountsAreRunTimeNumbers) {
  expect_generated({"f32[s0,s1]"}, "mean($0, none)", {"f32[]"});
  expect_generated({"f32[s0,3]"}, "var.correction($0, [0], 1, false)", {"f32[3]"});
  expect_generated({"f32[s0,3]"}, "var.correction($0, [0], 6, false)", {"f32[3]"});
  expect_generated({"f32[]", "f32[s0,s1]", "f32[s0,s1]"}, "mse_loss_backward($0, $1, $2, 1)",
                   {"f32[s0,s1]"});
  expect_generated({"f32[s0,s1]"}, "argmax($0, 1, false)", {"i64[s0]"});
}

TEST(SymbolicLowering, SizesAreArguments) {
  expect_generated({"f32[s0,3]"}, "constant_pad_nd($0, [0, 0, s1, -1], 2)", {"f32[s0+s1-1,3]"});
  expect_generated({"f32[4*((s0+3)//4)]"}, "constant_pad_nd($0, [0, s0-4*((s0+3)//4)], 0)",
                   {"f32[s0]"});
  expect_generated({"f32[s0-1,3]"}, "slice_backward($0, [s0, 3], 0, 1, s0, 1)", {"f32[s0,3]"});
  expect_generated({"f32[3]"}, "select_backward($0, [s0, 3], 0, -1)", {"f32[s0,3]"});
  expect_generated({"f32[s0,s1]"}, "triu($0, s1-s0)", {"f32[s0,s1]"});
  expect_generated({"f32[s0,2]"}, "repeat($0, [2, s1])", {"f32[2*s0,2*s1]"});
  expect_generated({"f32[s0,s1]"}, "roll($0, [-1, 3], [0, 1])", {"f32[s0,s1]"});
  expect_generated({"f32[2,s0]", "f32[2,s1]"}, "cat([$0, $1, $0], 1)", {"f32[2,2*s0+s1]"});
  expect_generated({"f32[s0,s1]", "i64[s1]"}, "index.Tensor($0, [$1, $1])", {"f32[s1]"});
}

TEST(SymbolicLowering, WindowsFitEveryRemainder) {
  const std::string image = "f32[1,2,s0,s1]";
  const std::string half = "[1,2,(s0//2),(s1//2)]";
  const std::string more = "[1,2,((s0+1)//2),((s1+1)//2)]";
  expect_generated({image}, "max_pool2d_with_indices($0, [2], [2], [0], [1], false)",
                   {"f32" + half, "i64" + half});
  expect_generated({image}, "max_pool2d_with_indices($0, [3], [2], [1], [1], false)",
                   {"f32" + more, "i64" + more});
  expect_generated({image}, "avg_pool2d($0, [2], [2], [0], true, true, none)", {"f32" + more});
  expect_generated({"f32" + more, image},
                   "avg_pool2d_backward($0, $1, [3], [2], [1], false, false, none)", {image});
  expect_generated({"f32" + half, image},
                   "avg_pool2d_backward($0, $1, [2], [2], [0], false, true, none)", {image});
  expect_generated({"f32" + more, image},
                   "avg_pool2d_backward($0, $1, [2], [2], [0], true, true, none)", {image});
}

TEST(SymbolicLowering, InterpolationCopiesWhereSizesCoincide) {
  optimized_for_any_size(
      one_call({"f32[1,2,s0]"}, "upsample_linear1d($0, [s1], false, 1.1)", {"f32[1,2,s1]"}));
}

TEST(SymbolicLowering, NormalDrawsKeepTheirStream) {
  if (!passes::lowering::matches_aten(passes::lowering::Distribution::Normal, ir::DType::F32)) {
    GTEST_SKIP() << "this torch draws them with libm, as on AArch64, so they stay calls";
  }
  ir::ShapeEnv env(Values{40});
  std::optional<ir::SizeScope> scope(std::in_place, env);
  const ir::Graph optimized = passes::optimize(symbolic_graph(
      "%s: u8[5056] = input; %c = call %s aten::randn([s0], none, none, none, none) -> "
      "(f32[s0], u8[5056]) stateful; %y = result %c 0; return %y"));
  scope.reset();
  for (int64_t count = 2; count < 70; ++count) {
    EXPECT_EQ(ir::first_failing(env.guards(), Values{count}) == nullptr, count >= 16) << count;
  }
}

TEST(SymbolicLowering, WhatNeedsAConstantIsLeftToAten) {
  EXPECT_THAT(optimized_for_any_size(one_call(
                  {"f32[1,2,s0,s1]"}, "_adaptive_avg_pool2d($0, [2, 2])", {"f32[1,2,2,2]"})),
              HasSubstr("aten::_adaptive_avg_pool2d"));
  // The two sizes are equal only where a guard of the recording says so.
  ir::ShapeEnv env(Values{3, 3});
  const ir::SizeScope scope(env);
  EXPECT_THAT(ir::to_text(passes::optimize(symbolic_graph(
                  one_call({"f32[s0]", "f32[s1]"}, "mul.Tensor($0, $1)", {"f32[s0]"})))),
              HasSubstr("aten::mul"));
  EXPECT_THAT(env.guards(), testing::IsEmpty());
}

TEST(SymbolicLowering, ACallThatDefinesASymbolStays) {
  ir::ShapeEnv env(kHints);
  const ir::SizeScope scope(env);
  EXPECT_THAT(ir::to_text(passes::optimize(symbolic_graph(
                  "%n: i64[] = input; %c = call %n aten::_local_scalar_dense($0) -> () returns "
                  "(expect s0) defines [s0] pure; %i: i64[s0] = iota; return %i"))),
              HasSubstr("defines [s0]"));
}

TEST(SymbolicSimplify, ReadsThroughUpdatesOnlyWhereThatAlwaysHolds) {
  const std::string joined =
      "%a: f32[3,s0] = input; %b: f32[3,s1] = input; %e: f32[3,s0+s1] = empty;"
      "%u = update %e, %a strides [s0+s1,1]; %w = update %u, %b offset s0 strides [s0+s1,1];";
  const auto read = [&](const std::string& type, const std::string& offset) {
    return optimized_for_any_size(concat(joined, "%v: ", type, "{s0+s1,1} = view %w offset ",
                                         offset, "; %r = neg %v; return %r"),
                                  0);
  };
  EXPECT_THAT(read("f32[3,s0]", "0"), Not(HasSubstr("update")));
  EXPECT_THAT(read("f32[2,s1-1]", "2*s0+s1+1"), Not(HasSubstr("update")));
  EXPECT_THAT(read("f32[3,s1]", "0"), HasSubstr("update"));
  EXPECT_THAT(read("f32[3,6]", "s0+s1-6"), HasSubstr("update"));
}

TEST(SymbolicSimplify, ProvesChecksOnCountedIndices) {
  const auto selected = [](const std::string& count) {
    return optimized_for_any_size(
        concat("%x: f32[s0,3] = input; %i: i64[", count,
               "] = iota; %c = call %x, %i aten::index.Tensor($0, [$1]) -> (f32[", count,
               ",3]); %y = result %c 0; return %y"));
  };
  EXPECT_THAT(selected("s0-1"), Not(testing::AnyOf(HasSubstr("check"), HasSubstr("gather"))));
  EXPECT_THAT(selected("s1"), HasSubstr("check"));
}

TEST(SymbolicSimplify, FoldsNoSymbolicCount) {
  optimized_for_any_size("%c: f32[s0,s1] = constant 1; %r = reduce %c add axes [1]; return %r", 0);
}

TEST(SymbolicLayout, FindsTheViewsThatConstantsHave) {
  const ir::Size h = ir::Size::symbol(0) / 2 + 2;
  const ir::Size w = ir::Size::symbol(1) + 2;
  ir::ShapeEnv env(kHints);
  const ir::SizeScope scope(env);
  const ir::Type from = ir::Type::contiguous(ir::DType::F32, {3, 4, h, w});
  const ir::Type to{ir::DType::F32, from.sizes, {4 * h * w, 1, 4 * w, 4}};
  const auto expect_alike = [&](const ir::Sizes& sizes, const ir::Window& window, bool exists) {
    const auto found = ir::relocated(sizes, window, from, to);
    const auto constant =
        ir::relocated(sizes.hints(), {window.offset.hint(), window.strides.hints()},
                      ir::evaluated(from), ir::evaluated(to));
    ASSERT_EQ(found.has_value(), exists);
    ASSERT_EQ(constant.has_value(), exists);
    EXPECT_TRUE(!exists || (ir::Window{found->offset.hint(), found->strides.hints()} == *constant));
  };
  expect_alike({3, 4, h * w}, {0, {4 * h * w, h * w, 1}}, true);
  expect_alike({3, 2, 2, h, w}, {0, {4 * h * w, 2 * h * w, h * w, w, 1}}, true);
  expect_alike({3, 2, h - 2, w - 2}, {h * w + w + 1, from.strides}, true);
  expect_alike({3, 4}, {h * w - 1, {4 * h * w, h * w}}, true);
  expect_alike({3, 4 * h * w}, {0, {4 * h * w, 1}}, false);
  EXPECT_THAT(env.guards(), testing::IsEmpty());
}

TEST(SymbolicPartition, EachSideKeepsTheSizesThatItDefines) {
  ir::ShapeEnv env(kHints);
  const ir::SizeScope scope(env);
  passes::Joint joint{
      .graph = symbolic_graph(
          "%m: bool[64] = input; %f = call %m aten::nonzero($0) -> (i64[s0,1]) defines [s0] pure;"
          "%rows = result %f 0; %y = neg %rows;"
          "%g: i64[s0,1] = input; %d = mul %g, %rows;"
          "%b = call %d aten::nonzero($0) -> (i64[s1,2]) defines [s1] pure;"
          "%wide: i64[s1,1]{0,0} = view %rows; %i: i64[s1] = iota; %j: i64[s1,1] = view %i;"
          "%e = lt %wide, %j; return %y, %e"),
      .forward_inputs = 1,
      .forward_outputs = 1,
      .first_backward_node = 4,
      .input_is_kept = {true},
      .output_is_kept = {false}};
  for (const double budget : {1.0, 0.0}) {
    const passes::Partition parts = passes::partition(joint, budget);
    EXPECT_THAT(ir::to_text(parts.forward), HasSubstr("defines [s0]"));
    EXPECT_THAT(ir::to_text(parts.forward), Not(HasSubstr("s1")));
    EXPECT_THAT(ir::to_text(parts.backward), HasSubstr("defines [s1]"));
    EXPECT_THAT(ir::to_text(parts.backward), Not(HasSubstr("defines [s0]")));
  }
}

}  // namespace
}  // namespace stoker::test
