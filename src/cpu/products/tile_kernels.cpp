#include "cpu/products/tile_kernels.h"

#include "cpu/products/addressing.h"

namespace stoker::cpu::products {
namespace {

using llvm::Value;
using Values = jit::VectorBuilder::Values;
using Sums = llvm::ArrayRef<Value*>;
using Addresses = llvm::SmallVector<Pointer, Tiles::kHeight>;

/// Nine taps take two such tiles, and one wasted row.
constexpr int kColumnwiseHeight = 5;

/// Arguments are read anew wherever they are used, which leaves the registers to the inner loop.
class ProductEmitter {
 public:
  ProductEmitter(jit::VectorBuilder& b, const TileShape& shape)
      : b_(b),
        shape_(shape),
        depth_step_(shape.dtype == ir::DType::BF16 ? 2 : 1),
        sum_(depth_step_ == 2 ? ir::DType::F32 : shape.dtype),
        lanes_(b.target().lanes(sum_)),
        vector_bytes_(b.target().vector_bytes),
        arguments_(begin_with_struct(b)) {}

  void tiles() {
    repeat(field(offsetof(ProductArguments, rows)), shape_.height, [&](Index first) {
      repeat(field(offsetof(ProductArguments, panels)), 1, [&](Index panel) {
        prefetch(output_rows(output(), first, panel * output().across()));
        // Even a depth of 0 stores the addend.
        Value* end = b_.apply(ir::Op::Max, ir::DType::I64, {depth(), first.with(1)});
        b_.loop(first.with(0), end, sum_length(), {}, [&](Value* start, Sums) {
          const Pointer so_far{
              &b_, b_.CreateSelect(b_.CreateIsNull(start), addend().fields, output().fields)};
          store_tile(accumulate(first, panel, first.with(start)), {so_far}, first, panel);
          return Values();
        });
      });
    });
  }

  void dots() {
    const int terms = lanes_ * depth_step_;
    const Index whole = depth() - (depth() % terms);
    repeat(field(offsetof(ProductArguments, rows)), shape_.height, [&](Index first) {
      const Addresses rows = left_rows(first);
      const Pointer column = right().data();
      const auto step = [&](Value* k, Sums sums, Value* mask) {
        const Index offset = whole.with(k) * ir::byte_size(shape_.dtype);
        return scale_rows(rows, offset, load(column + offset, mask), sums, mask);
      };
      Values sums = b_.loop(whole.with(0), whole, terms, zeros(),
                            [&](Value* k, Sums partial) { return step(k, partial, nullptr); });
      sums = b_.branch(whole < depth(), sums,
                       [&] { return step(whole, sums, b_.first_lanes(depth() - whole, terms)); });
      for (Value*& sum : sums) {
        sum = b_.reduce(ir::Combine::Add, sum_, sum);
      }
      store_rows(sums, output_rows(addend(), first, first.with(0)),
                 output_rows(output(), first, first.with(0)), 0, nullptr);
    });
  }

  void columnwise() {
    repeat(field(offsetof(ProductArguments, rows)), shape_.height, [&](Index first) {
      const Addresses rows = left_rows(first);
      const Addresses from = output_rows(addend(), first, first.with(0));
      const Addresses to = output_rows(output(), first, first.with(0));
      const auto vector = [&](Index index, Value* mask) {
        const Index column = index * vector_bytes_;
        const Pointer b = right().data() + column;
        const Values sums =
            for_segments(first.with(0), depth(), [&](const Segment& segment, Sums partial) {
              return scale_rows(rows, segment.a + column, load(b + segment.b, mask), partial, mask);
            });
        for (Values totals = add_rows(sums, from, index * addend().across(), mask);
             const auto [row, total] : llvm::zip(to, totals)) {
          b_.store(sum_, total, row + column, mask);
        }
      };
      const Index vectors = field(offsetof(ProductArguments, panels));
      repeat(vectors, 1, [&](Index index) { vector(index, nullptr); });
      b_.branch(last_lanes() >= 1, [&] { vector(vectors, b_.first_lanes(last_lanes(), lanes_)); });
    });
  }

