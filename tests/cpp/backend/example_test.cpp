#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <gmock/gmock.h>
#include <stoker/backend_tools.h>
#include <stoker/stoker.h>

#include "../../../examples/backend/grouping_backend.h"
#include "differential.h"

namespace stoker::test {
namespace {

using testing::HasSubstr;

constexpr std::string_view kStep = R"(
  %w: f32[3] = input
  %x: f32[4,3] = input
  %rows: f32[4,3]{0,1} = view %w
  %y = mul %x, %rows
  %z = tanh %y
  %sum = reduce %z add axes [0]
  %flat: f32[3] = view %sum
  %next = sub %w, %flat
  write %w = %next
  return %y)";

class ExampleBackend : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    register_backend("grouping", [] { return std::make_unique<example::GroupingBackend>(); });
  }
};

TEST_F(ExampleBackend, RegroupsWithoutHarmingTheGraph) {
  const auto graph = std::make_shared<const ir::Graph>(ir::parse(kStep));
  const std::string before = ir::to_text(*graph);
  const auto backend = make_backend("grouping");
  const std::string grouped = backend->compile(graph)->describe();
  EXPECT_THAT(grouped, testing::StartsWith("%0: f32[4,3] = input"));
  EXPECT_THAT(grouped, HasSubstr("group"));
  EXPECT_EQ(ir::to_text(*graph), before);
  EXPECT_TRUE(matches_reference(*graph, "grouping", {.tolerance = 0}));
  EXPECT_TRUE(matches_reference(grouped, "cpu"));
}

TEST_F(ExampleBackend, ServesACompiledForwardAndItsBackward) {
  const at::Tensor w = at::randn({3}).requires_grad_();
  const auto model = [&](const at::Tensor& x) { return (x * w).tanh().square().sum(); };
  const auto compiled = compile(model, {.fullgraph = true, .backend = "grouping", .pure = true});
  for (int i = 0; i < 6; ++i) {
    const at::Tensor x = at::randn({4, 3});
    model(x).backward();
    const at::Tensor expected = std::exchange(w.mutable_grad(), {});
    compiled(x).backward();
    EXPECT_TRUE(std::exchange(w.mutable_grad(), {}).allclose(expected, 1e-5, 1e-6));
  }
  EXPECT_GE(compiled.stats().replays, 2);
  EXPECT_THAT(compiled.graph("backward"), Not(HasSubstr("group")));
}

TEST(BackendTools, EvaluateRunsAGraphOnTensors) {
  const ir::Graph graph = ir::parse(kStep);
  std::array<float, 3> weights{1, 2, 3};
  const at::Tensor w = tensor_at(weights.data(), graph.type(0));
  const at::Tensor x = at::randn({4, 3});
  const at::Tensor product = x * w;
  EXPECT_TRUE(evaluate(graph, {w, x})[0].equal(product));
  EXPECT_FLOAT_EQ(weights[0], 1 - product.tanh().sum(0)[0].item<float>());
  const auto misuse = [&] { evaluate(graph, {w, x.t()}); };
  EXPECT_THAT(misuse,
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("input 1 must be f32[4,3]")));
}

}  // namespace
}  // namespace stoker::test
