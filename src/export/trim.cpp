// A block is a stretch of the user's memory, of which a step may use little: a few rows of a data
// set, or one column. Such a block is replaced by dense *pieces*. The graph first lays them out
// where they were, in memory that is otherwise empty, and the simplifier then reads them directly.

#include "export/trim.h"

#include <ATen/ops/zeros.h>
#include <stoker/ir/builder.h>

#include <algorithm>
#include <numeric>

#include "export/choice.h"
#include "export/input_uses.h"
#include "export/tensors.h"
#include "ir/layout.h"
#include "passes/simplify.h"
#include "runtime/aten_types.h"
#include "runtime/plain_dispatch.h"

namespace stoker::exporting {
namespace {

using ir::Type;
using ir::Value;

[[noreturn]] void decline_to_cut(const InputRegion& region) {
  decline("it uses a view of sizes ", c10::IntArrayRef(region.type.sizes), " and strides ",
          c10::IntArrayRef(region.type.strides),
          ", which cannot be cut from the memory around it. Keep those elements in a tensor of "
          "their own.");
}

/// The same elements, each once: without broadcast axes, and with sliding windows merged.
InputRegion distinct(const InputRegion& region) {
  ir::Dims sizes;
  ir::Dims strides;
  for (const int64_t axis : ir::inner_to_outer(region.type.sizes, region.type.strides)) {
    const int64_t size = region.type.sizes[axis];
    const int64_t stride = region.type.strides[axis];
    if (!sizes.empty() && stride % strides[0] == 0 && stride / strides[0] < sizes[0]) {
      sizes[0] += (size - 1) * (stride / strides[0]);
    } else if (stride > 0) {
      sizes.insert(sizes.begin(), size);
      strides.insert(strides.begin(), stride);
    }
  }
  return {{region.type.dtype, sizes, strides}, region.offset};
}

/// Whether `regions` touch each byte of `wanted`: its sizes, and then the bytes of an element.
at::Tensor coverage(const InputRegions& regions, const InputRegion& wanted, const Block& block) {
  const at::Tensor flags = at::zeros({std::ssize(block.bytes)}, at::kBool);
  const auto flags_of = [&](const InputRegion& region) {
    const int64_t width = byte_size(region.type.dtype);
    ir::Dims sizes = region.type.sizes;
    ir::Dims strides = region.type.strides;
    std::ranges::for_each(strides, [&](int64_t& stride) { stride *= width; });
    sizes.push_back(width);
    strides.push_back(1);
    return flags.as_strided(sizes, strides, region.offset * width);
  };
  for (const InputRegion& region : regions) {
    flags_of(distinct(region)).fill_(true);
  }
  return flags_of(wanted);
}

bool cover(const InputRegions& regions, const InputRegion& wanted, const Block& block) {
  if (std::ranges::count(regions, wanted) > 0) {
    return true;
  }
  // Comparing sizes first avoids allocating a flag for each byte of a large data set.
  int64_t bytes = 0;
  for (const InputRegion& region : regions) {
    bytes += region.element_bytes();
  }
  return bytes >= distinct(wanted).element_bytes() &&
         coverage(regions, wanted, block).all().item<bool>();
}

/// The slice of `entry` that `write` touches, if it touches any.
std::optional<StateEntry> written_slice(StateEntry entry, const InputRegion& write,
                                        const Block& block) {
  const at::Tensor places = coverage({write}, {entry.type, entry.offset}, block).any(-1).nonzero();
  if (places.size(0) == 0) {
    return std::nullopt;
  }
  for (int64_t axis = 0; axis < entry.type.rank(); ++axis) {
    const at::Tensor column = places.select(1, axis).contiguous();
    const std::span indices(column.const_data_ptr<int64_t>(), column.numel());
    const auto [first, last] = std::ranges::minmax(indices);
    int64_t step = 0;
    for (const int64_t index : indices) {
      step = std::gcd(step, index - first);
    }
    step = std::max<int64_t>(step, 1);
    entry.name += concat(axis == 0 ? '[' : ',', first, ':', last + 1, ':', step);
    entry.offset += first * entry.type.strides[axis];
    entry.type.sizes[axis] = ((last - first) / step) + 1;
    entry.type.strides[axis] *= step;
  }
  entry.name += entry.type.rank() > 0 ? "]" : "";
  if (entry.type.numel() != places.size(0)) {
    decline_to_cut(write);
  }
  return entry;
}

/// Those of `entries` that are used throughout, and the written slices of the others.
std::vector<StateEntry> used_parts(std::span<const StateEntry> entries, const InputUse& uses,
                                   const Block& block) {
  std::vector<StateEntry> parts;
  for (const StateEntry& entry : entries) {
    if (cover(uses.all, {entry.type, entry.offset}, block)) {
      parts.push_back(entry);
      continue;
    }
    for (const InputRegion& write : uses.writes) {
      const std::optional<StateEntry> slice = written_slice(entry, write, block);
      if (slice && std::ranges::count(parts, slice->name, &StateEntry::name) == 0) {
        parts.push_back(*slice);
      }
    }
  }
  return parts;
}

class Trimmer {
 public:
  explicit Trimmer(const Package& whole)
      : whole_(whole),
        uses_(find_input_uses(*whole.graph)),
        trimmed_{.arguments = whole.arguments, .streams = whole.streams, .hints = whole.hints} {}

