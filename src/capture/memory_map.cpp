#include "capture/memory_map.h"

#include "capture/sizes.h"
#include "runtime/aten_types.h"

namespace stoker::capture {

namespace {

/// A sparse tensor has no memory but that of its parts, so nothing ever accesses this.
const c10::Storage& no_memory() {
  static const auto& storage =
      *new c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr());
  return storage;
}

}  // namespace

Region MemoryMap::region_of(const at::Tensor& tensor) {
  const bool is_sparse = runtime::is_plain_sparse(tensor);
  const c10::Storage& storage = is_sparse ? no_memory() : tensor.storage();
  const auto [entry, is_new] = buffers_.emplace(storage.unsafeGetStorageImpl(), buffers_.size());
  if (is_new) {
    trace_.buffers.push_back({.storage = storage.getWeakStorageImpl()});
  }
  const PlainSizes plain;
  Region region{.buffer = entry->second,
                .type = is_sparse ? runtime::type_of_sparse(tensor) : runtime::type_of(tensor),
                .offset = tensor.storage_offset()};
  if (const SizeTracker::Metadata* known = sizes_.metadata_of(*tensor.unsafeGetTensorImpl())) {
    region.type.sizes = known->layout.sizes;
    region.type.strides = is_sparse ? region.type.strides : known->layout.strides;
    region.offset = known->layout.offset;
  }
  return region;
}

Region MemoryMap::made_region_of(const at::Tensor& tensor) {
  Region region = region_of(tensor);
  trace_.buffers[region.buffer].made = true;
  return region;
}

}  // namespace stoker::capture
