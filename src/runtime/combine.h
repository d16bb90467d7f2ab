#pragma once

// The Combine operations on arrays in memory, for the little work that is not generated.

#include <stoker/ir/graph.h>

namespace stoker::runtime {

ir::Number identity_of(ir::Combine combine, ir::DType dtype);
void fill_identity(ir::Combine combine, ir::DType dtype, void* data, int64_t count);

/// The dtype in which a long reduction is carried: f64 for a sum of f32.
constexpr ir::DType accumulator_of(ir::Combine combine, ir::DType dtype) {
  return combine == ir::Combine::Add && dtype == ir::DType::F32 ? ir::DType::F64 : dtype;
}

/// `total[i] = combine(total[i], part[i])`. The dtypes are equal, or are f32 and f64.
void accumulate(ir::Combine combine, ir::DType total_dtype, void* total, ir::DType part_dtype,
                const void* part, int64_t count);

/// The Scan primitive. Floats are carried in f64, as ATen carries them.
void scan(const ir::Along& along, const ir::Type& from, const void* source, const ir::Type& to,
          void* result);

}  // namespace stoker::runtime
