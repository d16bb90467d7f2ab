#pragma once

// What a convolution and its weight gradient share: turning pixels into tables for `Tiles`.

#include <c10/util/FunctionRef.h>

#include "cpu/products/blocking.h"
#include "cpu/products/window.h"

namespace stoker::cpu::products {

struct Images {
  int64_t batch;
  int64_t pixels;
  int64_t channels;
  int64_t element;

  explicit Images(const ir::Type& type)
      : batch(type.sizes[0]),
        pixels(type.sizes[1]),
        channels(type.sizes[2]),
        element(ir::byte_size(type.dtype)) {}

  /// One row for each pixel of the batch.
  Strided matrix(void* data) const {
    return {static_cast<std::byte*>(data), channels * element, element};
  }
};

/// Lists a share of the region's pixels in all images, a few tiles at a time.
void for_pixels(const ImageRegion& region, const Images& from, const Images& to, Share share,
                c10::function_ref<void(std::span<Tables::Row>)> body);

/// Lengthens the last segment instead, if this one continues it at these steps.
void append(c10::SmallVectorImpl<Tables::Segment>& segments, const Tables::Segment& segment,
            int64_t a_step, int64_t b_step);

/// Parts of a batch that are small enough to stay in the cache while all their regions are
/// computed.
int64_t depthwise_parts(const Images& images, int workers);

}  // namespace stoker::cpu::products
