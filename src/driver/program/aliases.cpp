#include "driver/program/aliases.h"

#include "runtime/aten_types.h"

namespace stoker::driver {

namespace variables = torch::autograd::impl;

at::Tensor tensor_on(c10::Storage storage, const ir::Type& type, int64_t byte_offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(runtime::dispatch_key_of(type.device)),
      c10::scalarTypeToTypeMeta(runtime::to_aten(type.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(ir::Dims(type.sizes), ir::Dims(type.strides),
                                                      byte_offset / ir::byte_size(type.dtype));
  return tensor;
}

at::Tensor alias_of(const at::Tensor& owner, const ir::Type& type, int64_t bytes) {
  at::Tensor alias = tensor_on(owner.storage(), type, runtime::byte_offset(owner) + bytes);
  if (!alias.is_inference() && !owner.is_inference()) {
    variables::set_version_counter(alias, variables::version_counter(owner));
  }
  return alias;
}

void set_version(const at::Tensor& tensor, int64_t version) {
  if (!tensor.is_inference()) {
    c10::VariableVersion(variables::version_counter(tensor)).set_version(version);
  }
}

at::Tensor as_view_of(const at::Tensor& tensor, const at::Tensor& other,
                      torch::autograd::CreationMeta creation) {
  const at::Tensor base = other.is_view() ? at::Tensor(other._base()) : other;
  return torch::autograd::make_variable_differentiable_view(
      tensor, torch::autograd::ViewInfo(base, nullptr, nullptr), std::nullopt,
      /*shared_view_info=*/true, creation);
}

}  // namespace stoker::driver
