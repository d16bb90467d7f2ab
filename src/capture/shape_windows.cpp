#include <algorithm>

#include "capture/shape_formulas.h"
#include "ir/layout.h"

namespace stoker::capture::formulas {
namespace {

using ir::Size;
using ir::Sizes;

/// How many windows `im2col` finds in an image.
Size windows_in(ShapeCall& call, std::span<const Size, 2> image) {
  Size count = 1;
  for (size_t i = 0; i < 2; ++i) {
    const Size room = image[i] + (2 * call.list("padding", 2)[i]) -
                      (call.list("dilation", 2)[i] * (call.list("kernel_size", 2)[i] - 1)) - 1;
    // There is at least one along each axis, though the product would not show it.
    count *= std::max(ir::floor_divide(room, call.list("stride", 2)[i]) + 1, Size(1));
  }
  return count;
}

Size taps_of(ShapeCall& call) {
  return call.list("kernel_size", 2)[0] * call.list("kernel_size", 2)[1];
}

/// The channels, the height and the width.
std::span<Size, 3> image_in(Sizes& sizes) {
  return std::span(sizes.data(), sizes.size()).last<3>();
}

/// The op needs the remainder to be zero.
Size evenly_divided(Size size, Size divisor) {
  ir::guard_equal(size % divisor, 0);
  return size / divisor;
}

/// ATen gives a convolution to oneDNN from these sizes on. Over volumes, its own kernels do not
/// keep channels last, and so the choice shows in the strides.
void guard_choice_of_kernel(const ir::Type& input, const ir::Type& weight) {
  constexpr int64_t kLargeBatch = 16;
  constexpr int64_t kLargeVolume = 20480;
  if (input.rank() == 5 && !(input.is_contiguous() && weight.is_contiguous())) {
    (void)(weight.sizes[3] * weight.sizes[4] == 1 && input.sizes[0] < kLargeBatch);
    (void)(input.sizes[0] == 1 && input.numel() > kLargeVolume);
  }
}

}  // namespace

Shapes padded(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const Sizes counts = call.list(call.has("pad") ? "pad" : "padding");
  for (size_t i = 0; i < counts.size(); i += 2) {
    Size& size = sizes[sizes.size() - 1 - (i / 2)];
    // A negative count cuts, and must not cut more than there is.
    if (size + ir::lesser(0, counts[i]) + ir::lesser(0, counts[i + 1]) < 0) {
      return std::nullopt;
    }
    size += counts[i] + counts[i + 1];
  }
  return one(sizes);
}

/// Where nothing is added, ATen keeps the order of the axes in memory, and otherwise does not.
Shapes padded_with_constant(ShapeCall& call) {
  if (!call.region("self").type.is_contiguous()) {
    (void)std::ranges::any_of(call.list("pad"), [](Size count) { return count > 0; });
  }
  return padded(call);
}

Shapes reflected(ShapeCall& call) {
  const Sizes& self = call.sizes("self");
  const Sizes counts = call.list("padding");
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] >= self[self.size() - 1 - (i / 2)]) {
      return std::nullopt;
    }
  }
  return padded(call);
}

Shapes convolved(ShapeCall& call) {
  Sizes& input = call.sizes("input");
  Sizes& weight = call.sizes("weight");
  guard_choice_of_kernel(call.region("input").type, call.region("weight").type);
  const size_t axes = weight.size() - 2;
  const bool is_transposed = call.flag("transposed");
  const Size groups = call.size("groups");
  Size channels = is_transposed ? weight[0] : weight[1] * groups;
  call.unify(input[1], channels);
  Sizes sizes{input[0], is_transposed ? weight[1] * groups : weight[0]};
  if (call.has("bias")) {
    call.unify(sizes[1], call.sizes("bias")[0]);
  }
  for (size_t i = 0; i < axes; ++i) {
    const Size stride = call.list("stride", axes)[i];
    const Size shrinkage = (call.list("dilation", axes)[i] * (weight[2 + i] - 1)) + 1 -
                           (2 * call.list("padding", axes)[i]);
    sizes.push_back(is_transposed ? ((input[2 + i] - 1) * stride) + shrinkage +
                                        call.list("output_padding", axes)[i]
                                  : ir::floor_divide(input[2 + i] - shrinkage, stride) + 1);
  }
  return one(sizes);
}

Shapes convolved_backward(ShapeCall& call) {
  Sizes output = convolved(call)->front();
  if (!call.unify(output, call.sizes("grad_output"))) {
    return std::nullopt;
  }
  std::vector<Sizes> results;
  for (size_t i = 0;
       const Sizes& sizes : {call.sizes("input"), call.sizes("weight"), Sizes{output[1]}}) {
    if (call.gives(i++)) {
      results.push_back(sizes);
    }
  }
  return results;
}

Shapes pooled(ShapeCall& call, size_t axes) {
  Sizes sizes = call.sizes("self");
  const Sizes kernel = call.list("kernel_size", axes);
  const Sizes stride = call.list("stride").empty() ? kernel : call.list("stride", axes);
  const Sizes padding = call.list("padding", axes);
  const Sizes dilation = call.has("dilation") ? call.list("dilation", axes) : Sizes(axes, 1);
  for (size_t i = 0; i < axes; ++i) {
    Size& size = sizes[sizes.size() - axes + i];
    Size room = size + (2 * padding[i]) - (dilation[i] * (kernel[i] - 1)) - 1;
    if (call.flag("ceil_mode")) {
      // A last window may hang over the end, but must not start in the padding.
      room = std::min(room + stride[i] - 1, size + padding[i] - 1);
    }
    size = ir::floor_divide(room, stride[i]) + 1;
  }
  return std::vector(call.results(), sizes);
}

Shapes to_columns(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const std::span image = image_in(sizes);
  image[0] *= taps_of(call);
  image[1] = windows_in(call, image.last<2>());
  sizes.pop_back();
  return one(sizes);
}

Shapes from_columns(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const Size windows = sizes.pop_back_val();
  sizes.append(call.list("output_size", 2));
  const std::span image = image_in(sizes);
  image[0] = evenly_divided(image[0], taps_of(call));
  return ir::guard_equal(windows, windows_in(call, image.last<2>())) ? one(sizes) : std::nullopt;
}

Shapes shuffled(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const Size factor = call.size("upscale_factor");
  const std::span image = image_in(sizes);
  image[0] = evenly_divided(image[0], factor * factor);
  image[1] *= factor;
  image[2] *= factor;
  return one(sizes);
}

Shapes unshuffled(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const Size factor = call.size("downscale_factor");
  const std::span image = image_in(sizes);
  image[0] *= factor * factor;
  image[1] = evenly_divided(image[1], factor);
  image[2] = evenly_divided(image[2], factor);
  return one(sizes);
}

Shapes gradient_of(ShapeCall& call, Shapes forward) {
  const bool fits = forward && call.unify(forward->front(), call.sizes("grad_output")) &&
                    (!call.has("indices") || call.unify(forward->front(), call.sizes("indices")));
  return fits ? one(call.sizes("self")) : std::nullopt;
}

}  // namespace stoker::capture::formulas
