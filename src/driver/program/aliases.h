#pragma once

// Builds tensors and views from PyTorch's private parts, since going through the dispatcher costs
// more than a small replay does.

#include <ATen/core/Tensor.h>
#include <stoker/ir/type.h>
#include <torch/csrc/autograd/variable.h>

namespace stoker::driver {

at::Tensor tensor_on(c10::Storage storage, const ir::Type& type, int64_t byte_offset);
/// Shares the storage and the version counter of `owner`, and starts `bytes` after it does.
at::Tensor alias_of(const at::Tensor& owner, const ir::Type& type, int64_t bytes);
/// `tensor`, which shares the storage of `other`, as autograd's view of it.
at::Tensor as_view_of(const at::Tensor& tensor, const at::Tensor& other,
                      torch::autograd::CreationMeta creation);
/// Does nothing to an inference tensor, which has no version.
void set_version(const at::Tensor& tensor, int64_t version);

}  // namespace stoker::driver
