#pragma once

// The emitters behind `Tiles`. Each kernel takes a pointer to one of these structs.

#include "cpu/products/tiles.h"

namespace stoker::cpu::products {

struct ProductArguments {
  Strided a;
  /// For a tile, `column` leads to the next panel in these three.
  Strided b;
  Strided c;
  Strided addend;
  int64_t rows;
  int64_t panels;
  /// With tables, the count of segments.
  int64_t depth;
  int64_t sum_length;
  /// The lanes of the last vector that are part of `c`.
  int64_t last_lanes;
  const Tables::Row* row_table;
  const Tables::Segment* segment_table;
  Lookahead::Cursor* ahead;
};

struct TileShape {
  /// Of a term. See Note [Pairs] for BF16.
  ir::DType dtype;
  int height;
  int vectors;
  Tiles::Use use;
};

/// Covers `rows` and `panels`. A tall tile needs a multiple of its height; a short one computes
/// the last row several times.
void emit_tiles(jit::VectorBuilder& b, const TileShape& shape);
/// One column of `c`.
void emit_dots(jit::VectorBuilder& b, ir::DType dtype);
/// Covers `rows`, and `panels` whole vectors and then `last_lanes`.
void emit_columnwise(jit::VectorBuilder& b, ir::DType dtype);

struct PackArguments {
  Strided from;
  Panels to;
  int64_t rows;
  int64_t columns;
  /// From an element to the one that shares its word.
  int64_t partner;
};

/// What is contiguous in the source.
enum class PackFrom : uint8_t { Rows, Columns, Elements };

struct Packing {
  ir::DType source;
  ir::DType term;
  /// Whether two terms go into each word, and where the second lies.
  enum class Pairs : uint8_t { None, Partners, Neighbours };
  Pairs pairs = Pairs::None;

  /// Of what lies at one position of the source.
  int64_t source_bytes() const {
    return ir::byte_size(source) * (pairs == Pairs::Neighbours ? 2 : 1);
  }
};

void emit_pack(jit::VectorBuilder& b, PackFrom from, const Packing& packing, int64_t width);

}  // namespace stoker::cpu::products
