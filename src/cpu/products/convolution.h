#pragma once

// Convolutions over any number of axes, as products that read the images in place.
//
// An image is [batch, pixels, channels], row-major. A weight is [output channels, input channels of
// a group, taps], with any strides. The arguments of each call are the groups, and then for each
// axis a list of the fields of its `Slide`.

#include "cpu/products/native_call.h"
#include "cpu/products/window.h"

namespace stoker::cpu::products {

/// (input, weight, optional bias) -> output. A bias is contiguous.
constexpr std::string_view kConvolve = "stoker::convolve";
/// (output, weight, optional bias) -> input: the gradient, or a transposed convolution.
constexpr std::string_view kConvolveBack = "stoker::convolve_back";
/// (input, output) -> weight.
constexpr std::string_view kWeightGradient = "stoker::convolve_weight_gradient";

// Note [Short sums]
// Rounding in a forward pass decides on which side of a ReLU a value near zero falls, and one such
// value moves the gradients of all earlier layers by far more than rounding does. The error of a
// running sum grows with the root of its length, so a forward convolution adds up short sums.
constexpr int64_t kShortSum = 16;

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