 private:
  struct Segment {
    Index a;
    Index b;
    Index depth;
  };

  Index field(size_t offset) const { return (arguments_ + offset).index(); }
  Index depth() const { return field(offsetof(ProductArguments, depth)); }
  Index sum_length() const { return field(offsetof(ProductArguments, sum_length)); }
  Index last_lanes() const { return field(offsetof(ProductArguments, last_lanes)); }
  MatrixArgument left() const { return {arguments_ + offsetof(ProductArguments, a)}; }
  MatrixArgument right() const { return {arguments_ + offsetof(ProductArguments, b)}; }
  MatrixArgument output() const { return {arguments_ + offsetof(ProductArguments, c)}; }
  MatrixArgument addend() const { return {arguments_ + offsetof(ProductArguments, addend)}; }

  bool has_tables() const { return shape_.use == Tiles::Use::Tables; }
  /// A vector of terms, or of their pairs.
  Value* load(Pointer address, Value* mask = nullptr) const {
    Value* terms = b_.load(shape_.dtype, address, lanes_ * depth_step_, mask);
    return depth_step_ == 1 ? terms : b_.CreateBitCast(terms, b_.type(ir::DType::I32, lanes_));
  }
  Value* add_product(Value* x, Value* y, Value* sum) const {
    return depth_step_ == 1 ? b_.multiply_add(x, y, sum) : b_.multiply_add_pairs(x, y, sum);
  }
  Values zeros() const {
    return Values(shape_.height * shape_.vectors, b_.constant(sum_, {}, lanes_));
  }

  /// `entry` is the member of `Tables::Row` that numbers the rows of this matrix.
  Addresses rows_of(Pointer start, Index stride, Index first, size_t entry) const {
    const bool clamps = shape_.height != Tiles::kHeight;
    Addresses rows;
    for (int i = 0; i < shape_.height; ++i) {
      if (i > 0 && !clamps && !has_tables()) {
        rows.push_back(rows.back() + stride);
        continue;
      }
      Index row = first + i;
      if (i > 0 && clamps) {
        row = row.at_most(field(offsetof(ProductArguments, rows)) - 1);
      }
      if (has_tables()) {
        const Pointer table = (arguments_ + offsetof(ProductArguments, row_table)).address();
        row = (table + (row * sizeof(Tables::Row)) + entry).index();
      }
      rows.push_back(start + (row * stride));
    }
    return rows;
  }
  Addresses left_rows(Index first) const {
    Addresses rows = rows_of(left().data(), left().row(), first, offsetof(Tables::Row, a));
    // LLVM would otherwise derive each row from the one before, at every step in depth.
    for (Pointer& row : rows) {
      row.value = b_.CreateFreeze(row);
    }
    return rows;
  }
  Addresses output_rows(const MatrixArgument& matrix, Index first, Index offset) const {
    return rows_of(matrix.data() + offset, matrix.row(), first, offsetof(Tables::Row, c));
  }

  /// Sums from zero over a range of the segments, or without tables of the depth.
  Values for_segments(Index begin, Index end,
                      llvm::function_ref<Values(const Segment&, Sums)> body) const {
    if (!has_tables()) {
      return body({begin * left().across(), begin * right().row(), end - begin}, zeros());
    }
    const Pointer table = (arguments_ + offsetof(ProductArguments, segment_table)).address();
    return b_.loop(begin, end, 1, zeros(), [&](Value* i, Sums partial) {
      const Pointer entry = table + (end.with(i) * sizeof(Tables::Segment));
      return body({(entry + offsetof(Tables::Segment, a)).index(),
                   (entry + offsetof(Tables::Segment, b)).index(),
                   (entry + offsetof(Tables::Segment, depth)).index()},
                  partial);
    });
  }

  /// `sums[i] + rows[i][offset] * factor`, on vectors.
  Values scale_rows(const Addresses& rows, Index offset, Value* factor, Sums sums, Value* mask) {
    Values next;
    for (const auto [row, sum] : llvm::zip(rows, sums)) {
      next.push_back(add_product(load(row + offset, mask), factor, sum));
    }
    return next;
  }

