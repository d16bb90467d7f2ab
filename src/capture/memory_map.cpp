#include "capture/memory_map.h"

#include "capture/sizes.h"
#include "runtime/aten_types.h"

namespace stoker::capture {

Region MemoryMap::region_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const auto [entry, is_new] = buffers_.emplace(storage.unsafeGetStorageImpl(), buffers_.size());
  if (is_new) {
    trace_.buffers.push_back({.storage = storage.getWeakStorageImpl()});
  }
  const PlainSizes plain;
  Region region{
      .buffer = entry->second, .type = runtime::type_of(tensor), .offset = tensor.storage_offset()};
  if (const SizeTracker::Metadata* known = sizes_.metadata_of(*tensor.unsafeGetTensorImpl())) {
    region.type.sizes = known->layout.sizes;
    region.type.strides = known->layout.strides;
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
