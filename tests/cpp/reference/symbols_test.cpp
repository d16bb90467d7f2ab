// Graphs with symbols, from their text to their results.

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>
#include <stoker/backend_tools.h>
#include <stoker/ir/text.h>

#include "driver/program/compiled_graph.h"
#include "driver/variants/audit.h"
#include "ir/symbols.h"
#include "passes/split_at_definitions.h"

namespace stoker::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

/// Compiles for the hints, and runs for other sizes.
class SymbolicProgram {
 public:
  SymbolicProgram(std::string_view text, std::vector<int64_t> hints,
                  const std::string& backend = "auto")
      : symbols(std::move(hints)) {
    ir::ShapeEnv env(symbols);
    const ir::SizeScope scope(env);
    compiled.emplace(make_backend(backend), ir::parse(text), counters);
    driver::audit(*compiled, compiled->graph);
  }

  /// s0 is the first size of the first input.
  std::optional<std::string> run(const std::vector<at::Tensor>& inputs,
                                 const ir::Guards& checks = {}) {
    symbols[0] = inputs[0].size(0);
    outputs.clear();
    return compiled->execute(symbols, checks, inputs, {}, outputs).failure;
  }

  std::vector<int64_t> symbols;
  driver::Counters counters;
  std::optional<driver::CompiledGraph> compiled;
  runtime::Tensors outputs;
};

at::Tensor ramp(int64_t from, int64_t to) { return at::arange(from, to, at::kFloat); }

