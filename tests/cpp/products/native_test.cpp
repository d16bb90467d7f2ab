// Convolutions and attention, against ATen's.

#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <random>

#include "cpu/products/native_call.h"
#include "cpu/specialize/specialize.h"
#include "differential.h"
#include "passes/pipeline.h"
#include "symbolic.h"

namespace stoker::cpu::products {
namespace {

using ir::Argument;
using ir::Dims;
using ir::DType;
using ir::Size;
using ir::Sizes;
using ir::Type;

Argument operand(int index) { return {Argument::Operand{index}}; }

/// `results` has no type where the op returns no tensor.
std::vector<ir::Value> call(ir::Builder& b, std::string name,
                            const std::vector<ir::Value>& operands, std::vector<Argument> arguments,
                            const std::vector<std::optional<Type>>& results) {
  ir::CallSpec spec{.name = std::move(name), .arguments = std::move(arguments)};
  for (const std::optional<Type>& result : results) {
    spec.returns.push_back({result ? ir::Return::Kind::Fresh : ir::Return::Kind::Ignored});
    if (result) {
      spec.results.push_back(*result);
    }
  }
  return b.call(std::make_shared<ir::CallSpec>(std::move(spec)), operands);
}

/// `actual` is of the whole pipeline, which must leave nothing to ATen.
testing::AssertionResult matches_aten(const test::Results& actual, const ir::Graph& graph,
                                      const test::Buffers& inputs, double tolerance) {
  EXPECT_EQ(actual.outcome.aten_calls, 0);
  EXPECT_EQ(actual.outcome.failure, std::nullopt);
  auto same = test::agree(actual, test::run("reference", graph, inputs), tolerance);
  return same ? same : same << "\n" << ir::to_text(graph);
}

testing::AssertionResult matches_aten(const ir::Graph& graph, const test::Buffers& inputs,
                                      double tolerance) {
  return matches_aten(test::run("cpu", passes::optimize(graph), inputs), graph, inputs, tolerance);
}

struct Convolution {
  Size batch = 2;
  int64_t from = 4;
  int64_t to = 4;
  int64_t groups = 1;
  Sizes image;
  Dims kernel;
  Dims stride{1};
  Dims padding{0};
  Dims dilation{1};
  bool transposed = false;
  bool bias = false;
  DType dtype = DType::F32;

  /// The forward call and the backward one.
  ir::Graph graph() const {
    Sizes given{batch, from};
    Sizes produced{batch, to};
    Dims weight = transposed ? Dims{from, to / groups} : Dims{to, from / groups};
    for (size_t i = 0; i < image.size(); ++i) {
      const auto at = [&](const Dims& numbers) { return numbers[i % numbers.size()]; };
      const int64_t reach = ((kernel[i] - 1) * at(dilation)) + 1 - (2 * at(padding));
      given.push_back(image[i]);
      produced.push_back(transposed ? ((image[i] - 1) * at(stride)) + reach
                                    : ((image[i] - reach) / at(stride)) + 1);
      weight.push_back(kernel[i]);
    }
    const auto type = [&](const Sizes& sizes) { return Type::contiguous(dtype, sizes); };
    const auto with_settings = [&](std::vector<Argument> arguments) {
      arguments.insert(arguments.end(), {list_of(stride),
                                         list_of(padding),
                                         list_of(dilation),
                                         {transposed},
                                         list_of({0}),
                                         {groups}});
      return arguments;
    };
    ir::Builder b;
    const ir::Value gradient = b.input(type(produced));
    std::vector<ir::Value> operands{b.input(type(given)), b.input(type(weight))};
    auto arguments = with_settings({operand(0), operand(1), operand(2), list_of({to})});
    arguments.push_back({Argument::List{{true}, {true}, {bias}}});
    std::vector<ir::Value> outputs =
        call(b, "aten::convolution_backward", {gradient, operands[0], operands[1]}, arguments,
             {type(given), type(weight), bias ? std::optional(type({to})) : std::nullopt});
    if (bias) {
      operands.push_back(b.input(type({to})));
    }
    outputs.push_back(call(b, "aten::convolution", operands,
                           with_settings({operand(0), operand(1), bias ? operand(2) : Argument()}),
                           {type(produced)})[0]);
    return std::move(b).finish(outputs);
  }