  Package finish() && {
    const ir::Graph& graph = *whole_.graph;
    std::vector<Value> contents;
    for (int64_t input = 0; input < std::ssize(graph.inputs()); ++input) {
      const int64_t block = input - whole_.arguments;
      contents.push_back(block >= 0 && block < std::ssize(whole_.blocks) ? add_block(input, block)
                                                                         : keep(input));
    }
    const std::vector<Value> values = b_.splice(graph, contents);
    std::vector<Value> outputs;
    for (const Value output : graph.outputs()) {
      outputs.push_back(values[output]);
    }
    std::vector<ir::Write> writes;
    for (const auto [input, value] : graph.writes()) {
      const Value memory = b_.with_type(values[value], whole_.input_type(input));
      for (int64_t i = 0; i < std::ssize(pieces_); ++i) {
        if (const auto& [source, region] = pieces_[i]; source == input) {
          writes.push_back({i, b_.view(memory, region.type, region.offset)});
        }
      }
    }
    trimmed_.graph = std::make_shared<const ir::Graph>(passes::remove_dead_code(
        passes::simplify(std::move(b_).finish(std::move(outputs), std::move(writes)))));
    return std::move(trimmed_);
  }

 private:
  /// Where an input of the new graph lay among those of the old one.
  struct Piece {
    int64_t source;
    InputRegion region;
  };

  static Type dense(const InputRegion& region) {
    return Type::dense_like(region.type.dtype, region.type);
  }

  Value keep(int64_t input) {
    pieces_.push_back({input, {whole_.input_type(input)}});
    return b_.input(whole_.input_type(input));
  }

  Value add_block(int64_t input, int64_t number) {
    const Block& block = whole_.blocks[number];
    const InputUse& uses = uses_[input];
    std::vector<StateEntry> entries;
    std::ranges::copy_if(whole_.entries, std::back_inserter(entries),
                         [&](const StateEntry& entry) { return entry.block == number; });
    if (cover(uses.all, {whole_.input_type(input)}, block)) {
      for (const StateEntry& entry : entries) {
        trimmed_.entries.emplace_back(entry).block = std::ssize(trimmed_.blocks);
      }
      trimmed_.blocks.push_back(block);
      return keep(input);
    }

    // The largest go first, so that those that lie within them share their pieces.
    Value memory = b_.empty(whole_.input_type(input));
    entries = used_parts(entries, uses, block);
    std::ranges::stable_sort(entries, std::greater(),
                             [](const StateEntry& e) { return e.type.numel(); });
    for (StateEntry& entry : entries) {
      const auto [piece, window] = find_or_add_piece(input, {entry.type, entry.offset}, memory);
      entry.block = piece - whole_.arguments;
      entry.offset = window.offset;
      entry.type.strides = window.strides;
      trimmed_.entries.push_back(std::move(entry));
    }
    InputRegions regions = uses.all;
    std::ranges::stable_sort(regions, std::greater(), &InputRegion::element_bytes);
    for (const InputRegion& region : regions) {
      find_or_add_piece(input, region, memory);
    }
    return memory;
  }

  /// Where a piece has the region, and which piece that is.
  std::optional<std::pair<int64_t, ir::Window>> find(int64_t input,
                                                     const InputRegion& region) const {
    for (int64_t i = std::ssize(pieces_) - 1; i >= 0 && pieces_[i].source == input; --i) {
      const InputRegion& piece = pieces_[i].region;
      const auto window =
          ir::relocated(region.type.sizes, {region.offset - piece.offset, region.type.strides},
                        piece.type, dense(piece));
      if (window && piece.type.dtype == region.type.dtype) {
        return std::pair(i, *window);
      }
    }
    return std::nullopt;
  }

  /// As `find`, but it makes a piece if none has the region, and stores that in `memory`.
  std::pair<int64_t, ir::Window> find_or_add_piece(int64_t input, const InputRegion& region,
                                                   Value& memory) {
    const InputRegion piece = distinct(region);
    if (!find(input, region) && !ir::may_overlap(piece.type.sizes, piece.type.strides)) {
      const at::Tensor copy = runtime::allocate_tensor(dense(piece));
      copy.copy_(tensor_in(whole_.blocks[input - whole_.arguments], piece.type, piece.offset));
      trimmed_.blocks.push_back(block_of(copy, 0, dense(piece).bytes()));
      pieces_.push_back({input, piece});
      memory = b_.update(memory, b_.input(dense(piece)), {piece.offset, piece.type.strides});
    }
    const auto found = find(input, region);
    if (!found) {
      decline_to_cut(region);
    }
    return *found;
  }

  const Package& whole_;
  std::vector<InputUse> uses_;
  Package trimmed_;
  ir::Builder b_;
  /// By input of the new graph.
  std::vector<Piece> pieces_;
};

}  // namespace

Package trim(const Package& package) {
  const runtime::PlainDispatch plain;
  return Trimmer(package).finish();
}

}  // namespace stoker::exporting
