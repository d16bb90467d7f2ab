#include "capture/sparse_call.h"

#include <algorithm>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/schema.h"
#include "capture/sized_op.h"
#include "capture/sizes.h"

namespace stoker::capture {
namespace {

using c10::IValue;

/// A sparse tensor becomes a list, and adds its sizes to `sizes`.
IValue taken_apart(const IValue& value, std::vector<c10::SymInt>& sizes) {
  c10::impl::GenericList list(c10::AnyType::get());
  if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      list.push_back(taken_apart(item, sizes));
    }
  } else if (is_operand(value) && runtime::is_plain_sparse(value.toTensor())) {
    const at::Tensor& sparse = value.toTensor();
    const runtime::SparseForm form = runtime::form_of(*sparse.unsafeGetTensorImpl());
    list.emplace_back(form.layout);
    list.emplace_back(form.is_coalesced);
    std::ranges::copy(runtime::parts_of(sparse), std::back_inserter(list));
    std::ranges::copy(sparse.sym_sizes(), std::back_inserter(sizes));
  } else {
    return value;
  }
  return list;
}

/// A guess. If it is wrong, the call's sizes are pinned, or a replay fails its check on them.
int64_t compressed_axis_of_result(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  const std::string_view name = base_name(op);
  const bool is_by_column =
      name.starts_with("_to_sparse")
          ? name.ends_with("csc")
          : is_operand(arguments[0]) && arguments[0].toTensor().layout() == c10::kSparseCsc;
  return is_by_column ? 1 : 0;
}

}  // namespace

at::Tensor assemble_sparse(c10::Layout layout, c10::SymIntArrayRef sizes,
                           std::span<const at::Tensor> parts, bool is_coalesced) {
  SizeTracker& tracker = Interception::recorder()->sizes();
  ir::Sizes symbolic;
  for (const c10::SymInt& size : sizes) {
    symbolic.push_back(size.is_heap_allocated() ? size_of(*size.toSymNodeImplUnowned()).value()
                                                : ir::Size(size.as_int_unchecked()));
  }
  const Pause pause;
  const at::Tensor sparse =
      runtime::make_sparse(layout, symbolic.at(tracker.env().hints()), parts, is_coalesced);
  tracker.set_sizes(sparse, symbolic);
  return sparse;
}

bool can_call_on_sparse(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const auto leaves_the_cpu = [](const IValue& x) {
    return x.isDevice() && !x.toDevice().is_cpu();
  };
  return op.hasTag(at::Tag::pt2_compliant_tag) && !schema.hasAnyAliasInfo() &&
         !has_trait(op, Trait::Random) && !has_trait(op, Trait::Uninitialized) &&
         schema.returns().size() == 1 &&
         schema.returns()[0].type()->kind() == c10::TypeKind::TensorType &&
         std::ranges::none_of(arguments, &IValue::isString) &&
         std::ranges::none_of(arguments, leaves_the_cpu);
}

at::Tensor call_on_sparse(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments,
                          std::optional<c10::SymIntArrayRef> sizes) {
  static const c10::OperatorHandle on_sparse =
      c10::Dispatcher::singleton().findSchemaOrThrow(runtime::kOnSparse, "");
  std::vector<c10::SymInt> operand_sizes;
  c10::impl::GenericList converted(c10::AnyType::get());
  for (const IValue& argument : arguments) {
    converted.push_back(taken_apart(argument, operand_sizes));
  }
  torch::jit::Stack stack{std::string(ir::short_name(op.operator_name().name)),
                          op.operator_name().overload_name,
                          converted,
                          c10::SymIntArrayRef(operand_sizes),
                          sizes ? IValue(*sizes) : IValue(),
                          compressed_axis_of_result(op, arguments)};
  on_sparse.callBoxed(stack);

  const std::vector<at::Tensor> parts = stack[0].toTensorVector();
  const std::vector<int64_t> real_sizes = stack[3].toIntVector();
  if (!sizes || !real_sizes.empty()) {
    sizes = c10::fromIntArrayRefSlow(real_sizes);
  }
  Recorder* const recorder = Interception::recorder();
  if (recorder != nullptr && !real_sizes.empty()) {
    pin_arguments(recorder->sizes(), arguments);
  }
  return parts.size() == 1 ? parts[0]
                           : assemble_sparse(stack[1].toLayout(), *sizes, parts, stack[2].toBool());
}

Shapes sparse_result(ShapeCall& call) {
  std::vector<ir::Sizes> parts;
  for (size_t i = 0; i < call.results(); ++i) {
    parts.emplace_back(call.real_sizes(i));
  }
  const ir::Sizes sizes = call.has("sizes") ? call.list("sizes") : ir::Sizes();
  const auto foresee = [](ir::Size& real, ir::Size size) {
    real = size.hint() == real ? size : real;
  };
  // The values have an axis of entries in place of the sparse ones.
  ir::Sizes& values = parts.back();
  const size_t dense_axes = values.size() - (parts.size() > 1 ? 1 : 0);
  for (size_t back = 1; back <= std::min(dense_axes, sizes.size()); ++back) {
    foresee(values[values.size() - back], sizes[sizes.size() - back]);
  }
  if (parts.size() > 1) {
    parts[parts.size() - 2].back() = values[0] = call.count(values[0]);
  }
  if (parts.size() == 3 && sizes.size() >= 2) {
    foresee(parts[0][0], sizes[call.size("compressed_axis")] + 1);
  }
  return parts;
}

}  // namespace stoker::capture
