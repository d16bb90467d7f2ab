// Each rule gives the parts, the flags and the aliasing that ATen's kernel would.

#include "capture/sparse_ops.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_embedding_bag_sparse_backward.h>
#include <ATen/ops/_sparse_addmm.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <unordered_map>

#include "capture/dispatch.h"
#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/runtime_scalars.h"
#include "capture/schema.h"
#include "capture/sparse_call.h"
#include "capture/sym_nodes.h"
#include "support/check.h"

namespace stoker::capture {
namespace sparse {
namespace {

using at::Tensor;
using c10::IValue;
using runtime::parts_of;
using runtime::SparseParts;

bool is_sparse(const IValue& value) {
  return is_operand(value) && runtime::is_plain_sparse(value.toTensor());
}

bool is_coalesced(const Tensor& sparse) {
  return runtime::form_of(*sparse.unsafeGetTensorImpl()).is_coalesced;
}

bool has_no_entries(const Tensor& sparse) { return parts_of(sparse).back().sym_size(0) == 0; }

struct Call {
  const c10::OperatorHandle& op;
  /// With a wrapped number for each run-time scalar.
  std::vector<IValue> arguments;
  /// Runs ATen's kernel unseen, and gives what that returns.
  c10::function_ref<IValue()> run_kernel;

