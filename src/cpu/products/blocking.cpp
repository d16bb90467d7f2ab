#include "cpu/products/blocking.h"

#include <algorithm>

#include "runtime/parallel.h"

namespace stoker::cpu::products {
namespace {

// Costs in cycles, as measured on a Zen core with AVX2.
constexpr double kMultiplyAdd = 0.5;
constexpr double kCopiedVector = 2;
constexpr double kTransposedVector = 4;
constexpr double kLoneElement = 1.5;
constexpr double kTileEnds = 30;
constexpr double kDotEnds = 6;

/// Rows of `a` that one call multiplies by a block of `b`. Packed, they fit beside it in L2.
constexpr int64_t kBlockRows = 8 * Tiles::kHeight;
constexpr int64_t kBlockDepthBytes = 1024;
/// Packing a transposed `a` pays beyond this on Zen and on Skylake, where at 256 columns it made a
/// weight's gradient 1.1 to 1.5 times as fast.
constexpr int64_t kColumnsToPackA = 64;

double packing_cycles(const BlockingContext& context, const Strided& from, int64_t rows,
                      int64_t columns) {
  const int64_t size = context.tiles.widens() ? 2 : context.tiles.element();
  const int64_t lanes = context.tiles.lanes();
  double each = kLoneElement * static_cast<double>(lanes);
  if (from.column == size || columns == 1) {
    each = kCopiedVector;
  } else if (from.row == size && rows >= lanes) {
    each = kTransposedVector;
  }
  return each * static_cast<double>(rows * divide_up(columns, lanes));
}

Blocking by_tiles(const BlockingContext& context, const Matrices& m, bool b_is_packed) {
  const Tiles& tiles = context.tiles;
  const int64_t size = tiles.element();
  const auto [rows, columns, depth] = m.extent;
  const auto contiguous = [&](const Strided& x) { return x.column == size || columns == 1; };

  Blocking plan;
  plan.staged = !contiguous(m.c) || (m.addend.data != nullptr && !contiguous(m.addend));
  // Rows of `b` that lie far apart fall into few cache sets, which matters once they are reused.
  const bool b_is_spread = m.b.row > 256 && depth * m.b.row > context.target.l1_bytes;
  const bool b_is_reused = rows > 4 * Tiles::kHeight;
  plan.pack_b = tiles.widens() || !contiguous(m.b) || (b_is_spread && b_is_reused);
  const bool a_is_spread = m.a.column > 256 && depth * m.a.column > context.target.l1_bytes;
  plan.pack_a = tiles.widens() || (a_is_spread && columns > kColumnsToPackA);

  int64_t most_depth = kBlockDepthBytes / size;
  if (b_is_spread && !plan.pack_b && !b_is_packed) {
    // Few rows at a time, so that the prefetcher can follow each.
    most_depth = 32;
  } else if (m.a.column > 64 && !plan.pack_a) {
    // Each step in depth takes a cache line of `a`.
    most_depth /= 2;
  }
  plan.block.depth = even_part(std::max<int64_t>(depth, 1), most_depth, 1);
  const int64_t fit =
      context.target.l2_bytes / 2 / (std::max<int64_t>(plan.block.depth, 64) * size);
  plan.block.columns = even_part(columns, fit, tiles.width());
  // A transposed `a` is fetched in runs as long as a block is high, and short runs are slow.
  plan.block.rows = std::max(kBlockRows, plan.pack_a ? Tiles::kHeight * tiles.lanes() : 0);

  // Fewer than eight sums cannot hide the latency of a multiply-add.
  const int64_t vectors = divide_up(columns, tiles.lanes());
  const int64_t tile_rows = round_up(std::max<int64_t>(rows, Tiles::kShortHeight), 2);
  plan.cycles =
      static_cast<double>(tile_rows * depth) * kMultiplyAdd *
          (static_cast<double>(vectors) + (vectors == 1 ? 0.5 : 0)) +
      static_cast<double>(divide_up(rows, Tiles::kHeight) * divide_up(columns, tiles.width())) *
          kTileEnds;
  if ((plan.pack_b || columns < tiles.lanes()) && !b_is_packed) {
    plan.cycles += packing_cycles(context, m.b, depth, columns);
  }
  if (plan.pack_a) {
    plan.cycles += packing_cycles(context, m.a, rows, depth);
  }
  if (plan.staged) {
    plan.cycles += kLoneElement * static_cast<double>(rows * columns);
  }
  return plan;
}

Blocking by_dots(const BlockingContext& context, const Matrices& m) {
  const Tiles& tiles = context.tiles;
  const auto [rows, columns, depth] = m.extent;
  Blocking plan{.dots = true,
                .pack_a = tiles.widens() || m.a.column != tiles.element(),
                .pack_b = tiles.widens() || m.b.row != tiles.element()};
  plan.block = {.rows = kBlockRows,
                .columns = std::min(columns, tiles.lanes()),
                .depth = even_part(std::max<int64_t>(depth, 1), 1024, tiles.lanes())};
  const auto vectors = static_cast<double>(divide_up(depth, tiles.lanes()));
  plan.cycles = static_cast<double>(round_up(rows, 4) * columns) * (vectors + kDotEnds);
  if (plan.pack_a) {
    plan.cycles += packing_cycles(context, m.a, rows, depth);
  }
  if (plan.pack_b) {
    plan.cycles += packing_cycles(context, m.b.transposed(), columns, depth);
  }
  return plan;
}

}  // namespace

int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  const int64_t parts = divide_up(count, std::max(most / unit, int64_t{1}) * unit);
  return round_up(divide_up(count, parts), unit);
}

