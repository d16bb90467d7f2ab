// The last bit of a draw depends on where the compiler that built torch fused a product into a sum.
// Each `fma` here is such a place in the builds for x86-64, and `stream_check.h` guards the others.

#include "passes/lowering/distributions.h"

#include <cmath>
#include <numbers>

#include "support/rounding.h"

namespace stoker::passes::lowering {
namespace {

/// f32 multiples of 2^-24 in [0, 1).
Expr fractions(Expr words) { return (words & 0xff'ffff).to(DType::F32) * 0x1p-24; }

/// The highest power comes first.
Expr polynomial(Expr x, std::initializer_list<float> coefficients) {
  Expr sum = x.scalar(*coefficients.begin());
  for (const float coefficient : std::span(coefficients).subspan(1)) {
    sum = fma(sum, x, coefficient);
  }
  return sum;
}

// ATen's normal draws use the single-precision functions of Stephen Moshier's Cephes library, and
// the coefficients below are his.

/// Of a normal, positive f32.
Expr cephes_log(Expr x) {
  const Expr bits = bits_of(x);
  const Expr mantissa = ((bits & 0x7f'ffff) | 0x3f00'0000).bitcast(DType::F32);
  const Expr is_low = mantissa < std::numbers::sqrt2 / 2;
  const Expr exponent = ((bits >> 23) - 126).to(DType::F32) - is_low.to(DType::F32);
  const Expr t = (mantissa - 1) + where(is_low, mantissa, 0);
  const Expr series = polynomial(t, {7.0376836292e-2F, -1.1514610310e-1F, 1.1676998740e-1F,
                                     -1.2420140846e-1F, 1.4249322787e-1F, -1.6668057665e-1F,
                                     2.0000714765e-1F, -2.4999993993e-1F, 3.3333331174e-1F});
  const Expr t2 = t * t;
  // ln 2 is added in two parts.
  const Expr rest = fma(t2, -0.5, fma(series * t, t2, exponent * -2.12194440e-4));
  return fma(exponent, 0.693359375, t + rest);
}

struct Direction {
  Expr cos;
  Expr sin;
};

/// Of an f32 angle that is not negative.
Direction cephes_direction(Expr angle) {
  const Expr eighths = ((angle * (4 / std::numbers::pi)).to(DType::I32) + 1) & ~1;
  Expr t = angle;
  for (const double part_of_an_eighth :
       {0.78515625, 2.4187564849853515625e-4, 3.77489497744594108e-8}) {
    t = fma(eighths.to(DType::F32), -part_of_an_eighth, t);
  }
  const Expr t2 = t * t;
  const Expr even =
      polynomial(t2, {2.443315711809948e-5F, -1.388731625493765e-3F, 4.166664568298827e-2F});
  const Expr odd = polynomial(t2, {-1.9515295891e-4F, 8.3321608736e-3F, -1.6666654611e-1F});
  const Expr cos = fma(even * t2, t2, t2 * -0.5) + 1;
  const Expr sin = fma(odd * t2, t, t);
  const Expr is_turned = ne(eighths & 2, 0);
  const auto signed_by = [](Expr x, Expr turn) {
    return (bits_of(x) ^ ((turn & 4) << 29)).bitcast(DType::F32);
  };
  return {signed_by(where(is_turned, sin, cos), eighths + 2),
          signed_by(where(is_turned, cos, sin), eighths)};
}

/// ATen makes normal numbers this many at a time: the first half of the words gives the radii of
/// Box and Muller's transform, and the second half the angles.
constexpr int64_t kNormalBlock = 16;

Expr box_muller(Expr words, Number mean, Number deviation) {
  const Expr blocks = words.reshape({words.numel() / kNormalBlock, 2, kNormalBlock / 2});
  const Expr radius = sqrt(-2 * cephes_log(1 - fractions(blocks.slice(1, 0, 1))));
  const auto [cos, sin] = cephes_direction(2 * std::numbers::pi * fractions(blocks.slice(1, 1, 1)));
  Expr numbers =
      words.sibling(words.builder().empty(ir::Type::contiguous(DType::F32, blocks.sizes())));
  numbers = Part(numbers).slice(1, 0, 1).replaced_with(fma(radius * cos, deviation, mean));
  numbers = Part(numbers).slice(1, 1, 1).replaced_with(fma(radius * sin, deviation, mean));
  return numbers.reshape({words.numel()});
}

}  // namespace

Expr bernoulli(Generator& generator, Size count, Number p) {
  require(
      p, [](auto chance) { return (chance >= 0) & (chance <= 1); },
      "a probability is outside [0, 1]");
  return generator.coins(count, p);
}

Expr bernoulli(Generator& generator, Expr p) {
  decline_unless(widen(p.dtype()) == DType::F32);
  check((p >= 0) & (p <= 1), "a probability is outside [0, 1]");
  return fractions(generator.words(p.numel())) < p;
}

Expr uniform(Generator& generator, DType dtype, Size count, double low, double high) {
  const float width = static_cast<float>(high) - static_cast<float>(low);
  decline_unless(widen(dtype) == DType::F32 && width >= 0 && std::isfinite(width));
  const Expr numbers = fma(fractions(generator.words(count)), width, low).to(dtype);
  // Rounding may reach the open end of the interval.
  return where(eq(numbers, numbers.scalar(high)), numbers.scalar(low), numbers);
}

Expr normal(Generator& generator, DType dtype, Size count, Number mean, Number deviation) {
  decline_unless(widen(dtype) == DType::F32 && count >= kNormalBlock);
  require(deviation, [](auto d) { return d >= 0; }, "a standard deviation is negative");
  if (count % kNormalBlock == 0) {
    return box_muller(generator.words(count), mean, deviation);
  }
  // A last block overlaps the one before it. For f32, the words of its own elements are skipped.
  // Where a symbolic count leaves nothing over, it is that block once more.
  const Size whole = count / kNormalBlock * kNormalBlock;
  const Size total =
      (dtype == DType::F32 ? count - whole : Size(0)) + round_up(count, kNormalBlock);
  const Expr words = generator.words(total);
  return Part(pad(box_muller(words.slice(0, 0, whole), mean, deviation), {0}, {count - whole}, 0))
      .slice(0, count - kNormalBlock, kNormalBlock)
      .replaced_with(
          box_muller(words.slice(0, total - kNormalBlock, kNormalBlock), mean, deviation));
}

}  // namespace stoker::passes::lowering
