#include "cpu/products/winograd.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <numeric>
#include <ranges>

#include "cpu/products/blocking.h"
#include "cpu/products/scratch.h"
#include "cpu/products/taps.h"
#include "support/check.h"

namespace stoker::cpu::products {
namespace {

constexpr int64_t kPlanes = 16;
constexpr int64_t kTaps = 9;
/// The squares and the output channels that are transformed and multiplied at a time.
constexpr int64_t kSquareBlock = 8 * Tiles::kHeight;
constexpr int64_t kColumnBlock = 64;

Addresses16 spaced(std::byte* first, int64_t stride) {
  Addresses16 addresses;
  for (int64_t i = 0; i < kPlanes; ++i) {
    addresses[i] = first + (i * stride);
  }
  return addresses;
}

/// The peak magnitudes of some taps or pixels. See Note [Cross terms].
class Peaks {
 public:
  Peaks() = default;
  explicit Peaks(double peak) : lowest_(peak), highest_(peak) {}

  void add(const Peaks& more) {
    lowest_ = std::min(lowest_, more.lowest_);
    highest_ = std::max(highest_, more.highest_);
  }
  bool are_level() const { return highest_ <= kMostRatio * lowest_ && highest_ < kMostMagnitude; }

 private:
  /// A cross term costs at most five bits. The windows of resnet18 stay within this ratio.
  static constexpr double kMostRatio = 32;
  /// Float32 holds the sum of 2^27 products of two such numbers.
  static constexpr double kMostMagnitude = 0x1p50;

  double lowest_ = std::numeric_limits<double>::infinity();
  double highest_ = 0;
};

}  // namespace

/// One matrix for each element of a transformed square.
class Winograd::Planes {
 public:
  Planes(int64_t rows, int64_t columns, int64_t element)
      : first_{nullptr, spread(columns * element), element},
        stride_(spread(rows * first_.row)),
        scratch_(kPlanes * stride_) {
    first_.data = scratch_.data();
  }

  Strided operator[](int64_t plane) const {
    return {first_.data + (plane * stride_), first_.row, first_.column};
  }
  Addresses16 row(int64_t i) const { return spaced(first_.at(i, 0).data, stride_); }

