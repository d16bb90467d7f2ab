// Lowerings against ATen, on the values that PyTorch's own samples leave out: NaN, infinities,
// zeros, ties and bad indices. The conformance suites cover the breadth.

#include "passes/decompose.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "call_graph.h"
#include "differential.h"
#include "support/check.h"

namespace stoker::passes {
namespace {

using test::call_graph;
using testing::HasSubstr;
using testing::Not;

std::string lowered_text(const ir::Graph& graph) { return ir::to_text(decompose(graph)); }

/// Integer inputs lie between `low` and `high`.
void expect_lowered(const ir::Graph& graph, int64_t low = 0, int64_t high = 3) {
  const ir::Graph lowered = decompose(graph);
  EXPECT_THAT(ir::to_text(lowered), Not(HasSubstr("= call")));
  for (uint64_t seed = 1; seed <= 4; ++seed) {
    const test::Trial trial{.seed = seed, .low = low, .high = high, .special_values = seed > 1};
    ASSERT_TRUE(test::means_the_same(graph, lowered, trial));
  }
}

std::string with_operands(const std::string& op) {
  return op.find('(') == std::string::npos ? op + "($0)" : op;
}

TEST(Decompose, UnaryOpsKeepSpecialValues) {
  // clang-format off
  for (const char* op : {
           "sign", "frac", "round", "reciprocal", "rsqrt", "exp2", "log2", "log10", "tan", "sinc",
           "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "relu",
           "silu", "mish", "hardsigmoid", "hardswish", "special_entr", "logit($0, none)",
           "logit($0, 0.1)", "nan_to_num($0, none, 2.0, none)", "gelu($0, \"tanh\")",
           "elu($0, 1.5, 1, 1)", "softplus($0, 2, 1)", "leaky_relu($0, 0.1)",
           "hardtanh($0, -1, 1)", "hardshrink($0, 0.5)", "softshrink($0, 0.5)",
           "threshold($0, 0.5, 3)", "clamp($0, none, 0.5)", "pow.Tensor_Scalar($0, 0)",
           "pow.Tensor_Scalar($0, 0.5)", "pow.Tensor_Scalar($0, -0.5)", "pow.Tensor_Scalar($0, -2)",
           "pow.Tensor_Scalar($0, 5)", "pow.Scalar(2, $0)", "cumsum($0, 0, none)"}) {
    // clang-format on
    expect_lowered(call_graph({"f32[64]"}, with_operands(op), {"f32[64]"}));
  }
}

TEST(Decompose, BinaryOpsKeepSpecialValues) {
  for (const char* op : {"remainder.Tensor", "fmod.Tensor", "floor_divide", "maximum", "fmax",
                         "fmin", "copysign.Tensor", "hypot", "logaddexp", "logaddexp2",
                         "xlogy.Tensor", "heaviside", "nextafter", "sigmoid_backward"}) {
    expect_lowered(call_graph({"f32[16,16]", "f32[16]"}, concat(op, "($0, $1)"), {"f32[16,16]"}));
  }
}

TEST(Decompose, IntegerDivisionRoundsAndFailsAsEagerDoes) {
  for (const char* op : {"remainder.Tensor($0, $1)", "fmod.Tensor($0, $1)", "floor_divide($0, $1)",
                         "div.Tensor_mode($0, $1, \"trunc\")"}) {
    const ir::Graph graph = call_graph({"i32[20,2]", "i32[2]"}, op, {"i32[20,2]"});
    expect_lowered(graph, -9, 9);
    expect_lowered(graph, 0, 0);
  }
}

TEST(Decompose, PromotesByCategoryAndRank) {
  expect_lowered(call_graph({"f32[5]", "f64[]"}, "mul.Tensor($0, $1)", {"f32[5]"}));
  expect_lowered(call_graph({"i32[5]", "f64[]"}, "add.Tensor($0, $1, 2)", {"f64[5]"}));
  expect_lowered(call_graph({"u8[5]", "i8[5]"}, "sub.Tensor($0, $1, 1)", {"i16[5]"}), -99, 99);
  expect_lowered(call_graph({"f16[5]", "bf16[5]"}, "div.Tensor($0, $1)", {"f32[5]"}));
  expect_lowered(call_graph({"bool[5]", "bool[5]"}, "add.Tensor($0, $1, 1)", {"bool[5]"}));
  expect_lowered(call_graph({"i64[9]"}, "lt.Scalar($0, 1.5)", {"bool[9]"}));
  expect_lowered(call_graph({"i64[9]"}, "div.Tensor($0, 2)", {"f32[9]"}));
}

TEST(Decompose, HalfFloatsRoundWhereEagerDoes) {
  for (const char* op : {"add.Tensor($0, 0.1, 1)", "mul.Tensor($0, 0.1)", "div.Tensor($0, 0.1)"}) {
    const ir::Graph graph = call_graph({"bf16[999]"}, op, {"bf16[999]"});
    EXPECT_TRUE(test::means_the_same(graph, decompose(graph), {.tolerance = 0}));
  }
}

TEST(Decompose, ExtremesTakeTheSameTies) {
  for (const std::string dtype : {"f32", "i64"}) {
    const std::string x = dtype + "[9,6]";
    expect_lowered(call_graph({x}, "max.dim($0, -1, false)", {dtype + "[9]", "i64[9]"}));
    expect_lowered(call_graph({x}, "argmin($0, none, false)", {"i64[]"}));
    expect_lowered(call_graph({x}, "cummax($0, 0)", {x, "i64[9,6]"}));
  }
  expect_lowered(call_graph({"f32[2,3,7,8]"},
                            "max_pool2d_with_indices($0, [3, 2], [2, 2], [1, 1], [1, 2], false)",
                            {"f32[2,3,4,4]", "i64[2,3,4,4]"}));
}

TEST(Decompose, SoftmaxKeepsMaskedRows) {
  for (const char* op :
       {"_softmax($0, 1, false)", "_log_softmax($0, 1, false)", "_safe_softmax($0, 1, none)"}) {
    expect_lowered(call_graph({"f32[400,2]"}, op, {"f32[400,2]"}));
  }
}

TEST(Decompose, BadIndicesFailTheRun) {
  const std::vector<ir::Graph> graphs{
      call_graph({"f32[4,3]", "i64[2,5]"}, "embedding($0, $1, -1, false, false)", {"f32[2,5,3]"}),
      call_graph({"f32[4,3]", "i32[5]"}, "index_select($0, 0, $1)", {"f32[5,3]"}),
      call_graph({"f32[3,4]", "i64[2,5]"}, "gather($0, 1, $1, false)", {"f32[2,5]"}),
      call_graph({"f32[3,4]", "i64[5]"}, "index.Tensor($0, [none, $1])", {"f32[3,5]"}),
      call_graph({"f32[4,3]", "i64[5]", "f32[5,3]"}, "index_add($0, 0, $1, $2, 2)", {"f32[4,3]"}),
      call_graph({"f32[5,4]", "i64[5]"}, "nll_loss_forward($0, $1, none, 1, 2)",
                 {"f32[]", "f32[]"}),
  };
  for (const ir::Graph& graph : graphs) {
    expect_lowered(graph, 0, 3);
    expect_lowered(graph, -2, 3);
    expect_lowered(graph, 3, 4);
  }
}

TEST(Decompose, OneRuleServesEveryForm) {
  expect_lowered(call_graph({"f32[5]", "f64[5]"}, "sub_.Tensor($0, $1, 3)", {"f32[5]"},
                            "mutates [0] returns (ignored)"));
  expect_lowered(call_graph({"i32[5]", "f64[5]"}, "mul.out($0, $0, $1)", {"f64[5]"},
                            "mutates [1] returns (ignored)"));
  expect_lowered(call_graph({"f32[5]", "f64[2]"}, "_foreach_norm.Scalar([$0, $1], 2, none)",
                            {"f32[]", "f64[]"}));
  expect_lowered(call_graph({"f32[5]", "f64[2]"}, "_foreach_mul_.ScalarList([$0, $1], [2, 0.5])",
                            {"f32[5]", "f64[2]"}, "mutates [0, 1] returns ()"));
}

TEST(Decompose, UnscalingFindsWhatIsNotFinite) {
  expect_lowered(call_graph({"f32[5]", "f32[2,3]", "f32[]", "f32[]"},
                            "_amp_foreach_non_finite_check_and_unscale_([$0, $1], $2, $3)",
                            {"f32[5]", "f32[2,3]", "f32[]"}, "mutates [0, 1, 2] returns ()"));
}

TEST(Decompose, TheLossScaleGrowsAndBacksOff) {
  const ir::Graph graph =
      call_graph({"f32[]", "i32[]", "f32[]"}, "_amp_update_scale_($0, $1, $2, 2.0, 0.5, 3)",
                 {"f32[]", "i32[]"}, "mutates [0, 1] returns (ignored)");
  const ir::Graph lowered = decompose(graph);
  EXPECT_THAT(ir::to_text(lowered), Not(HasSubstr("= call")));
  for (const double scale : {1024.0, 3e38}) {
    for (const double successes : {0, 2}) {
      for (const double found_inf : {0, 1}) {
        const test::Buffers inputs{
            {graph.type(0), {scale}}, {graph.type(1), {successes}}, {graph.type(2), {found_inf}}};
        EXPECT_TRUE(test::agree(test::run("reference", lowered, inputs),
                                test::run("reference", graph, inputs), 0));
      }
    }
  }
}

TEST(Decompose, HostReadsBecomeChecks) {
  const ir::Graph graph = decompose(ir::parse(R"(
    %x: f32[] = input
    %read = call %x aten::_local_scalar_dense($0) -> () returns (expect 0.0)
    return %x)"));
  const auto fails = [&](double value) {
    return test::run("reference", graph, {{graph.type(0), {value}}}).outcome.failure.has_value();
  };
  EXPECT_THAT(ir::to_text(graph), Not(HasSubstr("= call")));
  EXPECT_FALSE(fails(0.0));
  EXPECT_TRUE(fails(-0.0));
  EXPECT_TRUE(fails(NAN));
}

TEST(Decompose, NormalHalfFloatsAreLeftToAtenIfFloatsAre) {
  const auto is_left = [](const char* type) {
    const ir::Graph graph =
        ir::parse(concat("%x: ", type, " = input\n%s: u8[5056] = input\n%c = call %x, %s ",
                         "aten::randn_like($0, none, none, none, none, none) -> (", type,
                         ", u8[5056]) stateful\n%y = result %c 0\nreturn %y"));
    return ir::to_text(decompose(graph)).find("aten::randn_like") != std::string::npos;
  };
  EXPECT_TRUE(is_left("bf16[32]") || !is_left("f32[32]"));
}

TEST(Decompose, LeavesWhatItCannotMatch) {
  EXPECT_THAT(lowered_text(call_graph({"c64[3]"}, "neg($0)", {"c64[3]"})), HasSubstr("aten::neg"));
  // The answer depends on the default dtype, which a graph does not hold.
  EXPECT_THAT(lowered_text(call_graph({"i64[3]"}, "lt.Scalar($0, 16777217.0)", {"bool[3]"})),
              HasSubstr("aten::lt"));
  EXPECT_THAT(lowered_text(call_graph({"f32[3]"}, "lgamma($0)", {"f32[3]"})), HasSubstr("pure"));
}

}  // namespace
}  // namespace stoker::passes
