#pragma once

// Which input pixels each output pixel of a convolution reads, and through which taps of its
// kernel. Pixels and taps are numbered in row-major order, so the users of this need not know how
// many axes there are.

#include <stoker/ir/type.h>

#include <span>
#include <vector>

namespace stoker::cpu::products {

/// How the kernel slides along one axis.
struct Slide {
  int64_t input;
  int64_t output;
  int64_t kernel;
  int64_t stride;
  int64_t padding;
  int64_t dilation;
};

/// The pixels of one image that have the same taps inside the image they are computed from. Each
/// border is a region of its own, so no work is ever done on padding.
struct ImageRegion {
  /// Through a tap, pixel `to` reads pixel `from + shift`.
  struct Pixel {
    int64_t from;
    int64_t to;
  };
  struct Tap {
    int64_t index;
    int64_t shift;
  };

  std::vector<Pixel> pixels;
  /// May be empty.
  std::vector<Tap> taps;
};

enum class Direction : uint8_t { InputToOutput, OutputToInput };

/// They cover the image that is computed exactly once.
std::vector<ImageRegion> regions_of(std::span<const Slide> slides, Direction direction);

/// Output pixels that follow each other, and the first input pixel that they read through one tap.
/// The next input pixel is one stride of the last axis further on.
struct PixelRun {
  int64_t output;
  int64_t input;
  int64_t count;
};

/// For each tap, the runs of one image in ascending order.
std::vector<std::vector<PixelRun>> runs_of(std::span<const Slide> slides);

}  // namespace stoker::cpu::products
