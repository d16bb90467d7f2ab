// The weight gradient of a convolution. For each tap it is a product whose rows are the input's
// channels, whose columns are the output's, and whose depth is the pairs of pixels that the tap
// connects.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/products/blocking.h"
#include "cpu/products/convolution.h"
#include "cpu/products/images.h"
#include "cpu/products/merge.h"
#include "cpu/products/scratch.h"
#include "cpu/products/winograd.h"

namespace stoker::cpu::products {
namespace {

using GradientSegments = c10::SmallVector<Tables::Segment, 72>;

/// The channels of each image, and the pixels, that are multiplied at a time. With nine taps, the
/// sums and both operands then take some 300 KB.
constexpr int64_t kChannelBlock = 64;
constexpr int64_t kPixelBlock = 192;

class WeightGradient {
 public:
  WeightGradient(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                 jit::KernelBatch& kernels)
      : tiles_(operands[0].dtype == ir::DType::I32 ? ir::DType::BF16 : operands[0].dtype, kernels,
               Tiles::Use::Tables),
        size_(tiles_.element()),
        input_(operands[0]),
        output_(operands[1]),
        shape_(ConvolutionShape::of(spec)),
        rows_(input_.channels / shape_.groups),
        columns_(output_.channels / shape_.groups),
        taps_(spec.results[0].sizes[2]) {
    if (is_depthwise() || has_few_rows()) {
      regions_ = regions_of(shape_.slides, Direction::InputToOutput);
    } else {
      runs_ = runs_of(shape_.slides);
    }
    if (!is_depthwise() && tiles_.depth_step() == 1) {
      winograd_ = Winograd::plan(shape_, Direction::InputToOutput, input_, output_,
                                 operands[0].dtype, kernels);
    }
  }

  void operator()(std::span<void* const> pointers) const {
    const Operands x{input_.matrix(pointers[0]),
                     output_.matrix(pointers[1]),
                     {static_cast<std::byte*>(pointers[2]), size_, rows_ * taps_ * size_}};
    const double multiply_adds = static_cast<double>(output_.batch * output_.pixels) *
                                 static_cast<double>(output_.channels * rows_ * taps_);
    const int workers = useful_threads(multiply_adds / static_cast<double>(tiles_.lanes()));
    is_depthwise() ? run_depthwise(x, workers) : run_dense(x, workers);
  }

 private:
  struct Operands {
    Strided input;
    Strided output;
    /// A row for each input channel and tap, and a column for each output channel.
    Strided weight;
  };

  bool is_depthwise() const { return rows_ == 1 && columns_ == 1; }

  /// Too few for a tile, as a network's first layer has.
  bool has_few_rows() const { return rows_ < Tiles::kHeight && tiles_.fills_vectors(columns_); }

  /// The layout of `count` partial sums of a block.
  Partials partials(const Extent& block, int64_t count) const {
    const int64_t line = round_up(block.columns * size_, 64);
    return {{nullptr, line, size_}, count, block.rows * taps_ * line};
  }

