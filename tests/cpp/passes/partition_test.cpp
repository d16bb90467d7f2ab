#include "passes/partition/partition.h"

#include <gmock/gmock.h>

#include "differential.h"
#include "support/check.h"

namespace stoker::test {
namespace {

using passes::Partition;
using testing::ElementsAre;
using testing::IsEmpty;

/// The backward begins at the last input, which is its only one, and has the last output.
passes::Joint joint_of(std::string_view text, bool inputs_kept, bool outputs_kept = false) {
  passes::Joint joint{.graph = ir::parse(text)};
  joint.forward_inputs = std::ssize(joint.graph.inputs()) - 1;
  joint.forward_outputs = std::ssize(joint.graph.outputs()) - 1;
  joint.first_backward_node = joint.graph.inputs().back();
  joint.input_is_kept.assign(joint.forward_inputs, inputs_kept);
  joint.output_is_kept.assign(joint.forward_outputs, outputs_kept);
  return joint;
}

/// Partitions, and checks that the two halves give the joint graph's bits.
Partition split(const passes::Joint& joint, double budget) {
  Partition parts = passes::partition(joint, budget);
  const Buffers inputs = random_inputs(joint.graph);
  const Results forward = run("reference", parts.forward, {inputs.begin(), inputs.end() - 1});
  Buffers handed;
  for (const auto [from, index] : parts.saved) {
    handed.push_back(
        (from == Partition::Saved::From::Input ? forward.inputs : forward.outputs)[index]);
  }
  handed.push_back(inputs.back());
  Buffers outputs(forward.outputs.begin(), forward.outputs.begin() + joint.forward_outputs);
  outputs.push_back(run("reference", parts.backward, handed).outputs[0]);
  EXPECT_TRUE(agree(outputs, run("reference", joint.graph, inputs).outputs, 0));
  return parts;
}

/// The types of the values that the forward makes only for saving.
std::vector<std::string> made_for_saving(const passes::Joint& joint, double budget) {
  const Partition parts = split(joint, budget);
  std::vector<std::string> types;
  for (const ir::Value output : parts.forward.outputs().subspan(joint.forward_outputs)) {
    types.push_back(ir::to_text(parts.forward.type(output)));
  }
  return types;
}

int64_t count(const ir::Graph& graph, ir::Op op) {
  return std::ranges::count(graph.nodes(), op, &ir::Node::op);
}

constexpr std::string_view kLayer = R"(
  %x: f32[8,16] = input
  %w: f32[16,32] = input
  %h = matmul %x, %w
  %a = mul %h, %h
  %b = add %a, %h
  %y = reduce %b add axes [1]
  %g: f32[8,32] = input
  %p = mul %g, %a
  %q = fma %p, %b, %h
  return %y, %q)";

TEST(Partition, SavesAProductAndRecomputesWhatFollows) {
  EXPECT_THAT(made_for_saving(joint_of(kLayer, true), 1), ElementsAre("f32[8,32]"));
  EXPECT_EQ(count(split(joint_of(kLayer, true), 1).backward, ir::Op::MatMul), 0);
}

TEST(Partition, RecomputesProductsOnlyFromInputsThatItMayRead) {
  EXPECT_THAT(made_for_saving(joint_of(kLayer, true), 0), IsEmpty());
  EXPECT_THAT(made_for_saving(joint_of(kLayer, false), 0), ElementsAre("f32[8,32]"));
}

TEST(Partition, ReadsAnOutputOnlyIfItIsKept) {
  constexpr std::string_view kExp = R"(
    %x: f32[64] = input
    %y = exp %x
    %g: f32[64] = input
    %d = mul %g, %y
    return %y, %d)";
  EXPECT_THAT(made_for_saving(joint_of(kExp, false, true), 1), IsEmpty());
  EXPECT_THAT(made_for_saving(joint_of(kExp, false, false), 1), ElementsAre("f32[64]"));
}

