#include "cpu/kernels/transpose_kernel.h"

#include "cpu/products/addressing.h"
#include "support/check.h"

namespace stoker::cpu {
namespace {

using llvm::Value;
using products::Index;
using products::Pointer;

/// Its arguments are the strides of the source and then those of the target, in bytes.
class TransposeEmitter {
 public:
  TransposeEmitter(jit::VectorBuilder& b, ir::DType dtype, int rank, int axis)
      : b_(b), dtype_(dtype), rank_(rank), axis_(axis), lanes_(b.target().lanes(dtype)) {}

  void emit() {
    const auto parameters = b_.begin_kernel({b_.getPtrTy(), b_.getPtrTy(), b_.getPtrTy()});
    const auto word = [&](int parameter, int position) {
      return Pointer{&b_, parameters[parameter]} + (position * sizeof(int64_t));
    };
    for (int axis = 0; axis < rank_; ++axis) {
      axes_.push_back(
          {word(1, axis).index(), word(2, axis).index(), word(2, rank_ + axis).index()});
    }
    emit_axis(0, word(0, 0).address(), word(0, 1).address(), {});
    b_.CreateRetVoid();
  }

 private:
  struct Axis {
    Index extent;
    Index from;
    Index to;
  };

  /// `rows` counts the square's rows in the target, once the loop over them has begun.
  void emit_axis(int axis, Pointer from, Pointer to, Index rows) {
    const Axis& along = axes_[axis];
    const bool is_last = axis == rank_ - 1;
    products::repeat(along.extent, is_last || axis == axis_ ? lanes_ : 1, [&](Index i) {
      const Pointer source = from + (i * along.from);
      const Pointer target = to + (i * along.to);
      const Index count = (along.extent - i).at_most(lanes_);
      if (!is_last) {
        return emit_axis(axis + 1, source, target, axis == axis_ ? count : rows);
      }
      Value* is_whole = b_.CreateAnd(rows >= lanes_, count >= lanes_);
      b_.branch(is_whole, [&] { emit_square(source, target, rows, count, true); });
      b_.branch(b_.CreateNot(is_whole), [&] { emit_square(source, target, rows, count, false); });
    });
  }

  /// A partial square repeats its last column, and stores its last row over those beyond it.
  void emit_square(Pointer from, Pointer to, Index rows, Index columns, bool is_whole) {
    const auto within = [&](int i, Index count) {
      return is_whole ? count.with(i) : count.with(i).at_most(count - 1);
    };
    const auto mask = [&](Index count) {
      return is_whole ? nullptr : b_.first_lanes(count, lanes_);
    };
    jit::VectorBuilder::Values square;
    for (int j = 0; j < lanes_; ++j) {
      square.push_back(
          b_.load(dtype_, from + (within(j, columns) * axes_.back().from), lanes_, mask(rows)));
    }
    square = b_.transpose(square);
    for (int i = lanes_ - 1; i >= 0; --i) {
      b_.store(dtype_, square[i], to + (within(i, rows) * axes_[axis_].to), mask(columns));
    }
  }

  jit::VectorBuilder& b_;
  ir::DType dtype_;
  int rank_;
  int axis_;
  int lanes_;
  std::vector<Axis> axes_;
};

}  // namespace

LoopKernel add_transpose_kernel(const loops::Step& step, int axis, jit::KernelBatch& kernels) {
  const int64_t size = ir::byte_size(step.accesses[0].dtype);
  const ir::DType bits = size == 4 ? ir::DType::I32 : ir::DType::I64;
  LoopKernel loop{kernels.add(concat("transpose ", size, ' ', step.rank(), ' ', axis), "transpose",
                              [bits, rank = step.rank(), axis](jit::VectorBuilder& b) {
                                TransposeEmitter(b, bits, rank, axis).emit();
                              })};
  for (const loops::Access& access : step.accesses) {
    for (const ir::Size stride : access.map.strides) {
      loop.add_argument(stride * size);
    }
  }
  return loop;
}

}  // namespace stoker::cpu