  /// A tile's width from the start of each row.
  void prefetch(const Addresses& rows) {
    for (const Pointer row : rows) {
      for (int offset = 0; offset < shape_.vectors * vector_bytes_; offset += 64) {
        b_.prefetch(row + offset);
      }
    }
  }

  /// One step in depth. A `lone` term has no partner in its word.
  Values multiply_add(const Addresses& rows, auto a_offset, Pointer b, Sums sums,
                      bool lone = false) {
    Values b_row;
    for (int v = 0; v < shape_.vectors; ++v) {
      Value* vector = load(b + (v * vector_bytes_));
      b_row.push_back(lone ? b_.CreateAnd(vector, 0xffff) : vector);
    }
    Values next;
    for (const Pointer row : rows) {
      Value* factor = b_.load(shape_.dtype, row + a_offset, lone ? 1 : depth_step_);
      if (depth_step_ == 2) {
        factor = lone ? b_.CreateZExt(factor, b_.getInt32Ty())
                      : b_.CreateBitCast(factor, b_.getInt32Ty());
      }
      factor = b_.broadcast(factor, lanes_);
      for (Value* vector : b_row) {
        next.push_back(add_product(factor, vector, sums[next.size()]));
      }
    }
    return next;
  }

  /// The sums of one tile, row by row, over `sum_length` from `start` on.
  Values accumulate(Index first, Index panel, Index start) {
    const Addresses rows = left_rows(first);
    const Pointer b = right().data() + (panel * right().across());
    const Index end = (start + sum_length()).at_most(depth());
    return for_segments(start, end, [&](const Segment& segment, Sums before) {
      Values sums(before);
      const Index a_step = left().across();
      const Index b_step = right().row();
      const auto step = [&](Value* k, Sums partial, bool lone = false) {
        return multiply_add(rows, segment.a + (a_step * k), b + (segment.b + (b_step * k)), partial,
                            lone);
      };
      const Index whole = segment.depth / depth_step_ * depth_step_;
      Index done = first.with(0);
      if (is_full() && !has_tables()) {
        done = accumulate_fetching(whole, sums, step);
      }
      if (is_full()) {
        done = accumulate_unrolled(rows, b, segment, done, sums);
      }
      sums = b_.loop(done, whole, depth_step_, sums, step);
      return depth_step_ == 1
                 ? sums
                 : b_.branch(whole < segment.depth, sums, [&] { return step(whole, sums, true); });
    });
  }

  bool is_full() const {
    return shape_.height == Tiles::kHeight && shape_.vectors == Tiles::vectors_of(b_.target());
  }

  /// All of the depth up to `end` if there is anything to fetch, and otherwise none. Returns how
  /// much it covered. See Note [Lookahead].
  Index accumulate_fetching(Index end, Values& sums,
                            llvm::function_ref<Values(Value*, Sums)> step) {
    const Pointer cursor = (arguments_ + offsetof(ProductArguments, ahead)).address();
    const Pointer range = (cursor + offsetof(Lookahead::Cursor, current)).address();
    Value* fetches = b_.CreateIsNotNull((range + offsetof(Lookahead::Range, end)).address());
    sums = b_.branch(fetches, sums, [&] {
      const Index stride = (cursor + offsetof(Lookahead::Cursor, step)).index();
      Values carried = sums;
      carried.push_back((range + offsetof(Lookahead::Range, next)).address());
      carried = b_.loop(end.with(0), end, depth_step_, carried, [&](Value* k, Sums before) {
        b_.prefetch(before.back(), false);
        Values after = step(k, before.drop_back());
        after.push_back(Pointer{&b_, before.back()} + stride);
        return after;
      });
      Value* next = carried.pop_back_val();
      b_.CreateStore(next, range + offsetof(Lookahead::Range, next));
      Value* is_spent = b_.CreateICmpUGE(next, (range + offsetof(Lookahead::Range, end)).address());
      b_.CreateStore(b_.CreateSelect(is_spent, range + sizeof(Lookahead::Range), range),
                     cursor + offsetof(Lookahead::Cursor, current));
      return carried;
    });
    return end.with(b_.CreateSelect(fetches, end, end.with(0)));
  }

