#pragma once

// Convolutions over any number of axes, as products that read the images in place.
//
// An image is [batch, pixels, channels], row-major. A weight is [output channels, input channels of
// a group, taps], with any strides. The arguments of each call are the groups, and then for each
// axis a list of the fields of its `Slide`.
//
// Where the target has bfloat16 pairs (Note [Pairs]), the image that is read may be bf16, with an
// even number of channels in a group. The weight is f32 all the same, and is rounded as it is
// packed. A weight's gradient sums over pixels, so it takes i32 images, each of which holds two in
// its words.

#include "cpu/products/native_call.h"
#include "cpu/products/window.h"

namespace stoker::cpu::products {

/// (input, weight, optional bias) -> output. A bias is contiguous.
constexpr std::string_view kConvolve = "stoker::convolve";
/// (output, weight, optional bias) -> input: the gradient, or a transposed convolution.
constexpr std::string_view kConvolveBack = "stoker::convolve_back";
/// (input, output) -> weight.
constexpr std::string_view kWeightGradient = "stoker::convolve_weight_gradient";

struct ConvolutionShape {
  std::vector<Slide> slides;
  int64_t groups = 1;

  static ConvolutionShape of(const ir::CallSpec& spec);
};

NativeRoutine make_convolve(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                            jit::KernelBatch& kernels);
NativeRoutine make_weight_gradient(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                                   jit::KernelBatch& kernels);

}  // namespace stoker::cpu::products
