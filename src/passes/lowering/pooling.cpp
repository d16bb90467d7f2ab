// Ops over sliding windows. Each position in the window, a tap, is a strided view of the padded
// input, so pooling is pointwise work over those views.

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "ir/polynomial.h"
#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

/// Every tap is a few nodes, and compile time grows with them. Larger windows are left to ATen.
constexpr int64_t kMostTaps = 32;

/// How a window slides along one axis.
struct Slide {
  int64_t axis;
  int64_t kernel;
  int64_t stride;
  int64_t padding = 0;
  int64_t dilation = 1;
  /// The sizes of the input and of the output.
  Size size;
  Size count;
  /// Whether the last window may end beyond the padding.
  bool ceil_mode = false;

  /// The length of the padded axis that the windows cover.
  Size reach() const { return (count - 1) * stride + (kernel - 1) * dilation + 1; }
  /// How far the windows reach past the end of the input. Where that depends on the remainder of a
  /// symbolic size, this is the most that it can be.
  int64_t overhang() const {
    const Size exact = reach() - padding - size;
    return exact.is_constant() ? int64_t{exact} : padding + (ceil_mode ? stride - 1 : 0);
  }
  bool tiles() const { return kernel == stride && padding == 0 && reach() == size; }
  /// Where each window begins in the unpadded input, shaped to broadcast against `x`.
  Expr starts(Expr x) const { return x.iota(count).along(axis, x.rank()) * stride - padding; }
};
using Slides = std::vector<Slide>;

/// ATen takes one number for all axes, or one for each.
int64_t entry(const Dims& numbers, int64_t index) {
  return numbers[numbers.size() == 1 ? 0 : index];
}

/// The slides over the last `spatial` axes.
Slides slides_of(int64_t spatial, const Sizes& input, const Sizes& output, const Dims& kernel,
                 const Dims& stride, const Dims& padding, const Dims& dilation, bool ceil_mode) {
  Slides slides;
  int64_t taps = 1;
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t axis = std::ssize(input) - spatial + i;
    slides.push_back({.axis = axis,
                      .kernel = entry(kernel, i),
                      .stride = entry(stride.empty() ? kernel : stride, i),
                      .padding = entry(padding, i),
                      .dilation = entry(dilation, i),
                      .size = input[axis],
                      .count = output[axis],
                      .ceil_mode = ceil_mode});
    // `ceil_mode` lets the one window of a global pool be longer than its axis.
    if (Slide& s = slides.back(); s.count == 1 && s.padding == 0 && s.dilation == 1 &&
                                  s.size.is_constant() && s.kernel >= s.size) {
      s.kernel = s.stride = s.size;
    }
    taps *= slides.back().kernel;
  }
  decline_unless(taps <= kMostTaps || std::ranges::all_of(slides, &Slide::tiles));
  return slides;
}

/// Adaptive pooling, where all its windows are alike.
Slides adaptive_slides(int64_t spatial, const Sizes& input, const Sizes& output) {
  Dims kernel;
  for (size_t axis = input.size() - spatial; axis < input.size(); ++axis) {
    decline_unless(output[axis] != 0 && ir::divides(output[axis], input[axis]));
    kernel.push_back(input[axis] / output[axis]);
  }
  return slides_of(spatial, input, output, kernel, kernel, {0}, {1}, false);
}

struct Tap {
  Expr values;
  /// How far it lies from the window's first tap, in elements of one unpadded image.
  Size offset = 0;
};

/// In row-major order.
std::vector<Tap> taps_of(Expr x, const Slides& slides, Scalar fill) {
  Sizes before(x.rank(), 0);
  Sizes after(x.rank(), 0);
  for (const Slide& slide : slides) {
    before[slide.axis] = slide.padding;
    after[slide.axis] = slide.overhang();
  }
  std::vector<Tap> taps{{.values = pad(x, before, after, fill)}};
  for (const Slide& slide : slides) {
    std::vector<Tap> finer;
    for (const Tap& tap : taps) {
      for (int64_t k = 0; k < slide.kernel; ++k) {
        const int64_t start = k * slide.dilation;
        finer.push_back({.values = tap.values.slice(slide.axis, start, slide.count, slide.stride),
                         .offset = tap.offset * slide.size + start});
      }
    }
    taps = std::move(finer);
    decline_unless(std::ssize(taps) <= kMostTaps);
  }
  return taps;
}

