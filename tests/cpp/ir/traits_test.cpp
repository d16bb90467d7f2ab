#include "ir/traits.h"

#include <gtest/gtest.h>

namespace stoker::ir {
namespace {

TEST(Traits, AnOpHasThoseOfEveryRowThatMatches) {
  for (const Trait trait : {Trait::Aten, Trait::Builtin, Trait::IgnoresContents,
                            Trait::Uninitialized, Trait::TakesStrides}) {
    EXPECT_TRUE(has_trait("aten::new_empty_strided", trait)) << static_cast<int>(trait);
  }
  EXPECT_FALSE(has_trait("aten::new_empty_strided", Trait::HostMayFill));
}

TEST(Traits, ARowMatchesWholeNamesOfItsOwnLibrary) {
  EXPECT_TRUE(has_trait("aten::mm", Trait::CannotFail));
  EXPECT_FALSE(has_trait("aten::mm_", Trait::CannotFail));
  EXPECT_FALSE(has_trait("mine::zeros_like", Trait::IgnoresContents));
  EXPECT_TRUE(is_custom_op("aten_extras::mm"));
}

TEST(Traits, ARowCanExceptAnOpFromItsFamily) {
  EXPECT_TRUE(has_trait("c10d::allreduce_", Trait::WritesFirstArgument));
  EXPECT_FALSE(has_trait("c10d::monitored_barrier_", Trait::WritesFirstArgument));
  EXPECT_TRUE(has_trait("c10d::monitored_barrier_", Trait::Collective));
}

TEST(Traits, OnlyAtensOpsHaveAShortName) {
  EXPECT_EQ(short_name("aten::add"), "add");
  EXPECT_EQ(short_name("mine::add"), "mine::add");
}

}  // namespace
}  // namespace stoker::ir
