// Each pass goes over all the rows before the next begins, so that the sums across lanes at the end
// of one row overlap with the work on the next.

#include "cpu/products/softmax_kernels.h"

#include <limits>

#include "cpu/products/addressing.h"
#include "jit/transcendental.h"
#include "support/check.h"

namespace stoker::cpu::products {
namespace {

using llvm::Value;
using Values = jit::VectorBuilder::Values;

// Note [Denormals]
// The scores of a trained model are peaked, so many weights of a softmax are denormal, or give
// denormals in the gradients that follow. On Intel's cores each instruction that meets one takes
// some 150 cycles. The floating-point mode is the user's, so the kernels avoid making them:
// attention takes for zero the weights below this share of the largest.
constexpr double least_attention_weight(ir::DType dtype) {
  return dtype == ir::DType::F64 ? 0x1p-512 : 0x1p-64;
}

class SoftmaxEmitter {
 public:
  SoftmaxEmitter(jit::VectorBuilder& b, const SoftmaxKind& kind)
      : b_(b),
        kind_(kind),
        lanes_(b.target().lanes(kind.dtype)),
        arguments_(begin_with_struct(b)),
        scale_(real(offsetof(SoftmaxArguments, scale))),
        kept_scale_(real(offsetof(SoftmaxArguments, kept_scale))) {}

  void emit() {
    for (const auto pass : {&SoftmaxEmitter::find_largest, &SoftmaxEmitter::exponentiate,
                            &SoftmaxEmitter::normalize}) {
      repeat(field(offsetof(SoftmaxArguments, rows)), 1, [&](Index i) { (this->*pass)(row(i)); });
    }
    b_.CreateRetVoid();
  }

 private:
  struct Row {
    Pointer scores;
    Pointer gradients;
    Pointer mask;
    Pointer statistics;
    Pointer coins;
    Index first_coin;
    Index visible;
  };
  /// A vector of a row. `lanes` is null if all of it is visible.
  struct Span {
    Index column;
    Index bytes;
    Value* lanes;
  };

  void find_largest(const Row& row) {
    Value* lowest = number(-std::numeric_limits<double>::infinity());
    // A NaN may be ignored here, since it reaches the sum.
    const auto larger = [&](Value* x, Value* y) {
      return b_.CreateSelect(b_.CreateFCmpOGT(x, y), x, y);
    };
    const Values found = along(row, {lowest}, [&](const Span& at, auto so_far) {
      Value* score = visible(at, masked(row, at, load(row.scores + at.bytes)), lowest);
      store(score, row.scores + at.bytes);
      return Values{larger(score, so_far[0])};
    });
    Value* largest = b_.CreateFPMaxReduce(found[0]);
    llvm::cast<llvm::Instruction>(largest)->setHasNoNaNs(true);
    Value* is_empty =
        b_.CreateFCmpOEQ(largest, number(-std::numeric_limits<double>::infinity(), 1));
    store(b_.CreateSelect(is_empty, number(0, 1), largest), statistic(row, kLargest));
  }

  void exponentiate(const Row& row) {
    Value* largest = b_.broadcast(b_.load(kind_.dtype, statistic(row, kLargest)), lanes_);
    const Values sums = along(row, {number(0), number(0)}, [&](const Span& at, auto so_far) {
      Value* weight = jit::softmax_weight(b_, b_.CreateFSub(load(row.scores + at.bytes), largest),
                                          least_attention_weight(kind_.dtype));
      store(weight, row.scores + at.bytes);
      Values next{b_.CreateFAdd(so_far[0], weight), so_far[1]};
      if (kind_.is_backward) {
        Value* gradient = visible(at, dropped(row, at, load(row.gradients + at.bytes)), number(0));
        store(gradient, row.gradients + at.bytes);
        next[1] = b_.multiply_add(weight, gradient, so_far[1]);
      }
      return next;
    });
    store(b_.reduce(ir::Combine::Add, kind_.dtype, sums[0]), statistic(row, kTotal));
    if (kind_.is_backward) {
      store(b_.reduce(ir::Combine::Add, kind_.dtype, sums[1]), statistic(row, kMean));
    }
  }

  void normalize(const Row& row) {
    Value* total = b_.load(kind_.dtype, statistic(row, kTotal));
    Value* inverse = b_.CreateSelect(b_.CreateFCmpOEQ(total, number(0, 1)),
                                     real(offsetof(SoftmaxArguments, empty_weight), 1),
                                     b_.CreateFDiv(number(1, 1), total));
    Value* mean =
        b_.broadcast(b_.CreateFMul(b_.load(kind_.dtype, statistic(row, kMean)), inverse), lanes_);
    inverse = b_.broadcast(inverse, lanes_);
    along(row, {}, [&](const Span& at, auto) {
      // A query with a NaN has made its hidden weights NaN too.
      Value* weight = b_.CreateFMul(load(row.scores + at.bytes), inverse);
      store(visible(at, dropped(row, at, weight), number(0)), row.scores + at.bytes);
      if (kind_.is_backward) {
        Value* gradient = b_.CreateFMul(b_.CreateFMul(weight, scale_),
                                        b_.CreateFSub(load(row.gradients + at.bytes), mean));
        if (kind_.masking == Masking::Fill) {
          gradient = b_.CreateSelect(is_zero(mask_of(row, at)), gradient, number(0));
        }
        store(visible(at, gradient, number(0)), row.gradients + at.bytes);
      }
      return Values();
    });
    const Index columns = field(offsetof(SoftmaxArguments, columns));
    b_.loop((row.visible + (lanes_ - 1)) / lanes_ * lanes_, columns, lanes_, [&](Value* j) {
      const Index bytes = columns.with(j) * ir::byte_size(kind_.dtype);
      store(number(0), row.scores + bytes);
      if (kind_.is_backward) {
        store(number(0), row.gradients + bytes);
      }
    });
  }

