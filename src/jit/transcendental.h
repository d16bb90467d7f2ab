#pragma once

#include "jit/vector_builder.h"

namespace stoker::jit {

/// The float ops that have no machine instruction. The common ones are inlined, and the rest call
/// libm.
llvm::Value* transcendental(VectorBuilder& b, ir::Op op, llvm::ArrayRef<llvm::Value*> operands);

/// exp(x) for an x that is not positive, or 0 if that is below `least_weight`, a normal number. It
/// never meets a denormal.
llvm::Value* softmax_weight(VectorBuilder& b, llvm::Value* x, double least_weight);

/// Calls a scalar function that the linker knows, once for each lane.
llvm::Value* call_by_lane(VectorBuilder& b, llvm::StringRef name, llvm::Type* result,
                          llvm::ArrayRef<llvm::Value*> operands);

}  // namespace stoker::jit
