// Registers with PyTorch's dispatcher.
//
// ATen's composites that read plain sizes would pin them. Where an operand is symbolic, those here
// run in their place: they call the ops that ATen would, and so give the same strides and the same
// autograd graph. See Note [Recording sizes].

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "capture/dispatch.h"
#include "capture/schema.h"
#include "capture/size_tracker.h"
#include "capture/sized_op.h"
#include "capture/sizes.h"
#include "capture/sym_nodes.h"

namespace stoker::capture {
namespace {

using at::Tensor;
using Arguments = c10::ArrayRef<c10::IValue>;

/// Does the op on the stack. Returns false for a call that is left to ATen, such as one that is
/// about to fail.
using Substitute = bool (*)(const c10::OperatorHandle&, torch::jit::Stack&);

template <Substitute kSubstitute>
void with_symbols(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const SymbolicSizes symbolic;
  SizeTracker* const tracker = SizeTracker::active();
  const Arguments arguments = arguments_of(op, *stack);
  const std::vector<Tensor> operands = operands_among(arguments);
  const auto is_symbolic = [&](const Tensor& operand) { return tracker->is_symbolic(operand); };
  const auto is_foreign = [](const Tensor& operand) { return foreign_kind(operand).has_value(); };
  if (tracker != nullptr && !keys.has(c10::DispatchKey::Python) &&
      (std::ranges::any_of(operands, is_symbolic) ||
       std::ranges::any_of(arguments, is_symbolic_number)) &&
      std::ranges::none_of(operands, is_foreign)) {
    const SizeTracker::Blame blame(*tracker, op.operator_name().name);
    if (kSubstitute(op, *stack)) {
      return;
    }
  }
  pass_down(op, keys, stack);
}

/// For a composite with one result. An undefined one leaves the call to ATen.
template <Tensor (*kComposite)(Arguments)>
bool returning(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Tensor result = kComposite(arguments_of(op, stack));
  if (!result.defined()) {
    return false;
  }
  torch::jit::drop(stack, op.schema().arguments().size());
  torch::jit::push(stack, std::move(result));
  return true;
}

/// ATen's own code, with no size pinned. That is right where `kApplies` only if the code passes no
/// size on, and checks nothing that the rules of the ops that it calls do not guard.
template <bool (*kApplies)(Arguments)>
bool unpinned(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (!kApplies(arguments_of(op, stack))) {
    return false;
  }
  const PlainSizes plain;
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  return true;
}

c10::SymInt product_of(c10::SymIntArrayRef sizes) { return c10::multiply_integers(sizes); }

c10::SymDimVector extended(c10::SymIntArrayRef sizes, std::initializer_list<c10::SymInt> more) {
  c10::SymDimVector all(sizes.begin(), sizes.end());
  all.append(more);
  return all;
}

/// Whether a batch times a matrix or a vector is done as one product of all the batch's rows.
bool folds(const Tensor& a, const Tensor& b) {
  const bool is_left = a.dim() >= b.dim();
  const Tensor& single = is_left ? b : a;
  if (single.dim() > 2 || single.requires_grad() || a.dim() == 2) {
    return single.dim() <= 2 && single.requires_grad();
  }
  const Tensor batch = is_left ? a : b.mT();
  bool is_flat = true;
  for (int64_t axis = 0; is_flat && axis + 2 < batch.dim(); ++axis) {
    is_flat = batch.sym_stride(axis) == batch.sym_stride(axis + 1) * batch.sym_size(axis + 1);
  }
  return is_flat || batch.sym_numel() == 0;
}

Tensor folded_product(const Tensor& batch, const Tensor& single) {
  const c10::SymIntArrayRef rows = batch.sym_sizes().slice(0, batch.dim() - 1);
  const Tensor flat = batch.reshape_symint({product_of(rows), batch.sym_size(-1)});
  return single.dim() == 1
             ? at::_unsafe_view_symint(flat.mv(single), rows)
             : at::_unsafe_view_symint(flat.mm(single), extended(rows, {single.sym_size(1)}));
}

Tensor batched_product(const Tensor& a, const Tensor& b) {
  const auto batch_of = [](const Tensor& x) {
    return x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 2, 0));
  };
  c10::SymDimVector sizes = at::infer_size_symdimvector(batch_of(a), batch_of(b));
  const auto stack_of = [&](const Tensor& x, std::initializer_list<c10::SymInt> item) {
    return x.expand_symint(extended(sizes, item)).reshape_symint(extended(product_of(sizes), item));
  };
  const Tensor left = stack_of(a, {a.dim() > 1 ? a.sym_size(-2) : 1, a.sym_size(-1)});
  const Tensor product = b.dim() > 1
                             ? left.bmm(stack_of(b, {b.sym_size(-2), b.sym_size(-1)}))
                             : left.bmm(stack_of(b, {b.sym_size(0)}).unsqueeze(2)).squeeze(-1);
  if (a.dim() > 1) {
    sizes.push_back(a.sym_size(-2));
  }
  if (b.dim() > 1) {
    sizes.push_back(b.sym_size(-1));
  }
  return at::_unsafe_view_symint(product, sizes);
}

