#include "capture/sized_op.h"

#include <algorithm>

#include "capture/lazy.h"
#include "capture/schema.h"
#include "capture/shape_rules.h"
#include "capture/sizes.h"
#include "capture/sparse_ops.h"
#include "capture/sym_nodes.h"
#include "ir/symbols.h"

namespace stoker::capture {
namespace {

using c10::IValue;
using c10::OperatorHandle;

std::span<IValue> arguments_on(const OperatorHandle& op, torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

bool has_symbols(SizeTracker& tracker, c10::ArrayRef<IValue> arguments) {
  bool found = false;
  for_each_leaf(arguments, [&](const IValue& value) {
    found = found ||
            (is_operand(value) ? tracker.is_symbolic(value.toTensor()) : is_symbolic_number(value));
  });
  return found;
}

/// Whether all the code that the op runs from here on can be given symbols.
bool takes_symbols(const OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::ArrayRef<IValue> arguments) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kTransforms({Python, FuncTorchDynamicLayerFrontMode, Batched,
                                             FuncTorchBatched, Functionalize, ZeroTensor});
  const auto is_unusual = [](const at::Tensor& tensor) {
    return !tensor.is_cpu() || unsupported_kind(tensor) || tensor.is_complex();
  };
  if (!keys.has_any(kTransforms) &&
      (is_sparse_op(op, arguments) || op.operator_name().name.starts_with("stoker::"))) {
    return true;
  }
  return has_trait(op, Trait::Aten) && !keys.has_any(kTransforms) &&
         device_of(arguments).is_cpu() && !touches_no_memory(op, arguments) &&
         std::ranges::none_of(operands_among(arguments), is_unusual) &&
         (is_composite(op, ir::Device::Cpu) || has_trait(op, Trait::RecordedInParts) ||
          (has_trait(op, Trait::View) ? find_view_rule(op) != nullptr
                                      : find_shape_rule(op) != nullptr));
}

/// Its kernel would compare plain sizes.
void guard_same_size(c10::ArrayRef<IValue> arguments) {
  (void)(arguments[0].toTensor().sym_sizes() == arguments[1].toTensor().sym_sizes());
}

/// A composite whose kernel wants plain integers says so as it unpacks its arguments.
bool wants_plain_integers(const c10::Error& error) {
  return error.msg().find("SymIntArrayRef expected to contain only concrete") !=
             std::string::npos ||
         error.msg().find("when unpacking SymInt") != std::string::npos;
}

}  // namespace

void pin_arguments(SizeTracker& tracker, c10::ArrayRef<IValue> arguments) {
  const SymbolicSizes symbolic;
  for_each_leaf(arguments, [&](const IValue& value) {
    is_operand(value) ? tracker.pin(value.toTensor()) : pin_numbers(value);
  });
}

void call_with_sizes(const OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack,
                     c10::function_ref<void()> run) {
  const SymbolicSizes symbolic;
  SizeTracker* const tracker = SizeTracker::active();
  const std::span<IValue> arguments = arguments_on(op, stack);
  const c10::ArrayRef<IValue> all(arguments.data(), arguments.size());
  if (tracker == nullptr || !has_symbols(*tracker, all)) {
    take_hints(arguments);
    return run();
  }
  const SizeTracker::Blame blame(*tracker, op.operator_name().name);
  if (base_name(op) == "is_same_size") {
    guard_same_size(all);
  } else if (!takes_symbols(op, keys, all)) {
    pin_arguments(*tracker, all);
    take_hints(arguments);
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (const c10::Argument& parameter = op.schema().arguments()[i];
        is_symbolic_number(arguments[i]) && is_scalar(parameter) &&
        !takes_symbolic_scalar(op, parameter)) {
      pin_numbers(arguments[i]);
      take_hints(arguments.subspan(i, 1));
    }
  }
  if (!is_composite(op, ir::Device::Cpu) && !has_trait(op, Trait::RecordedInParts)) {
    return run();
  }
  const torch::jit::Stack before = stack;
  try {
    run();
  } catch (const c10::Error& error) {
    if (!wants_plain_integers(error)) {
      throw;
    }
    stack = before;
    pin_arguments(*tracker, arguments_of(op, stack));
    take_hints(arguments_on(op, stack));
    run();
  }
}

SizedOp::SizedOp(SizeTracker& tracker, const OperatorHandle& op, c10::ArrayRef<IValue> arguments)
    : tracker_(tracker), op_(op) {
  const bool counts = tracker.generalizes() && has_trait(op, Trait::SizesFromValues) &&
                      device_of(arguments).is_cpu();
  if (!counts && !tracker.has_symbols()) {
    return;
  }
  arguments_ = arguments.vec();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (mutates_argument(op, arguments, i)) {
      for (const at::Tensor& tensor : operands_among(arguments.slice(i, 1))) {
        written_.push_back(
            {tensor, tracker.layout_of(tensor), op.schema().arguments()[i].is_out()});
      }
    }
  }
  for (const Written& written : written_) {
    tracker.release(written.tensor);
  }
}

