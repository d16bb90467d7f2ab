#pragma once

// Conversions between the IR's types and ATen's.

#include <ATen/core/Tensor.h>
#include <stoker/ir/type.h>

#include <optional>

namespace stoker::runtime {

c10::ScalarType to_aten(ir::DType dtype);
/// Empty for a dtype that the IR lacks.
std::optional<ir::DType> from_aten(c10::ScalarType dtype);

/// The tensor is strided, on the CPU, and has a dtype that the IR knows.
ir::Type type_of(const at::Tensor& tensor);

/// Of the tensor's first element, in its storage.
inline int64_t byte_offset(const c10::TensorImpl& tensor) {
  return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}
inline int64_t byte_offset(const at::Tensor& tensor) {
  return byte_offset(*tensor.unsafeGetTensorImpl());
}

/// A tensor over memory that it does not own, made without the dispatcher.
at::Tensor borrow_tensor(void* data, const ir::Type& type);
/// An uninitialised tensor, made without the dispatcher.
at::Tensor allocate_tensor(const ir::Type& type);

}  // namespace stoker::runtime