 private:
  Strided first_;
  int64_t stride_;
  Scratch scratch_;
};

std::optional<Winograd> Winograd::plan(const ConvolutionShape& shape, Direction direction,
                                       const Images& from, const Images& to, ir::DType dtype,
                                       jit::KernelBatch& kernels) {
  const auto is_plain = [](const Slide& s) {
    return s.kernel == 3 && s.stride == 1 && s.dilation == 1;
  };
  const int64_t lanes = kernels.target().lanes(dtype);
  if (shape.groups != 1 || shape.slides.size() != 2 ||
      !std::ranges::all_of(shape.slides, is_plain) || from.channels % lanes != 0 ||
      to.channels % lanes != 0) {
    return std::nullopt;
  }
  const bool flips = direction == Direction::OutputToInput;
  const auto axis = [&](const Slide& s) {
    const Axis forward{s.input, s.output, s.padding};
    return flips ? forward.reversed() : forward;
  };
  // Made before it is known to pay, so that another size of image needs no new kernel.
  Winograd method({axis(shape.slides[0]), axis(shape.slides[1])}, flips, from, to, dtype, kernels);

  // In multiply-adds for each pair of channels. Checking and transforming a channel of a square
  // takes as long as 8 whole vectors of them, and a pair's weights as long as 150.
  const auto direct = [](const Slide& s) {
    return static_cast<double>((3 * s.output) - (2 * s.padding));
  };
  const auto channel = static_cast<double>(8 * lanes);
  const double each = kPlanes + (channel / static_cast<double>(from.channels)) +
                      (channel / static_cast<double>(to.channels));
  const bool pays =
      (each * static_cast<double>(method.squares())) + 150 <
      0.85 * direct(shape.slides[0]) * direct(shape.slides[1]) * static_cast<double>(from.batch);
  return pays ? std::optional(std::move(method)) : std::nullopt;
}

Winograd::Winograd(const std::array<Axis, 2>& axes, bool flips, const Images& from,
                   const Images& to, ir::DType dtype, jit::KernelBatch& kernels)
    : tiles_(dtype, kernels),
      axes_(axes),
      flips_(flips),
      from_(from),
      to_(to),
      magnitudes_(dtype, kernels),
      zeros_(std::max(from.channels, to.channels) * from.element) {
  for (int i = 0; i < kTransforms; ++i) {
    const std::string name = concat("winograd_", i, '_', ir::name_of(dtype));
    transforms_.at(i) = kernels.add(name, name, [=](jit::VectorBuilder& b) {
      emit_transform(b, static_cast<Transform>(i), dtype);
    });
  }
}

Addresses16 Winograd::pixels_of(int64_t square, const Strided& images, bool reads,
                                std::byte* outside) const {
  const auto [down, across] = axes_;
  const int64_t line = square / across.squares();
  const int64_t image = line / down.squares();
  const int64_t top = (2 * (line - (image * down.squares()))) - (reads ? down.padding : 0);
  const int64_t left = (2 * (square - (line * across.squares()))) - (reads ? across.padding : 0);
  const int64_t height = reads ? down.from : down.to;
  const int64_t width = reads ? across.from : across.to;
  const int64_t side = reads ? 4 : 2;
  Addresses16 pixels;
  auto* pixel = pixels.begin();
  for (int64_t y = top; y < top + side; ++y) {
    for (int64_t x = left; x < left + side; ++x) {
      const bool inside = y >= 0 && y < height && x >= 0 && x < width;
      *pixel++ = inside ? images.at((((image * height) + y) * width) + x, 0).data : outside;
    }
  }
  return pixels;
}

Winograd::PixelPeaks Winograd::pixel_peaks(const Strided& data, const Images& images,
                                           int workers) const {
  const int64_t count = images.batch * images.pixels;
  auto peaks = std::make_unique_for_overwrite<double[]>(count);
  std::atomic<bool> has_zero = false;
  run_tasks(workers, workers, [&](int64_t task) {
    const Share share{task, workers};
    const int64_t first = share.begin(count);
    if (magnitudes_(data.at(first, 0), share.end(count) - first, images.channels,
                    peaks.get() + first)
            .least == 0) {
      has_zero = true;
    }
  });
  return {std::move(peaks), has_zero};
}

PixelFlags Winograd::level_windows(const PixelPeaks& pixels,
                                   const std::array<Axis, 2>& axes) const {
  const Axis down = axes[0];
  const Axis across = axes[1];
  const int64_t lines = from_.batch * down.to;
  PixelFlags level(lines * across.to);
  constexpr double kCyclesPerPixel = 5;
  const int workers = useful_threads(kCyclesPerPixel * static_cast<double>(level.size()));
  run_tasks(workers, workers, [&](int64_t task) {
    const Share share{task, workers};
    // Of the three rows that a line reads, with the padding on both sides.
    const int64_t left = std::max<int64_t>(across.padding, 0);
    std::vector<Peaks> columns(left + std::max(across.from, across.to + 2 - across.padding));
    for (int64_t line = share.begin(lines); line < share.end(lines); ++line) {
      const double* image = pixels.peaks.get() + (line / down.to * down.from * across.from);
      const int64_t top = (line % down.to) - down.padding;
      std::ranges::fill(columns, Peaks());
      for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + 3, down.from); ++y) {
        for (int64_t x = 0; x < across.from; ++x) {
          columns[left + x].add(Peaks(image[(y * across.from) + x]));
        }
      }
      const Peaks* window = columns.data() + (left - across.padding);
      uint8_t* flags = &level[line * across.to];
      for (int64_t x = 0; x < across.to; ++x) {
        Peaks peaks = window[x];
        peaks.add(window[x + 1]);
        peaks.add(window[x + 2]);
        flags[x] = peaks.are_level() ? 1 : 0;
      }
    }
  });
  return level;
}

