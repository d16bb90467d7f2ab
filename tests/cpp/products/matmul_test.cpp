#include "cpu/products/matmul.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>
#include <stoker/ir/text.h>

#include <cstring>
#include <random>
#include <vector>

#include "cpu/products/scratch.h"

namespace stoker::cpu::products {
namespace {

using ir::Dims;
using ir::DType;

/// Holds small integers, so that sums are exact in any order.
struct Operand {
  ir::Type type;
  std::vector<int> values;
  std::vector<std::byte> bytes;

  Operand(const ir::Type& type, std::mt19937& random) : type(type), bytes(type.bytes() + 1) {
    for (int64_t i = 0; i < type.span(); ++i) {
      values.push_back(static_cast<int>(random() % 7) - 3);
      const auto value = static_cast<float>(values.back());
      const auto put = [&](auto x) { std::memcpy(&bytes[i * sizeof x], &x, sizeof x); };
      switch (type.dtype) {
        case DType::F16:
          put(c10::Half(value));
          break;
        case DType::BF16:
          put(c10::BFloat16(value));
          break;
        case DType::F32:
          put(value);
          break;
        default:
          put(double{value});
      }
    }
  }

  int64_t offset(int64_t batch, int64_t i, int64_t j) const {
    return (batch * type.strides[0]) + (i * type.strides[1]) + (j * type.strides[2]);
  }
  double stored(int64_t offset) const {
    return type.dtype == DType::F32 ? reinterpret_cast<const float*>(bytes.data())[offset]
                                    : reinterpret_cast<const double*>(bytes.data())[offset];
  }
};

enum class Layout : uint8_t { Rows, Columns, PaddedRows, PaddedColumns, Gaps, OneRow, OneColumn };

ir::Type laid_out(DType dtype, int64_t batch, int64_t rows, int64_t columns, Layout layout) {
  const std::vector<Dims> strides{{columns, 1},    {1, rows},        {columns + 131, 1},
                                  {1, rows + 131}, {2 * columns, 2}, {0, 1},
                                  {1, 0}};
  const Dims& s = strides[static_cast<int>(layout)];
  return {dtype, {batch, rows, columns}, {(rows * s[0]) + (columns * s[1]), s[0], s[1]}};
}

MatMul compiled(const MatMulTypes& types, const jit::Target& target = jit::Target::host()) {
  jit::KernelBatch kernels(target);
  MatMul product(types, kernels);
  kernels.compile();
  return product;
}

class MatMulTest : public testing::Test {
 protected:
  using Runner = std::function<void(const MatMul&, MatMulOperands)>;

  static void run_whole(const MatMul& product, MatMulOperands operands) { product.run(operands); }

  /// Also checks that the gaps in `c` are left alone.
  void check(const MatMulTypes& types, const Runner& run = run_whole,
             const jit::Target& target = jit::Target::host()) {
    const Operand a(types.a, random_);
    const Operand b(types.b, random_);
    Operand c(types.c, random_);
    const Operand other(types.addend.value_or(types.c), random_);
    const Operand& addend = types.addend == types.c ? c : other;
    run(compiled(types, target), {a.bytes.data(), b.bytes.data(), c.bytes.data(),
                                  types.addend ? addend.bytes.data() : nullptr});

    std::vector<int> expected = c.values;
    const int64_t columns = types.c.sizes[2];
    const int64_t rows = types.c.sizes[1];
    const int64_t a_step = types.a.strides[2];
    const int64_t b_step = types.b.strides[1];
    for (int64_t at = 0, count = types.c.numel(); at < count; ++at) {
      const int64_t n = at / columns / rows;
      const int64_t i = at / columns % rows;
      const int64_t j = at % columns;
      int sum = types.addend ? addend.values[addend.offset(n, i, j)] : 0;
      const int64_t depth = types.a.sizes[2];
      const int* row = depth > 0 ? &a.values[a.offset(n, i, 0)] : nullptr;
      const int* column = depth > 0 ? &b.values[b.offset(n, 0, j)] : nullptr;
      for (int64_t k = 0; k < depth; ++k) {
        sum += row[k * a_step] * column[k * b_step];
      }
      expected[c.offset(n, i, j)] = sum;
    }
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      ASSERT_EQ(c.stored(i), expected[i])
          << "element " << i << " of " << ir::to_text(types.c) << " = " << ir::to_text(types.a)
          << " @ " << ir::to_text(types.b) << " on " << target.name;
    }
  }

  MatMulTypes random_types(DType dtype, int64_t batch, int64_t m, int64_t k, int64_t n) {
    const auto layout = [&](int kinds) { return static_cast<Layout>(random_() % kinds); };
    const DType sums = dtype == DType::F64 ? dtype : DType::F32;
    MatMulTypes types{laid_out(dtype, batch, m, k, layout(7)),
                      laid_out(dtype, batch, k, n, layout(7)),
                      laid_out(sums, batch, m, n, layout(random_() % 2 == 0 ? 1 : 5))};
    if (const auto kind = random_() % 3; kind > 0) {
      types.addend = kind == 1 ? types.c : laid_out(sums, batch, m, n, layout(7));
    }
    if (random_() % 4 == 0) {
      types.b.strides[0] = 0;
    }
    return types;
  }

