// Each function reduces its argument to a short interval and evaluates a polynomial there, given
// lowest degree first. For f32 the coefficients are minimax fits of the final relative error,
// rounded one at a time; for f64 they are those of the Taylor series.
// tests/cpp/jit/arithmetic_test.cpp holds each function to its error bound.
//
// Near 0, 1 and -1 that bound is not enough. Programs take `log(1 - tanh(x)^2)` and `acos(cos(x))`,
// so no function may reach such a limit before ATen's does, or pass it.

#include "jit/transcendental.h"

#include <llvm/IR/Module.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "jit/jit.h"
#include "support/check.h"

namespace stoker::jit {
namespace {

using ir::DType;
using ir::Op;
using llvm::Value;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// What the functions need to know of f32 or f64.
struct Format {
  DType real;
  DType integer;
  int fraction_bits;
  int bias;
  /// ln 2 in two parts, the first so short that its product with an exponent is exact.
  double ln2_high;
  double ln2_low;
  /// exp is 0 below the first of these, and infinite above the second.
  double exp_floor;
  double exp_ceiling;
  /// exp of minus this vanishes beside 1.
  double negligible;
  /// (expm1(r) - r) / r^2 for |r| up to half of ln 2.
  llvm::ArrayRef<double> exp_curve;

  /// Adding this to a small number rounds it to an integer, and leaves that in the low bits.
  double rounder() const { return std::ldexp(1.5, fraction_bits); }
};

constexpr std::array kFittedExp{0.49999997, 0.166665465, 0.0416674353, 0.00836627185,
                                0.00138706958};
constexpr auto kTaylorExp = [] {
  std::array<double, 12> terms{0.5};
  for (size_t i = 1; i < terms.size(); ++i) {
    terms[i] = terms[i - 1] / static_cast<double>(i + 2);
  }
  return terms;
}();

constexpr Format kF32{
    DType::F32, DType::I32, 23, 127,       0x1.62e4p-1, std::numbers::ln2 - 0x1.62e4p-1,
    -104,       89,         20, kFittedExp};
constexpr Format kF64{DType::F64, DType::I64, 52, 1023,      0x1.62e42feep-1, 0x1.a39ef35793c76p-33,
                      -746,       710,        40, kTaylorExp};

/// A float value with arithmetic operators, so that formulas read as formulas.
struct Real {
  VectorBuilder* b;
  Value* value;

  Real with(Value* other) const { return {b, other}; }
  Real with(double number) const { return {b, llvm::ConstantFP::get(value->getType(), number)}; }
  Real with(Real other) const { return other; }  // NOLINT(*-convert-member-functions-to-static)

  Real operator-() const { return with(b->CreateFNeg(value)); }
  Real operator+(auto y) const { return with(b->CreateFAdd(value, with(y).value)); }
  Real operator-(auto y) const { return with(b->CreateFSub(value, with(y).value)); }
  Real operator*(auto y) const { return with(b->CreateFMul(value, with(y).value)); }
  Real operator/(auto y) const { return with(b->CreateFDiv(value, with(y).value)); }
  Value* operator<(auto y) const { return b->CreateFCmpOLT(value, with(y).value); }
  Value* operator>(auto y) const { return b->CreateFCmpOGT(value, with(y).value); }
  Value* equals(auto y) const { return b->CreateFCmpOEQ(value, with(y).value); }

  Real times_plus(auto y, auto z) const {
    return with(b->multiply_add(value, with(y).value, with(z).value));
  }
  /// This, except where `condition` holds.
  Real unless(Value* condition, auto other) const {
    return with(b->CreateSelect(condition, with(other).value, value));
  }
  /// These two let NaN through.
  Real at_most(double limit) const { return unless(with(limit) < *this, limit); }
  Real at_least(double limit) const { return unless(with(limit) > *this, limit); }

  Real abs() const { return with(b->CreateUnaryIntrinsic(llvm::Intrinsic::fabs, value)); }
  /// For a value that is not negative.
  Real with_sign_of(Real y) const {
    return from_bits(b->CreateOr(bits(), b->CreateXor(y.bits(), y.abs().bits())));
  }
  const Format& format() const {
    return value->getType()->getScalarType()->isFloatTy() ? kF32 : kF64;
  }
  Value* bits() const { return b->bitcast(value, format().integer); }
  Real from_bits(Value* bits) const { return with(b->bitcast(bits, format().real)); }