void Winograd::transform(Transform which, const Addresses16& from, const Addresses16& to,
                         int64_t count, const std::byte* bias) const {
  transforms_[static_cast<int>(which)].as<TransformKernel>()(
      &from, &to, bias != nullptr ? bias : zeros_.data(), count * tiles_.element());
}

/// Some rows of one panel of each plane. Gives the peak of each tap, or 0 if it has a zero.
Winograd::TapPeaks Winograd::transform_weight(const Strided& weight, int64_t tap_stride,
                                              const Extent& extent, const Panels& packed,
                                              int64_t plane_bytes) const {
  const int64_t stride = spread(extent.rows * packed.row);
  const Scratch scratch(kPlanes * stride);
  const Addresses16 taps = spaced(scratch.data(), stride);
  const auto of_tap = [&](int64_t tap) {
    return tiles_.packed(taps[flips_ ? kTaps - 1 - tap : tap], extent.rows);
  };
  pack_taps(tiles_, {weight, tap_stride, kTaps}, of_tap, extent.rows, extent.columns);
  TapPeaks peaks;
  for (int64_t tap = 0; tap < kTaps; ++tap) {
    const Magnitudes found =
        magnitudes_({taps[tap], packed.row, tiles_.element()}, extent.rows, extent.columns);
    peaks[tap] = found.least == 0 ? 0 : found.greatest;
  }
  transform(Transform::FromWeight, taps, spaced(packed.data, plane_bytes),
            extent.rows * tiles_.width());
  return peaks;
}

bool Winograd::transform_weights(const Strided& weight, int64_t tap_stride, const Panels& packed,
                                 int64_t plane_bytes, int workers) const {
  const int64_t rows = tiles_.lanes();
  const int64_t down = from_.channels / rows;
  std::vector<TapPeaks> parts(down * divide_up(to_.channels, tiles_.width()));
  run_tasks(std::ssize(parts), workers, [&](int64_t part) {
    const int64_t row = part % down * rows;
    const int64_t column = part / down * tiles_.width();
    parts[part] = transform_weight(weight.at(row, column), tap_stride,
                                   {rows, std::min(tiles_.width(), to_.channels - column)},
                                   packed.at(row, part / down), plane_bytes);
  });
  // The taps of each panel must be level.
  for (int64_t first = 0; first < std::ssize(parts); first += down) {
    Peaks peaks;
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const auto [least, greatest] =
          std::ranges::minmax(std::span(parts).subspan(first, down), {},
                              [&](const TapPeaks& part) { return part[tap]; });
      if (least[tap] == 0) {
        return false;
      }
      peaks.add(Peaks(greatest[tap]));
    }
    if (!peaks.are_level()) {
      return false;
    }
  }
  return true;
}

