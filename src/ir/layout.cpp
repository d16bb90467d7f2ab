#include "ir/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "ir/polynomial.h"

namespace stoker::ir {
namespace {

/// Up to this many elements, overlap is settled by listing every address.
constexpr int64_t kListedElements = int64_t{1} << 14;

/// Whether the axis with the stride `a` lies outside that with `b`. The strides of a dense layout
/// divide each other, and so are ordered without a guard.
bool lies_outside(Size a, Size b) {
  if (a.is_constant() && b.is_constant()) {
    return a > b;
  }
  if (a == b || a == 0 || b == 0) {
    return b == 0;
  }
  if (divides(b, a) || divides(a, b)) {
    return divides(b, a);
  }
  return always_at_most(b, a) || (!always_at_most(a, b) && a > b);
}

Size leading_term(Size size) { return Polynomial::make({monomials_of(size).front()}); }

/// Positive if `a` lies outside `b` in memory, negative if inside, and 0 if no model can tell.
int compare_axes(int64_t a, int64_t b, std::span<const Type* const> models) {
  for (const Type* model : models) {
    const auto stride = [&](int64_t axis) {
      return is_long(model->sizes[axis]) ? model->strides[axis] : Size(0);
    };
    if (stride(a) != 0 && stride(b) != 0 && stride(a) != stride(b)) {
      return lies_outside(stride(a), stride(b)) ? 1 : -1;
    }
  }
  return 0;
}

bool repeats_an_address(const Dims& sizes, const Dims& strides) {
  std::vector<int64_t> addresses{0};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const size_t known = addresses.size();
    for (int64_t step = 1; step < sizes[axis]; ++step) {
      for (size_t i = 0; i < known; ++i) {
        addresses.push_back(addresses[i] + step * strides[axis]);
      }
    }
  }
  std::ranges::sort(addresses);
  return std::ranges::adjacent_find(addresses) != addresses.end();
}

/// Neighbouring axes that are one run of evenly spaced elements in both of two layouts.
struct Run {
  Size size;
  Size from_stride;
  Size to_stride;
};

/// Innermost first.
c10::SmallVector<Run, 5> common_runs(const Type& from, const Type& to) {
  c10::SmallVector<Run, 5> runs;
  for (const int64_t axis : inner_to_outer(from.sizes, from.strides)) {
    if (!runs.empty() && from.strides[axis] == runs.back().size * runs.back().from_stride &&
        to.strides[axis] == runs.back().size * runs.back().to_stride) {
      runs.back().size *= from.sizes[axis];
    } else {
      runs.push_back({from.sizes[axis], from.strides[axis], to.strides[axis]});
    }
  }
  return runs;
}

bool are_not_negative(const Sizes& sizes, Grounds grounds) {
  // What is evident comes first, so that no guard is left where it could change nothing.
  return std::ranges::none_of(sizes, [](Size size) { return always_at_most(size, -1); }) &&
         std::ranges::all_of(sizes, [&](Size size) {
           return grounds == Grounds::Guards ? size >= 0 : always_at_most(0, size);
         });
}

}  // namespace

Size lesser(Size a, Size b) {
  if (a.is_constant() && b.is_constant()) {
    return std::min(a, b);
  }
  return always_at_most(a, b) || (!always_at_most(b, a) && a <= b) ? a : b;
}

Size whole_steps(Size distance, Size stride) {
  if (distance.is_constant() && stride.is_constant()) {
    return distance / stride;
  }
  const Size unit = leading_term(stride);
  Size steps = 0;
  for (Size rest = distance; rest != 0;) {
    const Size term = leading_term(rest);
    const Size more = term.is_constant() && unit.is_constant()
                          ? floor_divide(term, unit)
                          : exact_quotient(term, unit).value_or(0);
    steps += more;
    rest -= more != 0 ? more * stride : term;
  }
  return always_at_most(distance - (steps * stride), -1) ? steps - 1 : steps;
}

