// A task is a rectangle of `c`, and shares nothing with the others, so threads never wait for each
// other. For each block of the depth it packs its part of `b`, which then stays in L2, and
// multiplies its rows of `a` by that, one register tile's rows in L1 at a time.

#include "cpu/products/matmul.h"

#include <algorithm>

#include "cpu/products/blocking.h"
#include "cpu/products/merge.h"
#include "cpu/products/scratch.h"
#include "runtime/parallel.h"
#include "support/check.h"

namespace stoker::cpu {

using namespace products;

namespace {

constexpr int64_t kPackedElementsPerPart = 32'768;

/// Called for rows that are final.
using RowsDone = c10::function_ref<void(int64_t begin, int64_t end)>;

Matrices part_of(const Matrices& m, const Extent& first, const Extent& most) {
  return {m.a.at(first.rows, first.depth),
          m.b.at(first.depth, first.columns),
          m.c.at(first.rows, first.columns),
          m.addend.data != nullptr ? m.addend.at(first.rows, first.columns) : m.addend,
          {std::min(most.rows, m.extent.rows - first.rows),
           std::min(most.columns, m.extent.columns - first.columns),
           std::min(most.depth, m.extent.depth - first.depth)}};
}

/// Runs a product no wider than a block, whose `c` a kernel can store to.
class Task {
 public:
  /// `packed` holds all of `b`, unless it is null.
  Task(const Tiles& tiles, const Blocking& blocking, const Matrices& m, const Panels& packed,
       Lookahead::Cursor* ahead)
      : tiles_(tiles),
        blocking_(blocking),
        m_(m),
        packed_(packed),
        ahead_(ahead),
        depth_(std::min(blocking.block.depth, m.extent.depth)),
        line_(spread(depth_ * tiles.term())),
        a_scratch_(blocking.pack_a ? blocking.block.rows * line_ : 0),
        b_scratch_(b_bytes()) {}

  void run(RowsDone done) const {
    int64_t k = 0;
    do {
      Matrices slice = part_of(m_, {.depth = k}, {m_.extent.rows, m_.extent.columns, depth_});
      if (k > 0) {
        slice.addend = slice.c;
      }
      const Panels packed = packed_.data != nullptr ? packed_.at(k, 0) : packed_;
      k += depth_;
      const RowsDone last = k >= m_.extent.depth ? done : RowsDone();
      blocking_.dots ? dot(slice, last) : multiply(slice, packed, last);
    } while (k < m_.extent.depth);
  }

 private:
  /// The columns that are read in place. The rest are packed.
  int64_t columns_in_place() const {
    const int64_t columns = m_.extent.columns;
    if (blocking_.pack_b || packed_.data != nullptr) {
      return 0;
    }
    return tiles_.fills_vectors(columns) ? columns : columns / tiles_.width() * tiles_.width();
  }

  int64_t b_bytes() const {
    if (blocking_.dots) {
      return blocking_.pack_b ? m_.extent.columns * line_ : 0;
    }
    return packed_.data != nullptr
               ? 0
               : tiles_.packed_bytes(depth_, m_.extent.columns - columns_in_place());
  }

  /// A copy with contiguous rows.
  Strided copy(const Strided& from, bool is_wide, const Scratch& scratch, int64_t rows,
               int64_t columns) const {
    const Strided to{scratch.data(), line_, tiles_.term()};
    tiles_.pack_left(from, to, rows, columns, is_wide);
    return to;
  }

  void for_row_blocks(const Matrices& m, RowsDone done,
                      c10::function_ref<void(const Matrices&)> body) const {
    const int64_t step = blocking_.pack_a || done ? blocking_.block.rows : m.extent.rows;
    for (int64_t i = 0; i < m.extent.rows; i += step) {
      Matrices block = part_of(m, {.rows = i}, {step, m.extent.columns, m.extent.depth});
      if (blocking_.pack_a) {
        block.a =
            copy(block.a, blocking_.a_is_wide, a_scratch_, block.extent.rows, block.extent.depth);
      }
      body(block);
      if (done) {
        done(i, i + block.extent.rows);
      }
    }
  }

