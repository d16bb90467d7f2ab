// Uses the private classes of sparse tensors.

#include "runtime/sparse.h"

#include <ATen/ScalarOps.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

#include "runtime/aten_types.h"
#include "runtime/plain_dispatch.h"

namespace stoker::runtime {
namespace {

using c10::IValue;

at::SparseTensorImpl& as_coo(const at::Tensor& sparse) {
  return static_cast<at::SparseTensorImpl&>(*sparse.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl& as_compressed(const at::Tensor& sparse) {
  return static_cast<at::SparseCsrTensorImpl&>(*sparse.unsafeGetTensorImpl());
}

size_t count_parts(c10::Layout layout) { return layout == c10::kSparse ? 2 : 3; }

bool is_plain_layout(c10::Layout layout) {
  return layout == c10::kSparse || layout == c10::kSparseCsr || layout == c10::kSparseCsc;
}

/// Turns the `arguments` of `kOnSparse` into those of the op that it names.
class SparseArguments {
 public:
  explicit SparseArguments(c10::IntArrayRef sizes) : sizes_(sizes) {}

  IValue convert(const IValue& value, const c10::TypePtr& declared) {
    const auto* optional = declared->castRaw<c10::OptionalType>();
    const c10::TypePtr type = optional != nullptr ? optional->getElementType() : declared;
    if (value.isNone()) {
      return value;
    }
    if (type->kind() == c10::TypeKind::TensorType) {
      return tensor(value);
    }
    if (const auto* list_type = type->castRaw<c10::ListType>()) {
      c10::impl::GenericList list(list_type->getElementType());
      for (const IValue& item : value.toListRef()) {
        list.push_back(convert(item, list_type->getElementType()));
      }
      return list;
    }
    // An exported file could name another file by one.
    TORCH_CHECK(!value.isString(), "an op on sparse tensors takes no string");
    return value.isTensor() ? IValue(value.toTensor().item()) : value;
  }

  /// A result must be new memory, and dense.
  at::Tensor own(const at::Tensor& part) const {
    const auto is_its_alias = [&](const at::Tensor& given) { return given.is_alias_of(part); };
    return std::ranges::any_of(given_, is_its_alias) || !part.is_non_overlapping_and_dense() ||
                   part.storage_offset() != 0
               ? part.clone(c10::MemoryFormat::Contiguous)
               : part;
  }

 private:
  at::Tensor tensor(const IValue& value) {
    if (!value.isList()) {
      return value.isTensor() ? given_.emplace_back(value.toTensor())
                              : at::native::wrapped_scalar_tensor(value.toScalar());
    }
    const c10::ArrayRef<IValue> items = value.toListRef();
    const c10::Layout layout = items.at(0).toLayout();
    TORCH_CHECK(is_plain_layout(layout) && items.size() == 2 + count_parts(layout),
                "a sparse tensor has the wrong parts");
    SparseParts parts;
    for (const IValue& part : items.slice(2)) {
      parts.push_back(given_.emplace_back(part.toTensor()));
    }
    const int64_t rank = (layout == c10::kSparse ? parts[0].size(0) : 2) + parts.back().dim() - 1;
    const c10::IntArrayRef sizes = sizes_.slice(0, rank);
    sizes_ = sizes_.slice(rank);
    return make_sparse(layout, sizes, parts, items[1].toBool());
  }

  c10::IntArrayRef sizes_;
  std::vector<at::Tensor> given_;
};

void on_sparse(const c10::OperatorHandle& self, torch::jit::Stack* stack) {
  const std::vector<IValue> given = torch::jit::pop(*stack, self.schema().arguments().size());
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + given[0].toStringRef()).c_str(), given[1].toStringRef().c_str());
  const c10::FunctionSchema& schema = op.schema();
  const c10::ArrayRef<IValue> arguments = given[2].toListRef();
  TORCH_CHECK(op.hasTag(at::Tag::pt2_compliant_tag) && !schema.hasAnyAliasInfo() &&
                  schema.returns().size() == 1 && arguments.size() == schema.arguments().size(),
              schema, " cannot be called in this way");
  const std::vector<int64_t> operand_sizes = given[3].toIntVector();
  SparseArguments converter(operand_sizes);
  torch::jit::Stack inner;
  for (const c10::Argument& parameter : schema.arguments()) {
    inner.push_back(converter.convert(arguments[inner.size()], parameter.type()));
  }
  op.callBoxed(inner);

  const at::Tensor result = inner[0].toTensor();
  const bool is_sparse = is_plain_sparse(result);
  c10::List<at::Tensor> parts;
  for (const at::Tensor& part : is_sparse ? parts_of(result) : SparseParts()) {
    // A kernel that drops entries leaves the strides for all that it began with.
    const ir::Type packed = ir::Type::contiguous(ir::DType::I64, ir::Dims(part.sizes()));
    parts.push_back(converter.own(part.contiguous()).as_strided(part.sizes(), packed.strides));
  }
  if (!is_sparse) {
    parts.push_back(result.has_storage() ? converter.own(result) : result);
  }
  const bool was_foreseen = !given[4].isNone() && result.sizes().equals(given[4].toIntVector());
  torch::jit::push(*stack, std::move(parts), result.layout(),
                   is_sparse && form_of(*result.unsafeGetTensorImpl()).is_coalesced,
                   was_foreseen ? std::vector<int64_t>() : result.sizes().vec());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(stoker, library) {
  library.def(
      "on_sparse(str name, str overload, Any[] arguments, SymInt[] operand_sizes, SymInt[]? sizes, "
      "int compressed_axis) -> (Tensor[], Layout, bool, int[])");
  library.impl("on_sparse", c10::DispatchKey::CompositeExplicitAutograd,
               torch::CppFunction::makeFromBoxedFunction<&on_sparse>());
}

bool is_plain_sparse(const c10::TensorImpl& tensor) {
  if (!(tensor.is_sparse() || tensor.is_sparse_compressed()) || !tensor.is_cpu() ||
      tensor.key_set().has_any(c10::python_ks) || !is_plain_layout(tensor.layout())) {
    return false;
  }
  const c10::ScalarType dtype = tensor.dtype().toScalarType();
  return from_aten(dtype) && !c10::isComplexType(dtype) &&
         (tensor.is_sparse() ||
          static_cast<const at::SparseCsrTensorImpl&>(tensor).batch_dim() == 0);
}

SparseForm form_of(const c10::TensorImpl& sparse) {
  if (!sparse.is_sparse()) {
    return {sparse.layout(), 2 + static_cast<const at::SparseCsrTensorImpl&>(sparse).batch_dim()};
  }
  const auto& coo = static_cast<const at::SparseTensorImpl&>(sparse);
  return {c10::kSparse, coo.sparse_dim(), coo.coalesced()};
}

ir::Type type_of_sparse(const at::Tensor& sparse) {
  return {from_aten(sparse.scalar_type()).value(), ir::Dims(sparse.sizes()),
          ir::Dims(sparse.dim())};
}

SparseParts parts_of(const at::Tensor& sparse) {
  if (sparse.is_sparse()) {
    return {as_coo(sparse).indices(), as_coo(sparse).values()};
  }
  const at::SparseCsrTensorImpl& compressed = as_compressed(sparse);
  return {compressed.compressed_indices(), compressed.plain_indices(), compressed.values()};
}

void replace_parts(const at::Tensor& sparse, std::span<const at::Tensor> parts, bool is_coalesced) {
  if (sparse.is_sparse()) {
    at::SparseTensorImpl& coo = as_coo(sparse);
    coo.indices_ = parts[0];
    coo.values_ = parts[1];
    coo.coalesced_ = is_coalesced;
  } else {
    at::SparseCsrTensorImpl& compressed = as_compressed(sparse);
    compressed.crow_indices_ = parts[0];
    compressed.col_indices_ = parts[1];
    compressed.values_ = parts[2];
  }
}

at::Tensor make_sparse(c10::Layout layout, c10::IntArrayRef sizes,
                       std::span<const at::Tensor> parts, bool is_coalesced) {
  const PlainDispatch plain;
  const caffe2::TypeMeta dtype = parts.back().dtype();
  at::Tensor sparse;
  if (layout == c10::kSparse) {
    sparse = at::detail::make_tensor<at::SparseTensorImpl>(
        c10::DispatchKeySet(c10::DispatchKey::SparseCPU), dtype);
    as_coo(sparse).raw_resize_(parts[0].size(0), parts[1].dim() - 1, sizes);
  } else {
    sparse = at::detail::make_tensor<at::SparseCsrTensorImpl>(
        c10::DispatchKeySet(c10::DispatchKey::SparseCsrCPU), c10::kCPU, layout, dtype);
    as_compressed(sparse).set_member_tensors(parts[0], parts[1], parts[2], sizes);
  }
  replace_parts(sparse, parts, is_coalesced);
  return sparse;
}

const char* name_of_part(c10::Layout layout, int part) {
  if (std::cmp_equal(part + 1, count_parts(layout))) {
    return "values";
  }
  if (layout == c10::kSparse) {
    return "indices";
  }
  constexpr std::array kNames{"crow_indices", "col_indices", "ccol_indices", "row_indices"};
  return kNames.at((layout == c10::kSparseCsr ? 0 : 2) + part);
}

}  // namespace stoker::runtime
