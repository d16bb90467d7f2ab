#pragma once

// The MatMul primitive. A few generated register tiles serve every size, so that a new shape costs
// a plan and no kernel. Free of LLVM's headers.

#include <stoker/ir/type.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <span>

#include "cpu/products/lookahead.h"
#include "jit/jit.h"

namespace stoker::cpu {

/// `c = a @ b + addend`. All are static, and have one rank and the same batch sizes, and any
/// strides, with 0 for a broadcast. `a` and `b` have one float dtype; `c` and `addend` have that
/// too, or f32 for halves. It is quickest when the rows or the columns of `c` are contiguous.
/// Where the target has bfloat16 pairs, an f32 may stand beside a bf16, and is rounded to that.
struct MatMulTypes {
  ir::Type a;
  ir::Type b;
  ir::Type c;
  /// Has the sizes of `c`: a bias is a broadcast.
  std::optional<ir::Type> addend;
  /// See Note [Short sums].
  bool has_short_sums = false;

  ir::DType term() const { return std::min(a.dtype, b.dtype); }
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
  /// What to fetch meanwhile, if anything: for `MatMul::run_part`, and for the threads of
  /// `MatMul::run` to share. See Note [Lookahead].
  products::Lookahead::Cursor* ahead = nullptr;
  std::span<const std::byte> upcoming;
};

/// A plan for one product. Cheap to make and to copy, and safe to run from several threads.
class MatMul {
 public:
  /// It can run once `kernels` has been compiled.
  MatMul(const MatMulTypes& types, jit::KernelBatch& kernels);
  /// A plan over the same kernels, for other sizes and strides.
  MatMul with_types(MatMulTypes types) const;

  /// The whole product, on as many threads as pay.
  void run(const MatMulOperands& operands) const;

  /// A product of fewer `rows` or of less `depth` with the same strides, on the calling thread. The
  /// pointers address the first elements of the part, so each may be a buffer of just that size.
  /// There are no batch dimensions, and `packed_b` needs the whole depth.
  void run_part(const MatMulOperands& operands, int64_t rows, int64_t depth) const;

  /// As `Tiles::steps`, for so many rows, columns and terms.
  int64_t steps(const ir::Dims& extents) const;

  /// The size of the packed form of `b`, or 0 if the product gains nothing from one. Packing ahead
  /// pays when one `b` serves several calls. Plans with equal types of `b` can share it.
  int64_t packed_bytes() const;
  /// `packed` is aligned to 64 bytes.
  void pack(const void* b, void* packed) const;
  /// The same in parts that threads can share.
  int64_t pack_parts() const;
  void pack_part(const void* b, void* packed, int64_t part) const;

 private:
  struct Plan;
  explicit MatMul(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)) {}

  std::shared_ptr<const Plan> plan_;
};

}  // namespace stoker::cpu