TEST(Partition, CopiesAnInputThatTheForwardOverwrites) {
  const auto joint = joint_of(R"(
    %x: f32[64] = input
    %y = abs %x
    %g: f32[64] = input
    %d = mul %g, %x
    write %x = %y
    return %y, %d)",
                              true);
  EXPECT_THAT(made_for_saving(joint, 1), ElementsAre("f32[64]"));
}

TEST(Partition, SavesAMaskOrItsBitsButNeverFloats) {
  const auto mask_from = [](const std::string& source) {
    return joint_of(source + R"(
      %mask: f32[128] = convert %keep
      %g: f32[128] = input
      %d = mul %g, %mask
      return %mask, %d)",
                    false);
  };
  EXPECT_THAT(made_for_saving(mask_from(R"(
      %u: f32[128] = input
      %p: f32[128] = constant 0.5
      %keep = lt %u, %p)"),
                              1),
              ElementsAre("bool[128]"));
  EXPECT_THAT(
      made_for_saving(mask_from("%bits: u8[23] = input\n%keep: bool[128] = unpack %bits"), 1),
      ElementsAre("u8[23]"));
}

TEST(Partition, SavesOnlyThePartThatIsRead) {
  const auto joint = joint_of(R"(
    %x: f32[8,16] = input
    %first: f32[8]{16} = view %x
    %g: f32[8] = input
    %d = mul %g, %first
    return %d)",
                              false);
  EXPECT_THAT(made_for_saving(joint, 1), ElementsAre("f32[8]"));
}

TEST(Partition, EffectsStayOnTheirSideAndRunOnce) {
  const auto joint = joint_of(R"(
    %x: f32[4] = input
    %c = call %x aten::lgamma($0) -> (f32[4]) ordered
    %y = result %c 0
    %ones: f32[4] = constant 1
    %g: f32[4] = input
    %fill = call %ones aten::lgamma_($0) -> (f32[4]) mutates [0] returns (ignored) ordered
    %filled = result %fill 0
    %d = fma %g, %y, %filled
    return %y, %d)",
                              true);
  const Partition parts = split(joint, 0);
  EXPECT_EQ(count(parts.forward, ir::Op::Call), 1);
  EXPECT_EQ(count(parts.backward, ir::Op::Call), 1);
  EXPECT_EQ(parts.saved.size(), 1);
}

TEST(Partition, MeetsEachBudgetWithoutFallingFarBelowIt) {
  constexpr int kLayers = 10;
  std::string forward = "%w: f32[8,8] = input\n%h0: f32[32,8] = input\n";
  std::string backward = "%g0: f32[32,8] = input\n";
  for (int i = 1; i <= kLayers; ++i) {
    forward += concat("%h", i, " = matmul %h", i - 1, ", %w\n");
    backward += concat("%g", i, " = add %g", i - 1, ", %h", kLayers + 1 - i, "\n");
  }
  const auto joint =
      joint_of(concat(forward, backward, "return %h", kLayers, ", %g", kLayers), true);
  for (const int tenths : {10, 7, 3, 0}) {
    EXPECT_THAT(std::ssize(made_for_saving(joint, tenths / 10.0)),
                testing::AllOf(testing::Le(tenths), testing::Ge(tenths - 1)));
  }
}

TEST(Partition, OneLargeValueDoesNotWasteTheBudget) {
  const auto joint = joint_of(R"(
    %x: f32[8,64] = input
    %narrow: f32[64,64] = input
    %wide: f32[64,512] = input
    %small = matmul %x, %narrow
    %large = matmul %x, %wide
    %g: f32[8,512] = input
    %p = mul %g, %large
    %part: f32[8,64]{512,1} = view %p
    %d = mul %part, %small
    return %small, %large, %d)",
                              true);
  EXPECT_THAT(made_for_saving(joint, 0.5), ElementsAre("f32[8,64]"));
}

}  // namespace
}  // namespace stoker::test