  void run_dense(const Operands& x, int workers) const {
    const Extent block{std::min(rows_, even_part(rows_, kChannelBlock, tiles_.lanes())),
                       even_part(columns_, kChannelBlock, tiles_.width())};
    const int64_t down = divide_up(rows_, block.rows);
    const int64_t across = divide_up(columns_, block.columns);
    const int64_t blocks = shape_.groups * down * across;
    // With too few blocks for all threads, they split the pixels too.
    const int64_t slices = blocks >= 4 * workers ? 1 : workers / std::gcd<int64_t>(workers, blocks);
    const Partials layout = partials(block, slices);

    const auto part = [&](int64_t index) {
      const int64_t group = index / across / down;
      const int64_t row = index / across % down * block.rows;
      const int64_t column = index % across * block.columns;
      const int64_t channel = (group * columns_) + column;
      return std::pair(
          Operands{x.input.at(0, (group * rows_) + row), x.output.at(0, channel),
                   x.weight.at(row * taps_, channel)},
          Extent{std::min(block.rows, rows_ - row), std::min(block.columns, columns_ - column)});
    };
    const bool by_winograd =
        winograd_ && winograd_->suits_weight_gradient(x.input, x.output, workers);
    const auto try_winograd = [&](int64_t index, int64_t slice, std::byte* memory) {
      const auto [operands, extent] = part(index);
      return by_winograd &&
             winograd_->weight_gradient(operands.input, operands.output, extent, {slice, slices},
                                        {memory, layout.first.row, size_});
    };
    const auto sum_directly = [&](int64_t index, int64_t slice, std::byte* memory) {
      const auto [operands, extent] = part(index);
      std::memset(memory, 0, layout.stride);
      const Strided sums{memory, layout.first.row, size_};
      has_few_rows() ? accumulate_all_taps(operands, extent, {slice, slices}, sums)
                     : accumulate(operands, extent, {slice, slices}, sums);
    };
    // Inside a task, it runs on that thread alone.
    const auto finish = [&](int64_t index, std::byte* memory) {
      const auto [operands, extent] = part(index);
      Partials sums = layout;
      sums.first.data = memory;
      merge_in_parallel(tiles_, sums, {}, operands.weight, {extent.rows * taps_, extent.columns});
    };

    if (slices == 1) {
      run_tasks(blocks, workers, [&](int64_t index) {
        const Scratch scratch(layout.stride);
        if (!try_winograd(index, 0, scratch.data())) {
          sum_directly(index, 0, scratch.data());
        }
        finish(index, scratch.data());
      });
      return;
    }
    const Scratch scratch(blocks * slices * layout.stride);
    const auto at = [&](int64_t index, int64_t slice) {
      return scratch.data() + (((index * slices) + slice) * layout.stride);
    };
    // The two methods slice the pixels differently, so all slices of a block must use the same.
    PixelFlags is_done(slices * blocks);
    if (by_winograd) {
      run_tasks(slices * blocks, workers, [&](int64_t task) {
        const int64_t index = task % blocks;
        const int64_t slice = task / blocks;
        is_done[(index * slices) + slice] = try_winograd(index, slice, at(index, slice)) ? 1 : 0;
      });
    }
    if (!are_all_set(is_done)) {
      run_tasks(slices * blocks, workers, [&](int64_t task) {
        const int64_t index = task % blocks;
        if (std::ranges::count(std::span(is_done).subspan(index * slices, slices), 0) > 0) {
          sum_directly(index, task / blocks, at(index, task / blocks));
        }
      });
    }
    run_tasks(blocks, blocks >= slices ? workers : 1,
              [&](int64_t index) { finish(index, at(index, 0)); });
  }

  /// The input as an `a`. The pixel that the next output reads is one step on in depth.
  Strided by_pixels(const Strided& input) const {
    return {input.data, size_, input.row * shape_.slides.back().stride / tiles_.depth_step()};
  }

  void accumulate(const Operands& x, const Extent& extent, Share share, const Strided& sums) const {
    c10::SmallVector<Tables::Row, kChannelBlock> rows;
    for (int64_t i = 0; i < extent.rows; ++i) {
      rows.push_back({i, i * taps_});
    }
    const int64_t terms = tiles_.depth_step();
    const Strided a = by_pixels(x.input);
    const int64_t begin = share.begin(output_.batch * output_.pixels);
    const int64_t end = share.end(output_.batch * output_.pixels);
    const int64_t step = even_part(std::max<int64_t>(end - begin, 1), kPixelBlock, 1);
    const Scratch scratch(tiles_.packed_bytes(step * terms, extent.columns));
    for (int64_t first = begin; first < end; first += step) {
      const int64_t count = std::min(step, end - first);
      const Panels packed = tiles_.packed(scratch.data(), count * terms);
      tiles_.pack_words(x.output.at(first, 0), {packed.data, packed.row * terms, packed.panel},
                        count, extent.columns);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        GradientSegments segments;
        for_runs(tap, first, first + count, [&](const PixelRun& run) {
          append(segments,
                 {run.input * x.input.row, (run.output - first) * terms * packed.row,
                  run.count * terms},
                 a.column, packed.row);
        });
        tiles_.multiply(a, packed, sums.at(tap, 0), sums.at(tap, 0), {rows, segments},
                        extent.columns);
      }
    }
  }

