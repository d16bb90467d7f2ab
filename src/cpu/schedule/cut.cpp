#include "cpu/schedule/cut.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "cpu/kernels/loop_kernel.h"
#include "loops/sizes.h"
#include "support/rounding.h"

namespace stoker::cpu {
namespace {

using Mode = loops::Access::Mode;

/// With fewer rows than this for each thread, a product stalls on a `b` that is not in the cache.
constexpr int64_t kRowsToHideB = 48;
constexpr int64_t kLongRow = 4096;
/// A packed copy of a larger `b` would come from main memory for every tile. A product that runs
/// alone packs a block at a time.
constexpr int64_t kMostPackedBytes = int64_t{4} << 20;

ir::Size period_of(const loops::Access& access, const loops::Step& step, int axis) {
  const loops::IndexMap& map = access.map;
  const ir::Size stride = map.strides[axis];
  if (access.buffer == loops::kNoBuffer || stride == 0) {
    return 0;
  }
  const ir::Size period = stride * step.extents[axis];
  const ir::Size row_span = map.span(step.extents) - (period - stride);
  const bool is_even =
      ir::always_at_most(loops::divide(map.offset, period).remainder + row_span, stride);
  return is_even ? period * ir::byte_size(access.dtype) : ir::Size(0);
}

Cut cut_along(const loops::Step& step, int axis) {
  Cut cut{.axis = axis};
  for (const loops::Access& access : step.accesses) {
    cut.periods.push_back(period_of(access, step, axis));
  }
  return cut;
}

Cuts cuts_of_product(const loops::Step& step, const Conditions& conditions) {
  if (step.rank() > 3) {
    return step.extents[0] != 1 ? Cuts{cut_along(step, 0)} : Cuts{};
  }
  const int64_t small = conditions.target.l2_bytes / 4;
  const int64_t rows = step.extents[0].at(conditions.values);
  const int64_t depth = step.extents[2].at(conditions.values);
  Cuts cuts;
  // A large `b` must be packed ahead and fetched for each tile. That pays beside the steps that
  // make the rows of `a`, and a transposed `a`, as a weight's gradient has, has no such steps.
  const bool has_rows = step.accesses[loops::Product::A].map.strides[2] == 1;
  const int64_t b_bytes = bytes_of(step.accesses[loops::Product::B], step, conditions.values);
  const bool hides_b =
      has_rows && rows >= kRowsToHideB * conditions.threads && b_bytes <= kMostPackedBytes;
  if (rows > 1 && (b_bytes <= small || hides_b)) {
    cuts.push_back(cut_along(step, 0));
  }
  if (step.accesses.size() <= loops::Product::Addend && depth >= kRowsToHideB &&
      bytes_of(step.accesses[loops::Product::C], step, conditions.values) <= small / 2) {
    cuts.push_back(cut_along(step, 2));
    cuts.back().only_when_fused = true;
  }
  return cuts;
}

/// The penalty of a cut of a loop, and then the percentage of their time that threads would idle.
using Drawbacks = std::pair<int, int64_t>;

/// Nothing if the cut is not allowed.
std::optional<Drawbacks> drawbacks(const loops::Step& step, const Cut& cut,
                                   const loops::LoweredGraph& lowered,
                                   const Conditions& conditions) {
  const ir::SymbolValues values = conditions.values;
  const int64_t extent = step.extents[cut.axis].at(values);
  const int64_t pieces = cut.axis == step.rank() - 1 ? divide_up(extent, kLineElements) : extent;
  int count = is_balanced(pieces, conditions.threads) ? 0 : 1;
  const int64_t idle = count * (100 - (100 * pieces / round_up(pieces, conditions.threads)));
  for (size_t i = 0; i < step.accesses.size(); ++i) {
    const loops::Access& access = step.accesses[i];
    const bool collides = access.writes() && access.map.strides[cut.axis] == 0;
    if (access.mode != Mode::Reduce) {
      // A scatter can give each thread a copy of its target, if each copy gets enough use.
      const bool copies_pay = access.combine != ir::Combine::Assign &&
                              access.mode == Mode::Scatter &&
                              2 * conditions.threads * access.map.span(step.extents).at(values) <=
                                  step.points().at(values);
      if (collides && !copies_pay) {
        return std::nullopt;
      }
    } else if (collides) {
      // Each thread's copy must be small beside its share of the work.
      count += extent < int64_t{8} * conditions.threads ? 2 : 0;
    } else if (accumulates(access) && cut.periods[i] != lowered.buffers[access.buffer].bytes) {
      return std::nullopt;  // A tile could not clear its own part.
    }
  }
  return Drawbacks{count, idle};
}

}  // namespace

Cuts cuts_of(const loops::Step& step, const loops::LoweredGraph& lowered,
             const Conditions& conditions) {
  if (step.is_product()) {
    return cuts_of_product(step, conditions);
  }
  if (step.has_window()) {
    return {cut_along(step, 0)};
  }
  Cuts cuts;
  c10::SmallVector<Drawbacks, 2> ranks;
  for (int axis = 0; axis < step.rank(); ++axis) {
    Cut cut = cut_along(step, axis);
    const std::optional<Drawbacks> rank = drawbacks(step, cut, lowered, conditions);
    // Threads that share short rows fetch each other's cache lines, so that is a last resort.
    const bool shares_rows =
        axis == step.rank() - 1 && step.extents[axis].at(conditions.values) < kLongRow;
    if (rank && !(shares_rows && !ranks.empty() && ranks.front() <= *rank)) {
      const auto position = std::ranges::upper_bound(ranks, *rank) - ranks.begin();
      ranks.insert(ranks.begin() + position, *rank);
      cuts.insert(cuts.begin() + position, std::move(cut));
    }
  }
  return cuts;
}

bool is_partial(const loops::Access& access, int axis) {
  return access.mode >= Mode::Reduce && access.map.strides[axis] == 0;
}

int64_t cycles_of(const loops::Step& step, const Conditions& conditions) {
  const ir::Dims extents = step.extents.at(conditions.values);
  const int64_t points = c10::multiply_integers(extents) / (step.has_window() ? extents[0] : 1);
  const int64_t vectors = points / conditions.target.lanes(ir::DType::F32);
  if (step.loop() == nullptr) {
    return vectors;
  }
  constexpr int64_t kRowStart = 8;
  // Most operands come from beyond L1.
  constexpr int64_t kAccess = 4;
  const int64_t rows = step.rank() == 0 ? 1 : points / extents.back();
  const int64_t work = cost_of(*step.loop()) + (kAccess * std::ssize(step.accesses));
  return ((vectors + (rows / 2)) * work / 2) + (rows * kRowStart);
}

int64_t bytes_of(const loops::Access& access, const loops::Step& step, ir::SymbolValues values) {
  return access.map.span(step.extents).at(values) * ir::byte_size(access.dtype);
}

bool is_balanced(int64_t units, int64_t threads) {
  return units % threads == 0 || units >= 8 * threads;
}

}  // namespace stoker::cpu
