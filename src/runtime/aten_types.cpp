#include "runtime/aten_types.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/plain_dispatch.h"
#include "support/check.h"

namespace stoker::runtime {
namespace {

using c10::ScalarType;

/// In the order of `ir::DType`.
constexpr std::array kAtenTypes{
    ScalarType::Bool,          ScalarType::Byte,        ScalarType::Char,
    ScalarType::Short,         ScalarType::Int,         ScalarType::Long,
    ScalarType::Half,          ScalarType::BFloat16,    ScalarType::Float,
    ScalarType::Double,        ScalarType::UInt16,      ScalarType::UInt32,
    ScalarType::UInt64,        ScalarType::ComplexHalf, ScalarType::ComplexFloat,
    ScalarType::ComplexDouble,
};

}  // namespace

ScalarType to_aten(ir::DType dtype) { return kAtenTypes.at(static_cast<size_t>(dtype)); }

std::optional<ir::DType> from_aten(ScalarType dtype) {
  const auto* found = std::ranges::find(kAtenTypes, dtype);
  if (found == kAtenTypes.end()) {
    return std::nullopt;
  }
  return static_cast<ir::DType>(found - kAtenTypes.begin());
}

ir::Type type_of(const at::Tensor& tensor) {
  const std::optional<ir::DType> dtype = from_aten(tensor.scalar_type());
  STOKER_ASSERT(dtype.has_value(), tensor.scalar_type());
  return {*dtype, ir::Dims(tensor.sizes()), ir::Dims(tensor.strides()), tensor.device()};
}

ir::Type concrete(const ir::Type& type) {
  return {type.dtype, ir::Dims(type.sizes), ir::Dims(type.strides), type.device};
}

c10::DispatchKey dispatch_key_of(ir::Device device) {
  return device.is_cpu() ? c10::DispatchKey::CPU
                         : c10::computeDispatchKey(c10::kFloat, c10::kStrided, c10::Device(device));
}

at::Tensor borrow_tensor(void* data, const ir::Type& type) {
  if (!type.is_static()) {
    return borrow_tensor(data, concrete(type));
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), type.bytes(),
                       c10::DataPtr(data, type.device));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(dispatch_key_of(type.device)),
      c10::scalarTypeToTypeMeta(to_aten(type.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(type.sizes),
                                                      c10::IntArrayRef(type.strides));
  return tensor;
}

at::Tensor allocate_tensor(const ir::Type& type) {
  const ir::Dims sizes = type.sizes;
  const ir::Dims strides = type.strides;
  if (type.device.is_cpu()) {
    return at::detail::empty_strided_cpu(sizes, strides, to_aten(type.dtype));
  }
  const PlainDispatch plain;
  return at::empty_strided(sizes, strides, options_of(type));
}

std::shared_ptr<void> share_memory(at::Tensor tensor) {
  const auto owner = std::make_shared<at::Tensor>(std::move(tensor));
  return {owner, owner->mutable_data_ptr()};
}

void copy_memory(void* to, ir::Device to_device, const void* from, ir::Device from_device,
                 int64_t bytes) {
  if (bytes == 0) {
    return;
  }
  if (to_device.is_cpu() && from_device.is_cpu()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const PlainDispatch plain;
  const auto bytes_at = [&](const void* data, ir::Device device) {
    return borrow_tensor(const_cast<void*>(data),
                         ir::Type::contiguous(ir::DType::U8, {bytes}, device));
  };
  bytes_at(to, to_device).copy_(bytes_at(from, from_device));
}

at::Tensor copy_of(const void* data, const ir::Type& type, ir::Device device) {
  at::Tensor copy = allocate_tensor({type.dtype, type.sizes, type.strides, device});
  copy_memory(copy.mutable_data_ptr(), device, data, type.device, type.bytes());
  return copy;
}

}  // namespace stoker::runtime
