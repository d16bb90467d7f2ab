#include <gmock/gmock.h>

#include "differential.h"

namespace stoker::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

Results interpret(std::string_view text, const std::vector<std::vector<double>>& values) {
  const ir::Graph graph = ir::parse(text);
  Buffers inputs;
  for (size_t i = 0; i < values.size(); ++i) {
    inputs.emplace_back(graph.type(graph.inputs()[i]), values[i]);
  }
  return run("reference", graph, inputs);
}

TEST(Reference, IntegerDivisionNeverTraps) {
  const Results results = interpret(R"(
    %a: i32[4] = input
    %b: i32[4] = input
    %q = div %a, %b
    %r = rem %a, %b
    return %q, %r)",
                                    {{7, -7, 5, -0x1p31}, {2, 2, 0, -1}});
  EXPECT_THAT(results.outputs[0].values(), ElementsAre(3, -3, 0, -0x1p31));
  EXPECT_THAT(results.outputs[1].values(), ElementsAre(1, -1, 0, 0));
}

TEST(Reference, IndicesAreClampedAndAppliedInOrder) {
  const Results results = interpret(R"(
    %x: f32[3] = input
    %i: i64[3] = input
    %g = gather %x, %i axis 0
    %last = scatter %x, %i, %x assign axis 0
    %sum = scatter %x, %i, %x add axis 0
    return %g, %last, %sum)",
                                    {{1, 2, 4}, {9, -5, 0}});
  EXPECT_THAT(results.outputs[0].values(), ElementsAre(4, 1, 1));
  EXPECT_THAT(results.outputs[1].values(), ElementsAre(4, 2, 1));
  EXPECT_THAT(results.outputs[2].values(), ElementsAre(7, 2, 5));
}

TEST(Reference, EmptyReductionsGiveTheIdentity) {
  const Results results = interpret(R"(
    %x: i8[0] = empty
    %low = reduce %x max axes [0]
    %one = reduce %x mul axes [0]
    return %low, %one)",
                                    {});
  EXPECT_EQ(results.outputs[0][0], -128);
  EXPECT_EQ(results.outputs[1][0], 1);
}

TEST(Reference, GroupsViewsAndUpdates) {
  const Results results = interpret(R"(
    %x: f32[2,2] = input
    %g = group %x {
      %x: f32[2,2] = input
      %column: f32[2]{2} = view %x offset 1
      %y = update %x, %column strides [1]
      return %y
    }
    %y = result %g 0
    %bits: u8[9] = data "060100000000000000"
    %flags: bool[9] = unpack %bits
    return %y, %flags)",
                                    {{1, 2, 3, 4}});
  EXPECT_THAT(results.outputs[0].values(), ElementsAre(2, 4, 3, 4));
  EXPECT_THAT(results.outputs[1].values(), ElementsAre(0, 1, 1, 0, 0, 0, 0, 0, 1));
}

TEST(Reference, WritesHappenTogetherAndOnlyAfterEveryCheck) {
  constexpr std::string_view kSwap = R"(
    %a: f32[] = input
    %b: f32[] = input
    %ok = lt %a, %b
    %c = check %ok "a is below b" @ "model.py":3
    write %a = %b
    write %b = %a
    return)";
  const Results swapped = interpret(kSwap, {{1}, {2}});
  EXPECT_EQ(swapped.inputs[0][0], 2);
  EXPECT_EQ(swapped.inputs[1][0], 1);
  const Results failed = interpret(kSwap, {{2}, {1}});
  EXPECT_THAT(failed.outcome.failure, Optional(HasSubstr("a is below b (model.py:3)")));
  EXPECT_EQ(failed.inputs[0][0], 2);
}

TEST(Backends, AnUnknownNameListsTheKnownOnes) {
  EXPECT_THAT([] { make_backend("gpu"); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("'reference', not 'gpu'")));
  EXPECT_THROW(register_backend("cpu", [] { return make_backend("reference"); }),
               std::invalid_argument);
}

}  // namespace
}  // namespace stoker::test
