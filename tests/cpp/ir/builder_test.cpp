#include <gtest/gtest.h>
#include <stoker/errors.h>
#include <stoker/ir/builder.h>
#include <stoker/ir/text.h>

#include "ir/layout.h"

namespace stoker::ir {
namespace {

class Building : public testing::Test {
 protected:
  Value input(Sizes sizes, DType dtype = DType::F32) {
    return b.input(Type::contiguous(dtype, std::move(sizes)));
  }
  std::string type(Value value) const { return to_text(b.type(value)); }

  Builder b;
};

TEST_F(Building, ViewsStandOnTheOwner) {
  const Value x = input({4, 6});
  const Value part = b.slice(b.slice(b.permute(x, {1, 0}), 0, 1, 2, 2), 1, 2, 2);
  EXPECT_EQ(b[part].operands[0], x);
  EXPECT_EQ(b[part].get<Window>().offset, 13);
  EXPECT_EQ(type(part), "f32[2,2]{2,6}");
  EXPECT_EQ(b.permute(b.permute(x, {1, 0}), {1, 0}), x);
}

TEST_F(Building, ReshapeCopiesOnlyWhenItMust) {
  const Value x = input({4, 6});
  const Value turned = b.permute(x, {1, 0});
  EXPECT_EQ(b[b.reshape(turned, {2, 3, 1, 4})].operands[0], x);
  EXPECT_EQ(b[b[b.reshape(turned, {24})].operands[0]].op, Op::Convert);
  EXPECT_EQ(type(b.reshape(b.expand(input({3}), {2, 4, 3}), {8, 3})), "f32[8,3]{0,1}");
  EXPECT_EQ(type(b.reshape(b.slice(turned, 0, 6, 0), {2, 0})), "f32[2,0]");
}

TEST_F(Building, ResultsFollowTheLayoutOfOperandsThatHaveOne) {
  const Value last = b.permute(input({2, 4, 5, 3}), {0, 3, 1, 2});
  const Value bias = input({3, 1, 1});
  EXPECT_EQ(type(b.pointwise(Op::Add, {bias, last})), "f32[2,3,4,5]{60,1,15,3}");
  EXPECT_EQ(type(b.pointwise(Op::Lt, {b.real(DType::F32, {2, 3, 4, 5}, 1), last})),
            "bool[2,3,4,5]{60,1,15,3}");
  EXPECT_EQ(type(b.pointwise(Op::Add, {input({1, 0}), input({3, 1})})), "f32[3,0]");
}

TEST_F(Building, AViewOfAConstantKeepsItsBits) {
  const Value one = b.real(DType::F32, {4}, 1);
  EXPECT_EQ(b[b.view(one, Type::contiguous(DType::I32, {2}))].get<Number>().integer, 0x3f800000);
  EXPECT_EQ(b[b.view(one, Type::contiguous(DType::U8, {8}))].op, Op::View);
}

TEST_F(Building, OpaqueElementsAreCopiedAsIntegers) {
  const Value copy = b.reshape(b.permute(input({2, 3}, DType::C128), {1, 0}), {6});
  EXPECT_EQ(type(b[copy].operands[0]), "i64[3,2,2]");
}

TEST_F(Building, MisuseThrows) {
  EXPECT_THROW(b.pointwise(Op::Add, {input({2}), input({3})}), InternalError);
  EXPECT_THROW(b.pointwise(Op::Exp, {input({2}, DType::F16)}), InternalError);
  EXPECT_THROW(b.slice(input({2}), 0, 1, 2), InternalError);
}

TEST(Layout, IgnoresAxesOfSizeOne) {
  EXPECT_TRUE((Type{DType::F32, {2, 1, 3}, {1, 77, 2}}.is_dense()));
  EXPECT_TRUE((Type{DType::F32, {0, 3}, {9, 9}}.is_dense()));
  EXPECT_FALSE((Type{DType::F32, {2, 2}, {1, 1}}.is_dense()));
  EXPECT_FALSE(may_overlap({2, 1, 3}, {3, 0, 2}));
  EXPECT_TRUE(may_overlap({2, 3}, {4, 2}));
}

}  // namespace
}  // namespace stoker::ir
