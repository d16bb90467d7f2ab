#include "ir/polynomial.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <numeric>
#include <ostream>
#include <utility>

#include "support/check.h"

namespace stoker::ir {
namespace {

// The deepest networks halve a size about ten times, and a tensor has a few axes that vary.
constexpr int kDeepestQuotient = 32;
constexpr size_t kHighestDegree = 16;
constexpr size_t kMostMonomials = 256;

constexpr int64_t kLeastSymbol = 2;

int64_t multiplied(int64_t a, int64_t b) {
  int64_t product = 0;
  STOKER_ASSERT(!__builtin_mul_overflow(a, b, &product), "a size overflows");
  return product;
}

int64_t floored(int64_t a, int64_t b) {
  if (b == 0 || b == -1) {
    return Size(a) * b;
  }
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

/// Quotients come before symbols.
bool factor_precedes(const Factor& a, const Factor& b) {
  if (a.symbol != b.symbol) {
    return a.symbol < b.symbol;
  }
  return a.dividend != b.dividend ? precedes(a.dividend, b.dividend)
                                  : precedes(a.divisor, b.divisor);
}

bool monomial_precedes(const Monomial& a, const Monomial& b) {
  return a.factors.size() != b.factors.size()
             ? a.factors.size() > b.factors.size()
             : std::ranges::lexicographical_compare(a.factors, b.factors, factor_precedes);
}

Size size_of(Monomial monomial) { return Polynomial::make({std::move(monomial)}); }
Size size_of(const Factor& factor) { return size_of(Monomial{1, {factor}}); }

/// Passes ask the same few questions of the same few sizes over and over.
template <class Result, Result (*kCompute)(Size, Size)>
Result memoized(Size a, Size b) {
  struct Entry {
    std::optional<std::pair<Size, Size>> key;
    Result result;
  };
  thread_local std::vector<Entry> entries(512);
  const uint64_t mixed = (std::bit_cast<uint64_t>(a) * 31) + std::bit_cast<uint64_t>(b);
  const size_t slot = (mixed * 0x9E3779B97F4A7C15) >> 55;
  if (entries[slot].key != std::pair(a, b)) {
    entries[slot] = {std::pair(a, b), kCompute(a, b)};
  }
  return entries[slot].result;
}

Size add_polynomials(Size a, Size b) {
  std::vector<Monomial> all = monomials_of(a);
  std::ranges::move(monomials_of(b), std::back_inserter(all));
  return Polynomial::make(std::move(all));
}

Size multiply_polynomials(Size a, Size b) {
  std::vector<Monomial> all;
  const std::vector<Monomial> others = monomials_of(b);
  for (const Monomial& x : monomials_of(a)) {
    for (const Monomial& y : others) {
      Monomial& product = all.emplace_back(multiplied(x.coefficient, y.coefficient), x.factors);
      product.factors.append(y.factors);
    }
  }
  return Polynomial::make(std::move(all));
}

std::optional<Monomial> divide_monomials(Monomial a, const Monomial& b) {
  for (const Factor& factor : b.factors) {
    auto* found = std::ranges::find(a.factors, factor);
    if (found == a.factors.end()) {
      return std::nullopt;
    }
    a.factors.erase(found);
  }
  if (Size(floored(a.coefficient, b.coefficient)) * b.coefficient != a.coefficient) {
    return std::nullopt;
  }
  a.coefficient = floored(a.coefficient, b.coefficient);
  return a;
}

/// Long division: `a` is `first * b + second`. `b` is not zero.
std::pair<Size, Size> divide_polynomials(Size a, Size b) {
  const Monomial leading = monomials_of(b).front();
  Size quotient = 0;
  Size remainder = 0;
  while (a != 0) {
    const Monomial next = monomials_of(a).front();
    if (const std::optional<Monomial> digit = divide_monomials(next, leading)) {
      quotient += size_of(*digit);
      a -= size_of(*digit) * b;
    } else {
      remainder += size_of(next);
      a -= size_of(next);
    }
  }
  return {quotient, remainder};
}

/// The greatest monomial that divides it.
Monomial content_of(Size size) {
  const std::vector<Monomial> monomials = monomials_of(size);
  Monomial content{0, monomials.front().factors};
  for (Monomial monomial : monomials) {
    content.coefficient = std::gcd(content.coefficient, monomial.coefficient);
    for (auto* factor = content.factors.begin(); factor != content.factors.end();) {
      if (auto* found = std::ranges::find(monomial.factors, *factor);
          found != monomial.factors.end()) {
        monomial.factors.erase(found);
        ++factor;
      } else {
        factor = content.factors.erase(factor);
      }
    }
  }
  return content;
}

int64_t constant_term(Size size) {
  const std::vector<Monomial> monomials = monomials_of(size);
  return monomials.empty() || !monomials.back().factors.empty() ? 0 : monomials.back().coefficient;
}

Size floor_of_quotient(Size a, Size b) {
  auto [quotient, remainder] = divide_polynomials(a, b);
  if (b.is_constant()) {
    const int64_t whole = floored(constant_term(remainder), b);
    quotient += whole;
    remainder -= whole * b;
  }
  if (remainder == 0 || (always_at_most(0, remainder) && always_at_most(remainder, b - 1))) {
    return quotient;
  }
  if (always_at_most(-b, remainder) && always_at_most(remainder, -1)) {
    return quotient - 1;
  }
  // With its dividend positive, a quotient has bounds.
  if (b.is_constant() && monomials_of(remainder).front().coefficient < 0) {
    return quotient - floor_divide(b - 1 - remainder, b);
  }
  const Size common = common_divisor(remainder, b);
  remainder = divide_polynomials(remainder, common).first;
  b = divide_polynomials(b, common).first;
  // (x // c + k) // b is (x + k * c) // (c * b), which keeps a stack of strided layers flat.
  const std::vector<Monomial> rest = monomials_of(remainder - constant_term(remainder));
  if (b.is_constant() && b > 0 && rest.size() == 1 && rest[0].coefficient == 1 &&
      rest[0].factors.size() == 1) {
    if (const Factor& inner = rest[0].factors[0]; inner.symbol < 0 && inner.divisor.is_constant()) {
      return quotient + floor_divide(inner.dividend + (constant_term(remainder) * inner.divisor),
                                     inner.divisor * b);
    }
  }
  return quotient + size_of(Factor{.dividend = remainder, .divisor = b});
}

std::optional<int64_t> lower_bound_of(const Factor& factor) {
  if (factor.symbol >= 0) {
    return kLeastSymbol;
  }
  const std::optional<int64_t> least = lower_bound(factor.dividend);
  if (!least || !always_at_most(1, factor.divisor)) {
    return std::nullopt;
  }
  return factor.divisor.is_constant() ? floored(*least, factor.divisor)
                                      : std::min<int64_t>(*least, 0);
}

/// Writes each factor as its bound plus an excess. If no excess then counts against the sum, that
/// is least where all of them are zero.
std::optional<int64_t> least_by_factors(Size size) {
  Size shifted = 0;
  for (const Monomial& monomial : monomials_of(size)) {
    Size product = monomial.coefficient;
    for (const Factor& factor : monomial.factors) {
      const std::optional<int64_t> bound = lower_bound_of(factor);
      if (!bound) {
        return std::nullopt;
      }
      product *= size_of(factor) + *bound;
    }
    shifted += product;
  }
  const auto may_fall = [](const Monomial& m) { return m.coefficient < 0 && !m.factors.empty(); };
  return std::ranges::any_of(monomials_of(shifted), may_fall)
             ? std::nullopt
             : std::optional(constant_term(shifted));
}

/// Takes one quotient out, since c * (x // c) lies between x - c + 1 and x.
std::optional<int64_t> least_without_a_quotient(Size size) {
  const std::vector<Monomial> monomials = monomials_of(size);
  const auto has_quotient = [](const Monomial& m) {
    return !m.factors.empty() && m.factors.front().symbol < 0;
  };
  const auto found = std::ranges::find_if(monomials, has_quotient);
  if (found == monomials.end() || !found->factors.front().divisor.is_constant()) {
    return std::nullopt;
  }
  const Factor& quotient = found->factors.front();
  const auto [weight, rest] = divide_polynomials(size, size_of(quotient));
  const bool rises = always_at_most(0, weight);
  if (!rises && !always_at_most(weight, 0)) {
    return std::nullopt;
  }
  const int64_t divisor = quotient.divisor;
  const std::optional<int64_t> scaled =
      lower_bound((divisor * rest) + (weight * (quotient.dividend - (rises ? divisor - 1 : 0))));
  return scaled ? std::optional(-floored(-*scaled, divisor)) : std::nullopt;
}

std::optional<int64_t> least_value(Size size, Size /*unused*/) {
  const std::optional<int64_t> least = least_by_factors(size);
  return least ? least : least_without_a_quotient(size);
}

}  // namespace

Size Polynomial::make(std::vector<Monomial> monomials) {
  for (Monomial& monomial : monomials) {
    STOKER_ASSERT(monomial.factors.size() <= kHighestDegree, "a size has too many factors");
    std::ranges::sort(monomial.factors, factor_precedes);
  }
  std::ranges::sort(monomials, monomial_precedes);
  Polynomial made;
  for (Monomial& monomial : monomials) {
    if (!made.monomials.empty() && made.monomials.back().factors == monomial.factors) {
      int64_t& sum = made.monomials.back().coefficient;
      STOKER_ASSERT(!__builtin_add_overflow(sum, monomial.coefficient, &sum), "a size overflows");
    } else {
      made.monomials.push_back(std::move(monomial));
    }
  }
  std::erase_if(made.monomials, [](const Monomial& monomial) { return monomial.coefficient == 0; });
  if (made.monomials.empty() || made.monomials.front().factors.empty()) {
    return made.monomials.empty() ? 0 : made.monomials.front().coefficient;
  }

  Hasher hasher;
  for (const Monomial& monomial : made.monomials) {
    hasher.add(monomial.coefficient, monomial.factors.size());
    for (const Factor& factor : monomial.factors) {
      hasher.add(factor.symbol, factor.dividend, factor.divisor);
      made.symbols = std::max(made.symbols, factor.symbol + 1);
      for (const Size part : {factor.dividend, factor.divisor}) {
        made.symbols = std::max(made.symbols, part.is_constant() ? 0 : of(part).symbols);
        made.depth = std::max(made.depth, part.is_constant() ? 0 : of(part).depth + 1);
      }
    }
  }
  STOKER_ASSERT(made.depth <= kDeepestQuotient && made.monomials.size() <= kMostMonomials,
                "a size is too intricate");
  made.digest = hasher.finish();

  // Never destroyed, since a thread may still run a program when the process exits.
  static auto* const all = new std::map<Digest, Polynomial>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const Polynomial* stored = &all->try_emplace(made.digest, made).first->second;
  Size size;
  size.bits_ = static_cast<int64_t>((Size::kTag << 48) | std::bit_cast<uintptr_t>(stored));
  return size;
}

const Polynomial& Polynomial::of(Size size) {
  return *std::bit_cast<const Polynomial*>(size.word() ^ (Size::kTag << 48));
}

Size Size::symbol(int index) { return size_of(Factor{.symbol = index}); }
Size Size::symbolic_sum(Size a, Size b) { return memoized<Size, add_polynomials>(a, b); }
Size Size::symbolic_product(Size a, Size b) { return memoized<Size, multiply_polynomials>(a, b); }

int64_t Size::evaluated(SymbolValues values) const {
  const Polynomial& polynomial = Polynomial::of(*this);
  STOKER_ASSERT(polynomial.symbols <= std::ssize(values), *this, " has no value");
  uint64_t sum = 0;
  for (const Monomial& monomial : polynomial.monomials) {
    auto product = static_cast<uint64_t>(monomial.coefficient);
    for (const Factor& factor : monomial.factors) {
      product *= factor.symbol >= 0
                     ? values[factor.symbol]
                     : floored(factor.dividend.at(values), factor.divisor.at(values));
    }
    sum += product;
  }
  return static_cast<int64_t>(sum);
}

std::vector<Monomial> monomials_of(Size size) {
  if (!size.is_constant()) {
    return Polynomial::of(size).monomials;
  }
  return size == 0 ? std::vector<Monomial>() : std::vector{Monomial{size}};
}

std::optional<int> as_symbol(Size size) {
  if (size.is_constant()) {
    return std::nullopt;
  }
  const int highest = Polynomial::of(size).symbols - 1;
  return size == Size::symbol(highest) ? std::optional(highest) : std::nullopt;
}

bool mentions(Size size, int symbol) {
  if (size.is_constant() || Polynomial::of(size).symbols <= symbol) {
    return false;
  }
  return std::ranges::any_of(Polynomial::of(size).monomials, [&](const Monomial& monomial) {
    return std::ranges::any_of(monomial.factors, [&](const Factor& factor) {
      return factor.symbol == symbol || mentions(factor.dividend, symbol) ||
             mentions(factor.divisor, symbol);
    });
  });
}

std::vector<int> symbols_in(Size size) {
  std::vector<int> symbols;
  for (int symbol = 0; !size.is_constant() && symbol < Polynomial::of(size).symbols; ++symbol) {
    if (mentions(size, symbol)) {
      symbols.push_back(symbol);
    }
  }
  return symbols;
}

bool precedes(Size a, Size b) {
  if (a.is_constant() || b.is_constant()) {
    return a.is_constant() && (!b.is_constant() || a < b);
  }
  return Polynomial::of(a).digest < Polynomial::of(b).digest;
}

Size floor_divide(Size a, Size b) {
  STOKER_ASSERT(b != 0, "a size is divided by zero");
  if (a.is_constant() && b.is_constant()) {
    return floored(a, b);
  }
  return b.is_constant() && b < 0 ? memoized<Size, floor_of_quotient>(-a, -b)
                                  : memoized<Size, floor_of_quotient>(a, b);
}

std::optional<Size> exact_quotient(Size a, Size b) {
  if (b == 0) {
    return std::nullopt;
  }
  if (a.is_constant() && b.is_constant()) {
    return floored(a, b) * b == a ? std::optional<Size>(floored(a, b)) : std::nullopt;
  }
  const auto [quotient, remainder] = memoized<std::pair<Size, Size>, divide_polynomials>(a, b);
  return remainder == 0 ? std::optional(quotient) : std::nullopt;
}

Size common_divisor(Size a, Size b) {
  if (a.is_constant() && b.is_constant()) {
    return std::gcd<int64_t, int64_t>(a, b);
  }
  if (a == 0 || b == 0) {
    return a + b;
  }
  const Monomial of_a = content_of(a);
  const Monomial of_b = content_of(b);
  const Size rest_of_a = divide_polynomials(a, size_of(of_a)).first;
  const Size rest_of_b = divide_polynomials(b, size_of(of_b)).first;
  // The content of a sum of two monomials is what they share. A new symbol keeps them apart.
  const Size apart = Size::symbol(std::numeric_limits<int>::max() - 1);
  const Size shared = size_of(content_of((size_of(of_a) * apart) + size_of(of_b)));
  const Size rest = divides(rest_of_a, rest_of_b)   ? rest_of_a
                    : divides(rest_of_b, rest_of_a) ? rest_of_b
                                                    : Size(1);
  return shared * (monomials_of(rest).front().coefficient < 0 ? -rest : rest);
}

std::optional<int64_t> lower_bound(Size size) {
  return size.is_constant() ? std::optional<int64_t>(size.at({}))
                            : memoized<std::optional<int64_t>, least_value>(size, 0);
}

Size substitute(Size size, std::span<const Size> replacements) {
  if (size.is_constant()) {
    return size;
  }
  STOKER_ASSERT(Polynomial::of(size).symbols <= std::ssize(replacements), size);
  Size sum = 0;
  for (const Monomial& monomial : Polynomial::of(size).monomials) {
    Size product = monomial.coefficient;
    for (const Factor& factor : monomial.factors) {
      product *= factor.symbol >= 0 ? replacements[factor.symbol]
                                    : floor_divide(substitute(factor.dividend, replacements),
                                                   substitute(factor.divisor, replacements));
    }
    sum += product;
  }
  return sum;
}

void hash_append(Hasher& hasher, Size size) {
  if (size.is_constant()) {
    hasher.add(size.at({}));
  } else {
    // No constant has these bits.
    hasher.add(std::bit_cast<uint64_t>(size) >> 48 << 48, Polynomial::of(size).digest);
  }
}

std::ostream& operator<<(std::ostream& out, Size size) {
  if (size.is_constant()) {
    return out << size.at({});
  }
  const auto operand = [&](Size part) {
    const bool is_plain = part.is_constant() || as_symbol(part);
    out << (is_plain ? "" : "(") << part << (is_plain ? "" : ")");
  };
  for (const char* plus = ""; const Monomial& monomial : Polynomial::of(size).monomials) {
    const bool is_implied = std::abs(monomial.coefficient) == 1 && !monomial.factors.empty();
    out << (monomial.coefficient < 0 ? "-" : plus);
    if (!is_implied) {
      out << std::abs(monomial.coefficient);
    }
    for (const char* times = is_implied ? "" : "*"; const Factor& factor : monomial.factors) {
      out << std::exchange(times, "*");
      if (factor.symbol >= 0) {
        out << 's' << factor.symbol;
      } else {
        out << '(';
        operand(factor.dividend);
        out << "//";
        operand(factor.divisor);
        out << ')';
      }
    }
    plus = "+";
  }
  return out;
}

}  // namespace stoker::ir