  Real polynomial(llvm::ArrayRef<double> coefficients) const {
    Real sum = with(coefficients.back());
    for (const double coefficient : llvm::reverse(coefficients.drop_back())) {
      sum = sum.times_plus(*this, coefficient);
    }
    return sum;
  }
};

/// For |r| up to half of ln 2.
Real reduced_expm1(Real r) { return (r * r).times_plus(r.polynomial(r.format().exp_curve), r); }

/// exp(x) = 2^n (1 + fraction).
struct Exponential {
  /// Holds n + bias in its low bits.
  Real exponent;
  Real fraction;

  Exponential(Real x, int bias) : exponent(x), fraction(x) {
    const Format& f = x.format();
    exponent = x.times_plus(std::numbers::log2e, f.rounder() + bias);
    const Real n = exponent - (f.rounder() + bias);
    fraction = reduced_expm1(n.times_plus(-f.ln2_low, n.times_plus(-f.ln2_high, x)));
  }
};

/// The power of two whose biased exponent is in the low bits of `x`.
Real power_of_two(Real x) {
  return x.from_bits(x.b->CreateShl(x.bits(), x.format().fraction_bits));
}

Real exp(Real x) {
  // 2^n is applied in two halves, so that the result can be denormal or overflow. An underflow is
  // as slow as a denormal, so a score that a mask hides does not get its zero by one.
  const Format& f = x.format();
  Value* vanishes = x < f.exp_floor;
  const Exponential e(x.unless(vanishes, 0.0).at_most(f.exp_ceiling), 2 * f.bias);
  const Real first = power_of_two(x.from_bits(x.b->CreateLShr(e.exponent.bits(), 1)));
  const Real second = x.from_bits(x.b->CreateSub(power_of_two(e.exponent).bits(), first.bits()));
  return (e.fraction.times_plus(first, first) * second).unless(vanishes, 0.0);
}

Real expm1(Real x) {
  // Half of the result first, since the largest 2^n would overflow.
  const Format& f = x.format();
  const Exponential e(x.at_least(-f.negligible).at_most(f.exp_ceiling), f.bias - 1);
  const Real scale = power_of_two(e.exponent);
  return (e.fraction.times_plus(scale, scale - 0.5) * 2.0)
      .unless(x.abs() < std::ldexp(0.25, -f.fraction_bits), x);
}

/// As in ATen, this is 0 just where exp(-x) overflows. The last 2^n would overflow sooner, so it is
/// halved.
Real sigmoid(Real x) {
  const Format& f = x.format();
  const Exponential e(-x.at_most(f.negligible).at_least(-f.exp_ceiling), f.bias - 1);
  return x.with(1.0) / e.fraction.times_plus(2.0, 2.0).times_plus(power_of_two(e.exponent), 1.0);
}

/// With m = expm1(2|x|), this is m / (m + 2), which cancels nowhere. From a half up it is
/// 1 - 2 / (m + 2), because m + 2 rounds to m while tanh still rounds to less than 1.
Real tanh(Real x) {
  const Format& f = x.format();
  const Real t = x.abs().at_most(f.negligible / 2);
  const Real exponent = t.times_plus(2 * std::numbers::log2e, f.rounder() + f.bias);
  // ln 2 in one part will do: its error grows with t, but the result's dependence on m falls
  // faster.
  const Real r = (exponent - (f.rounder() + f.bias)).times_plus(-std::numbers::ln2, t + t);
  const Real scale = power_of_two(exponent);
  const Real m = reduced_expm1(r).times_plus(scale, scale - 1.0);
  Value* is_high = t > 0.55;
  return (m.unless(is_high, -2.0) / (m + 2.0) + x.with(0.0).unless(is_high, 1.0)).with_sign_of(x);
}

Real erf(Real x) {
  // From 3.9 on the result is the float below 1. ATen's, from MKL, stays there up to this argument,
  // which is a little longer than rounding asks.
  constexpr double kLastBelowOne = 0x1.f6bffep1;
  const Real t = x.abs().at_most(3.9);
  const Real near =
      t.times_plus((t * t).polynomial({0.128379151, -0.376124889, 0.11281731, -0.0267629661,
                                       0.00498735299, -0.000595958962}),
                   t);
  // Farther out, the fit is of log2(1 - erf t) / t.
  const Real power = t * t.polynomial({-1.62809741, -0.917163312, -0.15184024, 0.0330101699,
                                       -0.00463414844, 0.000308226387});
  const Real exponent = power + (kF32.rounder() + kF32.bias);
  const Real r = power - (exponent - (kF32.rounder() + kF32.bias));
  const Real negated =
      r.polynomial({-1, -0.693147004, -0.240222454, -0.0555070788, -0.00967136119, -0.00132708973});
  const Real scale = power_of_two(exponent).unless(x.abs() > kLastBelowOne, 0.0);
  return near.unless(t > 0.93, negated.times_plus(scale, 1.0)).with_sign_of(x);
}

/// log(1 + f) - f + rest, for 1 + f between the roots of 1/2 and of 2.
Real log_curve(Real f, Real rest) {
  if (f.format().real == DType::F32) {
    return (f * f).times_plus(f.polynomial({-0.499999911, 0.333339483, -0.250017852, 0.199621573,
                                            -0.165700302, 0.149167627, -0.143098682, 0.0874053761}),
                              rest);
  }
  // log(1 + f) = 2 atanh(s), and its first term 2s is f - sf.
  const Real s = f / (f + 2.0);
  const Real square = s * s;
  const Real series = square.polynomial({2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13,
                                         2.0 / 15, 2.0 / 17, 2.0 / 19, 2.0 / 21});
  return s.times_plus(square.times_plus(series, -f), rest);
}

/// log(x) + correction, with x = 2^n (1 + f).
Real corrected_log(Real x, Real correction) {
  VectorBuilder& b = *x.b;
  const Format& format = x.format();
  const int bits = format.fraction_bits;
  Value* denormal = x < std::ldexp(1.0, 1 - format.bias);
  Value* root = x.with(std::numbers::sqrt2 / 2).bits();
  Value* distance = b.CreateSub(x.unless(denormal, x * std::ldexp(1.0, bits)).bits(), root);
  const Real f =
      x.from_bits(b.CreateAdd(b.CreateAnd(distance, (uint64_t{1} << bits) - 1), root)) - 1.0;
  // The inverse of rounding by addition; AVX2 cannot convert 64-bit integers.
  const Real rounder = x.with(format.rounder());
  const Real n = x.from_bits(b.CreateAdd(b.CreateAShr(distance, bits), rounder.bits())) -
                 rounder.unless(denormal, format.rounder() + bits);
  const Real small = log_curve(f, n.times_plus(format.ln2_low, correction));
  return x.unless(x < kInfinity, n.times_plus(format.ln2_high, f + small))
      .unless(x < 0.0, std::numeric_limits<double>::quiet_NaN())
      .unless(x.equals(0.0), -kInfinity);
}

Real log(Real x) { return corrected_log(x, x.with(-0.0)); }

Real log1p(Real x) {
  const Real sum = x + 1.0;
  return corrected_log(sum, (x - (sum - 1.0)) / sum).unless(sum.equals(1.0), x);
}

/// Payne and Hanek's reduction of an f32 of any size, given as f64. Returns the count of quarter
/// turns modulo 4, and the angle that is left.
std::pair<Real, Real> reduce_huge_angle(Real x) {
  // 2 / pi, 24 bits at a time, so that each product is exact.
  constexpr std::array kDigits{0xa2f983, 0x6e4e44, 0x1529fc, 0x2757d1,
                               0xf534dd, 0xc0db62, 0x95993c, 0x439041};
  const auto nearest = [](Real y) { return y.with(y.b->apply(Op::Round, DType::F64, {y.value})); };
  Real count = x.with(0.0);
  Real fraction = count;
  for (int shift = 0; const int digit : kDigits) {
    const Real term = x * std::ldexp(digit, shift -= 24);
    const Real sum = fraction + (term - nearest(term * 0.25) * 4.0);
    count = count + nearest(sum);
    fraction = sum - nearest(sum);
  }
  return {count, fraction * (std::numbers::pi / 2)};
}

/// sin(x + quadrants * pi / 2). The argument is reduced in f64, with pi / 2 in two parts; the first
/// has 33 bits, so that its product with a count below 2^20 is exact.
Real shifted_sin(Real x, int quadrants) {
  constexpr double kHalfPiHigh = 0x1.921fb544p0;
  constexpr double kHalfPiLow = 0x1.0b4611a626331p-34;
  VectorBuilder& b = *x.b;
  const auto widened = [&](Real y) { return y.with(b.convert(y.value, DType::F32, DType::F64)); };
  const auto narrowed = [&](Real y) { return y.with(b.convert(y.value, DType::F64, DType::F32)); };
  const double rounder = kF32.rounder() + quadrants;
  // In f32 the count may be off by a sixteenth, so the fits reach to 0.88 and not just pi / 4.
  Real count = x.times_plus(2 * std::numbers::inv_pi, rounder);
  const Real n = widened(count - rounder);
  Real r = narrowed(n.times_plus(-kHalfPiLow, n.times_plus(-kHalfPiHigh, widened(x))));

  Value* huge = x.abs() > 0x1p20;
  Value* any = VectorBuilder::lanes_of(huge) == 1 ? huge : b.CreateOrReduce(huge);
  const VectorBuilder::Values reduced = b.branch(any, {count.value, r.value}, [&] {
    const auto [turns, rest] = reduce_huge_angle(widened(x));
    return VectorBuilder::Values{count.unless(huge, narrowed(turns) + rounder).value,
                                 r.unless(huge, narrowed(rest)).value};
  });
  count = x.with(reduced[0]);
  r = x.with(reduced[1]);

  const Real square = r * r;
  const Real sine =
      (square * r).times_plus(square.polynomial({-0.166666433, 0.00833150465, -0.000194339722}), r);
  // One polynomial over twice the interval would be as accurate, but would overshoot 1.
  const Real cosine = square.polynomial({1, -0.5, 0.0416666232, -0.00138863397, 2.43331451e-05});
  const Real value = sine.unless(b.CreateIsNeg(b.CreateShl(count.bits(), 31)), cosine);
  Value* sign = b.CreateShl(b.CreateLShr(count.bits(), 1), 31);
  return x.from_bits(b.CreateXor(value.bits(), sign));
}

Real sin(Real x) { return shifted_sin(x, 0).unless(x.equals(0.0), x); }

Real cos(Real x) { return shifted_sin(x, 1); }

struct Function {
  Op op;
  Real (*inlined)(Real);
  /// libm's name for the f64 form, if `inlined` is missing or serves f32 alone.
  const char* name = nullptr;
};

constexpr std::array<Function, 12> kFunctions{{
    {Op::Exp, exp},
    {Op::Expm1, expm1},
    {Op::Log, log},
    {Op::Log1p, log1p},
    {Op::Tanh, tanh},
    {Op::Sigmoid, sigmoid},
    {Op::Sin, sin, "sin"},
    {Op::Cos, cos, "cos"},
    {Op::Erf, erf, "erf"},
    {Op::Rem, nullptr, "fmod"},
    {Op::Pow, nullptr, "pow"},
    {Op::Atan2, nullptr, "atan2"},
}};

}  // namespace

bool calls_libm(Op op, DType dtype) {
  const auto* function = std::ranges::find(kFunctions, op, &Function::op);
  return ir::is_float(dtype) && function != kFunctions.end() &&
         (function->inlined == nullptr || (dtype == DType::F64 && function->name != nullptr));
}

Value* transcendental(VectorBuilder& b, Op op, llvm::ArrayRef<Value*> operands) {
  const auto* function = std::ranges::find(kFunctions, op, &Function::op);
  STOKER_ASSERT(function != kFunctions.end(), "no float form of ", ir::info(op).name);
  const Real x{&b, operands[0]};
  llvm::Type* element = x.value->getType()->getScalarType();
  if (!calls_libm(op, element->isFloatTy() ? DType::F32 : DType::F64)) {
    return function->inlined(x).value;
  }
  return call_by_lane(b, concat(function->name, element->isFloatTy() ? "f" : ""), element,
                      operands);
}

Value* softmax_weight(VectorBuilder& b, Value* x, double least_weight) {
  const Real power{&b, x};
  const double least = std::log(least_weight);
  const Exponential e(power.at_least(least), power.format().bias);
  const Real scale = power_of_two(e.exponent);
  return e.fraction.times_plus(scale, scale).unless(power < least, 0.0).value;
}

Value* call_by_lane(VectorBuilder& b, llvm::StringRef name, llvm::Type* result,
                    llvm::ArrayRef<Value*> operands) {
  const llvm::SmallVector<llvm::Type*, 2> parameters(operands.size(),
                                                     operands[0]->getType()->getScalarType());
  const llvm::FunctionCallee callee = b.GetInsertBlock()->getModule()->getOrInsertFunction(
      name, llvm::FunctionType::get(result, parameters, false));
  const auto call = [&](llvm::ArrayRef<Value*> arguments) {
    llvm::CallInst* instruction = b.CreateCall(callee, arguments);
    instruction->setDoesNotAccessMemory();
    instruction->setDoesNotThrow();
    // LLVM would fold a constant argument through another function than the one that runs.
    instruction->addFnAttr(llvm::Attribute::NoBuiltin);
    return instruction;
  };
  const int lanes = VectorBuilder::lanes_of(operands[0]);
  if (lanes == 1) {
    return call(operands);
  }
  Value* none = llvm::Constant::getNullValue(llvm::FixedVectorType::get(result, lanes));
  return b.loop(b.getInt64(0), b.getInt64(lanes), 1, {none}, [&](Value* lane, auto results) {
    VectorBuilder::Values arguments;
    for (Value* operand : operands) {
      arguments.push_back(b.CreateExtractElement(operand, lane));
    }
    return VectorBuilder::Values{b.CreateInsertElement(results[0], call(arguments), lane)};
  })[0];
}

}  // namespace stoker::jit
