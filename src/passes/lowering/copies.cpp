// Ops that move elements without arithmetic.

#include <algorithm>
#include <utility>

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

using OptionalIndex = std::optional<Size>;

/// For an op whose whole meaning is in its result's type: a conversion, a reshape or a broadcast.
Expr same_elements(Expr x, Rest /*options*/) { return x; }

Expr copy(const Call& call, Unused /*self*/, Expr source, Rest /*non_blocking*/) {
  const int64_t surplus = std::max<int64_t>(source.rank() - call.result().rank(), 0);
  return source.regroup(0, surplus, {});
}

Expr cat(const Call& call, std::vector<Expr> pieces, int64_t dim) {
  std::erase_if(pieces, [](Expr piece) { return piece.numel() == 0; });
  if (pieces.size() == 1) {
    return pieces.front();
  }
  Expr whole = call.empty();
  const int64_t axis = whole.axis(dim);
  Size start = 0;
  for (const Expr& piece : pieces) {
    whole = Part(whole).slice(axis, start, piece.size(axis)).replaced_with(piece);
    start += piece.size(axis);
  }
  return whole;
}

Expr block_diag(const Call& call, const std::vector<Expr>& blocks) {
  Expr whole = call.full(0);
  Size row = 0;
  Size column = 0;
  for (Expr block : blocks) {
    block = block.unsqueeze(0, 2 - block.rank());
    whole = Part(whole)
                .slice(0, row, block.size(0))
                .slice(1, column, block.size(1))
                .replaced_with(block);
    row += block.size(0);
    column += block.size(1);
  }
  return whole;
}

Expr stack(const Call& call, std::vector<Expr> pieces, int64_t dim) {
  const int64_t axis = dim < 0 ? dim + call.result().rank() : dim;
  for (Expr& piece : pieces) {
    piece = piece.unsqueeze(axis);
  }
  return cat(call, std::move(pieces), axis);
}

/// Where a Python slice begins. Its length shows in the tensor that fills it.
Size slice_start(Size size, OptionalIndex start) {
  const Size index = start.value_or(0);
  return index < 0 ? std::max<Size>(index + size, 0) : std::min(index, size);
}

Expr slice_scatter(Expr base, Expr value, int64_t dim, OptionalIndex start, Unused /*end*/,
                   int64_t step) {
  const int64_t axis = base.axis(dim);
  return Part(base)
      .slice(axis, slice_start(base.size(axis), start), value.size(axis), step)
      .replaced_with(value);
}

Expr select_scatter(Expr base, Expr value, int64_t dim, Size index) {
  return slice_scatter(base, value.unsqueeze(base.axis(dim)), dim, index, {}, 1);
}

Expr slice_backward(const Call& call, Expr grad, Unused /*sizes*/, int64_t dim, Size start,
                    Unused /*end*/, int64_t step) {
  return grad.sizes() == call.result().sizes
             ? grad
             : slice_scatter(call.full(0), grad, dim, start, {}, step);
}

Expr slice_copy(const Call& call, Expr x, int64_t dim, OptionalIndex start, Unused /*end*/,
                int64_t step) {
  const int64_t axis = x.axis(dim);
  return x.slice(axis, slice_start(x.size(axis), start), call.result().sizes[axis], step);
}

Expr select_copy(Expr x, int64_t dim, Size index) {
  return x.slice(x.axis(dim), slice_start(x.size(x.axis(dim)), index), 1);
}

Results split_copy(const Call& call, Expr x, Unused /*lengths*/, int64_t dim) {
  const int64_t axis = x.axis(dim);
  Results pieces;
  for (Size start = 0; call.wants(pieces.size()); start += pieces.back().size(axis)) {
    pieces.push_back(x.slice(axis, start, call.result(pieces.size()).sizes[axis]));
  }
  return pieces;
}

Results unbind_copy(Expr x, int64_t dim) {
  Results pieces;
  const int64_t count = x.size(x.axis(dim));
  for (int64_t index = 0; index < count; ++index) {
    pieces.push_back(select_copy(x, dim, index));
  }
  return pieces;
}

Part diagonal_of(Expr x, int64_t offset, int64_t row_dim, int64_t column_dim) {
  return Part(x).diagonal(offset, x.axis(row_dim), x.axis(column_dim));
}

Expr diagonal_scatter(Expr base, Expr value, int64_t offset, int64_t row_dim, int64_t column_dim) {
  return diagonal_of(base, offset, row_dim, column_dim).replaced_with(value);
}

