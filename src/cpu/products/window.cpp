#include "cpu/products/window.h"

#include <algorithm>
#include <map>

namespace stoker::cpu::products {
namespace {

/// The position that `to` reads through `tap`, or -1 if there is none.
int64_t source(const Slide& slide, Direction direction, int64_t to, int64_t tap) {
  const int64_t offset = (tap * slide.dilation) - slide.padding;
  if (direction == Direction::InputToOutput) {
    const int64_t from = (to * slide.stride) + offset;
    return from >= 0 && from < slide.input ? from : -1;
  }
  const int64_t from = to - offset;
  return from >= 0 && from % slide.stride == 0 && from / slide.stride < slide.output
             ? from / slide.stride
             : -1;
}

std::vector<ImageRegion> regions_along(const Slide& slide, Direction direction) {
  std::map<ir::Dims, ImageRegion> by_taps;
  const int64_t count = direction == Direction::InputToOutput ? slide.output : slide.input;
  for (int64_t to = 0; to < count; ++to) {
    ir::Dims taps;
    for (int64_t tap = 0; tap < slide.kernel; ++tap) {
      if (source(slide, direction, to, tap) >= 0) {
        taps.push_back(tap);
      }
    }
    const int64_t from = taps.empty() ? 0 : source(slide, direction, to, taps.front());
    ImageRegion& region = by_taps[taps];
    if (region.pixels.empty()) {
      for (const int64_t tap : taps) {
        region.taps.push_back({tap, source(slide, direction, to, tap) - from});
      }
    }
    region.pixels.push_back({from, to});
  }
  std::vector<ImageRegion> regions;
  for (auto& [taps, region] : by_taps) {
    regions.push_back(std::move(region));
  }
  return regions;
}

/// `outer` with one more axis inside it.
ImageRegion extend(const ImageRegion& outer, const ImageRegion& inner, const Slide& slide,
                   Direction direction) {
  const bool forward = direction == Direction::InputToOutput;
  const int64_t from_size = forward ? slide.input : slide.output;
  const int64_t to_size = forward ? slide.output : slide.input;
  ImageRegion region;
  region.pixels.reserve(outer.pixels.size() * inner.pixels.size());
  region.taps.reserve(outer.taps.size() * inner.taps.size());
  for (const ImageRegion::Pixel& a : outer.pixels) {
    for (const ImageRegion::Pixel& b : inner.pixels) {
      region.pixels.push_back({(a.from * from_size) + b.from, (a.to * to_size) + b.to});
    }
  }
  for (const ImageRegion::Tap& a : outer.taps) {
    for (const ImageRegion::Tap& b : inner.taps) {
      region.taps.push_back({(a.index * slide.kernel) + b.index, (a.shift * from_size) + b.shift});
    }
  }
  return region;
}

/// Each pixel of `outer` becomes a line, and gives a run if the tap lies inside it anywhere.
std::vector<PixelRun> extend(const std::vector<PixelRun>& outer, int64_t outer_stride,
                             const Slide& slide, int64_t tap) {
  const int64_t offset = (tap * slide.dilation) - slide.padding;
  const auto reaching = [&](int64_t position) {
    return std::clamp<int64_t>((position - offset + slide.stride - 1) / slide.stride, 0,
                               slide.output);
  };
  const int64_t first = reaching(0);
  const int64_t count = reaching(slide.input) - first;
  std::vector<PixelRun> runs;
  for (const PixelRun& run : outer) {
    for (int64_t i = 0; i < run.count && count > 0; ++i) {
      runs.push_back(
          {((run.output + i) * slide.output) + first,
           ((run.input + (i * outer_stride)) * slide.input) + (first * slide.stride) + offset,
           count});
    }
  }
  return runs;
}

}  // namespace

std::vector<ImageRegion> regions_of(std::span<const Slide> slides, Direction direction) {
  std::vector<ImageRegion> regions{{.pixels = {{0, 0}}, .taps = {{0, 0}}}};
  for (const Slide& slide : slides) {
    std::vector<ImageRegion> finer;
    for (const ImageRegion& inner : regions_along(slide, direction)) {
      for (const ImageRegion& outer : regions) {
        finer.push_back(extend(outer, inner, slide, direction));
      }
    }
    regions = std::move(finer);
  }
  return regions;
}

std::vector<std::vector<PixelRun>> runs_of(std::span<const Slide> slides) {
  std::vector<std::vector<PixelRun>> taps{{{0, 0, 1}}};
  int64_t stride = 1;
  for (const Slide& slide : slides) {
    std::vector<std::vector<PixelRun>> finer;
    for (const std::vector<PixelRun>& outer : taps) {
      for (int64_t tap = 0; tap < slide.kernel; ++tap) {
        finer.push_back(extend(outer, stride, slide, tap));
      }
    }
    taps = std::move(finer);
    stride = slide.stride;
  }
  return taps;
}

}  // namespace stoker::cpu::products