Size span_of(const Sizes& sizes, const Sizes& strides) {
  Size span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) {
      return 0;
    }
    span += (sizes[axis] - 1) * strides[axis];
  }
  return span;
}

Dims inner_to_outer(const Sizes& sizes, const Sizes& strides) {
  Dims axes;
  for (auto axis = std::ssize(sizes); axis-- > 0;) {
    if (is_long(sizes[axis])) {
      const auto* place = std::ranges::find_if(
          axes, [&](int64_t other) { return lies_outside(strides[other], strides[axis]); });
      axes.insert(axes.begin() + (place - axes.begin()), axis);
    }
  }
  return axes;
}

Sizes dense_strides(const Sizes& sizes, std::span<const Type* const> models) {
  // An insertion sort, innermost first, that steps over the pairs that nothing orders.
  Dims order(sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  for (size_t next = 1; next < order.size(); ++next) {
    size_t place = next;
    for (size_t other = next; other-- > 0;) {
      const int comparison = compare_axes(order[other], order[place], models);
      if (comparison < 0) {
        break;
      }
      if (comparison > 0) {
        std::swap(order[other], order[place]);
        place = other;
      }
    }
  }
  Sizes strides(sizes.size());
  Size stride = 1;
  for (const int64_t axis : order) {
    strides[axis] = stride;
    stride *= at_least_one(sizes[axis]);
  }
  return strides;
}

bool may_overlap(const Sizes& sizes, const Sizes& strides) {
  if (span_of(sizes, strides) == 0) {
    return false;
  }
  Size reach = 0;
  Size count = 1;
  bool nested = true;
  for (const int64_t axis : inner_to_outer(sizes, strides)) {
    nested = nested && strides[axis] > reach;
    reach += (sizes[axis] - 1) * strides[axis];
    count *= sizes[axis];
  }
  return !nested && (!count.is_constant() || !strides.is_constant() || count > kListedElements ||
                     repeats_an_address(sizes, strides));
}

std::optional<Sizes> reshaped_strides(const Type& type, const Sizes& sizes) {
  Sizes strides = Type::contiguous(type.dtype, sizes).strides;
  if (type.is_contiguous()) {
    return strides;
  }
  const std::optional<Window> window = relocated(sizes, {.strides = std::move(strides)},
                                                 Type::contiguous(type.dtype, type.sizes), type);
  return window ? std::optional(window->strides) : std::nullopt;
}

std::optional<Window> relocated(const Sizes& sizes, const Window& window, const Type& from,
                                const Type& to, Grounds grounds) {
  if (from.numel() == 0) {
    return std::nullopt;
  }
  // A distance in memory is a number whose digits are steps along the runs. The window is affine
  // in both layouts if walking over it never carries from one digit into the next.
  const auto runs = common_runs(from, to);
  Sizes headroom;
  for (const Run& run : runs) {
    headroom.push_back(run.size - 1);
  }
  Sizes digits;
  const auto translate = [&](Size distance, Size times) -> std::optional<Size> {
    Size translated = 0;
    for (size_t i = runs.size(); i-- > 0;) {
      const Size digit = whole_steps(distance, runs[i].from_stride);
      digits.push_back(digit);
      distance -= digit * runs[i].from_stride;
      headroom[i] -= digit * times;
      translated += digit * runs[i].to_stride;
    }
    return distance == 0 ? std::optional(translated) : std::nullopt;
  };

  const std::optional<Size> offset = translate(window.offset, 1);
  if (!offset) {
    return std::nullopt;
  }
  Window result{.offset = *offset, .strides = window.strides};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (is_long(sizes[axis])) {
      const std::optional<Size> stride = translate(window.strides[axis], sizes[axis] - 1);
      if (!stride) {
        return std::nullopt;
      }
      result.strides[axis] = *stride;
    }
  }
  digits.append(headroom);
  return are_not_negative(digits, grounds) ? std::optional(result) : std::nullopt;
}

}  // namespace stoker::ir
