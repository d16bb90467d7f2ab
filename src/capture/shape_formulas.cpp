#include "capture/shape_formulas.h"

#include <algorithm>

#include "capture/shape_signature.h"
#include "support/rounding.h"

namespace stoker::capture::formulas {
namespace {

using ir::Size;
using ir::Sizes;

/// Empty unless the operands broadcast to each other.
std::optional<Sizes> common_sizes(ShapeCall& call, const std::vector<Sizes*>& operands) {
  Sizes common;
  // The second round gives the early operands what the later ones have settled.
  for (int round = 0; round < 2; ++round) {
    for (Sizes* sizes : operands) {
      common.insert(common.begin(), sizes->size() - std::min(sizes->size(), common.size()), 1);
      for (size_t i = 0; i < sizes->size(); ++i) {
        Size& known = common[common.size() - sizes->size() + i];
        Size& size = (*sizes)[i];
        if (known == 1 || size == 1) {
          known *= size;
        } else if (known.hint() == size.hint()) {
          call.unify(known, size);
        } else {
          return std::nullopt;
        }
      }
    }
  }
  return common;
}

/// Returns the common sizes, with `axis` left out of the comparison.
Sizes joined(ShapeCall& call, const std::vector<Sizes*>& parts, int64_t axis) {
  Sizes common = *parts.front();
  for (int round = 0; round < 2; ++round) {
    for (Sizes* part : parts) {
      for (int64_t i = 0; i < std::ssize(common); ++i) {
        if (i != axis) {
          call.unify(common[i], (*part)[i]);
        }
      }
    }
  }
  return common;
}

bool is_mask(const Region* index) {
  return index != nullptr &&
         (index->type.dtype == ir::DType::Bool || index->type.dtype == ir::DType::U8);
}

/// What integer indices select.
std::optional<Sizes> selection(ShapeCall& call, const std::vector<Region*>& indices) {
  const std::optional<Sizes> common = common_sizes(call, call.sizes_in("indices"));
  const Sizes& self = call.sizes("self");
  Sizes sizes;
  ir::Dims indexed;
  for (int64_t axis = 0; axis < std::ssize(self); ++axis) {
    axis < std::ssize(indices) && indices[axis] != nullptr ? indexed.push_back(axis)
                                                           : sizes.push_back(self[axis]);
  }
  if (!common || indexed.empty()) {
    return std::nullopt;
  }
  // Indexed axes stay in place if they are neighbours, and otherwise come first.
  const bool are_neighbours = indexed.back() - indexed.front() < std::ssize(indexed);
  sizes.insert(sizes.begin() + (are_neighbours ? indexed.front() : 0), common->begin(),
               common->end());
  return sizes;
}

/// `x[mask] = number`, whose sizes do not depend on values.
Shapes filled_by_mask(ShapeCall& call, const std::vector<Region*>& indices) {
  if (!call.has("values") || call.region("values").type.numel() != 1 ||
      call.sizes_in("indices").size() != 1) {
    return std::nullopt;
  }
  Sizes& self = call.sizes("self");
  const auto mask = std::ranges::find_if(indices, is_mask);
  for (int64_t axis = mask - indices.begin(); Size& size : (*mask)->type.sizes) {
    call.unify(self[axis++], size);
  }
  return one(self);
}

/// An index may be shorter than an operand. One that is as long is taken to be so always.
bool is_within(ShapeCall& call, Sizes& index, Sizes& operand, int64_t spared) {
  for (int64_t axis = 0; axis < std::min(std::ssize(index), std::ssize(operand)); ++axis) {
    if (axis != spared && index[axis].hint() == operand[axis].hint()) {
      call.unify(index[axis], operand[axis]);
    } else if (axis != spared && index[axis] > operand[axis]) {
      return false;
    }
  }
  return true;
}

/// The bytes that oneDNN 3 was found to keep for the backward pass of an LSTM in float32: arrays of
/// gates and states, each on its own pages, with rows that avoid multiples of 1 KiB.
Size lstm_workspace(Size steps, Size batch, int64_t inputs, int64_t width) {
  const auto row = [](int64_t floats) {
    return round_up(floats, 16) + (round_up(floats, 16) % 256 == 0 ? 16 : 0);
  };
  const auto array = [&](Size floats) { return round_up(floats * batch * 4, 4096); };
  const Size states = 2 * (steps + 1);
  return array(steps * row(4 * width)) + array(steps * row(width)) +
         (3 * array(states * row(std::max(inputs, width)))) + (2 * array(states * width));
}

}  // namespace

Shapes broadcast(ShapeCall& call) {
  const std::optional<Sizes> common = common_sizes(call, call.sizes_of_inputs());
  return common ? Shapes(std::vector(call.results(), *common)) : std::nullopt;
}

Shapes broadcast_items(ShapeCall& call) {
  const std::vector<Sizes*> items = call.sizes_in("self");
  const std::vector<Sizes*> others =
      call.has("other") ? call.sizes_in("other") : std::vector<Sizes*>();
  std::vector<Sizes> results;
  for (size_t i = 0; i < items.size(); ++i) {
    const std::optional<Sizes> common =
        common_sizes(call, {items[i], others.size() == items.size() ? others[i] : items[i]});
    if (!common) {
      return std::nullopt;
    }
    results.push_back(*common);
  }
  return results;
}

Shapes reduced(ShapeCall& call) {
  const Sizes& self = call.sizes("self");
  const Sizes dims = call.has("dim") ? call.list("dim") : Sizes();
  Sizes sizes;
  for (int64_t axis = 0; axis < std::ssize(self); ++axis) {
    const auto is_it = [&](int64_t dim) { return dim == axis || dim == axis - std::ssize(self); };
    if (!dims.empty() && std::ranges::none_of(dims, is_it)) {
      sizes.push_back(self[axis]);
    } else if (call.has("keepdim") && call.flag("keepdim")) {
      sizes.push_back(1);
    }
  }
  return std::vector(call.results(), sizes);
}

Shapes indexed(ShapeCall& call) {
  const std::vector<Region*> indices = call.items("indices");
  // The recorder has replaced any other mask whose count may vary.
  if (std::ranges::any_of(indices, is_mask)) {
    return filled_by_mask(call, indices);
  }
  std::optional<Sizes> sizes = selection(call, indices);
  if (!sizes || !call.has("values")) {
    return sizes ? one(*sizes) : std::nullopt;
  }
  return common_sizes(call, {&*sizes, &call.sizes("values")}) ? one(call.sizes("self"))
                                                              : std::nullopt;
}

Shapes gathered(ShapeCall& call) {
  Sizes& index = call.sizes("index");
  Sizes& self = call.sizes("self");
  if (!is_within(call, index, self, call.axis("dim", std::ssize(self))) ||
      (call.has("src") && !is_within(call, index, call.sizes("src"), -1))) {
    return std::nullopt;
  }
  return one(call.has("sparse_grad") ? index : self);
}

Shapes embedded(ShapeCall& call) {
  const bool is_gradient = call.has("input_sizes");
  const Sizes whole = is_gradient ? call.list("input_sizes") : call.sizes("self");
  std::optional<Sizes> window = viewed_sizes(call, whole);
  Sizes& part = call.sizes(!is_gradient ? "src" : call.has("grad_in") ? "grad_in" : "grad_output");
  return window && call.unify(*window, part) ? one(whole) : std::nullopt;
}

Shapes diagonal_embedded(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const int64_t rank = std::ssize(sizes) + 1;
  const Size side = sizes.pop_back_val() + std::max(call.size("offset"), -call.size("offset"));
  const int64_t rows = call.axis("dim1", rank);
  const int64_t columns = call.axis("dim2", rank);
  for (const int64_t axis : {std::min(rows, columns), std::max(rows, columns)}) {
    sizes.insert(sizes.begin() + axis, side);
  }
  return one(sizes);
}

/// The sums, the bag of each entry, the size of each bag, and the positions of any maxima.
Shapes bagged(ShapeCall& call) {
  Sizes& entries = call.sizes("indices");
  if (entries.size() != 1 || call.results() != 4 ||
      (call.has("per_sample_weights") && !call.unify(entries, call.sizes("per_sample_weights")))) {
    return std::nullopt;
  }
  const Size offsets = call.sizes("offsets")[0];
  const Sizes sums{offsets - (call.flag("include_last_offset") ? 1 : 0), call.sizes("weight")[1]};
  // ATen may count the last offset as a bag here.
  const auto per_bag = [&](size_t result) {
    const ir::Dims real = call.real_sizes(result);
    return real.size() == 2 ? sums : Sizes{real[0] == offsets.hint() ? offsets : sums[0]};
  };
  return std::vector{sums, entries, per_bag(2), per_bag(3)};
}

/// A workspace whose size is a symbol of its own would keep the layer from being lowered. A formula
/// that fails at other sizes only fails that run, since each call's results are checked.
Shapes recurrent(ShapeCall& call) {
  Shapes results = apply_signature(
      "input: t b i, weight0: g i, weight1: g h, hx_: b h, cx_: b h -> t b h, b h, b h", call);
  if (results && call.results() > results->size()) {
    const Sizes& input = call.sizes("input");
    const Size bytes =
        lstm_workspace(input[0], input[1], input[2].hint(), call.sizes("hx_")[1].hint());
    const int64_t real = call.real_sizes(3)[0];
    results->push_back({bytes.hint() == real ? bytes : call.count(real)});
  }
  return results;
}

Shapes strided(ShapeCall& call) {
  const Sizes sizes = call.list("size");
  const Sizes dense =
      ir::Type::dense_like({}, {.sizes = sizes, .strides = call.list("stride")}).strides;
  return dense == call.list("stride") ? one(sizes) : std::nullopt;
}

Shapes range(ShapeCall& call) {
  const auto start = call.has("start") ? call.integral("start") : Size(0);
  const auto step = call.has("step") ? call.integral("step") : Size(1);
  const auto end = call.integral("end");
  if (!start || !step || !end) {
    return std::nullopt;
  }
  return one({-ir::floor_divide(*start - *end, *step)});
}

Shapes concatenated(ShapeCall& call) {
  std::vector<Sizes*> parts = call.sizes_in("tensors");
  std::erase_if(parts, [](const Sizes* part) { return *part == Sizes{0}; });
  if (parts.empty()) {
    return std::nullopt;
  }
  const int64_t axis = call.axis("dim", std::ssize(*parts.front()));
  Sizes sizes = joined(call, parts, axis);
  sizes[axis] = 0;
  for (const Sizes* part : parts) {
    sizes[axis] += (*part)[axis];
  }
  return one(sizes);
}

Shapes stacked(ShapeCall& call) {
  const std::vector<Sizes*> parts = call.sizes_in("tensors");
  Sizes sizes = joined(call, parts, -1);
  sizes.insert(sizes.begin() + call.axis("dim", std::ssize(sizes) + 1), parts.size());
  return one(sizes);
}

Shapes repeated(ShapeCall& call) {
  Sizes sizes = call.list("repeats");
  const Sizes& self = call.sizes("self");
  for (size_t i = 0; i < self.size(); ++i) {
    sizes[sizes.size() - self.size() + i] *= self[i];
  }
  return one(sizes);
}

Shapes halved(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  Size& length = sizes[call.axis("dim", std::ssize(sizes))];
  const Size whole = std::exchange(length, length / 2);
  return ir::guard_equal(whole, 2 * length) ? one(sizes) : std::nullopt;
}

Shapes nonzero(ShapeCall& call) {
  const ir::Dims real = call.real_sizes(0);
  return one({call.count(real[0]), real[1]});
}

Shapes selected(ShapeCall& call) {
  return broadcast(call) ? one({call.count(call.real_sizes(0)[0])}) : std::nullopt;
}

/// The values, the inverse and the counts, of which the last two are empty unless asked for.
Shapes unique(ShapeCall& call) {
  const Sizes& self = call.sizes("self");
  const int64_t axis = call.has("dim") ? call.axis("dim", std::ssize(self)) : 0;
  if (call.real_sizes(0).empty()) {
    return std::nullopt;
  }
  Sizes values = call.has("dim") ? self : Sizes{0};
  values[axis] = call.count(call.real_sizes(0)[axis]);
  std::vector<Sizes> results{values, call.has("dim") ? Sizes{self[axis]} : self, {values[axis]}};
  results.resize(call.results());
  return results;
}

}  // namespace stoker::capture::formulas
