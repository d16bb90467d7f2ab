#pragma once

// Note [Sparse tensors]
// The IR has dense values only. A sparse tensor is its *parts*, which are dense tensors of indices
// and of values, together with a form and sizes, which the host knows. So its number of entries is
// an ordinary size, and may be a symbol.
//
// A recording runs an op on a sparse tensor in one of two ways (capture/sparse_ops.cpp). Where the
// op only moves parts about, or updates a few rows of a dense tensor, it calls dense ops on the
// parts, which fuse like any others. Any other op goes through `kOnSparse`, which puts the tensors
// together again, calls ATen's kernel, and takes the result apart.
//
// A sparse root has a root for each of its parts, which is guarded only if an op uses it, and a
// sparse result has a result for each.

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <stoker/ir/type.h>

#include <span>

namespace stoker::runtime {

/// (str name, str overload, Any[] arguments, SymInt[] operand_sizes, SymInt[]? sizes,
///  int compressed_axis) -> (Tensor[] parts, Layout layout, bool is_coalesced, int[] real_sizes)
///
/// Calls one of ATen's functions, which returns one tensor. A sparse one among its `arguments` is a
/// list of its layout, whether it is coalesced, and its parts, and has its sizes in
/// `operand_sizes`. A dense result is its own part. `real_sizes` is empty if the result has the
/// `sizes` that were foreseen. `compressed_axis` is for the shape rule alone.
constexpr const char* kOnSparse = "stoker::on_sparse";

struct SparseForm {
  c10::Layout layout = c10::kSparse;
  /// With any axes of a batch.
  int64_t sparse_dim = 0;
  /// False for a compressed layout.
  bool is_coalesced = false;

  bool operator==(const SparseForm&) const = default;
};

/// The indices, and then the values. A compressed layout has its compressed indices first.
using SparseParts = c10::SmallVector<at::Tensor, 3>;

/// Whether it is a sparse tensor that programs can take: on the CPU, in COO, CSR or CSC, and with
/// no batches of compressed matrices.
bool is_plain_sparse(const c10::TensorImpl& tensor);
inline bool is_plain_sparse(const at::Tensor& tensor) {
  return is_plain_sparse(*tensor.unsafeGetTensorImpl());
}

/// None of these goes through the dispatcher, or copies a part.
SparseForm form_of(const c10::TensorImpl& sparse);
/// The dtype and the sizes, with strides of 0.
ir::Type type_of_sparse(const at::Tensor& sparse);
SparseParts parts_of(const at::Tensor& sparse);
void replace_parts(const at::Tensor& sparse, std::span<const at::Tensor> parts, bool is_coalesced);
at::Tensor make_sparse(c10::Layout layout, c10::IntArrayRef sizes,
                       std::span<const at::Tensor> parts, bool is_coalesced);

/// "indices", "values" and so on.
const char* name_of_part(c10::Layout layout, int part);

}  // namespace stoker::runtime
