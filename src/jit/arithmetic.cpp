// The pointwise ops and conversions of `VectorBuilder`. `ir/op.h` says what each must give.

#include <llvm/IR/IntrinsicsX86.h>

#include <cmath>

#include "jit/transcendental.h"
#include "jit/vector_builder.h"
#include "support/check.h"
#include "support/torch_behaviour.h"

namespace stoker::jit {
namespace {

using ir::DType;
using ir::Op;
using llvm::Value;
using Operands = llvm::ArrayRef<Value*>;
namespace intrinsic = llvm::Intrinsic;

bool is_signed(DType dtype) { return dtype != DType::Bool && dtype != DType::U8; }

Value* integer_like(Value* x, int64_t number) {
  return llvm::ConstantInt::getSigned(x->getType(), number);
}

Value* lowest_of(llvm::Type* type) {
  return llvm::ConstantInt::get(type, llvm::APInt::getSignedMinValue(type->getScalarSizeInBits()));
}

/// The first select is one instruction on x86, and the second folds away for a constant `y`, as in
/// a clamp. Of equal operands, such as the two zeros, it gives `x`.
Value* extreme(VectorBuilder& b, llvm::CmpInst::Predicate beats, Value* x, Value* y) {
  return b.CreateSelect(b.CreateFCmpUNO(y, y), y, b.CreateSelect(b.CreateFCmp(beats, y, x), y, x));
}

Value* apply_real(VectorBuilder& b, Op op, Operands x) {
  // clang-format off
  switch (op) {
    case Op::Neg: return b.CreateFNeg(x[0]);
    case Op::Abs: return b.CreateUnaryIntrinsic(intrinsic::fabs, x[0]);
    case Op::Floor: return b.CreateUnaryIntrinsic(intrinsic::floor, x[0]);
    case Op::Ceil: return b.CreateUnaryIntrinsic(intrinsic::ceil, x[0]);
    case Op::Trunc: return b.CreateUnaryIntrinsic(intrinsic::trunc, x[0]);
    case Op::Round: return b.CreateUnaryIntrinsic(intrinsic::roundeven, x[0]);
    case Op::Sqrt: return b.CreateUnaryIntrinsic(intrinsic::sqrt, x[0]);
    case Op::Add: return b.CreateFAdd(x[0], x[1]);
    case Op::Sub: return b.CreateFSub(x[0], x[1]);
    case Op::Mul: return b.CreateFMul(x[0], x[1]);
    case Op::Div: return b.CreateFDiv(x[0], x[1]);
    case Op::Min: return extreme(b, llvm::CmpInst::FCMP_OLT, x[0], x[1]);
    case Op::Max: return extreme(b, llvm::CmpInst::FCMP_OGT, x[0], x[1]);
    case Op::Eq: return b.CreateFCmpOEQ(x[0], x[1]);
    case Op::Ne: return b.CreateFCmpUNE(x[0], x[1]);
    case Op::Lt: return b.CreateFCmpOLT(x[0], x[1]);
    case Op::Le: return b.CreateFCmpOLE(x[0], x[1]);
    case Op::Fma: return b.CreateIntrinsic(intrinsic::fma, {x[0]->getType()}, x);
    default: return transcendental(b, op, x);
  }
  // clang-format on
}

/// The divisors that would trap are replaced by 1, which is right for all but `x / 0`.
Value* divide(VectorBuilder& b, Op op, bool sign, Value* x, Value* y) {
  Value* by_zero = b.CreateIsNull(y);
  Value* traps = by_zero;
  if (sign) {
    traps = b.CreateOr(traps, b.CreateAnd(b.CreateICmpEQ(x, lowest_of(x->getType())),
                                          b.CreateICmpEQ(y, integer_like(y, -1))));
  }
  y = b.CreateSelect(traps, integer_like(y, 1), y);
  if (op == Op::Rem) {
    return sign ? b.CreateSRem(x, y) : b.CreateURem(x, y);
  }
  return b.CreateSelect(by_zero, integer_like(x, 0),
                        sign ? b.CreateSDiv(x, y) : b.CreateUDiv(x, y));
}

Value* shift(VectorBuilder& b, Op op, bool sign, Value* x, Value* count) {
  Value* most = integer_like(x, x->getType()->getScalarSizeInBits() - 1);
  Value* inside = b.CreateICmpULE(count, most);
  if (op == Op::Shr && sign) {
    return b.CreateAShr(x, b.CreateSelect(inside, count, most));
  }
  count = b.CreateAnd(count, most);
  return b.CreateSelect(inside, op == Op::Shl ? b.CreateShl(x, count) : b.CreateLShr(x, count),
                        integer_like(x, 0));
}

/// Bool is an unsigned integer of one bit.
Value* apply_integer(VectorBuilder& b, Op op, bool sign, Operands x) {
  const auto less = [&](Value* left, Value* right) {
    return sign ? b.CreateICmpSLT(left, right) : b.CreateICmpULT(left, right);
  };
  // clang-format off
  switch (op) {
    case Op::Neg: return b.CreateNeg(x[0]);
    case Op::Abs: return sign ? b.CreateBinaryIntrinsic(intrinsic::abs, x[0], b.getFalse()) : x[0];
    case Op::Not: return b.CreateNot(x[0]);
    case Op::Add: return b.CreateAdd(x[0], x[1]);
    case Op::Sub: return b.CreateSub(x[0], x[1]);
    case Op::Mul: return b.CreateMul(x[0], x[1]);
    case Op::Div: case Op::Rem: return divide(b, op, sign, x[0], x[1]);
    case Op::Min: return b.CreateSelect(less(x[0], x[1]), x[0], x[1]);
    case Op::Max: return b.CreateSelect(less(x[0], x[1]), x[1], x[0]);
    case Op::And: return b.CreateAnd(x[0], x[1]);
    case Op::Or: return b.CreateOr(x[0], x[1]);
    case Op::Xor: return b.CreateXor(x[0], x[1]);
    case Op::Shl: case Op::Shr: return shift(b, op, sign, x[0], x[1]);
    case Op::Eq: return b.CreateICmpEQ(x[0], x[1]);
    case Op::Ne: return b.CreateICmpNE(x[0], x[1]);
    case Op::Lt: return less(x[0], x[1]);
    case Op::Le: return sign ? b.CreateICmpSLE(x[0], x[1]) : b.CreateICmpULE(x[0], x[1]);
    default: throw InternalError(concat("no integer form of ", ir::info(op).name));
  }
  // clang-format on
}

llvm::Type* with_element(Value* x, llvm::Type* element) {
  return x->getType()->getWithNewType(element);
}

Value* widen_half(VectorBuilder& b, Value* x, DType from) {
  llvm::Type* result = with_element(x, b.getFloatTy());
  if (from == DType::F16 && b.target().isa != Isa::Sse4) {
    return b.CreateFPExt(b.CreateBitCast(x, with_element(x, b.getHalfTy())), result);
  }
  Value* bits = b.CreateZExt(x, with_element(x, b.getInt32Ty()));
  return from == DType::F16 ? call_by_lane(b, "stoker_widen_f16", b.getFloatTy(), {bits})
                            : b.CreateBitCast(b.CreateShl(bits, 16), result);
}

Value* narrow_to_half(VectorBuilder& b, Value* x, DType to) {
  llvm::Type* result = with_element(x, b.getInt16Ty());
  if (to == DType::F16) {
    return b.target().isa == Isa::Sse4
               ? b.CreateTrunc(call_by_lane(b, "stoker_narrow_f16", b.getInt32Ty(), {x}), result)
               : b.CreateBitCast(b.CreateFPTrunc(x, with_element(x, b.getHalfTy())), result);
  }
  // To nearest, and to even on a tie. The carry could turn a NaN into an infinity.
  Value* bits = b.bitcast(x, DType::I32);
  Value* bias = b.CreateAdd(b.CreateAnd(b.CreateLShr(bits, 16), 1), integer_like(bits, 0x7fff));
  Value* rounded = b.CreateLShr(b.CreateAdd(bits, bias), 16);
  return b.CreateTrunc(b.CreateSelect(b.CreateFCmpUNO(x, x), integer_like(bits, 0x7fc0), rounded),
                       result);
}

/// From f64 to f32, toward zero, with the last bit set if anything was lost. Rounding that again,
/// to a half float, gives what one rounding would.
Value* round_to_odd(VectorBuilder& b, Value* x) {
  llvm::Type* words = with_element(x, b.getInt32Ty());
  Value* nearest = b.CreateFPTrunc(x, with_element(x, b.getFloatTy()));
  const auto magnitude = [&](Value* y) { return b.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, y); };
  Value* kept = magnitude(b.CreateFPExt(nearest, x->getType()));
  Value* overshoots = b.CreateZExt(b.CreateFCmpOGT(kept, magnitude(x)), words);
  Value* is_inexact = b.CreateZExt(b.CreateFCmpONE(kept, magnitude(x)), words);
  Value* truncated = b.CreateSub(b.CreateBitCast(nearest, words), overshoots);
  return b.CreateBitCast(b.CreateOr(truncated, is_inexact), nearest->getType());
}

/// C leaves a value out of range undefined, so ATen mostly gives what the processor does: the
/// lowest integer on x86 and the nearest elsewhere. It reaches u8 through i64, and i8 and i16
/// through i32.
Value* truncate_to_integer(VectorBuilder& b, Value* x, DType to) {
  const int bits = to == DType::I64 || to == DType::U8 ? 64 : 32;
  llvm::Type* wide = with_element(x, b.getIntNTy(bits));
  Value* whole = nullptr;
  if (b.target().isa == Isa::Neon || b.target().isa == Isa::Ptx) {
    whole = b.CreateIntrinsic(intrinsic::fptosi_sat, {wide, x->getType()}, {x});
  } else {
    Value* fits = b.CreateFCmpOLT(b.CreateUnaryIntrinsic(intrinsic::fabs, x),
                                  llvm::ConstantFP::get(x->getType(), std::ldexp(1.0, bits - 1)));
    whole = b.CreateSelect(fits, b.CreateFPToSI(x, wide), lowest_of(wide));
  }
  return b.CreateTrunc(whole, with_element(x, b.type(to)));
}

}  // namespace