Expr diag_embed(const Call& call, Expr x, int64_t offset, int64_t row_dim, int64_t column_dim) {
  return diagonal_scatter(call.full(0), x, offset, row_dim, column_dim);
}

/// How far each element of a batch of matrices lies above the main diagonal.
Expr height(Expr x) { return x.positions(x.rank() - 1) - x.positions(x.rank() - 2); }

/// ATen lists paddings in pairs, from the last axis backwards.
std::pair<Sizes, Sizes> paddings(int64_t rank, const Sizes& pairs) {
  Sizes before(rank, 0);
  Sizes after(rank, 0);
  for (size_t i = 0; i < pairs.size() / 2; ++i) {
    before[rank - 1 - i] = pairs[2 * i];
    after[rank - 1 - i] = pairs[2 * i + 1];
  }
  return {before, after};
}

Expr constant_pad(Expr x, const Sizes& pairs, Scalar fill) {
  const auto [before, after] = paddings(x.rank(), pairs);
  return pad(x, before, after, fill);
}

/// Maps a position that may lie outside an axis of `size` elements to the one that it repeats.
using Border = Expr (*)(Expr position, Size size);
Expr reflect(Expr position, Size size) { return size - 1 - abs(size - 1 - abs(position)); }
Expr replicate(Expr position, Size size) { return clamp(position, 0, size - 1); }

template <Border kBorder>
Expr border_pad(Expr x, const Sizes& pairs) {
  const auto [before, after] = paddings(x.rank(), pairs);
  for (const int64_t axis : axis_range(x.rank() - std::ssize(pairs) / 2, x.rank())) {
    const Expr position = x.iota(x.size(axis) + before[axis] + after[axis]) - before[axis];
    x = take(x, axis, kBorder(position, x.size(axis)));
  }
  return x;
}

template <Border kBorder>
Expr border_pad_backward(Expr grad, Expr x, const Sizes& pairs) {
  const Sizes before = paddings(x.rank(), pairs).first;
  for (const int64_t axis : axis_range(x.rank() - std::ssize(pairs) / 2, x.rank())) {
    const Sizes sizes = with_size(grad.sizes(), axis, x.size(axis));
    const Expr source = kBorder(grad.positions(axis) - before[axis], x.size(axis));
    grad = scatter(grad.full(sizes, 0), axis, source, grad, Combine::Add);
  }
  return grad;
}

Expr flip(Expr x, const Dims& dims) {
  x = x.at_least_1d();
  for (const int64_t dim : dims) {
    const int64_t axis = x.axis(dim);
    x = gather(x, axis, x.size(axis) - 1 - x.positions(axis));
  }
  return x;
}

/// `shift` modulo `size`. Of a symbolic size, only less than one turn is covered.
Size within_one_turn(Size shift, Size size) {
  if (shift.is_constant() && size.is_constant()) {
    return (shift % size + size) % size;
  }
  const Size moved = shift < 0 ? shift + size : shift;
  decline_unless(moved >= 0 && moved < size);
  return moved;
}

Expr roll(Expr x, const Sizes& shifts, const Dims& dims) {
  if (dims.empty()) {
    return roll(x.reshape({x.numel()}), shifts, {0});
  }
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t axis = x.axis(dims[i]);
    const Size size = x.size(axis);
    const Size moved = within_one_turn(shifts[i], size);
    const Expr blank = x.sibling(x.builder().empty(ir::Type::dense_like(x.dtype(), x.type())));
    const Expr head =
        Part(blank).slice(axis, 0, moved).replaced_with(x.slice(axis, size - moved, moved));
    x = Part(head).slice(axis, moved, size - moved).replaced_with(x.slice(axis, 0, size - moved));
  }
  return x;
}

Expr repeat(Expr x, const Sizes& counts) {
  x = x.unsqueeze(0, std::ssize(counts) - x.rank());
  for (int64_t axis = x.rank() - 1; axis >= 0; --axis) {
    x = x.unsqueeze(axis).stretch(axis, counts[axis]);
  }
  return x;
}

Expr permute(Expr x, Dims order) {
  for (int64_t& dim : order) {
    dim = x.axis(dim);
  }
  return x.permute(order);
}

Expr transpose(Expr x, int64_t first, int64_t second) {
  x = x.at_least_1d();
  Dims order = x.axes();
  std::swap(order[x.axis(first)], order[x.axis(second)]);
  return x.permute(order);
}

