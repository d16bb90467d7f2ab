#include "cpu/products/blocking.h"

#include <algorithm>
#include <vector>

#include "runtime/parallel.h"

namespace stoker::cpu::products {
namespace {

// Costs in cycles, as measured on a Zen core with AVX2.
constexpr double kMultiplyAdd = 0.5;
constexpr double kCopiedVector = 2;
constexpr double kTransposedVector = 4;
/// From beyond L2, as a weight comes.
constexpr double kPackedVector = 10;
/// Of partial sums, which another core wrote.
constexpr double kMergedVector = 12;
constexpr double kLoneElement = 1.5;
constexpr double kTileEnds = 30;
constexpr double kDotEnds = 6;
/// Waking the other threads and waiting for them.
constexpr double kBarrierCycles = 3000;

/// Rows of `a` that one call multiplies by a block of `b`. Packed, they fit beside it in L2.
constexpr int64_t kBlockRows = 8 * Tiles::kHeight;
/// Twice as much with pairs, whose tiles would spend 3% more on loading and storing their sums.
constexpr int64_t kBlockDepthBytes = 1024;
/// Packing a transposed `a` pays beyond this on Zen and on Skylake, where at 256 columns it made a
/// weight's gradient 1.1 to 1.5 times as fast.
constexpr int64_t kColumnsToPackA = 64;

double packing_cycles(const BlockingContext& context, const Strided& from, bool is_wide,
                      int64_t rows, int64_t columns) {
  const int64_t size = is_wide ? context.tiles.element() : context.tiles.source_element();
  const int64_t lanes = context.tiles.lanes();
  double each = kLoneElement * static_cast<double>(lanes);
  if (from.column == size || columns == 1) {
    each = kCopiedVector;
  } else if (from.row == size && rows >= lanes) {
    each = kTransposedVector;
  }
  return each * static_cast<double>(rows * divide_up(columns, lanes)) /
         static_cast<double>(context.tiles.depth_step());
}

Blocking by_tiles(const BlockingContext& context, const Matrices& m, bool b_is_packed) {
  const Tiles& tiles = context.tiles;
  const int64_t size = tiles.element();
  const auto [rows, columns, depth] = m.extent;
  const auto contiguous = [&](const Strided& x) { return x.column == size || columns == 1; };

  Blocking plan{.a_is_wide = m.a_is_wide, .b_is_wide = m.b_is_wide};
  plan.staged = !contiguous(m.c) || (m.addend.data != nullptr && !contiguous(m.addend));
  // Rows of `b` that lie far apart fall into few cache sets, which matters once they are reused.
  const bool b_is_spread = m.b.row > 256 && depth * m.b.row > context.target.l1_bytes;
  const bool b_is_reused = rows > 4 * Tiles::kHeight;
  plan.pack_b = tiles.source_element() != size || !contiguous(m.b) || (b_is_spread && b_is_reused);
  const bool a_is_spread = m.a.column > 256 && depth * m.a.column > context.target.l1_bytes;
  plan.pack_a = tiles.widens() || (tiles.depth_step() > 1 && m.a.column != tiles.term()) ||
                (a_is_spread && columns > kColumnsToPackA);

  int64_t most_depth = kBlockDepthBytes * tiles.depth_step() / tiles.term();
  if (b_is_spread && !plan.pack_b && !b_is_packed) {
    // Few rows at a time, so that the prefetcher can follow each.
    most_depth = 32;
  } else if (m.a.column > 64 && !plan.pack_a) {
    // Each step in depth takes a cache line of `a`.
    most_depth /= 2;
  }
  plan.block.depth = even_part(std::max<int64_t>(depth, 1), most_depth, tiles.depth_step());
  const int64_t fit =
      context.target.l2_bytes / 2 / (std::max<int64_t>(plan.block.depth, 64) * tiles.term());
  plan.block.columns = even_part(columns, fit, tiles.width());
  // A transposed `a` is fetched in runs as long as a block is high, and short runs are slow.
  plan.block.rows = std::max(kBlockRows, plan.pack_a ? Tiles::kHeight * tiles.lanes() : 0);

  // Fewer than eight sums cannot hide the latency of a multiply-add.
  const int64_t vectors = divide_up(columns, tiles.lanes());
  const int64_t tile_rows = round_up(std::max<int64_t>(rows, Tiles::kShortHeight), 2);
  plan.cycles =
      static_cast<double>(tile_rows * divide_up(depth, tiles.depth_step())) * kMultiplyAdd *
          (static_cast<double>(vectors) + (vectors == 1 ? 0.5 : 0)) +
      static_cast<double>(divide_up(rows, Tiles::kHeight) * divide_up(columns, tiles.width())) *
          kTileEnds;
  if ((plan.pack_b || columns < tiles.lanes()) && !b_is_packed) {
    plan.cycles += packing_cycles(context, m.b, m.b_is_wide, depth, columns);
  }
  if (plan.pack_a) {
    plan.cycles += packing_cycles(context, m.a, m.a_is_wide, rows, depth);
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
                .pack_a = tiles.widens() || m.a.column != tiles.term(),
                .pack_b = tiles.widens() || m.b.row != tiles.term(),
                .a_is_wide = m.a_is_wide,
                .b_is_wide = m.b_is_wide};
  plan.block = {.rows = kBlockRows,
                .columns = std::min(columns, tiles.lanes()),
                .depth = even_part(std::max<int64_t>(depth, 1), 1024, tiles.lanes())};
  const auto vectors = static_cast<double>(divide_up(depth, tiles.lanes() * tiles.depth_step()));
  plan.cycles = static_cast<double>(round_up(rows, 4) * columns) * (vectors + kDotEnds);
  if (plan.pack_a) {
    plan.cycles += packing_cycles(context, m.a, m.a_is_wide, rows, depth);
  }
  if (plan.pack_b) {
    plan.cycles += packing_cycles(context, m.b.transposed(), m.b_is_wide, columns, depth);
  }
  return plan;
}

/// Looks for the grid of tasks that so many threads finish soonest.
struct SplitSearch {
  Extent extent;
  int64_t batch;
  int64_t workers;
  int64_t most_columns;
  int64_t column_unit;
  /// Whether a task may end in half a panel.
  bool splits_panels;
  int64_t lanes;
  int64_t depth_step;
  bool packs_a;