PixelFlags Winograd::convolve(const Strided& from, const Strided& weight, int64_t tap_stride,
                              const std::byte* bias, const Strided& to, int workers) const {
  const int64_t size = tiles_.element();
  const int64_t plane_bytes = spread(tiles_.packed_bytes(from_.channels, to_.channels));
  const Scratch weights(kPlanes * plane_bytes);
  const auto packed = [&](int64_t plane) {
    return tiles_.packed(weights.data() + (plane * plane_bytes), from_.channels);
  };
  const bool suits = transform_weights(weight, tap_stride, packed(0), plane_bytes, workers);
  PixelFlags done = suits ? level_windows(pixel_peaks(from, from_, workers), axes_)
                          : PixelFlags(to_.batch * to_.pixels);
  if (std::ranges::none_of(done, std::identity())) {
    return done;
  }

  // Threads that have few squares each would all read every weight, so they share the channels too.
  const int64_t column_blocks = divide_up(to_.channels, kColumnBlock);
  const int64_t least_down = divide_up(squares(), kSquareBlock);
  const int64_t across =
      std::gcd(column_blocks, std::bit_floor<uint64_t>(std::max<int64_t>(workers / least_down, 1)));
  const int64_t down = round_up(least_down, workers / across);
  const int64_t block = divide_up(squares(), down);
  auto* zeros = const_cast<std::byte*>(zeros_.data());
  // See Note [Short sums].
  const int64_t sum_length = flips_ ? kWholeSum : std::max(kShortSum / 2, from_.channels / 4);
  run_tasks(down * across, workers, [&](int64_t task) {
    const Share share{task / across, down};
    const Share channels{task % across, across};
    const int64_t first = share.begin(squares());
    const int64_t count = share.end(squares()) - first;
    const Planes inputs(block, from_.channels, size);
    const Planes products(block, kColumnBlock, size);
    const Scratch discarded(kColumnBlock * size);
    for (int64_t i = 0; i < count; ++i) {
      transform(Transform::FromInput, pixels_of(first + i, from, true, zeros), inputs.row(i),
                from_.channels);
    }
    for (int64_t j = channels.begin(column_blocks) * kColumnBlock;
         j < channels.end(column_blocks) * kColumnBlock; j += kColumnBlock) {
      const int64_t columns = std::min(kColumnBlock, to_.channels - j);
      for (int64_t plane = 0; plane < kPlanes; ++plane) {
        tiles_.multiply(inputs[plane], packed(plane).at(0, j / tiles_.width()), products[plane], {},
                        {count, columns, from_.channels}, sum_length);
      }
      for (int64_t i = 0; i < count; ++i) {
        transform(Transform::ToOutput, products.row(i),
                  pixels_of(first + i, to.at(0, j), false, discarded.data()), columns,
                  bias != nullptr ? bias + (j * size) : nullptr);
      }
    }
  });
  return done;
}

bool Winograd::suits_weight_gradient(const Strided& from, const Strided& to, int workers) const {
  const PixelPeaks gradient = pixel_peaks(to, to_, workers);
  return !gradient.has_zero &&
         are_all_set(level_windows(gradient, {axes_[0].reversed(), axes_[1].reversed()})) &&
         are_all_set(level_windows(pixel_peaks(from, from_, workers), axes_));
}

bool Winograd::weight_gradient(const Strided& from, const Strided& to, const Extent& extent,
                               Share share, const Strided& sums) const {
  const int64_t size = tiles_.element();
  const int64_t begin = share.begin(squares());
  const int64_t end = share.end(squares());
  const Planes inputs(kSquareBlock, extent.rows, size);
  const Planes outputs(kSquareBlock, extent.columns, size);
  const Planes totals(extent.rows, extent.columns, size);
  auto* zeros = const_cast<std::byte*>(zeros_.data());
  // Even a share of no squares sets the totals.
  for (int64_t first = begin; first < end || first == begin; first += kSquareBlock) {
    const int64_t count = std::min(kSquareBlock, end - first);
    for (int64_t i = 0; i < count; ++i) {
      transform(Transform::FromInput, pixels_of(first + i, from, true, zeros), inputs.row(i),
                extent.rows);
      transform(Transform::FromOutput, pixels_of(first + i, to, false, zeros), outputs.row(i),
                extent.columns);
    }
    for (int64_t plane = 0; plane < kPlanes; ++plane) {
      tiles_.multiply(inputs[plane].transposed(), tiles_.in_place(outputs[plane]), totals[plane],
                      first == begin ? Strided() : totals[plane],
                      {extent.rows, extent.columns, count});
    }
  }
  // A tap that misses an input at the border, which the others read, holds their rounding errors.
  for (int64_t i = 0; i < extent.rows; ++i) {
    const Strided taps = sums.at(i * kTaps, 0);
    transform(Transform::ToWeight, totals.row(i), spaced(taps.data, taps.row), extent.columns);
    Peaks peaks;
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      peaks.add(Peaks(magnitudes_(taps.at(tap, 0), 1, extent.columns).greatest));
    }
    if (!peaks.are_level()) {
      return false;
    }
  }
  return true;
}

}  // namespace stoker::cpu::products