  void dot(const Matrices& m, RowsDone done) const {
    const Strided b = blocking_.pack_b ? copy(m.b.transposed(), blocking_.b_is_wide, b_scratch_,
                                              m.extent.columns, m.extent.depth)
                                             .transposed()
                                       : m.b;
    for_row_blocks(m, done,
                   [&](const Matrices& x) { tiles_.dot(x.a, b, x.c, x.addend, x.extent); });
  }

  void multiply(const Matrices& m, Panels packed, RowsDone done) const {
    const int64_t in_place = columns_in_place();
    const bool has_rest = in_place < m.extent.columns;
    if (has_rest && packed.data == nullptr) {
      packed = tiles_.packed(b_scratch_.data(), m.extent.depth);
      tiles_.pack(m.b.at(0, in_place), packed, m.extent.depth, m.extent.columns - in_place,
                  blocking_.b_is_wide);
    }
    for_row_blocks(m, done, [&](const Matrices& x) {
      if (in_place > 0) {
        tiles_.multiply(x.a, tiles_.in_place(x.b), x.c, x.addend,
                        {x.extent.rows, in_place, x.extent.depth}, blocking_.sum_length, ahead_);
      }
      if (has_rest) {
        const Matrices rest = part_of(x, {.columns = in_place}, x.extent);
        tiles_.multiply(rest.a, packed, rest.c, rest.addend, rest.extent, blocking_.sum_length,
                        ahead_);
      }
    });
  }

  const Tiles& tiles_;
  const Blocking& blocking_;
  const Matrices& m_;
  Panels packed_;
  Lookahead::Cursor* ahead_;
  int64_t depth_;
  /// From one packed row of `a` to the next.
  int64_t line_;
  Scratch a_scratch_;
  Scratch b_scratch_;
};

/// One run of a batch of products.
struct Run {
  const Tiles& tiles;
  const Blocking& blocking;
  WorkSplit split;
  int64_t batch;
  /// Already transposed, if `blocking` says so.
  c10::function_ref<Matrices(int64_t)> matrices;
  Panels packed;
  const MatMulOperands& operands;

  /// With the depth in slices, the sums go to `partials` and not to `c`.
  void run_task(int64_t task, const Partials& partials) const {
    // Neighbours share rows, so that a thread has the rows that a loop kernel would give it.
    const Extent& grid = split.grid;
    const int64_t index = task / split.tasks();
    const int64_t slice = task / (grid.columns * grid.rows) % grid.depth;
    const Extent first{task / grid.columns % grid.rows * split.task.rows,
                       task % grid.columns * split.task.columns, slice * split.task.depth};
    const Matrices m = part_of(matrices(index), first, split.task);
    Lookahead lookahead;
    Lookahead::Cursor* ahead = operands.ahead;
    if (const int64_t bytes = std::ssize(operands.upcoming); bytes > 0) {
      const Share share{task, batch * split.tasks()};
      lookahead.add(operands.upcoming.data() + share.begin(bytes),
                    share.end(bytes) - share.begin(bytes));
      ahead = lookahead.start(tiles.steps(m.extent));
    }
    const Panels b =
        packed.data != nullptr ? packed.at(first.depth, first.columns / tiles.width()) : packed;
    if (grid.depth > 1) {
      Strided sums = partials.first.at(first.rows, first.columns);
      sums.data += ((index * grid.depth) + slice) * partials.stride;
      Task(tiles, blocking, {m.a, m.b, sums, {}, m.extent}, b, ahead).run({});
      return;
    }
    if (!blocking.staged) {
      Task(tiles, blocking, m, b, ahead).run({});
      return;
    }
    const int64_t line = round_up(m.extent.columns * tiles.element(), 64);
    const Scratch scratch(m.extent.rows * line);
    const Strided sums{scratch.data(), line, tiles.element()};
    Task(tiles, blocking, {m.a, m.b, sums, {}, m.extent}, b, ahead)
        .run([&](int64_t begin, int64_t end) {
          const Matrices rows = part_of(m, {.rows = begin}, {end - begin, m.extent.columns});
          merge(tiles, {sums.at(begin, 0)}, rows.addend, rows.c, rows.extent);
        });
  }

