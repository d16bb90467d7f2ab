// The rows of the product are the pixels of a region, and its depth is their taps and channels.
// A depthwise convolution has no depth in channels, and is vectorised along them instead.

#include "cpu/products/convolution.h"

#include <algorithm>
#include <numeric>

#include "cpu/products/blocking.h"
#include "cpu/products/images.h"
#include "cpu/products/scratch.h"
#include "cpu/products/taps.h"
#include "cpu/products/winograd.h"

namespace stoker::cpu::products {
namespace {

using Segments = c10::SmallVector<Tables::Segment, 32>;

class Convolve {
 public:
  Convolve(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
           jit::KernelBatch& kernels)
      : tiles_(operands[0].dtype, kernels, Tiles::Use::Tables),
        size_(tiles_.element()),
        from_(operands[0]),
        to_(spec.results[0]),
        back_(spec.name == kConvolveBack),
        has_bias_(operands.size() > 2),
        taps_(operands[1].sizes[2]) {
    const ConvolutionShape shape = ConvolutionShape::of(spec);
    const Direction direction = back_ ? Direction::OutputToInput : Direction::InputToOutput;
    regions_ = regions_of(shape.slides, direction);
    if (tiles_.depth_step() == 1) {
      winograd_ = Winograd::plan(shape, direction, from_, to_, operands[0].dtype, kernels);
    }
    groups_ = shape.groups;
    depth_ = from_.channels / groups_;
    columns_ = to_.channels / groups_;

    const ir::Dims& strides = operands[1].strides;
    weight_ = {nullptr, strides[1] * size_, strides[0] * size_};
    weight_group_ = (back_ ? depth_ : columns_) * weight_.column;
    weight_tap_ = strides[2] * size_;
    if (back_) {
      weight_ = weight_.transposed();
    }

    // A block of the weight fills half of L2, and is wide enough to pay for reading the image.
    const int64_t capacity = kernels.target().l2_bytes / 2 / (taps_ * tiles_.term());
    column_block_ = even_part(columns_, std::max<int64_t>(capacity / depth_, 64), tiles_.width());
    depth_block_ = even_part(depth_, capacity / column_block_, tiles_.depth_step());
    for (const ImageRegion& region : regions_) {
      pairs_ += from_.batch * std::ssize(region.pixels) * (std::ssize(region.taps) + 1);
    }
  }

  void operator()(std::span<void* const> pointers) const {
    const Operands operands{from_.matrix(pointers[0]),
                            {static_cast<std::byte*>(pointers[1]), weight_.row, weight_.column},
                            {has_bias_ ? static_cast<std::byte*>(pointers[2]) : nullptr, 0, size_},
                            to_.matrix(pointers.back())};
    depth_ == 1 && columns_ == 1 ? run_depthwise(operands) : run_dense(operands);
  }

 private:
  struct Operands {
    Strided from;
    /// Of the first tap and group: depth by columns.
    Strided weight;
    Strided bias;
    Strided to;
  };

  int threads(int64_t multiply_adds_per_pair) const {
    return useful_threads(static_cast<double>(pairs_) *
                          static_cast<double>(multiply_adds_per_pair) /
                          static_cast<double>(tiles_.lanes()));
  }

  void run_dense(const Operands& x) const {
    const int workers = threads(depth_ * to_.channels);
    PixelFlags done;
    if (winograd_) {
      done = winograd_->convolve(x.from, x.weight, weight_tap_, x.bias.data, x.to, workers);
      if (are_all_set(done)) {
        return;
      }
    }
    // Threads that share a block of columns each pack it, which is cheap only beside many pixels.
    int64_t block = column_block_;
    if (from_.batch * to_.pixels < 16 * columns_ && groups_ == 1) {
      const int64_t count = round_up(divide_up(columns_, block), workers);
      block = round_up(divide_up(columns_, count), tiles_.width());
    }
    const int64_t blocks = divide_up(columns_, block);
    const int64_t parts = workers / std::gcd<int64_t>(workers, groups_ * blocks);
    run_tasks(parts * groups_ * blocks, workers, [&](int64_t task) {
      const int64_t group = task / blocks % groups_;
      const int64_t first = task % blocks * block;
      const int64_t channel = (group * columns_) + first;
      Operands part{x.from.at(0, group * depth_), x.weight.at(0, first),
                    has_bias_ ? x.bias.at(0, channel) : x.bias, x.to.at(0, channel)};
      part.weight.data += group * weight_group_;
      run_block(part, std::min(block, columns_ - first), {task / blocks / groups_, parts}, done);
    });
  }

