#include "cpu/products/logit_kernels.h"

#include <limits>

#include "cpu/products/addressing.h"
#include "jit/transcendental.h"
#include "support/check.h"

namespace stoker::cpu::products {
namespace {

using llvm::Value;

class LogitEmitter {
 public:
  LogitEmitter(jit::VectorBuilder& b, ir::DType dtype)
      : b_(b),
        dtype_(dtype),
        lanes_(b.target().lanes(dtype)),
        arguments_(begin_with_struct(b)),
        rows_((arguments_ + offsetof(LogitArguments, rows)).index()),
        columns_((arguments_ + offsetof(LogitArguments, columns)).index()),
        first_(row_of(offsetof(LogitArguments, per_column), rows_.with(0))),
        second_(row_of(offsetof(LogitArguments, per_column), rows_.with(1))) {}

  void exponentiate(ir::DType rounded) {
    // Finite, so that a column of classes that are all ruled out has weights of 0.
    const double lowest = dtype_ == ir::DType::F64 ? std::numeric_limits<double>::lowest()
                                                   : std::numeric_limits<float>::lowest();
    repeat(columns_, lanes_, [&](Index j) {
      b_.store(dtype_, b_.constant(dtype_, {.real = lowest}, lanes_), at(first_, j));
      b_.store(dtype_, b_.constant(dtype_, {}, lanes_), at(second_, j));
    });
    // A NaN may be ignored here, since it reaches the sum.
    for_logits(rounded, [&](Value* logit, Pointer /*to*/, Index j) {
      Value* largest = load(first_, j);
      b_.store(dtype_, b_.CreateSelect(b_.CreateFCmpOGT(logit, largest), logit, largest),
               at(first_, j));
    });
    for_logits(rounded, [&](Value* logit, Pointer to, Index j) {
      Value* weight = jit::softmax_weight(b_, b_.CreateFSub(logit, load(first_, j)),
                                          least_logit_weight(dtype_));
      b_.store(dtype_, weight, at(to, j));
      b_.store(dtype_, b_.CreateFAdd(load(second_, j), weight), at(second_, j));
    });
    b_.CreateRetVoid();
  }

  void rescale(ir::DType term) {
    repeat(rows_, 1, [&](Index i) {
      const Pointer from = row_of(offsetof(LogitArguments, from), i);
      const Pointer to = row_of(offsetof(LogitArguments, to), i);
      repeat(columns_, lanes_, [&](Index j) {
        Value* weight = load(from, j);
        weight = b_.CreateSelect(b_.CreateFCmpOLT(weight, load(first_, j)),
                                 b_.constant(dtype_, {}, lanes_), weight);
        b_.store(term, b_.convert(b_.CreateFMul(weight, load(second_, j)), dtype_, term),
                 to + (j * ir::byte_size(term)));
      });
    });
    b_.CreateRetVoid();
  }

 private:
  void for_logits(ir::DType rounded,
                  llvm::function_ref<void(Value* logit, Pointer to, Index column)> body) {
    repeat(rows_, 1, [&](Index i) {
      const Pointer from = row_of(offsetof(LogitArguments, from), i);
      const Pointer to = row_of(offsetof(LogitArguments, to), i);
      Value* bias =
          b_.broadcast(b_.load(dtype_, row_of(offsetof(LogitArguments, bias), i)), lanes_);
      repeat(columns_, lanes_, [&](Index j) {
        Value* logit = b_.convert(b_.CreateFAdd(load(from, j), bias), dtype_, rounded);
        body(b_.convert(logit, rounded, dtype_), to, j);
      });
    });
  }

  Pointer row_of(size_t offset, Index i) const {
    const MatrixArgument matrix{arguments_ + offset};
    return matrix.data() + (i * matrix.row());
  }
  Pointer at(Pointer row, Index j) const { return row + (j * ir::byte_size(dtype_)); }
  Value* load(Pointer row, Index j) const { return b_.load(dtype_, at(row, j), lanes_); }

  jit::VectorBuilder& b_;
  ir::DType dtype_;
  int lanes_;
  Pointer arguments_;
  Index rows_;
  Index columns_;
  /// The rows of `per_column`.
  Pointer first_;
  Pointer second_;
};

}  // namespace

jit::Kernel add_exponentiate_kernel(ir::DType dtype, ir::DType logit, jit::KernelBatch& kernels) {
  const std::string name = concat("exponentiate_logits_", ir::name_of(logit));
  return kernels.add(name, name,
                     [=](jit::VectorBuilder& b) { LogitEmitter(b, dtype).exponentiate(logit); });
}

jit::Kernel add_rescale_kernel(ir::DType dtype, ir::DType term, jit::KernelBatch& kernels) {
  const std::string name = concat("rescale_logits_", ir::name_of(term));
  return kernels.add(name, name,
                     [=](jit::VectorBuilder& b) { LogitEmitter(b, dtype).rescale(term); });
}

}  // namespace stoker::cpu::products