Tensor matmul(Arguments arguments) {
  const auto cast = [](const Tensor& x) {
    return at::autocast::is_autocast_enabled(at::kCPU)
               ? at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCPU), x, at::kCPU)
               : x;
  };
  if (std::ranges::none_of(arguments,
                           [](const c10::IValue& x) { return x.toTensor().dim() > 2; }) ||
      std::ranges::any_of(arguments,
                          [](const c10::IValue& x) { return x.toTensor().dim() == 0; })) {
    return {};
  }
  const Tensor a = cast(arguments[0].toTensor());
  const Tensor b = cast(arguments[1].toTensor());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
  // A batch of one that needs a gradient is not broadcast, which would make that gradient large.
  if (a.dim() == 3 && b.dim() == 3 && (a.sym_size(0) == 1) != (b.sym_size(0) == 1)) {
    if (const Tensor& lone = a.sym_size(0) == 1 ? a : b; lone.requires_grad()) {
      return lone.is_same(a) ? a.squeeze(0).matmul(b) : a.matmul(b.squeeze(0));
    }
  }
  if (!folds(a, b)) {
    return batched_product(a, b);
  }
  if (a.dim() > b.dim()) {
    return folded_product(a, b);
  }
  return a.dim() == 2 ? folded_product(b.mT(), a.t()).mT().contiguous() : folded_product(b.mT(), a);
}

/// Whether an LSTM goes to oneDNN, a layer at a time.
bool is_layered(Arguments arguments) {
  const std::vector<Tensor> state = arguments[1].toTensorVector();
  return at::hasMKLDNN() && at::globalContext().userEnabledMkldnn() && state.size() == 2 &&
         arguments[0].toTensor().is_cpu() && arguments[0].toTensor().scalar_type() == at::kFloat &&
         arguments[0].toTensor().sym_numel() != 0 && state[0].sym_sizes() == state[1].sym_sizes();
}

/// Whether the arguments of `rms_norm` pass its checks, which print the sizes even then.
bool has_normalized_sizes(Arguments arguments) {
  if (is_symbolic_number(arguments[1])) {
    return false;
  }
  const std::vector<c10::SymInt> row = arguments[1].toSymIntVector();
  const c10::SymIntArrayRef sizes = arguments[0].toTensor().sym_sizes();
  return sizes.size() >= row.size() && sizes.slice(sizes.size() - row.size()).equals(row) &&
         (!is_operand(arguments[2]) || arguments[2].toTensor().sym_sizes().equals(row));
}

/// `floor(size * factor)`. Empty unless a short binary fraction makes that product exact.
std::optional<c10::SymInt> scaled_size(const c10::SymInt& size, double factor) {
  constexpr int64_t kDenominator = 1024;
  const double numerator = factor * kDenominator;
  return factor > 0 && factor < kDenominator && numerator == std::trunc(numerator)
             ? std::optional(size * static_cast<int64_t>(numerator) / kDenominator)
             : std::nullopt;
}