  /// Skips the pixels that are `done`, if that is not empty.
  void run_block(const Operands& x, int64_t columns, Share share, const PixelFlags& done) const {
    const Scratch scratch(tiles_.packed_bytes(taps_ * depth_block_, columns));
    for (int64_t k = 0; k < depth_; k += depth_block_) {
      const int64_t depth = std::min(depth_block_, depth_ - k);
      const Panels packed = tiles_.packed(scratch.data(), taps_ * depth);
      const auto of_tap = [&](int64_t tap) { return packed.at(tap * depth, 0); };
      pack_taps(tiles_, {x.weight.at(k, 0), weight_tap_, taps_}, of_tap, depth, columns);
      for (const ImageRegion& region : regions_) {
        const Segments segments = segments_of(region, x.from.row, packed.row, depth);
        const int64_t sum_length = has_short_sums() && !segments.empty()
                                       ? divide_up(kShortSum / 2, segments[0].depth)
                                       : kWholeSum;
        for_pixels(region, from_, to_, share, [&](std::span<Tables::Row> rows) {
          if (!done.empty()) {
            const auto is_done = [&](const Tables::Row& row) { return done[row.c] != 0; };
            rows = {rows.begin(), std::ranges::remove_if(rows, is_done).begin()};
          }
          tiles_.multiply(x.from.at(0, k), packed, x.to, k == 0 ? x.bias : x.to, {rows, segments},
                          columns, sum_length);
        });
      }
    }
  }

  /// See Note [Short sums].
  bool has_short_sums() const { return !back_ && tiles_.depth_step() == 1; }

  Segments segments_of(const ImageRegion& region, int64_t pixel_bytes, int64_t weight_row,
                       int64_t depth) const {
    Segments segments;
    // Several taps already cut the sum into pieces.
    const int64_t piece = has_short_sums() && taps_ == 1 ? even_part(depth, kShortSum, 4) : depth;
    for (const ImageRegion::Tap& tap : region.taps) {
      for (int64_t k = 0; k < depth; k += piece) {
        const Tables::Segment segment{(tap.shift * pixel_bytes) + (k * tiles_.term()),
                                      ((tap.index * depth) + k) * weight_row,
                                      std::min(piece, depth - k)};
        if (has_short_sums() && !segments.empty() &&
            segments.back().depth + segment.depth > kShortSum) {
          segments.push_back(segment);
        } else {
          append(segments, segment, tiles_.term(), weight_row);
        }
      }
    }
    return segments;
  }

  void run_depthwise(const Operands& x) const {
    const int64_t line = round_up(groups_ * size_, 64);
    const Scratch scratch(taps_ * line);
    tiles_.pack({x.weight.data, weight_tap_, weight_group_},
                tiles_.in_place({scratch.data(), line}), taps_, groups_);
    const int workers = threads(groups_);
    const int64_t parts = depthwise_parts(from_, workers);
    run_tasks(parts, workers, [&](int64_t part) {
      for (const ImageRegion& region : regions_) {
        Segments segments;
        for (const ImageRegion::Tap& tap : region.taps) {
          segments.push_back({tap.shift * x.from.row, tap.index * line});
        }
        for_pixels(region, from_, to_, {part, parts}, [&](std::span<const Tables::Row> rows) {
          tiles_.multiply_columnwise(x.from, scratch.data(), x.to, x.bias, {rows, segments},
                                     groups_);
        });
      }
    });
  }

  Tiles tiles_;
  int64_t size_;
  Images from_;
  Images to_;
  bool back_;
  bool has_bias_;
  int64_t taps_;
  std::vector<ImageRegion> regions_;
  std::optional<Winograd> winograd_;
  int64_t groups_ = 1;
  /// The channels of one group that are read and written.
  int64_t depth_ = 0;
  int64_t columns_ = 0;
  int64_t depth_block_ = 0;
  int64_t column_block_ = 0;
  Strided weight_;
  int64_t weight_group_ = 0;
  int64_t weight_tap_ = 0;
  /// Of a pixel and a tap: a measure of the work.
  int64_t pairs_ = 0;
};

}  // namespace

ConvolutionShape ConvolutionShape::of(const ir::CallSpec& spec) {
  ConvolutionShape shape{.groups = std::get<int64_t>(spec.arguments[0].value)};
  for (const ir::Argument& argument : std::span(spec.arguments).subspan(1)) {
    const ir::Dims s = integers_of(argument);
    shape.slides.push_back({s[0], s[1], s[2], s[3], s[4], s[5]});
  }
  return shape;
}

NativeRoutine make_convolve(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                            jit::KernelBatch& kernels) {
  return Convolve(spec, operands, kernels);
}

}  // namespace stoker::cpu::products
