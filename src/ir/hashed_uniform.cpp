#include "ir/hashed_uniform.h"

namespace stoker::ir {

// The multipliers and shifts are those of Chris Wellons's `triple32`.
Value hashed_uniform(Builder& builder, Value seed, int64_t count) {
  const auto with = [&](Op op, Value x, int64_t number) {
    return builder.pointwise(op, {x, builder.integer(builder.type(x).dtype, {}, number)});
  };
  const auto half = [&](Value x, int shift) {
    return builder.convert(with(Op::Shr, x, shift), DType::I32);
  };
  const auto unsigned_shift = [&](Value x, int shift) {
    return with(Op::And, with(Op::Shr, x, shift), 0xffff'ffff >> shift);
  };
  const auto fold = [&](Value x, int shift) {
    return builder.pointwise(Op::Xor, {x, unsigned_shift(x, shift)});
  };
  const Value position = builder.iota(count);
  const auto addend = [&](int shift) {
    return builder.pointwise(Op::Add, {half(position, shift), half(seed, shift)});
  };
  Value x = with(Op::Mul, fold(addend(0), 17), 0xed5a'd4bb);
  x = builder.pointwise(Op::Add, {x, addend(32)});
  x = with(Op::Mul, fold(x, 11), 0xac4c'1b51);
  x = with(Op::Mul, fold(x, 15), 0x3184'8bab);
  const Value whole = builder.convert(unsigned_shift(fold(x, 14), 8), DType::F32);
  return builder.pointwise(Op::Mul, {whole, builder.real(DType::F32, {}, 0x1p-24)});
}

}  // namespace stoker::ir