Value* VectorBuilder::apply(Op op, DType dtype, llvm::ArrayRef<Value*> operands) {
  if (op == Op::Select) {
    return CreateSelect(operands[0], operands[1], operands[2]);
  }
  STOKER_ASSERT(!ir::is_half(dtype), ir::info(op).name, " on ", ir::name_of(dtype));
  return ir::is_float(dtype) ? apply_real(*this, op, operands)
                             : apply_integer(*this, op, is_signed(dtype), operands);
}

Value* VectorBuilder::convert(Value* x, DType from, DType to) {
  if (from == to) {
    return x;
  }
  if (ir::is_half(from)) {
    return convert(widen_half(*this, x, from), DType::F32, to);
  }
  if (ir::is_half(to)) {
    // On AArch64, every version of ATen rounds an f64 to f16 once.
    const bool rounds_once = from == DType::F64 && (doubles_round_once() ||
                                                    (target_.isa == Isa::Neon && to == DType::F16));
    return narrow_to_half(*this,
                          rounds_once ? round_to_odd(*this, x) : convert(x, from, DType::F32), to);
  }
  const int lanes = lanes_of(x);
  if (to == DType::Bool) {
    return apply(Op::Ne, from, {x, constant(from, {}, lanes)});
  }
  llvm::Type* result = type(to, lanes);
  if (ir::is_float(from)) {
    return ir::is_float(to) ? CreateFPCast(x, result) : truncate_to_integer(*this, x, to);
  }
  if (!ir::is_float(to)) {
    return CreateIntCast(x, result, is_signed(from));
  }
  if (from == DType::Bool) {
    return CreateSelect(x, constant(to, {.real = 1}, lanes), constant(to, {}, lanes));
  }
  return is_signed(from) ? CreateSIToFP(x, result) : CreateUIToFP(x, result);
}

Value* VectorBuilder::bitcast(Value* x, DType to) {
  return CreateBitCast(x, type(to, lanes_of(x)));
}

Value* VectorBuilder::multiply_add(Value* a, Value* b, Value* c) {
  return target_.has_fma ? apply_real(*this, Op::Fma, {a, b, c}) : CreateFAdd(CreateFMul(a, b), c);
}

Value* VectorBuilder::multiply_add_pairs(Value* a, Value* b, Value* c) {
  // This takes the place of the machine's features.
  BB->getParent()->addFnAttr("target-features", "+avx512bf16,-prefer-256-bit");
  llvm::Type* halves = llvm::FixedVectorType::get(getBFloatTy(), 2 * lanes_of(c));
  return CreateIntrinsic(c->getType(), llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512,
                         {c, CreateBitCast(a, halves), CreateBitCast(b, halves)});
}

}  // namespace stoker::jit