  static MatMulTypes linear(int64_t m, int64_t k, int64_t n) {
    return {
        laid_out(DType::F32, 1, m, k, Layout::Rows), laid_out(DType::F32, 1, k, n, Layout::Columns),
        laid_out(DType::F32, 1, m, n, Layout::Rows), laid_out(DType::F32, 1, m, n, Layout::OneRow)};
  }

  std::mt19937 random_{1};
};

TEST_F(MatMulTest, SmallShapesInEveryLayoutDtypeAndInstructionSet) {
  const Dims sizes{0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 24, 31, 33, 50, 65};
  const auto size = [&] { return sizes[random_() % sizes.size()]; };
  for (const jit::Isa isa : {jit::Isa::Sse4, jit::Isa::Avx2, jit::Isa::Avx512, jit::Isa::Neon}) {
    for (const DType dtype : {DType::F32, DType::F64, DType::BF16, DType::F16}) {
      for (int i = 0; i < 60 && jit::Target::of(isa).runs_here() && !HasFailure(); ++i) {
        check(random_types(dtype, 1 + (random_() % 2), size(), size(), size()), run_whole,
              jit::Target::of(isa));
      }
    }
  }
}

TEST_F(MatMulTest, PairsTakeOddDepthsAndRoundEitherOperand) {
  if (!jit::Target::host().has_bf16_pairs()) {
    GTEST_SKIP() << "this processor does not multiply bfloat16";
  }
  const Dims sizes{0, 1, 2, 3, 5, 7, 16, 17, 31, 32, 33, 50, 65, 131};
  const auto size = [&] { return sizes[random_() % sizes.size()]; };
  for (int i = 0; i < 300 && !HasFailure(); ++i) {
    MatMulTypes types = random_types(DType::BF16, 1, size(), i % 20 == 0 ? 1101 : size(), size());
    (i % 2 == 0 ? types.a : types.b).dtype = i % 3 == 0 ? DType::BF16 : DType::F32;
    check(types);
  }
}

TEST_F(MatMulTest, ShortSumsTakeAnyDepth) {
  for (const int64_t depth : {0, 1, 32, 33, 300}) {
    MatMulTypes types = linear(13, depth, 70);
    types.has_short_sums = true;
    check(types);
  }
}

TEST_F(MatMulTest, ShapesThatSpanBlocksAndThreads) {
  const std::vector<Dims> shapes{{61, 300, 85}, {1100, 9, 21},  {9, 2100, 18}, {1, 1100, 70},
                                 {70, 2100, 2}, {27, 70, 1100}, {1, 9000, 1},  {13, 260, 300}};
  for (const Dims& s : shapes) {
    for (int i = 0; i < 6 && !HasFailure(); ++i) {
      check(random_types(i % 4 == 0 ? DType::BF16 : DType::F32, 1 + (i / 5), s[0], s[1], s[2]));
    }
  }
}

TEST_F(MatMulTest, PackedOperandServesPartsAndTheWhole) {
  for (const int64_t rows : {7, 40}) {
    check(linear(40, 300, 275), [&](const MatMul& product, MatMulOperands operands) {
      ASSERT_GT(product.packed_bytes(), 0);
      const Scratch packed(product.packed_bytes());
      product.pack(std::exchange(operands.b, nullptr), packed.data());
      operands.packed_b = packed.data();
      if (rows == 40) {
        product.run(operands);
        return;
      }
      for (int64_t i = 0; i < 40; i += rows) {
        product.run_part(operands, std::min(rows, 40 - i), 300);
        operands.a = static_cast<const float*>(operands.a) + (rows * 300);
        operands.c = static_cast<float*>(operands.c) + (rows * 275);
      }
    });
  }
}

TEST_F(MatMulTest, PartsOfTheDepthAccumulate) {
  MatMulTypes types = linear(19, 100, 35);
  types.addend = types.c;
  check(types, [](const MatMul& product, MatMulOperands operands) {
    for (const int64_t depth : {64, 1, 35}) {
      product.run_part(operands, 19, depth);
      operands.a = static_cast<const float*>(operands.a) + depth;
      operands.b = static_cast<const float*>(operands.b) + depth;
    }
  });
}

TEST_F(MatMulTest, NewShapesBuildNoKernel) {
  compiled(linear(2, 3, 4));
  jit::KernelBatch kernels;
  for (int i = 1; i < 30; ++i) {
    const MatMul product(random_types(DType::F32, 1, i * i, 30 - i, i), kernels);
  }
  const jit::KernelCounts counts = kernels.compile();
  EXPECT_EQ(counts.built + counts.loaded, 0);
}

TEST_F(MatMulTest, CompilesForProcessorsThatAreNotHere) {
  for (const jit::Isa isa : {jit::Isa::Avx2, jit::Isa::Avx512, jit::Isa::Neon}) {
    if (!jit::Target::of(isa).runs_here()) {
      jit::KernelBatch kernels(jit::Target::of(isa));
      const MatMul product(random_types(DType::BF16, 1, 8, 8, 8), kernels);
      EXPECT_GT(kernels.compile().built, 0);
    }
  }
}

}  // namespace
}  // namespace stoker::cpu::products