  void run(int workers) const {
    const int64_t slices = split.grid.depth;
    Partials partials{.count = slices};
    if (slices > 1) {
      const Extent extent = matrices(0).extent;
      partials.first = {nullptr, extent.columns * tiles.element(), tiles.element()};
      partials.stride = round_up(extent.rows * partials.first.row, 64);
    }
    const Scratch scratch(batch * slices * partials.stride);
    partials.first.data = scratch.data();
    run_tasks(batch * split.tasks(), workers, [&](int64_t task) { run_task(task, partials); });
    for (int64_t index = 0; slices > 1 && index < batch; ++index) {
      const Matrices m = matrices(index);
      merge_in_parallel(tiles, partials, m.addend, m.c, m.extent);
      partials.first.data += slices * partials.stride;
    }
  }
};

/// The matrix at `index` of a batch.
Strided matrix_of(const ir::Type& type, const void* data, int64_t index) {
  const int64_t size = ir::byte_size(type.dtype);
  const int64_t rank = type.rank();
  int64_t offset = 0;
  for (int64_t axis = rank - 3; axis >= 0 && index > 0; --axis) {
    offset += index % type.sizes[axis] * type.strides[axis];
    index /= type.sizes[axis];
  }
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
  return {moved(bytes, offset * size), type.strides[rank - 2] * size,
          type.strides[rank - 1] * size};
}

}  // namespace

struct MatMul::Plan {
  MatMulTypes types;
  BlockingContext context;
  Extent extent;
  int64_t batch = 1;
  Blocking plain;
  Blocking prepacked;

  Plan(MatMulTypes all, const BlockingContext& kernels);

  Matrices matrices(const MatMulOperands& operands, int64_t index, const Extent& part) const {
    const bool adds = operands.addend != nullptr;
    return {matrix_of(types.a, operands.a, index), matrix_of(types.b, operands.b, index),
            matrix_of(types.c, operands.c, index),
            adds ? matrix_of(*types.addend, operands.addend, index) : Strided(), part};
  }

  Panels panels(const void* packed) const {
    return context.tiles.packed(static_cast<std::byte*>(const_cast<void*>(packed)), extent.depth);
  }

  /// Of `b`: it reads the longest runs that it can.
  Extent pack_part() const {
    const int64_t width = context.tiles.width();
    const int64_t lanes = context.tiles.lanes();
    const int64_t columns =
        types.b.strides.back() == 1
            ? even_part(extent.columns, kPackedElementsPerPart / (2 * lanes), width)
            : round_up(divide_up(kPackedElementsPerPart, std::max<int64_t>(extent.depth, 1)),
                       width);
    return {.columns = columns,
            .depth = round_up(divide_up(kPackedElementsPerPart, columns), 2 * lanes)};
  }

  /// Whether the kernel can take the operands as they are. Small parts come so often that planning
  /// their tasks took 7% of a step.
  bool is_one_block(const Blocking& blocking, const Extent& part, bool b_is_packed) const {
    return batch == 1 && !blocking.transposed && !blocking.dots && !blocking.staged &&
           !blocking.pack_a && part.depth <= blocking.block.depth &&
           part.columns <= blocking.block.columns &&
           (b_is_packed || (!blocking.pack_b && context.tiles.fills_vectors(part.columns)));
  }