Blocking choose_blocking(const BlockingContext& context, const Matrices& matrices,
                         bool b_is_packed) {
  Blocking best = by_tiles(context, matrices, b_is_packed);
  if (b_is_packed) {
    return best;
  }
  const auto consider = [&](Blocking other, bool transposed) {
    if (other.cycles < best.cycles) {
      best = other;
      best.transposed = transposed;
    }
  };
  consider(by_tiles(context, matrices.transposed(), false), true);
  if (matrices.extent.columns < context.tiles.lanes()) {
    consider(by_dots(context, matrices), false);
  }
  if (matrices.extent.rows < context.tiles.lanes()) {
    consider(by_dots(context, matrices.transposed()), true);
  }
  return best;
}

int useful_threads(double cycles) {
  // Waking the other threads and waiting for them takes about 3,000 cycles.
  constexpr double kLeastCyclesPerThread = 12'000;
  const double most = cycles / kLeastCyclesPerThread;
  return most < 2 ? 1 : static_cast<int>(std::min<double>(most, runtime::thread_count()));
}

void run_tasks(int64_t count, int workers, c10::function_ref<void(int64_t)> body) {
  if (workers > 1) {
    runtime::parallel_tasks(count, [&](int64_t task, int /*worker*/) { body(task); });
    return;
  }
  for (int64_t task = 0; task < count; ++task) {
    body(task);
  }
}

WorkSplit choose_work_split(const BlockingContext& context, const Blocking& blocking,
                            const Extent& extent, int64_t batch, int workers) {
  // Rows that share one packing of `b`, and whose sums stay in the cache between depth blocks.
  constexpr int64_t kMostRows = 1056;

  const int64_t width = blocking.dots ? 1 : context.tiles.width();
  const auto lanes = static_cast<double>(context.tiles.lanes());
  const auto cut = [&](const Extent& parts) {
    const Extent task{round_up(divide_up(extent.rows, parts.rows), Tiles::kHeight),
                      round_up(divide_up(extent.columns, parts.columns), width),
                      divide_up(extent.depth, parts.depth)};
    return WorkSplit{task,
                     {divide_up(extent.rows, task.rows), divide_up(extent.columns, task.columns),
                      extent.depth == 0 ? 1 : divide_up(extent.depth, task.depth)}};
  };
  // A task reads its own strips of `a` and `b`, and one thread adds up the slices of the depth.
  const auto time = [&](const WorkSplit& p) {
    const auto rows = static_cast<double>(std::min(p.task.rows, extent.rows));
    const auto columns = static_cast<double>(std::min(p.task.columns, extent.columns));
    const double each = static_cast<double>(p.task.depth) / lanes *
                        ((rows * columns * kMultiplyAdd) + ((rows + columns) * kTransposedVector));
    const int64_t merged = p.grid.depth > 1 ? p.grid.depth * extent.rows * extent.columns : 0;
    return (each * static_cast<double>(divide_up(batch * p.tasks(), workers))) +
           (kLoneElement * static_cast<double>(batch * merged));
  };

  const Extent least{divide_up(extent.rows, kMostRows),
                     divide_up(extent.columns, blocking.block.columns), 1};
  WorkSplit best = cut(least);
  if (workers == 1) {
    return best;
  }
  const auto consider = [&](const Extent& parts) {
    if (const WorkSplit other = cut(parts); time(other) < time(best)) {
      best = other;
    }
  };
  for (int64_t down = workers; down >= 1; --down) {
    if (workers % down == 0) {
      consider({round_up(least.rows, down), round_up(least.columns, workers / down), 1});
    }
  }
  if (const int64_t slices = workers / (batch * least.rows * least.columns);
      slices > 1 && extent.depth >= slices) {
    consider({least.rows, least.columns, slices});
  }
  return best;
}

}  // namespace stoker::cpu::products