  const Tensor& tensor(size_t position) const { return arguments[position].toTensor(); }
  const Tensor& self() const { return tensor(0); }
  bool is_in_place() const { return op.schema().is_mutable(); }
};

/// Empty for a call that the rule does not cover.
using Returned = std::optional<IValue>;
using Rule = Returned (*)(const Call&);

Tensor like(const Tensor& model, const SparseParts& parts) {
  return assemble_sparse(model.layout(), model.sym_sizes(), parts, is_coalesced(model));
}

IValue call_dense(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  op.callBoxed(stack);
  return stack[0];
}

// What the host may ask.

Returned from_form(const Call& call) { return call.run_kernel(); }

Returned set_form(const Call& call) { return call.is_in_place() ? from_form(call) : std::nullopt; }

Returned count_entries(const Call& call) {
  const Tensor values = parts_of(call.self()).back();
  return values.alias().size(0);
}

template <int kPart, c10::Layout kLayout>
Returned part(const Call& call) {
  return call.self().layout() == kLayout ? Returned(parts_of(call.self())[kPart].alias())
                                         : std::nullopt;
}

Returned checked_indices(const Call& call) {
  return is_coalesced(call.self()) ? part<0, c10::kSparse>(call) : std::nullopt;
}

Returned checked_values(const Call& call) {
  return is_coalesced(call.self()) || !call.self().is_sparse()
             ? Returned(parts_of(call.self()).back().alias())
             : std::nullopt;
}

// Ops that keep the entries where they are.

Returned detach(const Call& call) {
  return Tensor(call.self().unsafeGetTensorImpl()->shallow_copy_and_detach(
      /*version_counter=*/0, /*allow_tensor_metadata_change=*/false));
}

Returned construct(const Call& call) {
  if (at::globalContext().checkSparseTensorInvariants()) {
    return std::nullopt;
  }
  const std::vector<c10::SymInt> sizes =
      call.arguments[call.op.schema().argumentIndexWithName("size").value()].toSymIntVector();
  SparseParts parts;
  for (const Tensor& given : operands_among(call.arguments)) {
    parts.push_back(given.alias());
  }
  // The gradient of an embedding would share its indices with an argument of the forward, which a
  // backward program cannot return.
  if (Interception::recorder()->sizes().is_backward()) {
    parts[0] = parts[0].clone();
  }
  IValue real = call.run_kernel();
  if (!is_sparse(real)) {
    refuse(unsupported_tensor_refusal(unsupported_kind(real.toTensor()).value()));
    return real;
  }
  // The kernel has made these comparisons on the hints.
  const Tensor& values = parts.back();
  (void)(parts[parts.size() - 2].sym_size(-1) == values.sym_size(0));
  (void)(values.sym_sizes().slice(1) ==
         c10::SymIntArrayRef(sizes).slice(sizes.size() + 1 - values.dim()));
  return assemble_sparse(real.toTensor().layout(), sizes, parts, is_coalesced(real.toTensor()));
}

/// Without sizes, its kernel would read the indices.
Returned construct_compressed(const Call& call) {
  return call.op.schema().argumentIndexWithName("size") ? construct(call) : std::nullopt;
}

Returned on_values(const Call& call) {
  SparseParts parts = parts_of(call.self());
  torch::jit::Stack stack = call.arguments;
  stack[0] = parts.back();
  parts.back() = call_dense(call.op, std::move(stack)).toTensor();
  if (call.is_in_place()) {
    return call.self();
  }
  for (Tensor& indices : std::span(parts).first(parts.size() - 1)) {
    indices = indices.clone();
  }
  return like(call.self(), parts);
}

bool has_no_options(const Call& call, size_t first) {
  const auto is_default = [](const IValue& x) { return x.isNone() || x.isBool(); };
  return std::ranges::all_of(std::span(call.arguments).subspan(first), is_default);
}

Returned copy(const Call& call) { return has_no_options(call, 1) ? on_values(call) : std::nullopt; }

Returned cast(const Call& call) {
  Call plain = call;
  for (const char* name : {"layout", "device"}) {
    IValue& option = plain.arguments[call.op.schema().argumentIndexWithName(name).value()];
    const bool is_kept = option.isDevice()
                             ? option.toDevice().is_cpu()
                             : option.isInt() && option.toLayout() == call.self().layout();
    option = is_kept ? IValue() : option;
  }
  return has_no_options(plain, 2) ? on_values(plain) : std::nullopt;
}

/// Whether it multiplies or divides a sparse tensor by one number.
bool scales(const Call& call) {
  const IValue& factor = call.arguments[1];
  return is_sparse(call.arguments[0]) && call.arguments.size() == 2 && !is_sparse(factor) &&
         call.self().is_floating_point() && (!factor.isTensor() || factor.toTensor().dim() == 0);
}

/// A run-time scalar is a tensor, whichever overload it was given to.
Returned scale_values(const Call& call, const char* name) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      name, call.arguments[1].isTensor() ? "Tensor" : "Scalar");
  return on_values({op, call.arguments});
}

Returned divide(const Call& call) {
  return scales(call) && call.self().is_sparse()
             ? scale_values(call, call.is_in_place() ? "aten::div_" : "aten::div")
             : std::nullopt;
}

Returned multiply(const Call& call) {
  if (!scales(call)) {
    return std::nullopt;
  }
  if (!call.self().is_sparse()) {
    return scale_values(call, call.is_in_place() ? "aten::mul_" : "aten::mul");
  }
  if (!call.is_in_place()) {
    const Tensor product = scale_values(call, "aten::mul").value().toTensor();
    return has_no_entries(product)
               ? assemble_sparse(c10::kSparse, product.sym_sizes(), parts_of(product), true)
               : product;
  }
  // In COO it gives the tensor new values, and forgets that it was coalesced.
  SparseParts parts = parts_of(call.self());
  const IValue& factor = call.arguments[1];
  parts[1] = factor.isTensor() ? parts[1].mul(factor.toTensor()) : parts[1].mul(factor.toScalar());
  runtime::replace_parts(call.self(), parts, parts[1].sym_size(0) < 2);
  return call.self();
}

Returned transpose(const Call& call) {
  const Tensor& self = call.self();
  const auto axis = [&](size_t i) { return c10::maybe_wrap_dim(call.arguments[i].toInt(), 2); };
  if (self.dim() != 2 || self.sparse_dim() != 2 ||
      (call.arguments.size() > 1 && axis(1) == axis(2))) {
    return std::nullopt;
  }
  const std::array sizes{self.sym_size(1), self.sym_size(0)};
  const SparseParts parts = parts_of(self);
  if (self.is_sparse()) {
    return assemble_sparse(c10::kSparse, sizes, std::array{parts[0].flip(0), parts[1].clone()},
                           has_no_entries(self) && is_coalesced(self));
  }
  return assemble_sparse(self.layout() == c10::kSparseCsr ? c10::kSparseCsc : c10::kSparseCsr,
                         sizes, parts, false);
}

Returned clear(const Call& call) {
  if (!call.is_in_place() || !call.self().is_sparse()) {
    return std::nullopt;
  }
  const Tensor& self = call.self();
  c10::SymDimVector sizes{0};
  sizes.append(self.sym_sizes().begin() + self.sparse_dim(), self.sym_sizes().end());
  const std::array parts{at::zeros({self.sparse_dim(), 0}, at::kLong),
                         at::zeros_symint(sizes, self.scalar_type())};
  runtime::replace_parts(self, parts, /*is_coalesced=*/true);
  return self;
}

// Rows of a dense tensor.

bool addresses(const IValue& sparse, const IValue& dense) {
  if (!is_sparse(sparse) || !is_operand(dense) || is_sparse(dense)) {
    return false;
  }
  const Tensor& entries = sparse.toTensor();
  return entries.is_sparse() && entries.sparse_dim() > 0 && entries.is_floating_point() &&
         entries.dtype() == dense.toTensor().dtype() &&
         entries.sym_sizes() == dense.toTensor().sym_sizes();
}

c10::List<std::optional<Tensor>> positions_of(const Tensor& indices) {
  c10::List<std::optional<Tensor>> positions;
  std::ranges::copy(indices.unbind(), std::back_inserter(positions));
  return positions;
}

Returned mask(const Call& call) {
  if (!addresses(call.arguments[1], call.arguments[0])) {
    return std::nullopt;
  }
  const Tensor indices = parts_of(call.tensor(1))[0];
  const Tensor values = indices.size(0) == 1
                            ? call.self().index_select(0, indices[0])
                            : call.self().index(positions_of(indices)).contiguous();
  return like(call.tensor(1), {indices.clone(), values});
}

Returned add_to_dense(const Call& call) {
  if (!call.is_in_place() || call.arguments.size() != 3 ||
      !addresses(call.arguments[1], call.arguments[0])) {
    return std::nullopt;
  }
  const SparseParts parts = parts_of(call.tensor(1));
  const IValue& alpha = call.arguments[2];
  const Tensor terms = alpha.isTensor()            ? parts[1].mul(alpha.toTensor())
                       : alpha.toScalar().equal(1) ? parts[1]
                                                   : parts[1].mul(alpha.toScalar());
  const Tensor& self = call.self();
  return parts[0].size(0) == 1
             ? self.index_add_(0, parts[0][0], terms)
             : self.index_put_(positions_of(parts[0]), terms, /*accumulate=*/true);
}

/// The forward pass may have left it to this op to find the bag of each index.
Returned gradient_of_bags(const Call& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const auto argument = [&](const char* name) {
    return call.arguments[schema.argumentIndexWithName(name).value()];
  };
  const Tensor indices = argument("indices").toTensor();
  const Tensor offsets = argument("offsets").toTensor();
  Tensor bags = argument("offset2bag").toTensor();
  if (bags.sym_numel() == 0) {
    const c10::SymInt count = indices.sym_size(0);
    const Tensor starts =
        offsets.new_zeros_symint({count + 1}).index_add_(0, offsets, at::ones_like(offsets));
    bags = starts.cumsum(0).sub(1).narrow_symint(0, 0, count);
  }
  return at::_embedding_bag_sparse_backward_symint(
      argument("grad").toTensor(), indices, offsets, bags, argument("bag_size").toTensor(),
      argument("num_weights").toSymInt(), argument("scale_grad_by_freq").toBool(),
      argument("mode").toInt(), argument("per_sample_weights").toOptional<Tensor>(),
      argument("padding_idx").toInt());
}

Rule find_rule(std::string_view name) {
  using c10::kSparse, c10::kSparseCsc, c10::kSparseCsr;
  static const auto* const rules = new std::unordered_map<std::string_view, Rule>{
      {"sparse_dim", from_form},
      {"dense_dim", from_form},
      {"is_coalesced", from_form},
      {"_coalesced", set_form},
      {"is_same_size", from_form},
      {"_nnz", count_entries},
      {"_indices", part<0, kSparse>},
      {"_values", part<1, kSparse>},
      {"indices", checked_indices},
      {"values", checked_values},
      {"crow_indices", part<0, kSparseCsr>},
      {"col_indices", part<1, kSparseCsr>},
      {"ccol_indices", part<0, kSparseCsc>},
      {"row_indices", part<1, kSparseCsc>},
      {"detach", detach},
      {"_sparse_coo_tensor_with_dims_and_tensors", construct},
      {"sparse_compressed_tensor", construct_compressed},
      {"clone", copy},
      {"neg", copy},
      {"_to_copy", cast},
      {"mul", multiply},
      {"div", divide},
      {"t", transpose},
      {"transpose", transpose},
      {"zero", clear},
      {"sparse_mask", mask},
      {"add", add_to_dense},
      {"_embedding_bag_backward", gradient_of_bags},
  };
  const auto found = rules->find(name);
  return found != rules->end() ? found->second : nullptr;
}

// All other ops.

/// None for an op that pins them.
std::optional<c10::SymDimVector> sizes_of_result(std::string_view name, const Call& call) {
  constexpr auto kLikeSelf = std::to_array<std::string_view>(
      {"_coalesce", "add", "sub", "mul", "sparse_mask", "_sparse_mask_projection", "zeros_like",
       "sparse_sampled_addmm", "_to_dense", "_to_sparse", "_to_sparse_csr", "_to_sparse_csc",
       "_sparse_softmax", "_sparse_softmax_backward_data"});
  if (std::ranges::count(kLikeSelf, name) > 0) {
    return c10::SymDimVector(call.self().sym_sizes());
  }
  const size_t left = name == "mm" || name == "mv" ? 0 : 1;
  if ((left != 0 && name != "addmm" && name != "_sparse_addmm") || call.tensor(left).dim() != 2 ||
      call.tensor(left + 1).dim() == 0) {
    return std::nullopt;
  }
  c10::SymDimVector sizes(call.tensor(left + 1).sym_sizes());
  sizes[0] = call.tensor(left).sym_size(0);
  return sizes;
}

Returned by_kernel(const Call& call) {
  const std::string_view name = base_name(call.op);
  const auto op = c10::Dispatcher::singleton().findSchema(
      {concat("aten::", name), call.op.operator_name().overload_name});
  if (!op || op->schema().arguments().size() != call.arguments.size() ||
      !can_call_on_sparse(*op, call.arguments)) {
    return std::nullopt;
  }
  // Only a sum is sure to have the dtype and the sizes of `self`, and to replace its parts.
  const auto is_like_self = [&](const Tensor& other) {
    return other.dtype() == call.self().dtype() && other.sym_sizes() == call.self().sym_sizes() &&
           other.layout() != c10::kStrided;
  };
  if (call.is_in_place() && ((name != "add" && name != "sub") || !is_operand(call.arguments[1]) ||
                             !is_like_self(call.tensor(1)))) {
    return std::nullopt;
  }
  const std::optional<c10::SymDimVector> sizes = sizes_of_result(name, call);
  Tensor result = call_on_sparse(*op, call.arguments,
                                 sizes ? std::optional<c10::SymIntArrayRef>(*sizes) : std::nullopt);
  if (!call.is_in_place()) {
    return result;
  }
  if (!is_sparse(call.arguments[0])) {
    return call.self().copy_(result);
  }
  runtime::replace_parts(call.self(), parts_of(result), is_coalesced(result));
  return call.self();
}

bool makes_sparse(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  const std::string_view name = base_name(op);
  if (name == "_embedding_bag_backward") {
    return arguments[op.schema().argumentIndexWithName("sparse").value()].toBool();
  }
  return name.starts_with("_to_sparse") || name == "sparse_compressed_tensor" ||
         name == "_sparse_coo_tensor_with_dims_and_tensors";
}

/// A composite may have a kernel of its own for sparse tensors.
bool calls_other_ops(const c10::OperatorHandle& op) {
  return is_composite(op, ir::Device::Cpu) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::SparseCPU) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::SparseCsrCPU);
}

