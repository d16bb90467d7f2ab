// Upsampling. The nearest neighbour is covered at whole factors, where it is a broadcast and its
// backward a sum; at others, ATen's choice turns on roundings that differ between its kernels.
// Linear interpolation is done one axis at a time.

#include <algorithm>

#include "ir/layout.h"
#include "ir/polynomial.h"
#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

using Scale = std::optional<double>;

/// The sizes of `large`, with each spatial axis split into that of `small` and the factor.
Sizes split_sizes(const Sizes& small, const Sizes& large, std::initializer_list<Scale> scales) {
  Sizes sizes{small[0], small[1]};
  for (size_t axis = 2; const Scale& scale : scales) {
    decline_unless(ir::divides(small[axis], large[axis]));
    const int64_t factor = large[axis] / small[axis];
    decline_unless(scale.value_or(factor) == factor);
    sizes.append({small[axis++], factor});
  }
  return sizes;
}

template <class... Scales>
Expr upsample(const Call& call, Expr x, Unused /*output_size*/, Scales... scales) {
  const Sizes sizes = split_sizes(x.sizes(), call.result().sizes, {scales...});
  for (int64_t axis = x.rank(); axis > 2; --axis) {
    x = x.unsqueeze(axis);
  }
  return x.expand(sizes);
}

template <class... Scales>
Expr upsample_backward(Expr grad, Unused /*output_size*/, const Sizes& input, Scales... scales) {
  grad = grad.reshape(split_sizes(input, grad.sizes(), {scales...}));
  Dims factors;
  for (int64_t axis = 3; axis < grad.rank(); axis += 2) {
    factors.push_back(axis);
  }
  return sum(grad, factors);
}

/// The two input positions that each output position along an axis lies between.
struct Neighbours {
  /// `x` gives the rank and the dtype.
  Neighbours(Expr x, int64_t axis, Size input, Size output, bool align_corners, Scale scale) {
    const Expr index = x.iota(output).along(axis, x.rank()).to(widen(x.dtype()));
    const auto ratio = [&](Size a, Size b) {
      return x.number(a).to(index.dtype(), x.builder()) / ir::at_least_one(b);
    };
    Expr position = index;
    if (input != output && align_corners) {
      position = index * ratio(input - 1, output - 1);
    } else if (input != output) {
      const Expr step = scale.value_or(0) > 0 ? index.scalar(1 / *scale) : ratio(input, output);
      position = maximum((index + 0.5) * step - 0.5, 0);
    }
    // ATen copies an axis that keeps its size, whatever the scale, and symbolic sizes may coincide.
    OptionalExpr copies;
    if (!(input - output).is_constant() && !ir::always_at_most(input + 1, output)) {
      copies = eq(x.number(input - output).scalar(), 0);
      position = where(*copies, index, position);
    }
    low = minimum(position.to(DType::I64), input - 1);
    // A weight of zero would not keep out the neighbour's NaN.
    high = input == output ? low : minimum(low + 1, input - 1);
    high = copies ? where(*copies, low, high) : high;
    high_weight = clamp(position - low, 0, 1);
  }

  Expr low;
  Expr high;
  Expr high_weight;
};

template <class... Scales>
Expr interpolate(Expr x, const Sizes& output, bool align_corners, Scales... scales) {
  decline_unless(is_float(x.dtype()));
  for (int64_t axis = 2; const Scale& scale : {scales...}) {
    const Neighbours n(x, axis, x.size(axis), output[axis - 2], align_corners, scale);
    x = fma(gather(x, axis, n.high), n.high_weight, gather(x, axis, n.low) * (1 - n.high_weight));
    ++axis;
  }
  return x;
}

template <class... Scales>
Expr interpolate_backward(Expr grad, Unused /*output_size*/, const Sizes& input, bool align_corners,
                          Scales... scales) {
  for (int64_t axis = 2; const Scale& scale : {scales...}) {
    const Neighbours n(grad, axis, input[axis], grad.size(axis), align_corners, scale);
    const Sizes sizes = with_size(grad.sizes(), axis, input[axis]);
    const Expr lower =
        scatter(grad.full(sizes, 0), axis, n.low, grad * (1 - n.high_weight), Combine::Add);
    grad = scatter(lower, axis, n.high, grad * n.high_weight, Combine::Add);
    ++axis;
  }
  return grad;
}

}  // namespace

void add_resampling_rules(Rules& rules) {
  rules.add({
      {"upsample_nearest1d", upsample<Scale>},
      {"upsample_nearest2d", upsample<Scale, Scale>},
      {"upsample_nearest3d", upsample<Scale, Scale, Scale>},
      {"upsample_nearest1d_backward", upsample_backward<Scale>},
      {"upsample_nearest2d_backward", upsample_backward<Scale, Scale>},
      {"upsample_nearest3d_backward", upsample_backward<Scale, Scale, Scale>},
      {"_upsample_nearest_exact1d", upsample<Scale>},
      {"_upsample_nearest_exact2d", upsample<Scale, Scale>},
      {"_upsample_nearest_exact3d", upsample<Scale, Scale, Scale>},
      {"_upsample_nearest_exact1d_backward", upsample_backward<Scale>},
      {"_upsample_nearest_exact2d_backward", upsample_backward<Scale, Scale>},
      {"_upsample_nearest_exact3d_backward", upsample_backward<Scale, Scale, Scale>},
      {"upsample_linear1d", interpolate<Scale>},
      {"upsample_bilinear2d", interpolate<Scale, Scale>},
      {"upsample_trilinear3d", interpolate<Scale, Scale, Scale>},
      {"upsample_linear1d_backward", interpolate_backward<Scale>},
      {"upsample_bilinear2d_backward", interpolate_backward<Scale, Scale>},
      {"upsample_trilinear3d_backward", interpolate_backward<Scale, Scale, Scale>},
  });
}

}  // namespace stoker::passes::lowering
