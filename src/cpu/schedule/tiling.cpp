#include "cpu/schedule/tiling.h"

#include <algorithm>
#include <numeric>

#include "cpu/kernels/loop_kernel.h"
#include "loops/transpose.h"
#include "support/rounding.h"

namespace stoker::cpu {
namespace {

/// Waking the other threads and waiting for them takes about 3,000 cycles, and data that another
/// core wrote costs as much again.
constexpr int64_t kLeastCyclesToShare = 32'000;
/// Once that is paid for, a further thread costs little.
constexpr int64_t kLeastCyclesPerThread = 2'000;
/// A tile needs this many cycles of work for each step to amortise the kernel calls.
constexpr int64_t kLeastCyclesPerCall = 1'500;
constexpr int64_t kCyclesPerLoneTile = 200'000;
/// A whole number of register tiles and of vectors.
constexpr int64_t kProductRows = 48;

/// Beside the update of so many elements of a table, skipping one index costs about 2%.
constexpr int64_t kElementsPerIndex = 256;

/// The work of a chain, and its members' constraints on the size of a tile, in units.
struct TileConstraints {
  int64_t cycles = 0;
  int64_t streamed_bytes = 0;
  /// Between threads, and between one thread's tiles.
  int64_t share_granule = 1;
  int64_t tile_granule = 1;
  int64_t least = 1;
  int64_t most = 0;
};

TileConstraints constraints_of(const Chain& chain, const loops::LoweredGraph& lowered,
                               const Conditions& conditions) {
  const ir::SymbolValues values = conditions.values;
  const int64_t units = chain.units.at(values);
  TileConstraints constraints{.most = units};
  for (const Chain::Member& member : chain.members) {
    const loops::Step& step = lowered.steps[member.step];
    const Cut& cut = member.cut;
    const int64_t per_unit = step.extents[cut.axis].at(values) / units;
    const auto units_for_multiple = [&](int64_t n) { return n / std::gcd(n, per_unit); };
    constraints.cycles += cycles_of(step, conditions);
    int64_t streamed_bytes = 0;
    for (const ir::Size period : cut.periods) {
      streamed_bytes += period.at(values);
    }
    constraints.streamed_bytes = std::max(constraints.streamed_bytes, streamed_bytes);
    if (step.is_product()) {
      if (step.rank() == 3 && per_unit < kProductRows) {
        // A `b` that does not stay in the cache is fetched again for every tile.
        const bool b_is_large = bytes_of(step.accesses[loops::Product::B], step, values) >
                                conditions.target.l2_bytes / 4;
        const int64_t rows = cut.axis == 0 && b_is_large ? 4 * kProductRows : kProductRows;
        constraints.least = std::max(constraints.least, divide_up(rows, per_unit));
        constraints.tile_granule =
            std::lcm(constraints.tile_granule, units_for_multiple(kProductRows));
      }
      continue;
    }
    if (step.has_window()) {
      // Each tile looks at every index.
      const int64_t row = step.extents.back().at(values);
      const int64_t indices = step.points().at(values) / step.extents[0].at(values) / row;
      constraints.least =
          std::max(constraints.least, divide_up(kElementsPerIndex * indices, row * per_unit));
    }
    if (cut.axis == step.rank() - 1 || cut.axis == transposed_axis(step)) {
      constraints.share_granule =
          std::lcm(constraints.share_granule, units_for_multiple(kLineElements));
    }
    for (const loops::Access& access : step.accesses) {
      if (is_partial(access, cut.axis) && accumulates(access)) {
        constraints.most = std::min(constraints.most, divide_up(kRowsBetweenFlushes, per_unit));
      }
    }
  }
  constraints.tile_granule = std::lcm(constraints.tile_granule, constraints.share_granule);
  return constraints;
}

}  // namespace

Tiling choose_tiling(const Chain& chain, int64_t private_bytes, const loops::LoweredGraph& lowered,
                     const Conditions& conditions) {
  const int64_t units = chain.units.at(conditions.values);
  if (units == 1) {
    return {{0, 1}, {0, 1}, 1};
  }
  const TileConstraints constraints = constraints_of(chain, lowered, conditions);
  const auto members = std::ssize(chain.members);

  int64_t threads =
      constraints.cycles < kLeastCyclesToShare
          ? 1
          : std::min<int64_t>(constraints.cycles / kLeastCyclesPerThread, conditions.threads);
  // With few rows, each expensive, load balance is worth a partial vector in the steps that are
  // vectorised across rows.
  int64_t granule = constraints.share_granule;
  while (members > 1 && granule > 1 && !is_balanced(divide_up(units, granule), threads)) {
    granule /= 2;
  }
  const int64_t granules = divide_up(units, granule);
  threads = std::min(threads, granules);

  int64_t tile = units;
  if (members > 1) {
    const int64_t bytes_per_unit = divide_up(private_bytes + constraints.streamed_bytes + 1, units);
    const int64_t pays = kLeastCyclesPerCall * members * units / (constraints.cycles + 1);
    tile = std::max({conditions.target.l2_bytes / 4 / bytes_per_unit, pays, constraints.least});
  } else if (chain.members[0].cut.axis == 0 && threads > 1) {
    // Several tiles for each thread allow work stealing.
    tile = std::max(units / std::max(constraints.cycles / kCyclesPerLoneTile, threads), granule) +
           constraints.tile_granule - 1;
  }
  tile = tile >= constraints.tile_granule && tile < units
             ? tile / constraints.tile_granule * constraints.tile_granule
             : tile;
  tile = std::min(tile, constraints.most);

  Tiling tiling{{0}, {0}};
  for (int64_t thread = 1; thread <= threads; ++thread) {
    const int64_t end = std::min(units, granules * thread / threads * granule);
    while (tiling.bounds.back() < end) {
      // A short remainder goes with the tile before it.
      const int64_t left = end - tiling.bounds.back();
      const int64_t size = left <= tile + (tile / 3) ? left : tile;
      tiling.bounds.push_back(tiling.bounds.back() + size);
      tiling.largest = std::max(tiling.largest, size);
    }
    tiling.longest_share = std::max(tiling.longest_share, tiling.tiles() - tiling.shares.back());
    tiling.shares.push_back(tiling.tiles());
  }
  return tiling;
}

}  // namespace stoker::cpu
