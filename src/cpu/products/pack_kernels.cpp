#include <llvm/Analysis/VectorUtils.h>

#include "cpu/products/addressing.h"
#include "cpu/products/tile_kernels.h"

namespace stoker::cpu::products {
namespace {

using ir::DType;
using llvm::Value;
using Values = jit::VectorBuilder::Values;

class PackEmitter {
 public:
  PackEmitter(jit::VectorBuilder& b, const Packing& packing, int64_t width)
      : b_(b),
        packing_(packing),
        dtype_(packing.pairs == Packing::Pairs::None ? packing.term : DType::I32),
        lanes_(b.target().lanes(dtype_)),
        width_(width),
        arguments_(begin_with_struct(b)),
        from_(read(offsetof(PackArguments, from))),
        to_(read(offsetof(PackArguments, to))),
        rows_((arguments_ + offsetof(PackArguments, rows)).index()),
        columns_((arguments_ + offsetof(PackArguments, columns)).index()),
        partner_((arguments_ + offsetof(PackArguments, partner)).index()) {}

  /// From contiguous rows.
  void rows() {
    const Index panels = columns_ / width_;
    const Index whole = panels * width_;
    const int64_t size = packing_.source_bytes();
    repeat(rows_, 1, [&](Index i) {
      const Pointer row = from_.data + (i * from_.row);
      repeat(panels, 1, [&](Index panel) {
        const Pointer to = to_.data + (i * to_.row) + (panel * to_.across);
        for (int64_t j = 0; j < width_; j += lanes_) {
          b_.store(dtype_, load(row + (panel * (width_ * size)) + (j * size), lanes_),
                   to + (j * ir::byte_size(dtype_)));
        }
      });
      repeat(columns_ - whole, lanes_, [&](Index rest) {
        const Index j = whole + rest;
        Value* mask = b_.first_lanes(columns_ - j, lanes_);
        b_.store(dtype_, load(row + (j * size), lanes_, mask), destination(i, j));
      });
    });
  }

  /// From contiguous columns, of at least a vector each, in squares. The last square of a column
  /// overlaps the one before it, and the last column is repeated to fill its vector.
  void columns() {
    repeat(columns_, lanes_, [&](Index j) {
      repeat(rows_, lanes_, [&](Index first) {
        const Index i = first.at_most(rows_ - lanes_);
        Values square;
        for (int lane = 0; lane < lanes_; ++lane) {
          const Pointer column = from_.data + ((j + lane).at_most(columns_ - 1) * from_.across);
          square.push_back(load(column + (i * packing_.source_bytes()), lanes_));
        }
        Pointer to = destination(i, j);
        for (Value* row : b_.transpose(square)) {
          b_.store(dtype_, row, to);
          to = to + to_.row;
        }
      });
    });
  }

  /// From any strides, a few columns at a time, so that the cache holds a line of each.
  void elements() {
    repeat(columns_, lanes_, [&](Index j) {
      repeat(rows_, 1, [&](Index i) {
        const Pointer row = from_.data + (i * from_.row);
        for (int lane = 0; lane < lanes_; ++lane) {
          b_.store(dtype_, load(row + ((j + lane).at_most(columns_ - 1) * from_.across), 1),
                   destination(i, j) + (lane * ir::byte_size(dtype_)));
        }
      });
    });
  }

 private:
  struct Matrix {
    Pointer data;
    Index row;
    Index across;
  };

  Matrix read(size_t offset) const {
    const MatrixArgument matrix{arguments_ + offset};
    return {matrix.data(), matrix.row(), matrix.across()};
  }
  Value* load(Pointer address, int lanes, Value* mask = nullptr) const {
    const auto terms = [&](Pointer at, int count, Value* wanted) {
      return b_.convert(b_.load(packing_.source, at, count, wanted), packing_.source,
                        packing_.term);
    };
    llvm::Type* words = b_.type(dtype_, lanes);
    switch (packing_.pairs) {
      case Packing::Pairs::None:
        return terms(address, lanes, mask);
      case Packing::Pairs::Partners:
        return b_.CreateOr(
            b_.CreateZExt(terms(address, lanes, mask), words),
            b_.CreateShl(b_.CreateZExt(terms(address + partner_, lanes, mask), words), 16));
      case Packing::Pairs::Neighbours:
        break;
    }
    if (mask != nullptr) {
      mask = b_.CreateShuffleVector(mask, llvm::createReplicatedMask(2, lanes));
    }
    return b_.CreateBitCast(terms(address, 2 * lanes, mask), words);
  }
  Pointer destination(Index i, Index j) const {
    return to_.data + (j / width_ * to_.across) + (j % width_ * ir::byte_size(dtype_)) +
           (i * to_.row);
  }

  jit::VectorBuilder& b_;
  Packing packing_;
  /// Of a word.
  DType dtype_;
  int lanes_;
  int64_t width_;
  Pointer arguments_;
  Matrix from_;
  Matrix to_;
  Index rows_;
  Index columns_;
  Index partner_;
};

}  // namespace

void emit_pack(jit::VectorBuilder& b, PackFrom from, const Packing& packing, int64_t width) {
  PackEmitter emitter(b, packing, width);
  switch (from) {
    case PackFrom::Rows:
      emitter.rows();
      break;
    case PackFrom::Columns:
      emitter.columns();
      break;
    case PackFrom::Elements:
      emitter.elements();
      break;
  }
  b.CreateRetVoid();
}

}  // namespace stoker::cpu::products