  void run(const MatMulOperands& operands, const Extent& part, bool threaded) const {
    STOKER_ASSERT(operands.addend == nullptr || types.addend, "the plan has no addend");
    if (batch * part.rows * part.columns == 0) {
      return;
    }
    const Blocking& blocking = operands.packed_b != nullptr ? prepacked : plain;
    if (!threaded && is_one_block(blocking, part, operands.packed_b != nullptr)) {
      const Matrices m = matrices(operands, 0, part);
      const Tiles& tiles = context.tiles;
      tiles.multiply(m.a,
                     operands.packed_b != nullptr ? panels(operands.packed_b) : tiles.in_place(m.b),
                     m.c, m.addend, part, blocking.sum_length, operands.ahead);
      return;
    }
    const auto oriented = [&](int64_t index) {
      const Matrices m = matrices(operands, index, part);
      return blocking.transposed ? m.transposed() : m;
    };
    const int threads = threaded ? useful_threads(blocking.cycles * static_cast<double>(batch)) : 1;
    const Extent sizes = blocking.transposed ? Extent{part.columns, part.rows, part.depth} : part;
    const WorkSplit split =
        choose_work_split(context, blocking, sizes, batch, threads, operands.packed_b != nullptr);
    Run{context.tiles, blocking, split, batch, oriented, panels(operands.packed_b), operands}.run(
        threads);
  }
};

MatMul::Plan::Plan(MatMulTypes all, const BlockingContext& kernels)
    : types(std::move(all)), context(kernels) {
  const int64_t rank = types.c.rank();
  const ir::DType dtype = types.term();
  STOKER_ASSERT(rank >= 2 && types.a.rank() == rank && types.b.rank() == rank);
  STOKER_ASSERT(ir::is_float(dtype) &&
                (types.a.dtype == types.b.dtype || context.tiles.depth_step() > 1) &&
                types.c.dtype == (ir::is_half(dtype) ? ir::DType::F32 : dtype));
  STOKER_ASSERT(!types.addend ||
                (types.addend->sizes == types.c.sizes && types.addend->dtype == types.c.dtype));
  extent = {types.c.sizes[rank - 2], types.c.sizes[rank - 1], types.a.sizes[rank - 1]};
  for (int64_t axis = 0; axis < rank - 2; ++axis) {
    batch *= types.c.sizes[axis];
  }
  if (types.c.numel() > 0) {
    // Only whether there is an addend matters here, not where.
    Matrices strides = matrices({.addend = types.addend ? this : nullptr}, 0, extent);
    strides.a_is_wide = types.a.dtype != dtype;
    strides.b_is_wide = types.b.dtype != dtype;
    plain = choose_blocking(context, strides, false);
    prepacked = choose_blocking(context, strides, true);
    // Rounding the result to a half float would drown what short sums gain.
    if (types.has_short_sums && !ir::is_half(dtype)) {
      plain.sum_length = prepacked.sum_length = kShortSum;
    }
  }
}

MatMul::MatMul(const MatMulTypes& types, jit::KernelBatch& kernels)
    : MatMul(std::make_shared<const Plan>(
          types, BlockingContext{Tiles(types.term(), kernels), kernels.target()})) {}

MatMul MatMul::with_types(MatMulTypes types) const {
  STOKER_ASSERT(types.term() == plan_->types.term());
  return MatMul(std::make_shared<const Plan>(std::move(types), plan_->context));
}

void MatMul::run(const MatMulOperands& operands) const {
  plan_->run(operands, plan_->extent, true);
}

void MatMul::run_part(const MatMulOperands& operands, int64_t rows, int64_t depth) const {
  plan_->run(operands, {rows, plan_->extent.columns, depth}, false);
}

int64_t MatMul::packed_bytes() const {
  const Plan& plan = *plan_;
  const bool gains = plan.batch == 1 && plan.prepacked.cycles < plan.plain.cycles;
  return gains ? plan.context.tiles.packed_bytes(plan.extent.depth, plan.extent.columns) : 0;
}

int64_t MatMul::steps(const ir::Dims& extents) const {
  return plan_->context.tiles.steps({extents[0], extents[1], extents[2]});
}

void MatMul::pack(const void* b, void* packed) const {
  runtime::parallel_tasks(pack_parts(), [&](int64_t part, int) { pack_part(b, packed, part); });
}

int64_t MatMul::pack_parts() const {
  const Extent part = plan_->pack_part();
  return divide_up(plan_->extent.depth, part.depth) *
         divide_up(plan_->extent.columns, part.columns);
}

void MatMul::pack_part(const void* b, void* packed, int64_t part) const {
  const Plan& plan = *plan_;
  const Tiles& tiles = plan.context.tiles;
  const Extent most = plan.pack_part();
  const int64_t across = divide_up(plan.extent.columns, most.columns);
  const int64_t row = part / across * most.depth;
  const int64_t column = part % across * most.columns;
  tiles.pack(matrix_of(plan.types.b, b, 0).at(row, column),
             plan.panels(packed).at(row, column / tiles.width()),
             std::min(most.depth, plan.extent.depth - row),
             std::min(most.columns, plan.extent.columns - column), plan.prepacked.b_is_wide);
}

}  // namespace stoker::cpu
