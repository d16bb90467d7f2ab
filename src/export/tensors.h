#pragma once

// Blocks as tensors, and tensors as blocks. Each keeps the other's memory alive.

#include <ATen/ops/from_blob.h>

#include "export/package.h"
#include "runtime/aten_types.h"

namespace stoker::exporting {

inline at::Tensor tensor_in(const Block& block, const ir::Type& type, int64_t offset = 0) {
  return at::from_blob(
      block.bytes.data() + offset * byte_size(type.dtype), type.sizes, type.strides,
      [owner = block.owner](void* /*data*/) {}, runtime::to_aten(type.dtype));
}

/// Starts `skipped_bytes` before the tensor's first element.
inline Block block_of(const at::Tensor& tensor, int64_t skipped_bytes, int64_t bytes) {
  auto* const start =
      static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())) - skipped_bytes;
  return {std::make_shared<at::Tensor>(tensor), {start, static_cast<size_t>(bytes)}};
}

}  // namespace stoker::exporting