/// As in ATen, the first of equal maxima wins, and the last NaN.
Results max_over(Expr x, const Slides& slides) {
  decline_unless(is_float(x.dtype()) &&
                 x.count(axis_range(slides.front().axis, x.rank())) < 1 << 30);
  Expr corner = x.iota(0).scalar(0);
  Expr first_inside = corner;
  for (const Slide& slide : slides) {
    const Expr start = slide.starts(x);
    const Expr skipped = (maximum(-start, 0) + (slide.dilation - 1)) / slide.dilation;
    corner = corner * slide.size + start;
    first_inside = first_inside * slide.size + skipped * slide.dilation;
  }
  // The padding is -inf, which never wins. 32-bit offsets fill a vector as f32 does.
  const std::vector<Tap> taps = taps_of(x, slides, -kInfinity);
  Expr best = taps.front().values;
  Expr offset = first_inside.to(DType::I32);
  for (const Tap& tap : std::span(taps).subspan(1)) {
    const Expr wins = (tap.values > best) | is_nan(tap.values);
    best = where(wins, tap.values, best);
    offset = where(wins, tap.offset, offset);
  }
  return {best, offset + corner.to(DType::I32)};
}

template <int64_t kSpatial>
Results max_pool(const Call& call, Expr x, const Dims& kernel, const Dims& stride,
                 const Dims& padding, const Dims& dilation, bool ceil_mode) {
  return max_over(x, slides_of(kSpatial, x.sizes(), call.result().sizes, kernel, stride, padding,
                               dilation, ceil_mode));
}

template <int64_t kSpatial>
Results adaptive_max_pool(const Call& call, Expr x, Unused /*output_size*/) {
  return max_over(x, adaptive_slides(kSpatial, x.sizes(), call.result().sizes));
}

/// Puts `values` at `indices`, which count within one image, into a result that is otherwise zero.
Expr unpool(const Call& call, int64_t spatial, Expr values, Expr indices, Combine combine) {
  const auto flat_images = [spatial](Expr x) {
    return x.regroup(x.rank() - spatial, x.rank(),
                     {x.count(axis_range(x.rank() - spatial, x.rank()))});
  };
  const Expr base = flat_images(call.full(0));
  const int64_t axis = base.rank() - 1;
  return scatter(base, axis, flat_images(indices), flat_images(values), combine);
}

template <int64_t kSpatial>
Expr adaptive_max_pool_backward(const Call& call, Expr grad, Unused /*x*/, Expr indices) {
  return unpool(call, kSpatial, grad, indices, Combine::Add);
}

template <int64_t kSpatial>
Expr max_pool_backward(const Call& call, Expr grad, Unused /*x*/, Unused /*kernel*/,
                       Unused /*stride*/, Unused /*padding*/, Unused /*dilation*/,
                       Unused /*ceil_mode*/, Expr indices) {
  return unpool(call, kSpatial, grad, indices, Combine::Add);
}

template <int64_t kSpatial>
Expr max_unpool(const Call& call, Expr x, Expr indices, Rest /*sizes*/) {
  const Size pixels = call.empty().count(axis_range(x.rank() - kSpatial, x.rank()));
  check((indices >= 0) & (indices < pixels), "an index is out of bounds");
  return unpool(call, kSpatial, x, indices, Combine::Assign);
}

Expr sum_over(Expr x, const Slides& slides) {
  decline_unless(is_float(x.dtype()));
  if (!std::ranges::all_of(slides, &Slide::tiles)) {
    Expr total;
    for (const Tap& tap : taps_of(x, slides, 0)) {
      total = total.defined() ? total + tap.values : tap.values;
    }
    return total;
  }
  const int64_t batch = slides.front().axis;
  Sizes split;
  Dims within;
  Sizes counts;
  for (const Slide& slide : slides) {
    split.append({slide.count, slide.kernel});
    within.push_back(batch + std::ssize(split) - 1);
    counts.push_back(slide.count);
  }
  const Expr total = sum(x.regroup(batch, x.rank(), split), within);
  return total.regroup(batch, total.rank(), counts);
}

/// The transpose of reading windows along one axis. `windows` has two axes in its place, for the
/// window and the tap, and may be broadcast along the second.
Expr fold(Expr windows, const Slide& slide) {
  const int64_t axis = slide.axis;
  windows = windows.stretch(axis + 1, slide.kernel);
  if (slide.tiles() && slide.dilation == 1) {
    return windows.regroup(axis, axis + 2, {slide.size});
  }
  decline_unless(slide.kernel <= kMostTaps);
  const auto tap = [&](int64_t k) {
    return windows.slice(axis + 1, k, 1).regroup(axis + 1, axis + 2, {});
  };
  const Sizes sizes = with_size(
      tap(0).sizes(), axis, slide.padding + slide.size + std::max<int64_t>(slide.overhang(), 0));
  Expr total = windows.widened().full(sizes, 0);
  for (int64_t k = 0; k < slide.kernel; ++k) {
    Part part(total);
    part.slice(axis, k * slide.dilation, slide.count, slide.stride);
    total = part.replaced_with(part.read() + tap(k));
  }
  return total.slice(axis, slide.padding, slide.size);
}

