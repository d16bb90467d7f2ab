#include "cpu/products/merge.h"

#include <algorithm>

#include "cpu/products/blocking.h"

namespace stoker::cpu::products {
namespace {

/// A transposed `c` is written in strips this wide, so that the cache holds a line of each column.
constexpr int64_t kStrip = 8;

template <class T>
void add(const Strided& sums, const Strided& other, const Extent& extent) {
  const int64_t step = other.column / static_cast<int64_t>(sizeof(T));
  for (int64_t i = 0; i < extent.rows; ++i) {
    T* __restrict row = &sums.get<T>(i, 0);
    const T* __restrict terms = &other.get<T>(i, 0);
    for (int64_t j = 0, columns = extent.columns; j < columns; ++j) {
      row[j] += terms[j * step];
    }
  }
}

template <class T>
void copy(const Strided& sums, const Strided c, const Extent& extent) {
  if (c.column == sizeof(T)) {
    for (int64_t i = 0; i < extent.rows; ++i) {
      std::copy_n(&sums.get<T>(i, 0), extent.columns, &c.get<T>(i, 0));
    }
    return;
  }
  for (int64_t first = 0; first < extent.columns; first += kStrip) {
    const int64_t end = std::min(first + kStrip, extent.columns);
    for (int64_t i = 0; i < extent.rows; ++i) {
      const T* row = &sums.get<T>(i, 0);
      for (int64_t j = first; j < end; ++j) {
        c.get<T>(i, j) = row[j];
      }
    }
  }
}

template <class T>
void merge_as(const Tiles& tiles, const Partials& partials, const Strided& addend, const Strided& c,
              const Extent& extent) {
  const Strided sums = partials.first;
  for (int64_t slice = 1; slice < partials.count; ++slice) {
    add<T>(sums, {sums.data + (slice * partials.stride), sums.row, sizeof(T)}, extent);
  }
  if (addend.data != nullptr) {
    add<T>(sums, addend, extent);
  }
  // `Tiles` transposes whole vectors, but also stores them whole.
  const bool packs = c.row == sizeof(T) && extent.columns >= tiles.lanes();
  const int64_t packed = packs ? extent.rows / tiles.lanes() * tiles.lanes() : 0;
  if (packed > 0) {
    tiles.pack_words(sums.transposed(), tiles.in_place(c.transposed()), extent.columns, packed);
  }
  copy<T>(sums.at(packed, 0), c.at(packed, 0), {extent.rows - packed, extent.columns});
}

}  // namespace

void merge(const Tiles& tiles, const Partials& partials, const Strided& addend, const Strided& c,
           const Extent& extent) {
  with_real(tiles.element(), [&]<class T>(T) { merge_as<T>(tiles, partials, addend, c, extent); });
}

void merge_in_parallel(const Tiles& tiles, const Partials& partials, const Strided& addend,
                       const Strided& c, const Extent& extent) {
  const int workers = useful_threads(merging_cycles(tiles, partials.count, extent));
  // A transposed `c` is written in squares.
  const int64_t rows =
      round_up(divide_up(extent.rows, workers), c.column == tiles.element() ? 1 : tiles.lanes());
  const int64_t down = divide_up(extent.rows, rows);
  const int64_t columns = round_up(divide_up(extent.columns, workers / down), tiles.lanes());
  const int64_t across = divide_up(extent.columns, columns);
  run_tasks(down * across, workers, [&](int64_t task) {
    const int64_t i = task / across * rows;
    const int64_t j = task % across * columns;
    merge(tiles, {partials.first.at(i, j), partials.count, partials.stride},
          addend.data != nullptr ? addend.at(i, j) : addend, c.at(i, j),
          {std::min(rows, extent.rows - i), std::min(columns, extent.columns - j)});
  });
}

}  // namespace stoker::cpu::products
