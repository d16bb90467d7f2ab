#include "capture/masks.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/count_nonzero.h>
#include <ATen/ops/nonzero.h>

#include <algorithm>

#include "capture/dispatch.h"
#include "capture/schema.h"
#include "capture/shape_rules.h"

namespace stoker::capture {
namespace {

bool is_mask(const c10::IValue& index) {
  return is_operand(index) && index.toTensor().scalar_type() == at::kBool;
}

int64_t rows_chosen_by(const at::Tensor& mask) {
  const NoInterception no_interception;
  return at::count_nonzero(mask).item<int64_t>();
}

/// Guards that each mask has the sizes of the axes that it indexes. Returns false for a call that
/// is about to fail, or that is not plain.
bool masks_fit(const at::Tensor& self, c10::ArrayRef<c10::IValue> indices, SizeTracker& tracker) {
  const ir::Sizes sizes = tracker.layout_of(self).sizes;
  size_t axis = 0;
  for (const c10::IValue& index : indices) {
    if (!is_mask(index)) {
      ++axis;
      continue;
    }
    if (index.toTensor().dim() == 0 || unsupported_kind(index.toTensor())) {
      return false;
    }
    for (const ir::Size size : tracker.layout_of(index.toTensor()).sizes) {
      if (axis >= sizes.size() || !ir::guard_equal(size, sizes[axis])) {
        return false;
      }
      ++axis;
    }
  }
  return true;
}

}  // namespace

void replace_masks(const c10::OperatorHandle& op, torch::jit::Stack& stack, SizeTracker& tracker,
                   c10::function_ref<ir::OriginRef()> origin) {
  const std::string_view name = tracker.generalizes() ? base_name(op) : "";
  const auto arguments = arguments_of(op, stack);
  if ((name != "index" && name != "index_put" && name != "_index_put_impl") ||
      !arguments[1].isList() || !device_of(arguments).is_cpu() ||
      unsupported_kind(arguments[0].toTensor())) {
    return;
  }
  const std::vector<c10::IValue> indices = arguments[1].toListRef().vec();
  // Storing one number through one mask is pointwise.
  const bool fills = name != "index" && arguments[2].toTensor().numel() == 1 &&
                     !arguments[3].toBool() && operands_among(indices).size() == 1;
  if (fills || std::ranges::none_of(indices, is_mask) ||
      !masks_fit(arguments[0].toTensor(), indices, tracker)) {
    return;
  }
  const bool varies =
      std::ranges::any_of(
          operands_among(arguments),
          [&](const at::Tensor& operand) { return tracker.is_symbolic(operand); }) ||
      std::ranges::any_of(indices, [&](const c10::IValue& index) {
        return is_mask(index) && tracker.count_varies(*origin(), rows_chosen_by(index.toTensor()));
      });
  if (!varies) {
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView no_history;
  c10::List<std::optional<at::Tensor>> replaced;
  for (const c10::IValue& index : indices) {
    if (!is_mask(index)) {
      replaced.push_back(index.toOptional<at::Tensor>());
      continue;
    }
    for (const at::Tensor& positions : at::nonzero(index.toTensor()).unbind(1)) {
      replaced.push_back(positions);
    }
  }
  torch::jit::peek(stack, 1, arguments.size()) = std::move(replaced);
}

}  // namespace stoker::capture