/// Splits the last three axes into `groups`, and gives those in another order.
Expr shuffle(Expr x, const Sizes& groups, const Dims& order) {
  const int64_t batch = x.rank() - 3;
  Dims all = axis_range(0, batch);
  for (const int64_t axis : order) {
    all.push_back(batch + axis);
  }
  return x.regroup(batch, x.rank(), groups).permute(all);
}

Expr pixel_shuffle(Expr x, int64_t factor) {
  const Sizes sizes = x.sizes();
  const auto* image = sizes.end() - 3;
  return shuffle(x, {image[0] / (factor * factor), factor, factor, image[1], image[2]},
                 {0, 3, 1, 4, 2});
}

Expr pixel_unshuffle(Expr x, int64_t factor) {
  const Sizes sizes = x.sizes();
  const auto* image = sizes.end() - 3;
  return shuffle(x, {image[0], image[1] / factor, factor, image[2] / factor, factor},
                 {0, 2, 4, 1, 3});
}

Expr channel_shuffle(Expr x, int64_t groups) {
  return transpose(x.regroup(1, 2, {groups, x.size(1) / groups}), 1, 2);
}

}  // namespace

void add_copy_rules(Rules& rules) {
  // clang-format off
  rules.add({
      {"clone", same_elements},
      {"_to_copy", same_elements},
      {"_unsafe_view", same_elements},
      {"_conj_physical", same_elements},
      {"lift_fresh_copy", same_elements},
      {"alias_copy", same_elements},
      {"expand_copy", same_elements},
      {"squeeze_copy", same_elements},
      {"unsqueeze_copy", same_elements},
      {"view_copy", [](Expr x, const Sizes& /*sizes*/) { return x; }},
      {"copy", copy},
      {"permute_copy", permute},
      {"transpose_copy", transpose},
      {"t_copy", [](Expr x) { return transpose(x, 0, -1); }},
      {"slice_copy", slice_copy},
      {"select_copy", select_copy},
      {"split_copy", split_copy},
      {"split_with_sizes_copy", split_copy},
      {"unbind_copy", unbind_copy},
      {"narrow_copy", [](const Call& call, Expr x, int64_t dim, Size start, Unused /*length*/) {
         return slice_copy(call, x, dim, start, {}, 1);
       }},
      {"diagonal_copy", [](Expr x, int64_t offset, int64_t row_dim, int64_t column_dim) {
         return diagonal_of(x, offset, row_dim, column_dim).read();
       }},

      {"cat", cat},
      {"stack", stack},
      {"block_diag", block_diag},
      {"slice_scatter", slice_scatter},
      {"slice_backward", slice_backward},
      {"select_scatter", select_scatter},
      {"select_backward", [](const Call& call, Expr grad, Unused, int64_t dim, Size index) {
         return select_scatter(call.full(0), grad, dim, index);
       }},
      {"diagonal_scatter", diagonal_scatter},
      {"diag_embed", diag_embed},
      {"diagonal_backward", [](const Call& call, Expr grad, Unused /*sizes*/, int64_t offset,
                               int64_t row_dim, int64_t column_dim) {
         return diag_embed(call, grad, offset, row_dim, column_dim);
       }},
      {"tril", [](Expr x, Size diagonal) { return where(height(x) <= diagonal, x, 0); }},
      {"triu", [](Expr x, Size diagonal) { return where(height(x) >= diagonal, x, 0); }},

      {"constant_pad_nd", constant_pad},
      {"reflection_pad1d", border_pad<reflect>},
      {"reflection_pad2d", border_pad<reflect>},
      {"reflection_pad3d", border_pad<reflect>},
      {"reflection_pad1d_backward", border_pad_backward<reflect>},
      {"reflection_pad2d_backward", border_pad_backward<reflect>},
      {"reflection_pad3d_backward", border_pad_backward<reflect>},
      {"replication_pad1d", border_pad<replicate>},
      {"replication_pad2d", border_pad<replicate>},
      {"replication_pad3d", border_pad<replicate>},
      {"replication_pad1d_backward", border_pad_backward<replicate>},
      {"replication_pad2d_backward", border_pad_backward<replicate>},
      {"replication_pad3d_backward", border_pad_backward<replicate>},

      {"flip", flip},
      {"roll", roll},
      {"repeat", repeat},
      {"pixel_shuffle", pixel_shuffle},
      {"pixel_unshuffle", pixel_unshuffle},
      {"channel_shuffle", channel_shuffle},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
