#pragma once

// The MatMul primitive. A few generated register tiles serve every size, so that a new shape costs
// a plan and no kernel. Free of LLVM's headers.

#include <c10/util/FunctionRef.h>
#include <stoker/ir/type.h>

#include <memory>
#include <optional>
#include <string>

#include "jit/jit.h"

namespace stoker::cpu {

/// `c = a @ b + addend`. All are static, and have one rank and the same batch sizes, and any
/// strides, with 0 for a broadcast. `a` and `b` have one float dtype; `c` and `addend` have that
/// too, or f32 for halves. It is quickest when the rows or the columns of `c` are contiguous.
struct MatMulTypes {
  ir::Type a;
  ir::Type b;
  ir::Type c;
  /// Has the sizes of `c`: a bias is a broadcast.
  std::optional<ir::Type> addend;
};

struct MatMulOperands {
  const void* a = nullptr;
  const void* b = nullptr;
  /// Overlaps neither `a` nor `b`.
  void* c = nullptr;
  /// May be `c` itself, in the same layout, which accumulates. Null leaves the addend out.
  const void* addend = nullptr;
  /// What `MatMul::pack` made of `b`, if anything; `b` is then not read.
  const void* packed_b = nullptr;
};

/// A finished part of `c`. `batch` counts matrices in row-major order.
struct MatrixBlock {
  int64_t batch;
  int64_t row_begin;
  int64_t row_end;
  int64_t column_begin;
  int64_t column_end;
};

/// A plan for one product. Cheap to make and to copy, and safe to run from several threads.
class MatMul {
 public:
  using Epilogue = c10::function_ref<void(const MatrixBlock&)>;

  /// It can run once `kernels` has been compiled.
  MatMul(const MatMulTypes& types, jit::KernelBatch& kernels);
  /// A plan over the same kernels, for other sizes and strides.
  MatMul with_types(MatMulTypes types) const;

  /// The whole product, on as many threads as pay. `epilogue` is called for each block as soon as
  /// it is final, on the thread that has it in its cache; the blocks cover `c` exactly once.
  void run(const MatMulOperands& operands, Epilogue epilogue = {}) const;

  /// A product of fewer `rows` or of less `depth` with the same strides, on the calling thread. The
  /// pointers address the first elements of the part, so each may be a buffer of just that size.
  /// There are no batch dimensions, and `packed_b` needs the whole depth.
  void run_part(const MatMulOperands& operands, int64_t rows, int64_t depth) const;

  /// The size of the packed form of `b`, or 0 if the product gains nothing from one. Packing ahead
  /// pays when one `b` serves several calls. Plans with equal types of `b` can share it.
  int64_t packed_bytes() const;
  /// `packed` is aligned to 64 bytes.
  void pack(const void* b, void* packed) const;

  /// Such as "matmul 64x17x6".
  std::string describe() const;

 private:
  struct Plan;
  explicit MatMul(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)) {}

  std::shared_ptr<const Plan> plan_;
};

}  // namespace stoker::cpu
