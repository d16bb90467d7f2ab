// No tap has a contiguous row or column, but the taps and one kind of channel form a contiguous
// axis together. Transposing that against the other kind leaves whole vectors of the other kind.

#include "cpu/products/taps.h"

#include <algorithm>

#include "cpu/products/scratch.h"

namespace stoker::cpu::products {

void pack_taps(const Tiles& tiles, const Taps& from, c10::function_ref<Panels(int64_t tap)> to,
               int64_t rows, int64_t columns) {
  const int64_t size = tiles.element();
  const bool joins_rows = from.first.row == from.count * size;
  const bool joins_columns = from.first.column == from.count * size;
  if (from.count == 1 || from.stride != size || joins_rows == joins_columns) {
    for (int64_t tap = 0; tap < from.count; ++tap) {
      const Strided matrix{from.first.data + (tap * from.stride), from.first.row,
                           from.first.column};
      tiles.pack(matrix, to(tap), rows, columns, true);
    }
    return;
  }

  // A block of one vector of rows and one panel of columns passes through L1.
  const Scratch scratch(from.count * tiles.lanes() * tiles.width() * size);
  const int64_t line = (joins_rows ? tiles.width() : tiles.lanes()) * size;
  for (int64_t j = 0; j < columns; j += tiles.width()) {
    const int64_t width = std::min(tiles.width(), columns - j);
    for (int64_t i = 0; i < rows; i += tiles.lanes()) {
      const int64_t height = std::min(tiles.lanes(), rows - i);
      const Strided block = joins_rows ? from.first.at(i, j) : from.first.at(i, j).transposed();
      tiles.pack_words({block.data, size, block.column}, {scratch.data(), line},
                       (joins_rows ? height : width) * from.count, joins_rows ? width : height);
      for (int64_t tap = 0; tap < from.count; ++tap) {
        const Strided matrix{scratch.data() + (tap * line), from.count * line, size};
        tiles.pack(joins_rows ? matrix : matrix.transposed(), to(tap).at(i, j / tiles.width()),
                   height, width, true);
      }
    }
  }
}

}  // namespace stoker::cpu::products
