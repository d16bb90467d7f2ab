#pragma once

// Conversions between the IR's types and ATen's.

#include <ATen/core/Tensor.h>
#include <stoker/ir/type.h>

#include <memory>
#include <optional>

namespace stoker::runtime {

c10::ScalarType to_aten(ir::DType dtype);
/// Empty for a dtype that the IR lacks.
std::optional<ir::DType> from_aten(c10::ScalarType dtype);

/// The tensor is strided, and has a dtype that the IR knows.
ir::Type type_of(const at::Tensor& tensor);
/// The dtype and the device.
inline at::TensorOptions options_of(const ir::Type& type) {
  return at::TensorOptions(to_aten(type.dtype)).device(c10::Device(type.device));
}

/// Of the tensor's first element, in its storage.
inline int64_t byte_offset(const c10::TensorImpl& tensor) {
  return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}
inline int64_t byte_offset(const at::Tensor& tensor) {
  return byte_offset(*tensor.unsafeGetTensorImpl());
}

/// The type with the values that its symbols have in this run.
ir::Type concrete(const ir::Type& type);

/// The key of the device's kernels for strided tensors.
c10::DispatchKey dispatch_key_of(ir::Device device);

/// A tensor over memory that it does not own, made without the dispatcher.
at::Tensor borrow_tensor(void* data, const ir::Type& type);
/// An uninitialised tensor, whose making no mode or recording sees.
at::Tensor allocate_tensor(const ir::Type& type);
/// The address of a tensor's first element, which keeps the tensor alive.
std::shared_ptr<void> share_memory(at::Tensor tensor);
inline std::shared_ptr<void> allocate_memory(const ir::Type& type) {
  return share_memory(allocate_tensor(type));
}

/// `memcpy` for any devices, in the order of their current streams. The CPU's side is complete when
/// it returns.
void copy_memory(void* to, ir::Device to_device, const void* from, ir::Device from_device,
                 int64_t bytes);
/// A new tensor on `device` with the memory of a value, gaps included.
at::Tensor copy_of(const void* data, const ir::Type& type, ir::Device device);
inline at::Tensor copy_of(const void* data, const ir::Type& type) {
  return copy_of(data, type, type.device);
}
inline at::Tensor copy_to(const at::Tensor& tensor, ir::Device device) {
  return copy_of(tensor.const_data_ptr(), type_of(tensor), device);
}

}  // namespace stoker::runtime
