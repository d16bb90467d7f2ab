#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace stoker::capture {

/// A weak reference to a tensor, which can be revoked. `torch.utils.swap_tensors` refuses a tensor
/// that is weakly referenced, so all of ours to one tensor share a single reference of torch's.
class WeakTensor {
 public:
  using Strong = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  WeakTensor() = default;
  explicit WeakTensor(const Strong& tensor);

  Strong lock() const { return shared_ ? shared_->lock() : Strong(); }
  bool expired() const { return !shared_ || shared_->expired(); }
  void reset() { shared_.reset(); }
  /// The tensor's address, which is not reused until the reference is revoked.
  c10::TensorImpl* _unsafe_get_target() const {
    return shared_ ? shared_->_unsafe_get_target() : c10::UndefinedTensorImpl::singleton();
  }

  /// Makes every reference to `tensor` expire, as if it were freed. No other thread may be using
  /// it.
  static void revoke(const at::Tensor& tensor);

 private:
  std::shared_ptr<const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> shared_;
};

inline WeakTensor weaken(const at::Tensor& tensor) { return WeakTensor(tensor.getIntrusivePtr()); }
/// Undefined if the tensor has been freed.
inline at::Tensor lock(const WeakTensor& tensor) { return at::Tensor(tensor.lock()); }

}  // namespace stoker::capture