  /// Contiguous rows of `a` and a packed `b` need no arithmetic on addresses. That gained 8% on a
  /// core whose other hardware thread was busy. Returns how much of the depth it covered.
  Index accumulate_unrolled(const Addresses& rows, Pointer b, const Segment& segment, Index done,
                            Values& sums) {
    const int terms = 4 * depth_step_;
    // A panel comes from L2, and Skylake's prefetcher falls behind: a software prefetch gained 5%.
    constexpr int64_t kBytesAhead = 1024;
    const int64_t a_step = ir::byte_size(shape_.dtype);
    const int64_t b_step = shape_.vectors * vector_bytes_ / depth_step_;
    const Index zero = segment.depth.with(0);
    Value* fits = b_.CreateAnd(b_.CreateICmpEQ(left().across(), zero.with(a_step)),
                               b_.CreateICmpEQ(right().row(), zero.with(b_step)));
    const Index end = zero.with(b_.CreateSelect(b_.CreateAnd(fits, b_.CreateIsNull(done)),
                                                segment.depth / terms * terms, zero));
    sums = b_.loop(zero, end, terms, sums, [&](Value* k, Sums before) {
      Values partial(before);
      for (int i = 0; i < terms; i += depth_step_) {
        const Index at = zero.with(k) + i;
        const Pointer b_row = b + (segment.b + (at * b_step));
        prefetch({b_row + kBytesAhead});
        partial = multiply_add(rows, segment.a + (at * a_step), b_row, partial);
      }
      return partial;
    });
    return end + done;
  }

  Values add_rows(Sums sums, const Addresses& rows, auto offset, Value* mask) {
    Values totals;
    for (const auto [row, sum] : llvm::zip(rows, sums)) {
      Value* old = b_.load(sum_, row + offset, jit::VectorBuilder::lanes_of(sum), mask);
      totals.push_back(b_.CreateFAdd(sum, old));
    }
    return totals;
  }

  /// All loads come first: a repeated row that accumulates must not see its own store.
  void store_rows(Sums sums, const Addresses& from, const Addresses& to, int offset, Value* mask) {
    for (Values totals = add_rows(sums, from, offset, mask);
         const auto [row, total] : llvm::zip(to, totals)) {
      b_.store(sum_, total, row + offset, mask);
    }
  }

  void store_tile(Sums sums, const MatrixArgument& so_far, Index first, Index panel) {
    const Addresses from = output_rows(so_far, first, panel * so_far.across());
    const Addresses to = output_rows(output(), first, panel * output().across());
    const auto store_column = [&](int v, Value* mask) {
      Values column;
      for (int i = 0; i < shape_.height; ++i) {
        column.push_back(sums[(i * shape_.vectors) + v]);
      }
      store_rows(column, from, to, v * vector_bytes_, mask);
    };
    const Index count = last_lanes();
    const int last = shape_.vectors - 1;
    for (int v = 0; v < last; ++v) {
      store_column(v, nullptr);
    }
    b_.branch(count >= lanes_, [&] { store_column(last, nullptr); });
    b_.branch(count < lanes_, [&] { store_column(last, b_.first_lanes(count, lanes_)); });
  }

  jit::VectorBuilder& b_;
  TileShape shape_;
  int depth_step_;
  ir::DType sum_;
  int lanes_;
  int vector_bytes_;
  Pointer arguments_;
};

}  // namespace

void emit_tiles(jit::VectorBuilder& b, const TileShape& shape) {
  ProductEmitter(b, shape).tiles();
  b.CreateRetVoid();
}

void emit_dots(jit::VectorBuilder& b, ir::DType dtype) {
  ProductEmitter(b, {dtype, Tiles::kShortHeight, 1, Tiles::Use::Matrices}).dots();
  b.CreateRetVoid();
}

void emit_columnwise(jit::VectorBuilder& b, ir::DType dtype) {
  ProductEmitter(b, {dtype, kColumnwiseHeight, 1, Tiles::Use::Tables}).columnwise();
  b.CreateRetVoid();
}

}  // namespace stoker::cpu::products
