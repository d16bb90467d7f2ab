#include "cpu/run/long_columns.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "cpu/schedule/tiling.h"
#include "runtime/combine.h"

namespace stoker::cpu {
namespace {

using ir::Combine;
using ir::DType;

/// Leaves alone the tiles that follow a column, which may take in a short remainder.
constexpr int64_t kMostRows = 2 * kRowsBetweenFlushes;

/// For each axis but the vectorised one: its extent if the access sums along it, or else 1.
ir::Dims summed_extents(const loops::Access& access, const ir::Dims& extents) {
  ir::Dims summed;
  for (size_t axis = 0; axis + 1 < extents.size(); ++axis) {
    summed.push_back(access.map.strides[axis] == 0 ? extents[axis] : 1);
  }
  return summed;
}

class BlockRunner {
 public:
  BlockRunner(const loops::Step& step, const LoopKernel& loop, std::span<void* const> pointers,
              const ir::Dims& extents, std::span<const LongColumn> columns, ir::SymbolValues values)
      : step_(step),
        loop_(loop),
        pointers_(pointers.begin(), pointers.end()),
        extents_(extents),
        columns_(columns),
        values_(values) {}

  /// Halves the current block until none of its columns is long.
  void run() {
    const auto column = std::ranges::find_if(
        columns_, [&](const LongColumn& c) { return is_long_column(*c.access, extents_); });
    if (column == columns_.end()) {
      return run_block();
    }
    const ir::Dims summed = summed_extents(*column->access, extents_);
    const int64_t axis = std::ranges::max_element(summed) - summed.begin();
    const int64_t whole = extents_[axis];
    const int64_t half = whole / 2;
    extents_[axis] = half;
    run();
    advance(axis, half);
    extents_[axis] = whole - half;
    run();
    advance(axis, -half);
    extents_[axis] = whole;
  }

 private:
  void run_block() {
    loop_.kernel.as<LoopFunction>()(pointers_.data(), extents_.data(), loop_.arguments.data());
    for (const LongColumn& column : columns_) {
      runtime::accumulate(Combine::Add, DType::F64, column.totals, DType::F32, column.sums,
                          column.count);
      runtime::fill_identity(Combine::Add, DType::F32, column.sums, column.count);
    }
  }

  void advance(int64_t axis, int64_t points) {
    for (size_t i = 0; i < pointers_.size(); ++i) {
      const loops::Access& access = step_.accesses[i];
      const int64_t bytes =
          points * access.map.strides[axis].at(values_) * ir::byte_size(access.dtype);
      // Integers, since positions are offsets from null.
      pointers_[i] = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(pointers_[i]) + bytes);
    }
  }

  const loops::Step& step_;
  const LoopKernel& loop_;
  c10::SmallVector<void*, 32> pointers_;
  ir::Dims extents_;
  std::span<const LongColumn> columns_;
  ir::SymbolValues values_;
};

}  // namespace

bool is_long_column(const loops::Access& access, const ir::Dims& extents) {
  return accumulates(access) &&
         runtime::accumulator_of(access.combine, access.dtype) != access.dtype &&
         c10::multiply_integers(summed_extents(access, extents)) > kMostRows;
}

void run_in_blocks(const loops::Step& step, const LoopKernel& loop, std::span<void* const> pointers,
                   const ir::Dims& extents, std::span<const LongColumn> columns,
                   ir::SymbolValues values) {
  for (const LongColumn& column : columns) {
    runtime::fill_identity(Combine::Add, DType::F64, column.totals, column.count);
  }
  BlockRunner(step, loop, pointers, extents, columns, values).run();
  for (const LongColumn& column : columns) {
    runtime::accumulate(Combine::Assign, DType::F32, column.sums, DType::F64, column.totals,
                        column.count);
  }
}

}  // namespace stoker::cpu
