#pragma once

// Decides how one matrix product runs: which way round, in what blocks, what is packed, and how
// threads share it. Only sizes, strides, the target and the thread count affect that, so the order
// of additions is the same on every run.

#include <c10/util/FunctionRef.h>

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

/// One product of a batch. A null `addend.data` means none.
struct Matrices {
  Strided a;
  Strided b;
  Strided c;
  Strided addend;
  Extent extent;
  /// As in `Blocking`.
  bool a_is_wide = false;
  bool b_is_wide = false;

  /// The same product, as `c' = b' @ a'`.
  Matrices transposed() const {
    return {b.transposed(),
            a.transposed(),
            c.transposed(),
            addend.transposed(),
            {extent.columns, extent.rows, extent.depth},
            b_is_wide,
            a_is_wide};
  }
};

struct Blocking {
  /// The rest then describes the transposed product.
  bool transposed = false;
  /// Dot products, not register tiles.
  bool dots = false;
  bool pack_a = false;
  /// Without it, a last panel that ends inside a vector is packed all the same.
  bool pack_b = false;
  /// `c` or the addend has strides that a tile cannot take, so sums pass through a buffer.
  bool staged = false;
  /// Whether packing rounds the operand from f32.
  bool a_is_wide = false;
  bool b_is_wide = false;
  /// The cache block. Its part of `b` stays in the cache for all the rows of `a`.
  Extent block;
  /// As `Tiles::multiply` takes it.
  int64_t sum_length = kWholeSum;
  /// An estimate for one matrix on one thread.
  double cycles = 0;
};

/// The tasks of one matrix form a grid. Each slice of the depth has sums of its own.
struct WorkSplit {
  Extent task;
  Extent grid;

  int64_t tasks() const { return grid.rows * grid.columns * grid.depth; }
};

/// One of several nearly equal parts of some work.
struct Share {
  int64_t index;
  int64_t count;

  int64_t begin(int64_t total) const { return total * index / count; }
  int64_t end(int64_t total) const { return total * (index + 1) / count; }
};

/// What the choices depend on, beside the matrices.
struct BlockingContext {
  Tiles tiles;
  jit::Target target;
};

/// Equal parts of `count`, each a multiple of `unit`, and as few as keep them within `most`.
int64_t even_part(int64_t count, int64_t most, int64_t unit);

/// The cheapest way. With `b_is_packed` it keeps `b` on the right, in panels.
Blocking choose_blocking(const BlockingContext& context, const Matrices& matrices,
                         bool b_is_packed);

/// To add up so many partial sums of a matrix, on one thread.
double merging_cycles(const Tiles& tiles, int64_t partials, const Extent& extent);

/// How many threads pay for work that takes one thread this long.
int useful_threads(double cycles);
/// On the calling thread if there is one worker.
void run_tasks(int64_t count, int workers, c10::function_ref<void(int64_t)> body);

/// `extent` is the transposed one if `blocking` says so.
WorkSplit choose_work_split(const BlockingContext& context, const Blocking& blocking,
                            const Extent& extent, int64_t batch, int workers, bool b_is_packed);

}  // namespace stoker::cpu::products
