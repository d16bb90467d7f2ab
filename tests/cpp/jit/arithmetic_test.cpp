// Pointwise ops in generated code, reached through the CPU backend.

#include <gtest/gtest.h>
#include <stoker/ir/builder.h>

#include <bit>
#include <cmath>

#include "differential.h"
#include "ir/number.h"

namespace stoker::jit {
namespace {

using ir::DType;
using ir::Op;
using ir::Type;

constexpr std::array kDTypes{DType::Bool, DType::U8,  DType::I8,   DType::I16, DType::I32,
                             DType::I64,  DType::F16, DType::BF16, DType::F32, DType::F64};

using Wide = long double;

/// The special values, numbers of both signs from every binade, and many of everyday size.
template <class T, class Bits>
std::vector<T> sweep() {
  constexpr T kLeast = std::numeric_limits<T>::denorm_min();
  std::vector<T> all{0.0, -0.0, INFINITY, -INFINITY, NAN, 1, -1, kLeast, -kLeast};
  constexpr Bits kCount = 16'381;
  for (Bits i = 0; i < kCount; ++i) {
    all.push_back(std::bit_cast<T>(std::numeric_limits<Bits>::max() / kCount * i));
    all.push_back(std::pow((static_cast<T>(i) / kCount * 19) - T{9.5}, T{3}));
  }
  return all;
}

/// Infinite unless NaN, infinities and zeros are exactly right.
template <class T>
Wide ulps(T actual, Wide exact) {
  const auto rounded = static_cast<T>(exact);
  if (std::isnan(exact) || std::isinf(rounded) || exact == 0) {
    const bool same = std::isnan(exact)
                          ? std::isnan(actual)
                          : actual == rounded && std::signbit(actual) == std::signbit(rounded);
    return same ? 0 : INFINITY;
  }
  using Limits = std::numeric_limits<T>;
  const int exponent = std::max(std::ilogb(exact) + 1, Limits::min_exponent);
  return std::abs(actual - exact) / std::ldexp(Wide{1}, exponent - Limits::digits);
}

template <class T>
void check_error_bounds(DType dtype, const std::vector<T>& arguments) {
  // As in ATen, a sigmoid is 0 where its exponential overflows.
  const auto sigmoid = [](Wide x) {
    return std::exp(-x) > std::numeric_limits<T>::max() ? 0 : 1 / (1 + std::exp(-x));
  };
  struct Function {
    Op op;
    Wide (*exact)(Wide);
    double most_ulps;
  };
  const std::vector<Function> functions{
      {Op::Exp, std::exp, 1.5},     {Op::Expm1, std::expm1, 2}, {Op::Log, std::log, 1.5},
      {Op::Log1p, std::log1p, 1.5}, {Op::Sin, std::sin, 2},     {Op::Cos, std::cos, 2},
      {Op::Tanh, std::tanh, 2.5},   {Op::Erf, std::erf, 1.5},   {Op::Sigmoid, sigmoid, 2.5}};
  test::Buffer input(Type::contiguous(dtype, {std::ssize(arguments)}));
  std::memcpy(input.bytes.data(), arguments.data(), input.bytes.size());
  for (const auto& [op, exact, most_ulps] : functions) {
    ir::Builder b;
    const ir::Value y = b.pointwise(op, {b.input(input.type)});
    const test::Buffer output = test::run("cpu", std::move(b).finish({y}), {input}).outputs[0];
    const auto* results = reinterpret_cast<const T*>(output.bytes.data());
    for (size_t i = 0; i < arguments.size(); ++i) {
      ASSERT_LE(ulps(results[i], exact(arguments[i])), most_ulps)
          << ir::info(op).name << " of " << arguments[i] << " gave " << results[i];
    }
  }
}

TEST(Arithmetic, FunctionsKeepTheirErrorBounds) {
  check_error_bounds(DType::F32, sweep<float, uint32_t>());
  check_error_bounds(DType::F64, sweep<double, uint64_t>());
}

TEST(Arithmetic, AnElementDoesNotDependOnItsLane) {
  for (const int64_t count : {1, 43}) {
    const Type type = Type::contiguous(DType::F32, {count});
    ir::Builder b;
    ir::Value x = b.input(type);
    for (const Op op : {Op::Sin, Op::Exp, Op::Erf, Op::Log, Op::Tanh}) {
      x = b.pointwise(op, {x});
    }
    const test::Buffer input(type, std::vector(count, 12345.678));
    const test::Buffer results = test::run("cpu", std::move(b).finish({x}), {input}).outputs[0];
    static const double first = results[0];
    EXPECT_EQ(results.values(), std::vector(count, first));
  }
}

/// Every op that takes `dtype` and has one right answer, on two inputs.
ir::Graph exact_ops(DType dtype, int64_t count) {
  ir::Builder b;
  const ir::Value x = b.input(Type::contiguous(dtype, {count}));
  const ir::Value y = b.input(Type::contiguous(dtype, {count}));
  std::vector<Op> ops;
  if (!ir::is_half(dtype)) {
    ops = {Op::Min, Op::Max, Op::Eq, Op::Ne, Op::Lt, Op::Le};
  }
  if (ir::is_integer(dtype) || dtype >= DType::F32) {
    ops.insert(ops.end(), {Op::Neg, Op::Abs, Op::Add, Op::Sub, Op::Mul, Op::Div});
  }
  if (!ir::is_float(dtype)) {
    ops.insert(ops.end(), {Op::Not, Op::And, Op::Or, Op::Xor});
  }
  // ATen's remainder of floats is NaN where their quotient overflows, and C's is not.
  if (ir::is_integer(dtype)) {
    ops.insert(ops.end(), {Op::Rem, Op::Shl, Op::Shr});
  }
  if (dtype >= DType::F32) {
    ops.insert(ops.end(), {Op::Floor, Op::Ceil, Op::Trunc, Op::Round});
  }
  std::vector<ir::Value> outputs;
  for (const Op op : ops) {
    outputs.push_back(ir::info(op).arity == 1 ? b.pointwise(op, {x}) : b.pointwise(op, {x, y}));
  }
  // What a float outside an integer's range becomes depends on the machine.
  for (const DType to : kDTypes) {
    if (to != dtype && !(ir::is_float(dtype) && ir::is_integer(to))) {
      outputs.push_back(b.convert(x, to));
    }
  }
  return std::move(b).finish(outputs);
}

TEST(Arithmetic, ExactOpsMatchAtenOnEveryPairOfEdgeValues) {
  const std::vector<ir::Number> edges{
      {0.0, 0},          {1.5, 1},         {-2.5, -1},          {0.5, 7},
      {NAN, 8},          {INFINITY, 63},   {-INFINITY, 64},     {1e-40, -128},
      {65520, 32768},    {1.00390625, -5}, {3.4e38, INT32_MIN}, {1.01171875, INT64_MIN},
      {-6e-8, INT64_MAX}};
  const int64_t n = std::ssize(edges);
  for (const DType dtype : kDTypes) {
    const ir::Graph graph = exact_ops(dtype, n * n);
    test::Buffers inputs(2, test::Buffer(Type::contiguous(dtype, {n * n})));
    for (int64_t i = 0; i < n * n; ++i) {
      inputs[0].set(i, edges[i / n]);
      inputs[1].set(i, edges[i % n]);
    }
    EXPECT_TRUE(
        test::agree(test::run("cpu", graph, inputs), test::run("reference", graph, inputs), 0))
        << ir::to_text(graph);
  }
}

TEST(Arithmetic, DoublesRoundToHalfFloatsAsOftenAsInAten) {
  // Most lie just beside a tie, on which they land if they are rounded to f32 first.
  for (const auto& [dtype, number] : {std::pair(DType::F16, 1 + 0x1p-11 + 0x1p-40),
                                      {DType::BF16, 1 + 0x1p-8 + 0x1p-40},
                                      {DType::F16, -1 - 0x3p-11 + 0x1p-40},
                                      {DType::BF16, -1 - 0x3p-8 + 0x1p-40},
                                      {DType::BF16, 1 + 0x1p-8},
                                      {DType::BF16, 1e300},
                                      {DType::BF16, 1e-300}}) {
    for (const int64_t count : {1, 43}) {
      const test::Buffer input(Type::contiguous(DType::F64, {count}), std::vector(count, number));
      ir::Builder b;
      const ir::Value y = b.convert(b.input(input.type), dtype);
      const ir::Graph graph = std::move(b).finish({y});
      const test::Buffer expected = test::run("reference", graph, {input}).outputs[0];
      EXPECT_EQ(test::run("cpu", graph, {input}).outputs[0].values(), expected.values());
      EXPECT_EQ(ir::normalized(dtype, {.real = number}).real, expected[0]);
    }
  }
}

TEST(Arithmetic, FloatsTruncateToIntegers) {
  const Type type = Type::contiguous(DType::F32, {6});
  ir::Builder b;
  const ir::Value x = b.input(type);
  const std::vector outputs{b.convert(x, DType::U8), b.convert(x, DType::I8),
                            b.convert(x, DType::I64)};
  const ir::Graph graph = std::move(b).finish(outputs);
  const auto results =
      test::run("cpu", graph, {{type, {0.9, -0.9, -1.5, 127.9, 200, 300}}}).outputs;
  EXPECT_EQ(results[0].values(), (std::vector<double>{0, 0, 255, 127, 200, 44}));
  EXPECT_EQ(results[1].values(), (std::vector<double>{0, 0, -1, 127, -56, 44}));
  EXPECT_EQ(results[2].values(), (std::vector<double>{0, 0, -1, 127, 200, 300}));
}

TEST(Arithmetic, UnpacksBitsFromAnyOffsetAndStride) {
  EXPECT_TRUE(test::matches_reference(R"(
      %bits: u8[45] = input
      %all: bool[300] = unpack %bits
      %rows: bool[4,59]{71,1} = view %all offset 3
      %columns: bool[7,19]{1,13} = view %all offset 5
      %one: bool[] = view %all offset 299
      %a: f32[4,59] = convert %rows
      %b: f64[7,19] = convert %columns
      %c: i32[] = convert %one
      %pattern: u8[9] = constant 5
      %d: bool[11] = unpack %pattern
      return %a, %b, %c, %d)",
                                      "cpu", {.low = 0, .high = 255}));
}

TEST(Arithmetic, LibmFunctionsMatchTheReference) {
  EXPECT_TRUE(test::matches_reference(R"(
      %x: f64[77] = input
      %y: f64[77] = input
      %p = pow %x, %y
      %a = atan2 %x, %y
      %s = sigmoid %x
      %e = erf %y
      %m = rem %x, %y
      return %p, %a, %s, %e, %m)",
                                      "cpu", {.special_values = true}));
}

}  // namespace
}  // namespace stoker::jit
