#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "ir/shape_env.h"
#include "support/check.h"

namespace stoker::ir {
namespace {

const Size kRows = Size::symbol(0);
const Size kColumns = Size::symbol(1);

TEST(Size, EqualPolynomialsAreOneSize) {
  EXPECT_EQ((kRows + 1) * (kRows - 1), (kRows * kRows) - 1);
  EXPECT_EQ((6 * kRows * kColumns) / (2 * kColumns), 3 * kRows);
  EXPECT_EQ(floor_divide(floor_divide(kRows + 1, 2) + 1, 2), floor_divide(kRows + 3, 4));
  EXPECT_EQ(common_divisor(12 * kRows * kColumns, 8 * kRows), 4 * kRows);
  EXPECT_EQ(concat(-8 * floor_divide(-kRows, 8)), "8*((s0+7)//8)");
  EXPECT_FALSE(exact_quotient(kRows, 2));
}

TEST(Size, AComparisonLeavesAGuardUnlessItIsEvident) {
  ShapeEnv env(Dims{300, 5});
  const SizeScope scope(env);
  EXPECT_TRUE(kRows * kColumns > kRows);
  EXPECT_TRUE(2 * floor_divide(kRows, 2) <= kRows);
  EXPECT_TRUE(env.guards().empty());
  EXPECT_TRUE(kRows > 100);
  EXPECT_TRUE(4 * kRows * kColumns > 800 * kColumns);
  ASSERT_EQ(env.guards().size(), 1);
  EXPECT_TRUE(env.guards()[0].holds(Dims{201, 2}));
  EXPECT_FALSE(env.guards()[0].holds(Dims{200, 2}));
}

TEST(Size, ConvertingPinsOnlyWhereThatIsAllowed) {
  ShapeEnv env(Dims{7});
  {
    const SizeScope compiling(env);
    EXPECT_THROW((void)static_cast<int64_t>(kRows), NeedsConstant);
  }
  const SizeScope recording(env, SizeScope::Pins::Allowed);
  EXPECT_EQ(static_cast<int64_t>(2 * kRows), 14);
  ASSERT_EQ(env.guards().size(), 1);
  EXPECT_EQ(to_text(env.guards()[0]), "s0 == 7");
}

/// A random size, with the same arithmetic on plain integers.
struct RandomSize {
  Size size;
  std::function<int64_t(SymbolValues)> plain;
};

RandomSize random_size(std::mt19937& random, int depth) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  if (depth == 0) {
    const int pick = below(3);
    const int64_t constant = below(19) - 9;
    return {pick < 2 ? Size::symbol(pick) : Size(constant),
            [=](SymbolValues values) { return pick < 2 ? values[pick] : constant; }};
  }
  const RandomSize a = random_size(random, depth - 1);
  const RandomSize b = random_size(random, below(depth));
  const int kind = below(4);
  const Size divisor =
      below(4) == 0 ? kColumns + below(3) : Size((below(8) + 1) * (below(4) == 0 ? -1 : 1));
  return {kind == 0   ? a.size + b.size
          : kind == 1 ? a.size - b.size
          : kind == 2 ? a.size * b.size
                      : floor_divide(a.size, divisor),
          [=](SymbolValues values) {
            const int64_t x = a.plain(values);
            const int64_t y = b.plain(values);
            return kind == 0   ? x + y
                   : kind == 1 ? x - y
                   : kind == 2 ? x * y
                               : floor_divide(x, divisor.at(values)).at({});
          }};
}

TEST(Size, AgreesWithIntegersAtEveryValue) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    const auto [size, plain] = random_size(random, 4);
    const Dims hints{2 + static_cast<int64_t>(random() % 9),
                     2 + static_cast<int64_t>(random() % 9)};
    ShapeEnv env(hints);
    const SizeScope scope(env);
    const bool is_small = size < 3;
    const bool is_zero = guard_equal(size, 0);
    for (int64_t point = 0; point < 100; ++point) {
      const Dims values{2 + (point % 10), 2 + (point / 10)};
      const int64_t expected = plain(values);
      ASSERT_EQ(size.at(values), expected) << size;
      ASSERT_LE(lower_bound(size).value_or(expected), expected) << size;
      if (first_failing(env.guards(), values) == nullptr) {
        ASSERT_EQ(expected < 3, is_small) << size;
        ASSERT_EQ(expected == 0, is_zero) << size;
      }
    }
  }
}

}  // namespace
}  // namespace stoker::ir
