#pragma once

// Winograd's F(2x2, 3x3): a square of four outputs from 16 multiplications instead of 36, with the
// saving also in both gradients. Its coefficients are 1 and 1/2. Larger squares save more and lose
// digits.
//
// Note [Cross terms]
// The method multiplies every tap with every pixel of an output's window, and the products that do
// not belong there cancel only up to rounding. Through them an output would see a pixel whose
// weight is zero, lose its digits to a large value that has a small weight, or turn from infinite
// to NaN. So each call looks at its operands, and leaves to the direct sum whatever fails these
// conditions:
// - No weight is zero, and the taps are *level*: their peak magnitudes are within a small factor of
//   each other, and far from overflow.
// - The pixels of the window are level. This is decided for each output alone, or a pixel would
//   change how outputs are rounded that do not read it.
// In the weight's gradient, the output's gradient takes the role of the weight.

#include <cstring>
#include <memory>
#include <optional>

#include "cpu/products/convolution.h"
#include "cpu/products/images.h"
#include "cpu/products/magnitudes.h"
#include "cpu/products/transform_kernel.h"

namespace stoker::cpu::products {

/// One for each pixel of a batch. Threads may write neighbouring ones.
using PixelFlags = std::vector<uint8_t>;

inline bool are_all_set(const PixelFlags& flags) {
  return flags.empty() || std::memchr(flags.data(), 0, flags.size()) == nullptr;
}

class Winograd {
 public:
  /// Empty unless it applies and pays. `from` is read and `to` is computed.
  static std::optional<Winograd> plan(const ConvolutionShape& shape, Direction direction,
                                      const Images& from, const Images& to, ir::DType dtype,
                                      jit::KernelBatch& kernels);

  /// `weight` is the first tap's, with a row for each channel of `from`. Returns which pixels
  /// of `to` are done.
  PixelFlags convolve(const Strided& from, const Strided& weight, int64_t tap_stride,
                      const std::byte* bias, const Strided& to, int workers) const;

  /// Whether `weight_gradient` may be given these images.
  bool suits_weight_gradient(const Strided& from, const Strided& to, int workers) const;
  /// Sets `sums`, which has a row for each channel of `from` and tap, to the weight's gradient over
  /// a share of the images. `extent` counts the channels. Returns whether the result can be used.
  bool weight_gradient(const Strided& from, const Strided& to, const Extent& extent, Share share,
                       const Strided& sums) const;

 private:
  struct Axis {
    int64_t from;
    int64_t to;
    int64_t padding;

    int64_t squares() const { return divide_up(to, 2); }
    Axis reversed() const { return {to, from, 2 - padding}; }
  };
  class Planes;

  Winograd(const std::array<Axis, 2>& axes, bool flips, const Images& from, const Images& to,
           ir::DType dtype, jit::KernelBatch& kernels);

  int64_t squares() const { return from_.batch * axes_[0].squares() * axes_[1].squares(); }
  /// The pixels that a square reads or writes, with `outside` for those beyond the image.
  Addresses16 pixels_of(int64_t square, const Strided& images, bool reads,
                        std::byte* outside) const;
  /// The greatest magnitude in each pixel, and whether any element is zero.
  struct PixelPeaks {
    std::unique_ptr<double[]> peaks;
    bool has_zero = false;
  };
  PixelPeaks pixel_peaks(const Strided& data, const Images& images, int workers) const;
  /// For each pixel that `axes` lead to, whether the `pixels` of its window are level.
  PixelFlags level_windows(const PixelPeaks& pixels, const std::array<Axis, 2>& axes) const;
  void transform(Transform which, const Addresses16& from, const Addresses16& to, int64_t count,
                 const std::byte* bias = nullptr) const;
  using TapPeaks = std::array<double, 9>;
  TapPeaks transform_weight(const Strided& weight, int64_t tap_stride, const Extent& extent,
                            const Panels& packed, int64_t plane_bytes) const;
  /// Returns whether they suit the method.
  bool transform_weights(const Strided& weight, int64_t tap_stride, const Panels& packed,
                         int64_t plane_bytes, int workers) const;

  Tiles tiles_;
  std::array<Axis, 2> axes_;
  /// Whether the taps count backwards, as they do for the input's gradient.
  bool flips_;
  Images from_;
  Images to_;
  std::array<jit::Kernel, kTransforms> transforms_;
  MagnitudeKernel magnitudes_;
  /// The padding, and a missing bias.
  std::vector<std::byte> zeros_;
};

}  // namespace stoker::cpu::products
