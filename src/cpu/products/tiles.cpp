#include "cpu/products/tiles.h"

#include <bit>

#include "cpu/products/tile_kernels.h"
#include "support/check.h"

namespace stoker::cpu::products {
namespace {

using ir::DType;

/// Stands in for a missing addend, with strides of 0, so that the kernels need no branch for it.
alignas(64) constexpr std::array<std::byte, 64 * Tiles::kMostVectors> kZeros{};

Strided or_zeros(const Strided& addend) {
  return addend.data != nullptr ? addend : Strided{const_cast<std::byte*>(kZeros.data()), 0, 0};
}

template <class Arguments>
void call(const jit::Kernel& kernel, const Arguments& arguments) {
  kernel.as<void(const Arguments*)>()(&arguments);
}

}  // namespace

Tiles::Tiles(DType source, jit::KernelBatch& kernels, Use use)
    : source_element_(ir::byte_size(source)) {
  const DType sum = source == DType::F64 ? source : DType::F32;
  const bool pairs = source == DType::BF16 && kernels.target().has_bf16_pairs();
  const DType term = pairs ? source : sum;
  element_ = ir::byte_size(sum);
  depth_step_ = pairs ? 2 : 1;
  lanes_ = kernels.target().lanes(sum);
  vectors_ = vectors_of(kernels.target());

  const auto add = [&](const std::string& kind, DType of, jit::Emitter emit) {
    const std::string name = concat(kind, '_', ir::name_of(of));
    return kernels.add(name, name, std::move(emit));
  };
  const auto add_tile = [&](int height, int vectors) {
    return add(concat(use == Use::Tables ? "gathered_tile_" : "tile_", height, 'x', vectors), term,
               [=](jit::VectorBuilder& b) { emit_tiles(b, {term, height, vectors, use}); });
  };
  for (int v = 0; v < vectors_; ++v) {
    tall_.at(v) = add_tile(kHeight, v + 1);
    short_.at(v) = add_tile(kShortHeight, v + 1);
  }
  if (use == Use::Tables) {
    columnwise_ = add("columnwise", sum, [=](jit::VectorBuilder& b) { emit_columnwise(b, sum); });
  } else {
    dot_ = add("dots", term, [=](jit::VectorBuilder& b) { emit_dots(b, term); });
  }
  using enum Packing::Pairs;
  from_sums_ = add_packer({sum, sum}, kernels);
  from_source_ = add_packer({source, term, pairs ? Partners : None}, kernels);
  if (pairs) {
    from_wide_ = add_packer({sum, term, Partners}, kernels);
    from_wide_neighbours_ = add_packer({sum, term, Neighbours}, kernels);
  }
}

Tiles::Packer Tiles::add_packer(const Packing& packing, jit::KernelBatch& kernels) const {
  const auto add = [&](const char* kind, PackFrom from) {
    const std::string name =
        concat(kind, packing.pairs == Packing::Pairs::Neighbours ? "_of_pairs_" : "_",
               ir::name_of(packing.source), '_', ir::name_of(packing.term));
    return kernels.add(name, name, [=, width = width()](jit::VectorBuilder& b) {
      emit_pack(b, from, packing, width);
    });
  };
  return {packing.source_bytes(), add("pack_rows", PackFrom::Rows),
          add("pack_columns", PackFrom::Columns), add("pack_elements", PackFrom::Elements)};
}

void Tiles::run_tiles(const Strided& a, const Panels& b, const Strided& c, const Strided& addend,
                      const Extent& extent, const Tables& tables, int64_t sum_length,
                      Lookahead::Cursor* ahead) const {
  // Seven or eight rows take two short tiles, not a tall one and a nearly empty short one.
  int64_t tall = extent.rows / kHeight * kHeight;
  if (const int64_t left = extent.rows - tall; tall > 0 && (left == 1 || left == 2)) {
    tall -= kHeight;
  }
  Lookahead::Range none;
  Lookahead::Cursor nothing{&none, 0};
  const int64_t stride = width() * element_;
  const Strided c_panels{c.data, c.row, stride};
  const Strided addend_panels = or_zeros({addend.data, addend.row, stride});
  const auto run = [&](int64_t first_panel, int64_t panels, int64_t vectors, int64_t last_lanes) {
    const auto rows = [&](const jit::Kernel& kernel, int64_t first, int64_t count) {
      const int64_t listed = tables.rows.empty() ? 0 : first;
      call(kernel, ProductArguments{.a = a.at(first - listed, 0),
                                    .b = {b.at(0, first_panel).data, b.row, b.panel},
                                    .c = c_panels.at(first - listed, first_panel),
                                    .addend = addend_panels.at(first - listed, first_panel),
                                    .rows = count,
                                    .panels = panels,
                                    .depth = extent.depth,
                                    .sum_length = sum_length,
                                    .last_lanes = last_lanes,
                                    .row_table = tables.rows.data() + listed,
                                    .segment_table = tables.segments.data(),
                                    .ahead = ahead != nullptr ? ahead : &nothing});
    };
    if (tall > 0) {
      rows(tall_[vectors - 1], 0, tall);
    }
    if (tall < extent.rows) {
      rows(short_[vectors - 1], tall, extent.rows - tall);
    }
  };
  const int64_t whole = extent.columns >> std::countr_zero(static_cast<uint64_t>(width()));
  if (whole > 0) {
    run(0, whole, vectors_, lanes_);
  }
  if (const int64_t rest = extent.columns - (whole * width()); rest > 0) {
    run(whole, 1, divide_up(rest, lanes_), ((rest - 1) % lanes_) + 1);
  }
}

void Tiles::multiply(const Strided& a, const Panels& b, const Strided& c, const Strided& addend,
                     const Extent& extent, int64_t sum_length, Lookahead::Cursor* ahead) const {
  run_tiles(a, b, c, addend, extent, {}, sum_length, ahead);
}

void Tiles::multiply(const Strided& a, const Panels& b, const Strided& c, const Strided& addend,
                     const Tables& tables, int64_t columns, int64_t sum_length) const {
  run_tiles(a, b, c, addend, {std::ssize(tables.rows), columns, std::ssize(tables.segments)},
            tables, sum_length, nullptr);
}

void Tiles::multiply_columnwise(const Strided& a, const std::byte* b, const Strided& c,
                                const Strided& addend, const Tables& tables,
                                int64_t columns) const {
  call(columnwise_,
       ProductArguments{.a = a,
                        .b = {const_cast<std::byte*>(b)},
                        .c = c,
                        .addend = or_zeros({addend.data, addend.row, lanes_ * element_}),
                        .rows = std::ssize(tables.rows),
                        .panels = columns / lanes_,
                        .depth = std::ssize(tables.segments),
                        .last_lanes = columns % lanes_,
                        .row_table = tables.rows.data(),
                        .segment_table = tables.segments.data()});
}

void Tiles::dot(const Strided& a, const Strided& b, const Strided& c, const Strided& addend,
                const Extent& extent) const {
  for (int64_t j = 0; j < extent.columns; ++j) {
    call(dot_, ProductArguments{.a = a,
                                .b = b.at(0, j),
                                .c = c.at(0, j),
                                .addend = or_zeros(addend).at(0, j),
                                .rows = extent.rows,
                                .depth = extent.depth});
  }
}

void Tiles::run_packer(const Packer& packer, const PackArguments& arguments) const {
  const jit::Kernel* kernel = &packer.elements;
  if (arguments.from.column == packer.bytes || arguments.columns == 1) {
    kernel = &packer.rows;
  } else if (arguments.from.row == packer.bytes && arguments.rows >= lanes_) {
    kernel = &packer.columns;
  }
  call(*kernel, arguments);
}

void Tiles::pack_pairs(const PackArguments& arguments, bool is_wide) const {
  if (is_wide) {
    run_packer(arguments.partner == element_ ? from_wide_neighbours_ : from_wide_, arguments);
  } else {
    // Neighbours are a word already.
    run_packer(arguments.partner == source_element_ ? from_sums_ : from_source_, arguments);
  }
}

void Tiles::pack(const Strided& from, const Panels& to, int64_t depth, int64_t columns,
                 bool is_wide) const {
  if (depth_step_ == 1) {
    return run_packer(from_source_, {from, to, depth, columns});
  }
  const Strided words{from.data, 2 * from.row, from.column};
  pack_pairs({words, {to.data, 2 * to.row, to.panel}, depth / 2, columns, from.row}, is_wide);
  if (depth % 2 != 0) {
    pack_pairs({from.at(depth - 1, 0), to.at(depth - 1, 0), 1, columns}, is_wide);
  }
}

void Tiles::pack_left(const Strided& from, const Strided& to, int64_t rows, int64_t depth,
                      bool is_wide) const {
  if (depth_step_ == 1) {
    return run_packer(from_source_, {from, in_place(to), rows, depth});
  }
  const Strided words{from.data, from.row, 2 * from.column};
  pack_pairs({words, in_place(to), rows, depth / 2, from.column}, is_wide);
  if (depth % 2 != 0) {
    pack_pairs({from.at(0, depth - 1), in_place(to.at(0, depth - 1)), rows, 1}, is_wide);
  }
}

void Tiles::pack_words(const Strided& from, const Panels& to, int64_t rows, int64_t columns) const {
  run_packer(from_sums_, {from, to, rows, columns});
}

}  // namespace stoker::cpu::products
