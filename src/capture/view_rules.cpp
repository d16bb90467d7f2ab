// The layouts of views. Even the stride of an axis of size 1 is as ATen sets it.

#include <ATen/TensorUtils.h>

#include <algorithm>
#include <unordered_map>

#include "capture/shape_rules.h"
#include "capture/sizes.h"
#include "ir/layout.h"

namespace stoker::capture {
namespace {

using ir::Size;
using ir::Sizes;

Layout self_of(ShapeCall& call) {
  const Region& self = call.region("self");
  return {self.type.sizes, self.type.strides, self.offset};
}

Layouts only(Layout layout) { return std::vector{std::move(layout)}; }

int64_t rank_of(const Layout& layout) { return std::ssize(layout.sizes); }

void drop_axis(Layout& layout, int64_t axis) {
  layout.sizes.erase(layout.sizes.begin() + axis);
  layout.strides.erase(layout.strides.begin() + axis);
}

Layout narrowed(Layout layout, int64_t axis, Size start, Size count) {
  layout.offset += start * layout.strides[axis];
  layout.sizes[axis] = count;
  return layout;
}

Layouts same(ShapeCall& call) { return only(self_of(call)); }

Layouts reshaped(ShapeCall& call) {
  const Layout self = self_of(call);
  if (!call.has("size")) {
    return only(self);
  }
  Sizes sizes = call.list("size");
  const Size numel = call.region("self").type.numel();
  Size product = 1;
  for (const Size size : sizes) {
    product *= size < 0 ? Size(1) : size;
  }
  if (auto* open = std::ranges::find_if(sizes, [](Size size) { return size < 0; });
      open != sizes.end()) {
    *open = numel / product;
    product *= *open;
  }
  if (!ir::guard_equal(product, numel)) {
    return std::nullopt;
  }
  if (call.has("stride")) {
    return only({sizes, call.list("stride"), self.offset});
  }
  const auto shown = [&](const Sizes& all) {
    c10::SymDimVector result;
    std::ranges::transform(all, std::back_inserter(result),
                           [&](Size size) { return call.to_sym_int(size); });
    return result;
  };
  const SymbolicSizes symbolic;
  const std::optional<c10::SymDimVector> found =
      at::detail::computeStride(shown(self.sizes), shown(self.strides), shown(sizes));
  if (!found) {
    return std::nullopt;
  }
  Sizes strides;
  std::ranges::transform(*found, std::back_inserter(strides),
                         [&](const c10::SymInt& stride) { return call.to_size(stride); });
  return only({sizes, strides, self.offset});
}

Layouts expanded(ShapeCall& call) {
  const Layout self = self_of(call);
  Layout result{call.list("size"), {}, self.offset};
  result.strides.resize(result.sizes.size(), 0);
  for (int64_t axis = rank_of(result); axis-- > 0 && rank_of(self) > 0;) {
    const int64_t old = axis - (rank_of(result) - rank_of(self));
    Size& size = result.sizes[axis];
    if (old < 0) {
      result.strides[axis] =
          size == 1 ? result.sizes[axis + 1] * result.strides[axis + 1] : Size(0);
      continue;
    }
    Size before = self.sizes[old];
    size = size < 0 ? before : size;
    if (before != 1 || size.hint() == 1) {
      call.unify(before, size);
      result.strides[axis] = self.strides[old];
    }
  }
  return only(result);
}

Layouts permuted(ShapeCall& call) {
  const Layout self = self_of(call);
  Layout result{.offset = self.offset};
  for (const int64_t dim : call.list("dims")) {
    result.sizes.push_back(self.sizes[c10::maybe_wrap_dim(dim, rank_of(self))]);
    result.strides.push_back(self.strides[c10::maybe_wrap_dim(dim, rank_of(self))]);
  }
  return only(result);
}

Layouts transposed(ShapeCall& call) {
  Layout layout = self_of(call);
  if (rank_of(layout) > 1) {
    const int64_t a = call.has("dim0") ? call.axis("dim0", rank_of(layout)) : 0;
    const int64_t b = call.has("dim1") ? call.axis("dim1", rank_of(layout)) : 1;
    std::swap(layout.sizes[a], layout.sizes[b]);
    std::swap(layout.strides[a], layout.strides[b]);
  }
  return only(layout);
}

Layouts squeezed(ShapeCall& call) {
  Layout layout = self_of(call);
  const int64_t rank = rank_of(layout);
  for (int64_t axis = rank; axis-- > 0;) {
    const auto is_it = [&](int64_t dim) { return c10::maybe_wrap_dim(dim, rank) == axis; };
    if (layout.sizes[axis] == 1 &&
        (!call.has("dim") || std::ranges::any_of(call.list("dim"), is_it))) {
      drop_axis(layout, axis);
    }
  }
  return only(layout);
}

Layouts unsqueezed(ShapeCall& call) {
  Layout layout = self_of(call);
  const int64_t axis = call.axis("dim", rank_of(layout) + 1);
  const Size stride = axis < rank_of(layout) ? layout.sizes[axis] * layout.strides[axis] : Size(1);
  layout.sizes.insert(layout.sizes.begin() + axis, 1);
  layout.strides.insert(layout.strides.begin() + axis, stride);
  return only(layout);
}

Layouts picked(ShapeCall& call, Layout layout) {
  const int64_t axis = call.axis("dim", rank_of(layout));
  const Size index = call.size("index") + (call.size("index") < 0 ? layout.sizes[axis] : Size(0));
  if (index < 0 || index >= layout.sizes[axis]) {
    return std::nullopt;
  }
  layout = narrowed(layout, axis, index, 1);
  drop_axis(layout, axis);
  return only(layout);
}

Layouts sliced(ShapeCall& call, Layout layout) {
  const int64_t axis = call.axis("dim", rank_of(layout));
  const Size length = layout.sizes[axis];
  const auto bound = [&](const char* name, Size otherwise, Size least) {
    const Size given = call.has(name) ? call.size(name) : otherwise;
    const Size position = given < -length ? Size(0) : given < 0 ? given + length : given;
    return position > length ? length : position < least ? least : position;
  };
  const Size start = bound("start", 0, 0);
  const Size step = call.size("step");
  layout = narrowed(layout, axis, start,
                    ir::floor_divide(bound("end", length, start) - start + step - 1, step));
  layout.strides[axis] *= step;
  return only(layout);
}

/// The number of parts is a constant of the program.
Layouts split(ShapeCall& call) {
  const Layout self = self_of(call);
  const int64_t axis = call.axis("dim", rank_of(self));
  const Size length = self.sizes[axis];
  Sizes counts;
  if (call.has("split_sizes")) {
    counts = call.list("split_sizes");
  } else {
    const Size each = call.size("split_size");
    counts.assign(call.results(), each);
    counts.back() = length - (each * (std::ssize(counts) - 1));
    if (counts.back() < 1 || counts.back() > each) {
      return std::nullopt;
    }
  }
  std::vector<Layout> parts;
  Size start = 0;
  for (const Size count : counts) {
    parts.push_back(narrowed(self, axis, std::exchange(start, start + count), count));
  }
  return ir::guard_equal(start, length) ? Layouts(parts) : std::nullopt;
}

Layouts unbound(ShapeCall& call) {
  Layout self = self_of(call);
  const int64_t axis = call.axis("dim", rank_of(self));
  Size count = call.results();
  call.unify(self.sizes[axis], count);
  std::vector<Layout> parts;
  for (int64_t i = 0; i < count; ++i) {
    drop_axis(parts.emplace_back(narrowed(self, axis, i, 1)), axis);
  }
  return parts;
}

Layouts diagonal(ShapeCall& call, Layout layout) {
  const int64_t rows = call.axis("dim1", rank_of(layout));
  const int64_t columns = call.axis("dim2", rank_of(layout));
  const Size shift = call.size("offset");
  const Size first_row = std::max(-shift, Size(0));
  const Size first_column = std::max(shift, Size(0));
  layout.offset += (first_row * layout.strides[rows]) + (first_column * layout.strides[columns]);
  layout.sizes.push_back(
      ir::lesser(layout.sizes[rows] - first_row, layout.sizes[columns] - first_column));
  layout.strides.push_back(layout.strides[rows] + layout.strides[columns]);
  drop_axis(layout, std::max(rows, columns));
  drop_axis(layout, std::min(rows, columns));
  return only(layout);
}

Layouts unfolded(ShapeCall& call, Layout layout) {
  if (rank_of(layout) == 0) {
    return std::nullopt;
  }
  const int64_t axis = call.axis(call.has("dim") ? "dim" : "dimension", rank_of(layout));
  layout.sizes.push_back(call.size("size"));
  layout.strides.push_back(Size(layout.strides[axis]));
  layout.sizes[axis] =
      ir::floor_divide(layout.sizes[axis] - call.size("size"), call.size("step")) + 1;
  layout.strides[axis] *= call.size("step");
  return only(layout);
}

Layouts restrided(ShapeCall& call) {
  const Layout self = self_of(call);
  const Layout result{call.list("size"), call.list("stride"),
                      call.has("storage_offset") ? call.size("storage_offset") : self.offset};
  // Whether it stays within the storage is known only as far as `self` reaches.
  const bool is_inside = result.offset + ir::span_of(result.sizes, result.strides) <=
                         self.offset + ir::span_of(self.sizes, self.strides);
  return is_inside ? only(result) : std::nullopt;
}

template <Layouts (*kView)(ShapeCall&, Layout)>
Layouts of_self(ShapeCall& call) {
  return kView(call, self_of(call));
}

}  // namespace

std::optional<Sizes> viewed_sizes(ShapeCall& call, const Sizes& whole) {
  const std::string_view name = call.name();
  const auto view = name.starts_with("slice")      ? sliced
                    : name.starts_with("select")   ? picked
                    : name.starts_with("diagonal") ? diagonal
                                                   : unfolded;
  const Layouts layouts = view(call, {whole, Sizes(whole.size(), 0), 0});
  return layouts ? std::optional(layouts->front().sizes) : std::nullopt;
}

ViewRule find_view_rule(const c10::OperatorHandle& op) {
  static const auto* const rules = new std::unordered_map<std::string_view, ViewRule>{
      {"alias", same},
      {"detach", same},
      {"lift_fresh", same},
      {"view", reshaped},
      {"_unsafe_view", reshaped},
      {"_reshape_alias", reshaped},
      {"expand", expanded},
      {"permute", permuted},
      {"t", transposed},
      {"transpose", transposed},
      {"squeeze", squeezed},
      {"unsqueeze", unsqueezed},
      {"select", of_self<picked>},
      {"slice", of_self<sliced>},
      {"split", split},
      {"unsafe_split", split},
      {"split_with_sizes", split},
      {"unsafe_split_with_sizes", split},
      {"unbind", unbound},
      {"diagonal", of_self<diagonal>},
      {"unfold", of_self<unfolded>},
      {"as_strided", restrided},
  };
  const auto found = rules->find(base_name(op));
  return found != rules->end() ? found->second : nullptr;
}

}  // namespace stoker::capture