// Composites, above autograd.

/// ATen's does the same with plain sizes.
void product(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const SymbolicSizes symbolic;
  const c10::ArrayRef<IValue> given = arguments_of(op, *stack);
  const Tensor a = given[0].toTensor();
  const Tensor b = given[1].toTensor();
  if (SizeTracker::active() == nullptr || !is_sparse(given[0]) || unsupported_kind(b) ||
      a.dim() != 2 || b.dim() != 2) {
    return pass_down(op, keys, stack);
  }
  torch::jit::drop(*stack, 2);
  const Tensor zeros = at::zeros_symint({a.sym_size(0), b.sym_size(1)}, b.options());
  torch::jit::push(*stack, at::_sparse_addmm(zeros, a, b, /*beta=*/0, /*alpha=*/1));
}

/// Stands in for Python's `torch.sparse_coo_tensor`, which takes plain integers for the sizes.
Tensor coo_like(const Tensor& indices, const Tensor& values, const Tensor& model) {
  return at::_sparse_coo_tensor_unsafe_symint(indices, values, model.sym_sizes(),
                                              values.options().layout(c10::kSparse));
}

void refuse_inferred_sizes(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  refuse({.cause = "it makes a sparse tensor whose sizes follow from its indices",
          .remedy = "Give torch.sparse_coo_tensor the sizes."});
  pass_down(op, keys, stack);
}

}  // namespace
}  // namespace sparse

TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericMode, library) {
  library.impl("aten::_sparse_mm", torch::CppFunction::makeFromBoxedFunction<sparse::product>());
  library.impl("aten::sparse_coo_tensor.indices",
               torch::CppFunction::makeFromBoxedFunction<sparse::refuse_inferred_sizes>());
}

TORCH_LIBRARY_FRAGMENT(stoker, library) {
  library.def("sparse_coo_like(Tensor indices, Tensor values, Tensor model) -> Tensor");
  library.impl("sparse_coo_like", c10::DispatchKey::CompositeImplicitAutograd, &sparse::coo_like);
}

bool is_sparse_op(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  bool has_sparse = false;
  for_each_leaf(arguments, [&](const c10::IValue& x) { has_sparse |= sparse::is_sparse(x); });
  const auto is_plain = [](const at::Tensor& operand) {
    return runtime::is_plain_sparse(operand) || (operand.is_cpu() && !unsupported_kind(operand));
  };
  return (has_sparse || sparse::makes_sparse(op, arguments)) && has_trait(op, Trait::Aten) &&
         std::ranges::all_of(operands_among(arguments), is_plain);
}

bool record_sparse_op(Recorder& recorder, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                      c10::function_ref<void()> run_kernel) {
  const c10::ArrayRef<c10::IValue> given = arguments_of(op, stack);
  for (const at::Tensor& operand : operands_among(given)) {
    if (runtime::is_plain_sparse(operand)) {
      recorder.roots().note_sparse_use(operand);
    }
  }
  if (sparse::calls_other_ops(op)) {
    return false;
  }
  const auto run = [&] {
    run_kernel();
    return torch::jit::pop(stack);
  };
  sparse::Call call{op, with_scalars_wrapped(op, given), run};
  call.arguments = call.arguments.empty() ? given.vec() : call.arguments;
  const SymbolicSizes symbolic;
  const std::string_view name = base_name(op);
  if (!sparse::makes_sparse(op, given)) {
    std::ranges::for_each(call.arguments, pin_numbers);
    take_hints(call.arguments);
  }
  const size_t below = stack.size() - given.size();
  const at::AutoDispatchBelowADInplaceOrView no_history;
  const bool has_out = std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out);
  const sparse::Rule rule =
      has_out || op.hasTag(at::Tag::inplace_view) ? nullptr : sparse::find_rule(name);
  sparse::Returned returned = rule != nullptr ? rule(call) : std::nullopt;
  if (!returned && !has_out && rule != sparse::construct && rule != sparse::construct_compressed) {
    returned = sparse::by_kernel(call);
  }
  if (!returned) {
    recorder.refuse({.cause = concat("it calls ", op.operator_name().name, " with a sparse tensor"),
                     .remedy = "Move that call out of the function."});
    return false;
  }
  stack.resize(below);
  stack.push_back(*std::move(returned));
  return true;
}

}  // namespace stoker::capture