  /// Small integers, whose sums are exact in any order. None is zero, which would rule out
  /// Winograd's method. `first` replaces the first of the image.
  static test::Buffers integers(const ir::Graph& all, std::optional<double> first = std::nullopt) {
    std::minstd_rand random;
    test::Buffers inputs;
    for (const ir::Value input : all.inputs()) {
      std::vector<double> values(all.type(input).numel());
      std::ranges::generate(values, [&] { return std::array{-2, -1, 1, 2}[random() % 4]; });
      if (first && inputs.size() == 1) {
        values[0] = *first;
      }
      inputs.emplace_back(all.type(input), values);
    }
    return inputs;
  }

  testing::AssertionResult is_exact(std::optional<double> first = std::nullopt) const {
    const ir::Graph all = graph();
    return matches_aten(all, integers(all, first), ir::is_half(dtype) ? 4 : 1e-9);
  }
};

TEST(Convolution, RandomGeometries) {
  std::mt19937 random(1);
  const auto pick = [&](const Dims& choices) { return choices[random() % choices.size()]; };
  for (int i = 0; i < 60; ++i) {
    Convolution c{.batch = pick({1, 3}), .stride = {}, .padding = {}, .dilation = {}};
    const bool depthwise = i % 4 == 0;
    c.groups = depthwise ? pick({3, 8, 21}) : pick({1, 1, 2});
    c.from = c.groups * (depthwise ? 1 : pick({1, 3, 7, 16}));
    c.to = c.groups * (depthwise ? 1 : pick({1, 2, 8, 19}));
    for (int64_t axis = pick({1, 2, 2, 3}); axis > 0; --axis) {
      c.kernel.push_back(pick({1, 2, 3, 3}));
      c.stride.push_back(pick({1, 1, 2, 3}));
      c.padding.push_back(pick({0, 1, 2}));
      c.dilation.push_back(pick({1, 1, 2}));
      c.image.push_back(pick({5, 6, 7}));
    }
    c.transposed = i % 5 == 0;
    c.bias = i % 3 == 0;
    c.dtype = i % 7 == 0 ? DType::F64 : DType::F32;
    ASSERT_TRUE(c.is_exact());
  }
}

TEST(Convolution, ShapesThatSpanBlocksAndThreads) {
  for (const Convolution& c : std::vector<Convolution>{
           {.from = 140, .to = 70, .image = {3, 3}, .kernel = {3, 3}, .padding = {1}, .bias = true},
           {.from = 3,
            .to = 20,
            .image = {33, 35},
            .kernel = {7, 7},
            .stride = {2},
            .padding = {3}},
           {.from = 44,
            .to = 44,
            .groups = 44,
            .image = {19, 23},
            .kernel = {3, 3},
            .padding = {1}},
           {.from = 3,
            .to = 80,
            .image = {29, 31},
            .kernel = {5, 4},
            .stride = {2, 1},
            .padding = {2, 4}},
           {.from = 100, .to = 24, .image = {5, 5}, .kernel = {1, 1}, .bias = true},
           {.from = 24, .to = 40, .image = {9, 9}, .kernel = {1, 1}, .bias = true},
           {.batch = 1, .from = 9, .to = 9, .image = {900}, .kernel = {5}, .padding = {2}},
           {.image = {6, 6}, .kernel = {3, 3}, .bias = true, .dtype = DType::F16},
       }) {
    EXPECT_TRUE(c.is_exact());
  }
}

TEST(Convolution, Bfloat16WithEvenAndOddBatchesAndChannels) {
  if (jit::Target::host().has_other_bf16_products()) {
    GTEST_SKIP() << "this processor's are left to ATen";
  }
  for (Convolution c : std::vector<Convolution>{
           {.batch = 4, .from = 70, .to = 130, .kernel = {3, 3}, .padding = {1}, .bias = true},
           {.batch = 3, .from = 6, .to = 5, .kernel = {3, 2}, .stride = {2}},
           {.from = 3, .to = 32, .kernel = {5, 5}, .stride = {2}, .padding = {2}},
           {.from = 12, .to = 8, .groups = 2, .kernel = {2, 2}, .stride = {2}, .transposed = true},
           {.from = 9, .to = 9, .groups = 9, .kernel = {3, 3}},
           {.from = 33, .to = 18, .kernel = {1, 1}, .bias = true},
           {.from = 34, .to = 18, .kernel = {1, 1}, .stride = {2}},
       }) {
    c.image = {7, 9};
    c.dtype = DType::BF16;
    EXPECT_TRUE(c.is_exact());
  }
}

TEST(Convolution, WinogradIsExactOnIntegersAndKeepsInfinities) {
  for (const int64_t padding : {0, 1, 2}) {
    const Convolution c{.from = 80,
                        .to = padding == 1 ? 112 : 96,
                        .image = {13, 12},
                        .kernel = {3, 3},
                        .padding = {padding},
                        .bias = padding > 0};
    EXPECT_TRUE(c.is_exact());
    EXPECT_TRUE(c.is_exact(1000));
    EXPECT_TRUE(c.is_exact(INFINITY));
  }
}

TEST(Convolution, TakesItsBatchAndImageAtRunTime) {
  const Sizes image{Size::symbol(1), Size::symbol(2)};
  for (Convolution c : std::vector<Convolution>{
           {.from = 48, .to = 32, .kernel = {3, 3}, .padding = {1}, .bias = true},
           {.from = 3, .to = 20, .kernel = {3, 3}, .stride = {2}, .padding = {1}},
           {.from = 9, .to = 9, .groups = 9, .kernel = {3, 2}, .padding = {1}},
           {.from = 24, .to = 40, .kernel = {1, 1}, .bias = true},
           {.from = 5, .to = 6, .kernel = {2, 2}, .stride = {2}, .transposed = true},
       }) {
    c.batch = Size::symbol(0);
    c.image = image;
    const test::Symbolic step({2, 6, 6}, [&] { return passes::optimize(c.graph()); });
    for (const Dims& values : std::vector<Dims>{{3, 19, 14}, {5, 3, 4}, {2, 7, 9}}) {
      ASSERT_TRUE(step.admits(values));
      c.batch = values[0];
      c.image = {values[1], values[2]};
      const test::Buffers inputs = Convolution::integers(c.graph());
      EXPECT_TRUE(matches_aten(step.run(values, inputs), c.graph(), inputs, 1e-9));
    }
  }
}

/// The last share is the row that sees only padding under some taps.
TEST(Convolution, ThreadsAgreeOnWhetherAWeightGradientIsWinograds) {
  const int threads = at::get_num_threads();
  at::set_num_threads(7);
  const Convolution c{
      .batch = 1, .from = 48, .to = 80, .image = {11, 17}, .kernel = {3, 3}, .padding = {1, 2}};
  EXPECT_TRUE(c.is_exact());
  at::set_num_threads(threads);
}

TEST(Convolution, LayersBetweenConvolutionsAreChannelsLast) {
  const std::string convolve =
      " aten::convolution($0, $1, none, [1], [1], [1], false, [0], 1) -> (f32[2,4,5,5])\n";
  const ir::Graph graph = passes::optimize(ir::parse(
      "%x: f32[2,4,5,5] = input\n %w: f32[4,4,3,3] = input\n %a = call %x, %w" + convolve +
      "%y = result %a 0\n %t = call %y aten::tanh($0) -> (f32[2,4,5,5])\n %z = result %t 0\n"
      "%b = call %z, %w" +
      convolve + "%r = result %b 0\n return %r"));
  EXPECT_EQ(std::ranges::count(graph.nodes(), ir::Op::Convert, &ir::Node::op), 2)
      << "only the input and the output are reordered:\n"
      << ir::to_text(graph);
}

TEST(Specialize, LeavesLargeBfloat16ProductsToAProcessorWithMatrixUnits) {
  const auto graph = std::make_shared<const ir::Graph>(ir::parse(R"(
      %a: bf16[64,64] = input
      %b: bf16[64,4] = input
      %large = matmul %a, %a
      %small = matmul %a, %b
      return %large, %small)"));
  jit::Target target = jit::Target::of(jit::Isa::Avx512);
  EXPECT_EQ(specialize(graph, target).graph, graph);
  target.multiplies_bf16 = true;
  EXPECT_EQ(specialize(graph, target).graph, graph);
  target.has_bf16_tiles = true;
  const auto mixed = specialize(graph, target).graph;
  EXPECT_EQ(std::ranges::count(mixed->nodes(), ir::Op::Call, &ir::Node::op), 1);
  // The tolerance for f32, widened to one rounding to bfloat16.
  EXPECT_TRUE(test::means_the_same(*graph, *mixed, {.tolerance = 400}));
}

struct Attention {
  Size queries;
  Size keys;
  Size features;
  int64_t key_heads = 4;
  bool causal = false;
  bool masked = false;
  DType dtype = DType::F32;

  ir::Graph graph() const {
    const Type query{
        dtype, {2, 4, queries, features}, {4 * queries * features, features, 4 * features, 1}};
    const Type key = Type::contiguous(dtype, {2, key_heads, keys, features});
    const Type rows = Type::contiguous(ir::is_half(dtype) ? DType::F32 : dtype, {2, 4, queries});
    ir::Builder b;
    std::vector<ir::Value> operands{b.input(query), b.input(key), b.input(key)};
    const ir::Value gradient = b.input(query);
    const ir::Value mask = b.input(Type::contiguous(dtype, {2, 1, queries, keys}));
    const auto attend = [&](const std::string& suffix, std::vector<ir::Value> tensors,
                            const std::vector<std::optional<Type>>& results) {
      std::vector<Argument> arguments;
      while (arguments.size() < tensors.size()) {
        arguments.push_back(operand(static_cast<int>(arguments.size())));
      }
      const Argument last = operand(static_cast<int>(tensors.size()));
      arguments.insert(
          arguments.end(),
          {{0.0}, {causal}, masked ? last : Argument(), masked ? Argument{0.3} : Argument()});
      if (masked) {
        tensors.push_back(mask);
      }
      return call(b, "aten::_scaled_dot_product_flash_attention_for_cpu" + suffix, tensors,
                  arguments, results);
    };
    std::vector<ir::Value> outputs = attend("", operands, {query, rows});
    operands.insert(operands.begin(), gradient);
    operands.insert(operands.end(), outputs.begin(), outputs.end());
    for (const ir::Value result : attend("_backward", operands, {query, key, key})) {
      outputs.push_back(result);
    }
    return std::move(b).finish(outputs);
  }

  testing::AssertionResult matches() const {
    test::Buffers inputs = test::random_inputs(graph());
    // One query sees no key at all, and the next sees all but the first.
    for (int64_t i = 0; i < std::min(keys + 1, queries * keys); ++i) {
      inputs.back().set(i, {.real = -std::numeric_limits<double>::infinity()});
    }
    return matches_aten(graph(), inputs, ir::is_half(dtype) ? 4 : 1);
  }
};

TEST(Attention, MatchesAten) {
  for (const Attention& attention : std::vector<Attention>{
           {1, 1, 1},
           {5, 9, 3, 1},
           {70, 70, 32, 2, true},
           {33, 75, 8, 4, true},
           {75, 33, 20, 4, true},
           {37, 41, 17, 2, false, true},
           {3, 5, 4, 4, false, true},
           {35, 35, 6, 2, true, false, DType::F64},
           {20, 20, 16, 4, false, true, DType::F16},
       }) {
    EXPECT_TRUE(attention.matches());
  }
}

TEST(Attention, TakesItsLengthsAtRunTime) {
  for (const bool masked : {false, true}) {
    const auto graph = [&](Size queries, Size keys, Size features) {
      return Attention{queries, keys, features, 2, !masked, masked}.graph();
    };
    const test::Symbolic step({5, 5, 5}, [&] {
      return passes::optimize(graph(Size::symbol(0), Size::symbol(1), Size::symbol(2)));
    });
    for (const Dims& values : std::vector<Dims>{{70, 41, 16}, {2, 3, 2}, {33, 75, 9}}) {
      ASSERT_TRUE(step.admits(values));
      const ir::Graph alone = graph(values[0], values[1], values[2]);
      const test::Buffers inputs = test::random_inputs(alone);
      EXPECT_TRUE(matches_aten(step.run(values, inputs), alone, inputs, 1));
    }
  }
}

}  // namespace
}  // namespace stoker::cpu::products
