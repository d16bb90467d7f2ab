#include "cpu/products/images.h"

#include <algorithm>

namespace stoker::cpu::products {

void for_pixels(const ImageRegion& region, const Images& from, const Images& to, Share share,
                c10::function_ref<void(std::span<Tables::Row>)> body) {
  // A multiple of the height of every tile.
  constexpr int64_t kRows = 60;
  const int64_t pixels = std::ssize(region.pixels);
  const int64_t begin = share.begin(from.batch * pixels);
  const int64_t end = share.end(from.batch * pixels);
  int64_t image = begin / pixels;
  int64_t index = begin % pixels;
  std::array<Tables::Row, kRows + Tiles::kHeight> rows;
  for (int64_t left = end - begin; left > 0;) {
    const auto chunk = std::span(rows).first(left <= std::ssize(rows) ? left : kRows);
    for (Tables::Row& row : chunk) {
      const ImageRegion::Pixel& pixel = region.pixels[index];
      row = {(image * from.pixels) + pixel.from, (image * to.pixels) + pixel.to};
      if (++index == pixels) {
        index = 0;
        ++image;
      }
    }
    body(chunk);
    left -= std::ssize(chunk);
  }
}

void append(c10::SmallVectorImpl<Tables::Segment>& segments, const Tables::Segment& segment,
            int64_t a_step, int64_t b_step) {
  if (!segments.empty()) {
    Tables::Segment& last = segments.back();
    if (last.a + (last.depth * a_step) == segment.a &&
        last.b + (last.depth * b_step) == segment.b) {
      last.depth += segment.depth;
      return;
    }
  }
  segments.push_back(segment);
}

int64_t depthwise_parts(const Images& images, int workers) {
  constexpr int64_t kPartBytes = int64_t{512} << 10;
  const int64_t bytes = images.batch * images.pixels * images.channels * images.element;
  return round_up(std::clamp<int64_t>(bytes / kPartBytes, 1, images.batch), workers);
}

}  // namespace stoker::cpu::products