/// The operands are pinned, so the results have constant layouts.
void SizedOp::give_up(std::span<const at::Tensor> results) {
  pin_arguments(tracker_, arguments_);
  const auto set_real = [&](const at::Tensor& tensor) {
    if (tracker_.metadata_of(*tensor.unsafeGetTensorImpl()) != nullptr) {
      tracker_.set_layout(
          tensor, {ir::Dims(tensor.sizes()), ir::Dims(tensor.strides()), tensor.storage_offset()});
    }
  };
  std::ranges::for_each(results, set_real);
  for (const Written& written : written_) {
    set_real(written.tensor);
  }
}

void SizedOp::finish_view(Region self, c10::ArrayRef<IValue> returns) {
  if (arguments_.empty()) {
    return;
  }
  const std::vector<at::Tensor> results = operands_among(returns);
  const ViewRule rule = has_symbols(tracker_, arguments_) ? find_view_rule(op_) : nullptr;
  ir::Argument::List arguments;
  for (const IValue& value : arguments_) {
    arguments.push_back(
        to_argument(value, [](const at::Tensor&) { return 0; }).value_or(ir::Argument{}));
  }
  const ir::Origin nowhere;
  ShapeCall call(op_.schema(), arguments, {&self, 1}, results, tracker_, nowhere);
  const Layouts layouts = rule != nullptr ? rule(call) : std::nullopt;
  bool is_right = layouts && layouts->size() == results.size();
  for (size_t i = 0; is_right && i < results.size(); ++i) {
    is_right = results[i].element_size() == ir::byte_size(self.type.dtype) &&
               tracker_.set_layout(results[i], (*layouts)[i]);
  }
  if (!is_right) {
    give_up(results);
  }
}

bool SizedOp::set_dense(const at::Tensor& tensor, const ir::Sizes& sizes, const Event& event) {
  if (sizes.hints() != ir::Dims(tensor.sizes())) {
    return false;
  }
  if (sizes.is_constant()) {
    return true;
  }
  // The stride of an axis of size 1 is often copied from an operand.
  const ir::Sizes strides = tracker_.strides_like(tensor, sizes, [&](int64_t axis) {
    for (const Region& operand : event.operands) {
      for (const ir::Size stride : operand.type.strides) {
        if (stride.hint() == tensor.stride(axis)) {
          return stride;
        }
      }
    }
    return ir::Size(tensor.stride(axis));
  });
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tracker_.set_layout(tensor, {sizes, strides, 0});
}

bool SizedOp::infer(std::span<const at::Tensor> fresh, Event& event, ir::CallSpec& spec) {
  const ShapeRule rule = find_shape_rule(op_);
  // An `out=` argument is an operand, so its sizes must be known before the call.
  if (rule == nullptr ||
      (has_trait(op_, Trait::SizesFromValues) && std::ranges::any_of(written_, &Written::is_out))) {
    return false;
  }
  std::vector<at::Tensor> results(fresh.begin(), fresh.end());
  for (const Written& written : written_) {
    if (written.is_out) {
      results.push_back(written.tensor);
    } else if (!tracker_.set_layout(written.tensor, written.layout)) {
      return false;
    }
  }
  ShapeCall call(op_.schema(), spec.arguments, event.operands, results, tracker_, *event.origin);
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const auto* operand = std::get_if<ir::Argument::Operand>(&spec.arguments[i].value);
    if (operand != nullptr && arguments_[i].isSymInt()) {
      call.scalars.emplace_back(operand->index, call.to_size(arguments_[i].toSymInt()));
    }
  }
  call.returns = spec.returns;
  Shapes shapes = rule(call);
  spec.defines = call.defined();
  if (!shapes || (!results.empty() && shapes->size() != results.size())) {
    return false;
  }
  auto sizes = shapes->begin();
  for (const at::Tensor& tensor : fresh) {
    if (!set_dense(tensor, *sizes++, event)) {
      return false;
    }
  }
  return std::ranges::all_of(written_, [&](Written& written) {
    if (!written.is_out) {
      return true;
    }
    ir::Sizes& wanted = *sizes++;
    if (written.layout.sizes.hints() != wanted.hints()) {
      return written.layout.sizes == ir::Sizes{0} && set_dense(written.tensor, wanted, event);
    }
    for (size_t axis = 0; axis < wanted.size(); ++axis) {
      tracker_.unify(wanted[axis], written.layout.sizes[axis]);
    }
    return tracker_.set_layout(written.tensor, written.layout);
  });
}

void SizedOp::finish_call(c10::ArrayRef<IValue> returns, std::span<const at::Tensor> fresh,
                          Event& event, ir::CallSpec& spec) {
  if (arguments_.empty()) {
    return;
  }
  const bool varies = has_symbols(tracker_, arguments_) || has_trait(op_, Trait::SizesFromValues);
  // No rule says how a view that a kernel has made for itself lies in its operand.
  const auto is_expected = [&](const at::Tensor& tensor) {
    const auto is_it = [&](const at::Tensor& other) { return other.is_same(tensor); };
    return std::ranges::any_of(fresh, is_it) ||
           std::ranges::any_of(operands_among(arguments_), is_it);
  };
  if (varies && std::ranges::all_of(operands_among(returns), is_expected) &&
      infer(fresh, event, spec)) {
    return;
  }
  give_up(fresh);
  const auto pinned = [&](ir::Size size) { return tracker_.pin(size); };
  for (Region& operand : event.operands) {
    ir::map_sizes(operand.type, pinned);
    operand.offset = pinned(operand.offset);
  }
  ir::map_sizes(spec, pinned);
}

}  // namespace stoker::capture
