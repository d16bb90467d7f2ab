#include "capture/lazy.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_conj.h>
#include <ATen/ops/_conj_physical.h>
#include <ATen/ops/_neg_view.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "capture/schema.h"

namespace stoker::capture {

bool touches_no_memory(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (arguments.empty() || !has_trait(op, Trait::InfersShapes)) {
    return false;
  }
  const at::Tensor first = arguments[0].isTensor() ? arguments[0].toTensor() : at::Tensor();
  if (first.defined() && first._is_zerotensor() && has_trait(op, Trait::View)) {
    return true;
  }
  const auto* device = std::ranges::find_if(arguments, &c10::IValue::isDevice);
  const bool gives_shape =
      device != arguments.end() ? device->toDevice().is_meta() : first.defined() && first.is_meta();
  return gives_shape || has_trait(op, Trait::MakesZeroTensor);
}

at::Tensor materialized(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_history;
  if (tensor._is_zerotensor()) {
    return at::zeros(tensor.sizes(), tensor.options());
  }
  // Taking the same view again clears its flag.
  at::Tensor plain = tensor.is_conj() ? at::_conj(tensor) : tensor;
  plain = tensor.is_neg() ? at::neg(at::_neg_view(plain)) : plain;
  return tensor.is_conj() ? at::_conj_physical(plain) : plain;
}

}  // namespace stoker::capture