  Value* masked(const Row& row, const Span& at, Value* score) {
    if (kind_.masking == Masking::None) {
      return b_.CreateFMul(score, scale_);
    }
    Value* mask = mask_of(row, at);
    return kind_.masking == Masking::Add
               ? b_.multiply_add(score, scale_, mask)
               : b_.CreateSelect(is_zero(mask), b_.CreateFMul(score, scale_), mask);
  }

  /// It multiplies, as eager does, so a NaN that is dropped stays one.
  Value* dropped(const Row& row, const Span& at, Value* x) {
    if (!kind_.has_dropout) {
      return x;
    }
    Value* kept = b_.load_bits(row.coins, row.first_coin + at.column, lanes_);
    return b_.CreateFMul(x, b_.CreateSelect(kept, kept_scale_, number(0)));
  }

  Values along(const Row& row, const Values& first,
               llvm::function_ref<Values(const Span&, llvm::ArrayRef<Value*>)> body) {
    const Index whole = row.visible / lanes_ * lanes_;
    const auto span = [&](Index j, Value* lanes) {
      return Span{j, j * ir::byte_size(kind_.dtype), lanes};
    };
    const Values carried = b_.loop(whole.with(0), whole, lanes_, first, [&](Value* j, auto so_far) {
      return body(span(whole.with(j), nullptr), so_far);
    });
    return b_.branch(whole < row.visible, carried, [&] {
      return body(span(whole, b_.first_lanes(row.visible - whole, lanes_)), carried);
    });
  }

  Row row(Index i) const {
    const auto of = [&](size_t offset) {
      const MatrixArgument matrix{arguments_ + offset};
      return matrix.data() + (i * matrix.row());
    };
    return {of(offsetof(SoftmaxArguments, scores)),
            of(offsetof(SoftmaxArguments, gradients)),
            of(offsetof(SoftmaxArguments, mask)),
            of(offsetof(SoftmaxArguments, statistics)),
            (arguments_ + offsetof(SoftmaxArguments, coins)).address(),
            field(offsetof(SoftmaxArguments, first_coin)) +
                (i * field(offsetof(SoftmaxArguments, coin_row))),
            (field(offsetof(SoftmaxArguments, first_visible)) + i)
                .at_most(field(offsetof(SoftmaxArguments, columns)))};
  }

  Index field(size_t offset) const { return (arguments_ + offset).index(); }
  Value* real(size_t offset, int lanes = 0) const {
    Value* x =
        b_.convert(b_.load(ir::DType::F64, arguments_ + offset), ir::DType::F64, kind_.dtype);
    return b_.broadcast(x, lanes == 0 ? lanes_ : lanes);
  }
  Value* number(double x, int lanes = 0) const {
    return b_.constant(kind_.dtype, {.real = x}, lanes == 0 ? lanes_ : lanes);
  }
  Pointer statistic(const Row& row, RowStatistic which) const {
    return row.statistics + (which * ir::byte_size(kind_.dtype));
  }
  Value* mask_of(const Row& row, const Span& at) const {
    return b_.load(kind_.dtype, row.mask + at.bytes, lanes_, at.lanes);
  }
  Value* visible(const Span& at, Value* x, Value* otherwise) const {
    return at.lanes != nullptr ? b_.CreateSelect(at.lanes, x, otherwise) : x;
  }
  Value* is_zero(Value* x) const { return b_.CreateFCmpOEQ(x, number(0)); }
  Value* load(Pointer address) const { return b_.load(kind_.dtype, address, lanes_); }
  void store(Value* value, Pointer address) const { b_.store(kind_.dtype, value, address); }

  jit::VectorBuilder& b_;
  SoftmaxKind kind_;
  int lanes_;
  Pointer arguments_;
  Value* scale_;
  Value* kept_scale_;
};

}  // namespace

jit::Kernel add_softmax_kernel(const SoftmaxKind& kind, jit::KernelBatch& kernels) {
  constexpr std::array kMaskings{"", "biased_", "filled_"};
  const std::string name = concat(kMaskings.at(static_cast<size_t>(kind.masking)), "softmax_",
                                  kind.has_dropout ? "dropout_" : "",
                                  kind.is_backward ? "backward_" : "", ir::name_of(kind.dtype));
  return kernels.add(name, name, [kind](jit::VectorBuilder& b) { SoftmaxEmitter(b, kind).emit(); });
}

}  // namespace stoker::cpu::products