/// Gives each input element the sum of `shares` over the windows that hold it.
Expr spread(Expr shares, const Slides& slides) {
  if (std::ranges::all_of(slides, &Slide::tiles)) {
    for (auto slide = slides.rbegin(); slide != slides.rend(); ++slide) {
      shares = shares.unsqueeze(slide->axis + 1).stretch(slide->axis + 1, slide->kernel);
    }
    return shares;
  }
  for (const Slide& slide : slides) {
    if (slide.size.is_constant() || slide.kernel != slide.stride || slide.padding != 0) {
      shares = fold(shares.unsqueeze(slide.axis + 1), slide);
    } else {
      // The windows tile the axis but for a remainder. Unlike updates, this fuses with its users.
      const Expr position = shares.iota(slide.size).along(slide.axis, shares.rank());
      const Expr window = position / slide.kernel;
      shares = where(window < slide.count, gather(shares, slide.axis, window), 0);
    }
  }
  return shares;
}

/// What each window's sum is divided by.
Expr window_sizes(Expr x, const Slides& slides, bool count_padding, std::optional<int64_t> given) {
  Expr product = x.widened().scalar(given.value_or(1));
  for (const Slide& slide : given ? Slides() : slides) {
    const int64_t margin = count_padding ? slide.padding : 0;
    if (margin == slide.padding && slide.overhang() <= margin) {
      product = product * slide.kernel;
    } else {
      const Expr start = slide.starts(x);
      product =
          product * (minimum(start + slide.kernel, slide.size + margin) - maximum(start, -margin));
    }
  }
  return product;
}

template <int64_t kSpatial>
Expr avg_pool(const Call& call, Expr x, const Dims& kernel, const Dims& stride, const Dims& padding,
              bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
  const Slides slides =
      slides_of(kSpatial, x.sizes(), call.result().sizes, kernel, stride, padding, {1}, ceil_mode);
  return sum_over(x, slides) / window_sizes(x, slides, count_padding, divisor);
}

template <int64_t kSpatial>
Expr avg_pool_backward(Expr grad, Expr x, const Dims& kernel, const Dims& stride,
                       const Dims& padding, bool ceil_mode, bool count_padding,
                       std::optional<int64_t> divisor) {
  const Slides slides =
      slides_of(kSpatial, x.sizes(), grad.sizes(), kernel, stride, padding, {1}, ceil_mode);
  return spread(grad / window_sizes(x, slides, count_padding, divisor), slides);
}

template <int64_t kSpatial>
Expr adaptive_avg_pool(const Call& call, Expr x, Unused /*output_size*/) {
  const Slides slides = adaptive_slides(kSpatial, x.sizes(), call.result().sizes);
  return sum_over(x, slides) / window_sizes(x, slides, true, std::nullopt);
}

template <int64_t kSpatial>
Expr adaptive_avg_pool_backward(Expr grad, Expr x) {
  const Slides slides = adaptive_slides(kSpatial, x.sizes(), grad.sizes());
  return spread(grad / window_sizes(x, slides, true, std::nullopt), slides);
}

Expr unfold_backward(Expr grad, const Sizes& sizes, int64_t dim, int64_t kernel, int64_t stride) {
  decline_unless(!sizes.empty() && grad.numel() != 0);
  const int64_t axis = dim < 0 ? dim + std::ssize(sizes) : dim;
  Dims order = axis_range(0, grad.rank() - 1);
  order.insert(order.begin() + axis + 1, grad.rank() - 1);
  return fold(grad.permute(order), {.axis = axis,
                                    .kernel = kernel,
                                    .stride = stride,
                                    .size = sizes[axis],
                                    .count = grad.size(axis)});
}

}  // namespace

void add_pooling_rules(Rules& rules) {
  rules.add({
      {"max_pool2d_with_indices", max_pool<2>},
      {"max_pool3d_with_indices", max_pool<3>},
      {"max_pool2d_with_indices_backward", max_pool_backward<2>},
      {"max_pool3d_with_indices_backward", max_pool_backward<3>},
      {"adaptive_max_pool2d", adaptive_max_pool<2>},
      {"adaptive_max_pool3d", adaptive_max_pool<3>},
      {"adaptive_max_pool2d_backward", adaptive_max_pool_backward<2>},
      {"adaptive_max_pool3d_backward", adaptive_max_pool_backward<3>},
      {"max_unpool2d", max_unpool<2>},
      {"max_unpool3d", max_unpool<3>},
      {"avg_pool2d", avg_pool<2>},
      {"avg_pool3d", avg_pool<3>},
      {"avg_pool2d_backward", avg_pool_backward<2>},
      {"avg_pool3d_backward", avg_pool_backward<3>},
      {"_adaptive_avg_pool2d", adaptive_avg_pool<2>},
      {"_adaptive_avg_pool3d", adaptive_avg_pool<3>},
      {"_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward<2>},
      {"_adaptive_avg_pool3d_backward", adaptive_avg_pool_backward<3>},
      {"unfold_backward", unfold_backward},
  });
}

}  // namespace stoker::passes::lowering