  /// The rows are the channels of all the taps of a region, and the depth is its pixels.
  void accumulate_all_taps(const Operands& x, const Extent& extent, Share share,
                           const Strided& sums) const {
    const int64_t terms = tiles_.depth_step();
    const Strided a = by_pixels(x.input);
    const Panels b = tiles_.in_place({x.output.data, x.output.row / terms});
    std::vector<Tables::Row> rows;
    for (const ImageRegion& region : regions_) {
      rows.clear();
      for (const ImageRegion::Tap& tap : region.taps) {
        for (int64_t i = 0; i < extent.rows; ++i) {
          rows.push_back({(tap.shift * input_.channels) + i, (i * taps_) + tap.index});
        }
      }
      for_pixels(region, input_, output_, share, [&](std::span<const Tables::Row> pixels) {
        GradientSegments segments;
        for (const Tables::Row& pixel : pixels) {
          append(segments, {pixel.a * x.input.row, pixel.c * x.output.row, terms}, a.column, b.row);
        }
        tiles_.multiply(a, b, sums, sums, {rows, segments}, extent.columns);
      });
    }
  }

  /// The runs of a tap, cut to a range of output pixels, with all pixels counted across the batch.
  void for_runs(int64_t tap, int64_t begin, int64_t end, auto body) const {
    const std::vector<PixelRun>& runs = runs_[tap];
    for (int64_t image = begin / output_.pixels; image * output_.pixels < end; ++image) {
      const int64_t start = image * output_.pixels;
      auto run = std::ranges::partition_point(
          runs, [&](const PixelRun& r) { return start + r.output + r.count <= begin; });
      for (; run != runs.end() && start + run->output < end; ++run) {
        const int64_t first = start + run->output;
        const int64_t skipped = std::max<int64_t>(begin - first, 0);
        body(
            PixelRun{first + skipped,
                     (image * input_.pixels) + run->input + (skipped * shape_.slides.back().stride),
                     std::min(run->count, end - first) - skipped});
      }
    }
  }

  /// The rows are the taps of a region, and the sum is over its pixels.
  void run_depthwise(const Operands& x, int workers) const {
    Partials sums = partials({1, shape_.groups}, depthwise_parts(input_, workers));
    const Scratch scratch(sums.count * sums.stride);
    sums.first.data = scratch.data();
    run_tasks(sums.count, workers, [&](int64_t part) {
      const Strided mine{scratch.data() + (part * sums.stride), sums.first.row, size_};
      std::memset(mine.data, 0, sums.stride);
      for (const ImageRegion& region : regions_) {
        c10::SmallVector<Tables::Row, 32> taps;
        for (const ImageRegion::Tap& tap : region.taps) {
          taps.push_back({tap.shift, tap.index});
        }
        for_pixels(region, input_, output_, {part, sums.count}, [&](auto pixels) {
          GradientSegments segments;
          for (const Tables::Row& pixel : pixels) {
            segments.push_back({pixel.a * x.input.row, pixel.c * x.output.row});
          }
          tiles_.multiply_columnwise(x.input, x.output.data, mine, mine, {taps, segments},
                                     shape_.groups);
        });
      }
    });
    merge_in_parallel(tiles_, sums, {}, x.weight, {taps_, shape_.groups});
  }

  Tiles tiles_;
  int64_t size_;
  Images input_;
  Images output_;
  ConvolutionShape shape_;
  /// The channels of one group.
  int64_t rows_;
  int64_t columns_;
  int64_t taps_;
  std::vector<ImageRegion> regions_;
  std::vector<std::vector<PixelRun>> runs_;
  std::optional<Winograd> winograd_;
};

}  // namespace

NativeRoutine make_weight_gradient(const ir::CallSpec& spec, const std::vector<ir::Type>& operands,
                                   jit::KernelBatch& kernels) {
  return WeightGradient(spec, operands, kernels);
}

}  // namespace stoker::cpu::products