/// From the overload that takes sizes or factors, to the one that takes both.
bool upsample(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  torch::jit::Stack inner = arguments_of(op, stack).vec();
  const c10::IValue factors = torch::jit::pop(inner);
  const Tensor input = inner[0].toTensor();
  const bool has_sizes = !inner[1].isNone();
  if (has_sizes == !factors.isNone() ||
      std::ssize((has_sizes ? inner[1] : factors).toListRef()) != input.dim() - 2) {
    return false;
  }
  std::vector<c10::SymInt> sizes;
  for (int64_t axis = 2; axis < input.dim(); ++axis) {
    inner.push_back(has_sizes ? c10::IValue() : factors.toListRef()[axis - 2]);
    const std::optional<c10::SymInt> size =
        has_sizes ? inner[1].toListRef()[axis - 2].toSymInt()
                  : scaled_size(input.sym_size(axis), inner.back().toDouble());
    if (!size) {
      return false;
    }
    sizes.push_back(*size);
  }
  const c10::OperatorHandle plain =
      c10::Dispatcher::singleton().findSchemaOrThrow(op.operator_name().name.c_str(), "");
  if (inner.size() != plain.schema().arguments().size()) {
    return false;
  }
  inner[1] = c10::SymIntArrayRef(sizes);
  plain.callBoxed(inner);
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.push_back(std::move(inner.front()));
  return true;
}

Tensor masked_select_backward(Arguments arguments) {
  const Tensor& input = arguments[1].toTensor();
  const Tensor& mask = arguments[2].toTensor();
  return at::zeros_like(
             input.expand_symint(at::infer_size_symint(input.sym_sizes(), mask.sym_sizes())))
      .masked_scatter_(mask, arguments[0].toTensor());
}

/// The derivative of `max` over all elements reads plain sizes. That of `amax` shares the gradient
/// in the same way, but for NaN.
template <bool kIsMax>
Tensor extreme(Arguments arguments) {
  const Tensor& x = arguments[0].toTensor();
  if (!x.requires_grad() || !at::GradMode::is_enabled() || !x.is_floating_point() ||
      x.sym_numel() == 0) {
    return {};
  }
  const Tensor values = x.detach();
  const Tensor peak = kIsMax ? values.max() : values.min();
  if (peak.isnan().item<bool>()) {
    return {};
  }
  const Tensor candidates = x.where(values.eq(peak), values);
  return kIsMax ? candidates.amax() : candidates.amin();
}

Tensor fill_diagonal(Arguments arguments) {
  const Tensor& matrix = arguments[0].toTensor();
  if (matrix.dim() != 2 || arguments[2].toBool()) {
    return {};
  }
  matrix.diagonal().fill_(arguments[1].toScalar());
  return matrix;
}

/// For code that reads the size of a storage, which no tensor's metadata shows.
bool pin_first(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  pin_arguments(*SizeTracker::active(), arguments_of(op, stack));
  return false;
}

template <Substitute kSubstitute>
void add_substitute(torch::Library& library, std::initializer_list<const char*> ops) {
  for (const char* op : ops) {
    library.impl(op, torch::CppFunction::makeFromBoxedFunction<with_symbols<kSubstitute>>());
  }
}

}  // namespace

static_assert(kRecordingKey == c10::DispatchKey::TESTING_ONLY_GenericMode);
TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericMode, library) {
  add_substitute<returning<matmul>>(library, {"matmul"});
  add_substitute<returning<extreme<true>>>(library, {"max"});
  add_substitute<returning<extreme<false>>>(library, {"min"});
  add_substitute<returning<masked_select_backward>>(library, {"masked_select_backward"});
  add_substitute<returning<fill_diagonal>>(library, {"fill_diagonal_"});
  add_substitute<unpinned<is_layered>>(library, {"lstm.input"});
  add_substitute<unpinned<has_normalized_sizes>>(library, {"rms_norm"});
  add_substitute<pin_first>(library, {"as_strided_scatter"});
  add_substitute<upsample>(
      library,
      {"upsample_nearest1d.vec", "upsample_nearest2d.vec", "upsample_nearest3d.vec",
       "_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec",
       "_upsample_nearest_exact3d.vec", "upsample_linear1d.vec", "upsample_bilinear2d.vec",
       "upsample_trilinear3d.vec", "upsample_bicubic2d.vec", "_upsample_bilinear2d_aa.vec"});
}

}  // namespace stoker::capture