constexpr std::string_view kSizesEverywhere = R"(
  %x: f32[s0] = input
  %pairs: f32[(s0//2),2] = view %x offset s0-2*(s0//2)
  %c = call %pairs aten::repeat($0, [s0, 1]) -> (f32[s0*(s0//2),2])
  %repeated = result %c 0
  %n: i64[] = extent 3*s0+1
  %d = call %x, %n aten::mul.Scalar($0, number $1) -> (f32[s0])
  %scaled = result %d 0
  return %repeated, %scaled)";

TEST(Symbols, OneProgramServesManySizes) {
  for (const char* backend : {"reference", "auto"}) {
    SymbolicProgram program(kSizesEverywhere, {9}, backend);
    for (const int64_t n : {9, 4, 31}) {
      const at::Tensor x = ramp(0, n);
      ASSERT_EQ(program.run({x}), std::nullopt);
      EXPECT_TRUE(program.outputs[0].equal(x.slice(0, n % 2).view({-1, 2}).repeat({n, 1})));
      EXPECT_TRUE(program.outputs[1].equal(x.mul(3 * n + 1)));
    }
  }
}

TEST(Symbols, EvaluateTakesThemFromItsInputs) {
  const ir::Graph graph = ir::parse(kSizesEverywhere);
  EXPECT_TRUE(evaluate(graph, {ramp(0, 5)})[1].equal(ramp(0, 5).mul(16)));
  EXPECT_THROW(evaluate(graph, {ramp(0, 1)}), std::invalid_argument);
}

TEST(Symbols, ABackendThatKnowsNoneGetsTheLastFewSizes) {
  static int compiled = 0;
  struct Static : Backend {
    std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override {
      EXPECT_FALSE(ir::has_symbols(*graph));
      ++compiled;
      return inner->compile(std::move(graph));
    }
    std::unique_ptr<Backend> inner = make_backend("reference");
  };
  register_backend("fixed", [] { return std::make_unique<Static>(); });
  EXPECT_FALSE(make_backend("fixed")->takes_symbols());

  SymbolicProgram program(kSizesEverywhere, {9}, "fixed");
  for (const int64_t n : {9, 4, 9, 4}) {
    ASSERT_EQ(program.run({ramp(0, n)}), std::nullopt);
    EXPECT_TRUE(program.outputs[1].equal(ramp(0, n).mul(3 * n + 1)));
  }
  EXPECT_EQ(compiled, 2);
  for (const int64_t n : {10, 11, 12, 13, 14, 15, 16, 17, 9}) {
    program.run({ramp(0, n)});
  }
  EXPECT_EQ(compiled, 11);
}

/// Takes the positive and the negative elements, and then those of the former that exceed 2.
constexpr std::string_view kSelections = R"(
  %x: f32[s0] = input
  %total: f32[1] = input
  %doubled = add %total, %total
  %zeros: f32[s0] = constant 0.0
  %above = lt %zeros, %x
  %a = call %x, %above aten::masked_select($0, $1) -> (f32[s1]) defines [s1]
  %positive = result %a 0
  %finite = eq %positive, %positive
  %check = check %finite "not a number"
  %below = lt %x, %zeros
  %b = call %below aten::nonzero($0) -> (i64[s2,1]{1,s2}) defines [s2]
  %places = result %b 0
  %twos: f32[s1] = constant 2.0
  %large = lt %twos, %positive
  %c = call %positive, %large aten::masked_select($0, $1) -> (f32[s3]) defines [s3]
  %kept = result %c 0
  %sum = reduce %kept add axes [0]
  %next = add %doubled, %sum
  %negated = neg %positive
  write %total = %next
  return %negated, %places, %above, %large)";

TEST(Symbols, IndependentCallsShareACut) {
  ir::ShapeEnv env(std::array<int64_t, 4>{9, 5, 3, 3});
  const ir::SizeScope scope(env);
  std::vector<std::string> segments;
  for (const passes::Segment& segment :
       passes::split_at_definitions(ir::parse(kSelections)).segments) {
    std::string& ops = segments.emplace_back();
    for (const ir::Node& node : segment.graph->nodes()) {
      ops += node.operands.empty() ? "" : std::string(ir::info(node.op).name) + " ";
    }
  }
  EXPECT_THAT(segments, ElementsAre("lt lt ", "call result ", "call result ", "eq check lt ",
                                    "call result ", "add reduce add neg "));
}

TEST(Symbols, CallsDefineThem) {
  for (const char* backend : {"reference", "auto"}) {
    SymbolicProgram program(kSelections, {9, 5, 3, 3}, backend);
    const at::Tensor x = ramp(-4, 8);
    const at::Tensor total = ramp(1, 2);
    ASSERT_EQ(program.run({x, total}), std::nullopt);
    EXPECT_THAT(program.symbols, ElementsAre(12, 7, 4, 5));
    EXPECT_TRUE(program.outputs[0].equal(ramp(1, 8).neg()));
    EXPECT_TRUE(program.outputs[1].equal(x.lt(0).nonzero()));
    EXPECT_TRUE(program.outputs[2].equal(x.gt(0)));
    EXPECT_TRUE(program.outputs[3].equal(ramp(1, 8).gt(2)));
    EXPECT_EQ(total.item<float>(), 27);
    EXPECT_THAT(program.compiled->executable->describe(),
                AllOf(HasSubstr("aten::nonzero, which gives s2"), HasSubstr("Part 3: ")));
  }
}

TEST(Symbols, ASizeThatDoesNotFitFailsTheRunBeforeAnyWrite) {
  SymbolicProgram program(kSelections, {9, 5, 3, 3});
  const at::Tensor total = ramp(1, 2);
  EXPECT_THAT(program.run({ramp(-1, 8), total}), Optional(HasSubstr("s2 = 1")));
  const ir::Guard balanced{ir::Guard::Kind::NonNegative, ir::Size::symbol(2) - ir::Size::symbol(3)};
  EXPECT_THAT(program.run({ramp(-4, 8), total}, {balanced}),
              Optional(HasSubstr("s3 = 5, where the program needs s2 >= s3")));
  EXPECT_EQ(total.item<float>(), 1);
  EXPECT_EQ(program.run({ramp(-5, 8), total}, {balanced}), std::nullopt);
}

TEST(Symbols, AReturnedNumberDefinesOne) {
  SymbolicProgram program(R"(
    %x: i64[s0] = input
    %last: i64[] = view %x offset s0-1
    %c = call %last aten::_local_scalar_dense($0) -> () returns (expect s1) defines [s1]
    %count: i64[s1] = iota
    %head: i64[s1] = view %x
    %sum = add %count, %head
    return %sum)",
                          {6, 3});
  ASSERT_EQ(program.run({at::arange(5)}), std::nullopt);
  EXPECT_TRUE(program.outputs[0].equal(at::arange(4).mul(2)));
  EXPECT_THAT(program.run({at::arange(3, 8)}), Optional(HasSubstr("needs s0 >= s1")));
}

TEST(Symbols, AnOrderedCallFollowsTheDefinitionsBeforeIt) {
  ir::ShapeEnv env(std::array<int64_t, 2>{3, 3});
  const ir::SizeScope scope(env);
  const passes::Segments split = passes::split_at_definitions(ir::parse(R"(
    %x: f32[4] = input
    %a = call %x aten::nonzero($0) -> (i64[s0,1]) defines [s0]
    %b = call %x my::op($0) -> (f32[4]) ordered
    %y = result %b 0
    %c = call %y aten::nonzero($0) -> (i64[s1,1]) defines [s1]
    return)"));
  std::vector<bool> defines;
  for (const passes::Segment& segment : split.segments) {
    defines.push_back(ir::defines_symbols(*segment.graph));
  }
  EXPECT_THAT(defines, ElementsAre(true, false, true));
}

}  // namespace
}  // namespace stoker::test
