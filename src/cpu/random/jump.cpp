#include "cpu/random/jump.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <vector>

#include "cpu/products/scratch.h"
#include "support/rounding.h"

namespace stoker::cpu::random {
namespace {

constexpr int64_t kDegree = 19'937;
/// The other terms of the twister's polynomial, as Berlekamp and Massey's algorithm finds them.
constexpr std::array<int16_t, 134> kLowerTerms{
    0,     1189,  1416,  1585,  1643,  1870,  2493,  2773,  3000,  3227,  3454,  3681,  3908,
    4135,  4362,  4753,  5661,  6337,  6569,  7129,  7477,  7525,  7583,  7752,  7979,  8206,
    9505,  9901,  9969,  10128, 10693, 10761, 10920, 11089, 11147, 11157, 11215, 11321, 11374,
    11384, 11485, 11611, 11712, 11717, 11838, 11881, 11944, 11997, 12277, 12335, 12393, 12504,
    12509, 12620, 12673, 12731, 12736, 12789, 12905, 12958, 12963, 13137, 13185, 13190, 13243,
    13301, 13412, 13528, 13533, 13639, 13697, 13760, 13813, 13866, 14093, 14151, 14209, 14320,
    14325, 14436, 14547, 14552, 14605, 14721, 14774, 14779, 14953, 15001, 15006, 15059, 15117,
    15228, 15344, 15349, 15455, 15513, 15576, 15629, 15682, 15909, 15967, 16025, 16136, 16141,
    16252, 16363, 16368, 16421, 16537, 16590, 16595, 16817, 16822, 16875, 16933, 17044, 17160,
    17271, 17329, 17445, 17498, 17725, 17783, 17841, 17952, 18068, 18179, 18237, 18406, 18633,
    18691, 18860, 19087, 19314};

/// Over GF(2), a bit for each term.
constexpr int64_t kLimbs = divide_up(kDegree, 64);
using Remainder = std::array<uint64_t, kLimbs>;

/// Puts a zero after each bit, which squares a polynomial.
uint64_t interleaved(uint32_t bits) {
  uint64_t wide = 0;
  for (; bits != 0; bits &= bits - 1) {
    wide |= uint64_t{1} << (2 * std::countr_zero(bits));
  }
  return wide;
}

/// `p * p * x^shift`, for a shift of 0 or 1.
Remainder square(const Remainder& p, int shift) {
  std::array<uint64_t, (2 * kLimbs) + 1> wide{};
  for (int64_t i = 0; i < 2 * kLimbs; ++i) {
    wide[i] = interleaved(p[i / 2] >> (i % 2 * 32)) << shift;
  }
  // The two highest terms are more than a limb apart, so a limb never folds into itself.
  for (int64_t i = (2 * kLimbs) - 1; i >= kLimbs - 1; --i) {
    const int64_t kept = i == kLimbs - 1 ? kDegree % 64 : 0;
    const uint64_t excess = wide[i] >> kept;
    wide[i] ^= excess << kept;
    for (size_t term = 0; excess != 0 && term < kLowerTerms.size(); ++term) {
      const int64_t at = (64 * i) + kept - kDegree + kLowerTerms[term];
      wide[at / 64] ^= excess << (at % 64);
      wide[(at / 64) + 1] ^= excess >> 1 >> (63 - (at % 64));
    }
  }
  Remainder result;
  std::copy_n(wide.begin(), kLimbs, result.begin());
  return result;
}

const Remainder& power_of_x(uint64_t exponent) {
  // A thread mostly makes the same jumps, and so needs no lock, which a fork could leave taken.
  thread_local std::map<uint64_t, Remainder> known;
  const auto [entry, is_new] = known.try_emplace(exponent, Remainder{1});
  for (int bit = is_new ? std::bit_width(exponent) : 0; bit-- > 0;) {
    entry->second = square(entry->second, static_cast<int>((exponent >> bit) & 1));
  }
  return entry->second;
}

}  // namespace

void jump(const Kernels& kernels, uint32_t* words, int64_t blocks) {
  if (blocks == 0) {
    return;
  }
  // The first word of a seeded state has bits that the recurrence never reads, so the sum starts a
  // block later.
  constexpr int64_t kMade = round_up(kDegree + kBlock, kBlock);
  const products::Scratch scratch((kBlock + kMade) * sizeof(uint32_t));
  auto* stream = reinterpret_cast<uint32_t*>(scratch.data());
  std::copy_n(words, kBlock, stream);
  kernels.twist.as<Twist>()(stream, kMade);

  std::vector<int32_t> terms;
  terms.reserve(kDegree);
  const Remainder& remainder = power_of_x((blocks - 1) * kBlock);
  for (int32_t limb = 0; limb < kLimbs; ++limb) {
    for (uint64_t bits = remainder[limb]; bits != 0; bits &= bits - 1) {
      terms.push_back((64 * limb) + std::countr_zero(bits));
    }
  }
  kernels.add_up.as<AddUp>()(stream + kBlock, terms.data(), std::ssize(terms), words);
}

}  // namespace stoker::cpu::random
