#include "passes/split_at_gradients.h"

#include <gmock/gmock.h>
#include <stoker/ir/text.h>

#include <algorithm>

namespace stoker::passes {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// Three gradients of a megabyte each, and then `extra`. `%ok` and `%x` are saved.
Segments pieces_with(const std::string& extra) {
  return split_at_gradients(ir::parse(R"(
    %ok: bool[] = input
    %x: f32[262144] = input
    %g: f32[262144] = input
    %first = mul %g, %x
    %h = neg %g
    %second = mul %h, %x
    %k = exp %h
    %third = mul %k, %x
    )" + extra + R"(
    return %third, %second, %first)"),
                            /*saved=*/2);
}

/// The outputs that each piece completes, followed by -1 if it has a check.
std::vector<std::vector<int>> gradients_of(const Segments& split) {
  std::vector<std::vector<int>> pieces;
  for (const Segment& segment : split.segments) {
    std::vector<int>& piece = pieces.emplace_back();
    for (const int slot : segment.outputs) {
      if (slot < split.first_temporary) {
        piece.push_back(slot - 3);
      }
    }
    if (std::ranges::any_of(segment.graph->nodes(), tests_values)) {
      piece.push_back(-1);
    }
  }
  return pieces;
}

TEST(SplitAtGradients, EachLargeGradientEndsAPiece) {
  EXPECT_THAT(gradients_of(pieces_with("")),
              ElementsAre(ElementsAre(2), ElementsAre(1), ElementsAre(0)));
}

TEST(SplitAtGradients, ACheckOfSavedValuesMovesToTheFirstPiece) {
  EXPECT_THAT(gradients_of(pieces_with(R"(%checked = check %ok "bad")")),
              ElementsAre(ElementsAre(2, -1), ElementsAre(1), ElementsAre(0)));
}

TEST(SplitAtGradients, NothingLeavesBeforeACheckOfAGradient) {
  EXPECT_THAT(pieces_with("%same = eq %k, %k\n%checked = check %same \"bad\"").segments, IsEmpty());
}

TEST(SplitAtGradients, AGraphThatWritesStaysWhole) {
  EXPECT_THAT(pieces_with("write %g = %k").segments, IsEmpty());
}

}  // namespace
}  // namespace stoker::passes