  bool operator==(const SplitSearch&) const = default;

  Extent least_parts() const {
    // Rows that share one packing of `b`, and whose sums stay in the cache between depth blocks.
    constexpr int64_t kMostRows = 1056;
    return {divide_up(extent.rows, kMostRows), divide_up(extent.columns, most_columns), 1};
  }

  WorkSplit cut(const Extent& parts, int64_t unit) const {
    const Extent task{round_up(divide_up(extent.rows, parts.rows), Tiles::kHeight),
                      round_up(divide_up(extent.columns, parts.columns), unit),
                      round_up(divide_up(extent.depth, parts.depth), depth_step)};
    return {task,
            {divide_up(extent.rows, task.rows), divide_up(extent.columns, task.columns),
             extent.depth == 0 ? 1 : divide_up(extent.depth, task.depth)}};
  }

  /// Of adding up so many slices of the depth.
  double merging(int64_t slices) const {
    const double alone = kMergedVector * static_cast<double>(batch * slices * extent.rows *
                                                             divide_up(extent.columns, lanes));
    return slices > 1 ? std::min(alone, kBarrierCycles + (alone / static_cast<double>(workers)))
                      : 0;
  }

  /// A task reads its own strips of `a` and `b`. Half a panel takes two thirds of a whole one's
  /// time.
  double cycles(const WorkSplit& split) const {
    const auto rows = static_cast<double>(std::min(split.task.rows, extent.rows));
    const int64_t waste = split.task.columns % column_unit / 3;
    const auto columns = static_cast<double>(std::min(split.task.columns, extent.columns) + waste);
    const double each = (rows * columns * kMultiplyAdd) + (columns * kPackedVector) +
                        (rows * (packs_a ? kPackedVector : kCopiedVector));
    const int64_t steps = split.task.depth / depth_step * divide_up(batch * split.tasks(), workers);
    return (each * static_cast<double>(steps) / static_cast<double>(lanes)) +
           merging(split.grid.depth);
  }

  WorkSplit best() const {
    const Extent least = least_parts();
    WorkSplit found = cut(least, column_unit);
    double least_cycles = cycles(found);
    const auto consider = [&](const WorkSplit& other) {
      if (const double its_cycles = cycles(other); its_cycles < least_cycles) {
        found = other;
        least_cycles = its_cycles;
      }
    };
    for (int64_t slices = 1; slices <= workers && merging(slices) < least_cycles; ++slices) {
      // One task for each thread, or two, which may fit the panels better.
      for (const int64_t rectangles : {workers / slices, 2 * workers / slices}) {
        for (int64_t across = 1; across <= rectangles; ++across) {
          const Extent parts{round_up(least.rows, rectangles / across),
                             round_up(least.columns, across), slices};
          consider(cut(parts, column_unit));
          if (splits_panels) {
            consider(cut(parts, column_unit / 2));
          }
        }
      }
    }
    return found;
  }
};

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

double merging_cycles(const Tiles& tiles, int64_t partials, const Extent& extent) {
  return kMergedVector *
         static_cast<double>(partials * extent.rows * divide_up(extent.columns, tiles.lanes()));
}

int useful_threads(double cycles) {
  // Once the barrier is paid for, a further thread costs little.
  return cycles < 8 * kBarrierCycles
             ? 1
             : static_cast<int>(std::min<double>(cycles / kBarrierCycles, runtime::thread_count()));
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
                            const Extent& extent, int64_t batch, int workers, bool b_is_packed) {
  const Tiles& tiles = context.tiles;
  const SplitSearch search{
      .extent = extent,
      .batch = batch,
      .workers = workers,
      .most_columns = blocking.block.columns,
      .column_unit = blocking.dots ? 1 : tiles.width(),
      .splits_panels = !blocking.dots && !b_is_packed && tiles.width() > 2 * tiles.lanes(),
      .lanes = tiles.lanes(),
      .depth_step = tiles.depth_step(),
      .packs_a = blocking.pack_a};
  if (workers == 1) {
    return search.cut(search.least_parts(), search.column_unit);
  }
  // For many threads a search takes microseconds, and the layers of a model repeat a few shapes.
  constexpr size_t kMostKnown = 32;
  thread_local std::vector<std::pair<SplitSearch, WorkSplit>> known;
  if (const auto found = std::ranges::find(known, search, [](const auto& x) { return x.first; });
      found != known.end()) {
    return found->second;
  }
  if (known.size() == kMostKnown) {
    known.erase(known.begin());
  }
  return known.emplace_back(search, search.best()).second;
}

}  // namespace stoker::cpu::products
