#pragma once

// LLVM's IR builder, with the IR's arithmetic on top.
//
// A value of one lane is a plain scalar, and one of more lanes is a vector, of any length. Each
// lane gets the same bits whatever the length. In registers bool is i1 and half floats are i16;
// in memory bool is a byte. Operands have equal lane counts.
//
// Kernels go to the code generator as they are emitted. It folds constants, merges equal
// instructions, drops dead ones and hoists what a loop does not change, but nothing vectorises,
// unrolls or promotes an `alloca`: carry values through `loop` and `branch` instead.

#include <llvm/IR/IRBuilder.h>
#include <stoker/ir/graph.h>

#include "jit/target.h"

namespace stoker::jit {

class VectorBuilder : public llvm::IRBuilder<> {
 public:
  using Value = llvm::Value;
  using Values = llvm::SmallVector<Value*, 8>;

  VectorBuilder(llvm::Module& module, const Target& target);

  const Target& target() const { return target_; }

  /// Creates the kernel, which has the C calling convention, and returns its arguments. It returns
  /// nothing unless `result` is given.
  Values begin_kernel(llvm::ArrayRef<llvm::Type*> parameters, llvm::Type* result = nullptr);

  // Control flow. Bodies may nest it.

  /// `for (i = begin; i < end; i += step) carried = body(i, carried)`, on signed integers. Returns
  /// the last carried values.
  Values loop(Value* begin, Value* end, Value* step, llvm::ArrayRef<Value*> carried,
              llvm::function_ref<Values(Value* index, llvm::ArrayRef<Value*> carried)> body);
  Values loop(Value* begin, Value* end, int64_t step, llvm::ArrayRef<Value*> carried,
              llvm::function_ref<Values(Value* index, llvm::ArrayRef<Value*> carried)> body);
  void loop(Value* begin, Value* end, int64_t step, llvm::function_ref<void(Value* index)> body);
  /// `condition ? body() : otherwise`, which runs `body` only if the scalar condition holds.
  Values branch(Value* condition, llvm::ArrayRef<Value*> otherwise,
                llvm::function_ref<Values()> body);
  void branch(Value* condition, llvm::function_ref<void()> body);

  // Types and sources.

  llvm::Type* type(ir::DType dtype, int lanes = 1);
  static int lanes_of(const Value* value);
  Value* constant(ir::DType dtype, ir::Number number, int lanes = 1);
  /// `x` itself if it has that many lanes already.
  Value* broadcast(Value* x, int lanes);
  /// 0, 1, 2, ... in an integer dtype.
  Value* iota(ir::DType dtype, int lanes);
  /// The mask of the lanes below `count`, an i64 of any sign and size.
  Value* first_lanes(Value* count, int lanes);

  // Memory. Pointers are aligned to the element. A lane that `mask` leaves out touches no memory,
  // and loads as zero.

  /// `pointer + offset` elements; a vector of offsets gives a vector of pointers.
  Value* advance(ir::DType dtype, Value* pointer, Value* offset);
  Value* load(ir::DType dtype, Value* pointer, int lanes = 1, Value* mask = nullptr);
  void store(ir::DType dtype, Value* value, Value* pointer, Value* mask = nullptr);
  /// Into L1, or else only into L2. The address need not be valid.
  void prefetch(Value* pointer, bool is_needed_soon = true);
  /// Up to 32 bools from bit `first` on, as Unpack reads them. It loads eight bytes.
  Value* load_bits(Value* bits, Value* first, int lanes);
  /// One element for each of `offsets`, which count elements.
  Value* gather(ir::DType dtype, Value* base, Value* offsets, Value* mask = nullptr);
  /// Stores in lane order, so the last of equal offsets wins.
  void scatter(ir::DType dtype, Value* value, Value* base, Value* offsets, Value* mask = nullptr);

  // Arithmetic.

  /// Any pointwise op but Convert and Bitcast. `dtype` is that of the last operand.
  Value* apply(ir::Op op, ir::DType dtype, llvm::ArrayRef<Value*> operands);
  Value* convert(Value* x, ir::DType from, ir::DType to);
  Value* bitcast(Value* x, ir::DType to);
  /// `a * b + c` on floats, rounded once only where the target does that quickly.
  Value* multiply_add(Value* a, Value* b, Value* c);
  /// Each i32 of `a` and of `b`, whole vectors, holds two bfloat16. Adds both products to the f32
  /// of `c`, and takes denormals for zero.
  Value* multiply_add_pairs(Value* a, Value* b, Value* c);

  // Across lanes.

  Value* identity(ir::Combine combine, ir::DType dtype, int lanes = 1);
  Value* combine(ir::Combine combine, ir::DType dtype, Value* a, Value* b);
  /// Combines the lanes of `x` into a scalar, as a tree.
  Value* reduce(ir::Combine combine, ir::DType dtype, Value* x);
  /// Transposes a square of vectors, whose length is a power of two.
  Values transpose(llvm::ArrayRef<Value*> rows);

 private:
  llvm::Module& module_;
  Target target_;
};

}  // namespace stoker::jit
