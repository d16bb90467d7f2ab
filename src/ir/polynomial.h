#pragma once

// The algebra of sizes. Nothing here depends on hints, or leaves a guard. See Note [Sizes].

#include <stoker/ir/size.h>

#include <optional>
#include <vector>

#include "support/hash.h"

namespace stoker::ir {

/// A symbol, or a quotient that is rounded down and cannot be simplified.
struct Factor {
  /// -1 for a quotient.
  int symbol = -1;
  Size dividend;
  Size divisor;

  bool operator==(const Factor&) const = default;
};

struct Monomial {
  int64_t coefficient = 1;
  /// Sorted. A power repeats its factor.
  c10::SmallVector<Factor, 2> factors;
};

/// In normal form: the highest degree first, and no two monomials with the same factors. Each that
/// is no constant is stored once and for good, so a `Size` is its address. They hold no hints, and
/// so their number grows with the programs and not with the sizes that pass.
class Polynomial {
 public:
  /// Throws `InternalError` for one that is far beyond any size's in degree, length or nesting.
  static Size make(std::vector<Monomial> monomials);
  /// `size` is no constant.
  static const Polynomial& of(Size size);

  std::vector<Monomial> monomials;
  /// One more than its highest symbol.
  int symbols = 0;
  /// Of quotients in quotients.
  int depth = 0;
  Digest digest;
};

/// Of constants too. Zero has none.
std::vector<Monomial> monomials_of(Size size);
/// The index, if it is a symbol and no more.
std::optional<int> as_symbol(Size size);
bool mentions(Size size, int symbol);
/// Ascending.
std::vector<int> symbols_in(Size size);
/// An order that is the same in every process.
bool precedes(Size a, Size b);

/// Rounds down, as Python's `//` does.
Size floor_divide(Size a, Size b);
/// Empty unless `b` divides `a` for all values.
std::optional<Size> exact_quotient(Size a, Size b);
inline bool divides(Size divisor, Size size) { return exact_quotient(size, divisor).has_value(); }
/// A size that divides both for all values: the greatest, for products of the same factors.
Size common_divisor(Size a, Size b);

/// A bound that holds for all values, if one is evident.
std::optional<int64_t> lower_bound(Size size);
/// False if it is not evident.
inline bool always_at_most(Size a, Size b) { return lower_bound(b - a).value_or(-1) >= 0; }

/// With `replacements[i]` for each symbol i.
Size substitute(Size size, std::span<const Size> replacements);

void hash_append(Hasher& hasher, Size size);

}  // namespace stoker::ir
