#pragma once

// Note [Sizes]
// A size, a stride or an offset is a constant, or a polynomial in *symbols*: the sizes that differ
// from call to call. No symbol is ever below 2. A backend meets symbols only if it asks for them,
// and can otherwise use a `Size` as the `int64_t` that it converts to.
//
// Each symbol has a value at all times: in a recording and while its graph is compiled the one that
// was recorded, which is its *hint*, and in a run that of the run. Code that is to hold for other
// values than the hints may ask three kinds of question.
//  - `==` is true if the two are the same polynomial, and so equal for all values. Sizes that are
//    unequal may still coincide.
//  - `<` and its kin give the answer for the hints. Unless that holds for all values, they leave a
//    *guard*, and the program runs only where it holds.
//  - `hint()` leaves no guard, and so may decide speed and nothing else.
// Converting a symbolic size to an integer would *pin* it to its hint. A recording allows that, and
// the compiler does not: see `NeedsConstant`.

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <limits>
#include <span>

namespace stoker::ir {

class Polynomial;

/// Axes, and other integers that never vary.
using Dims = c10::SmallVector<int64_t, 5>;
/// By symbol.
using SymbolValues = std::span<const int64_t>;

class Size {
 public:
  constexpr Size() = default;
  template <std::integral T>
  constexpr Size(T constant) : bits_(static_cast<int64_t>(constant)) {
    bits_ = is_constant() ? bits_ : std::numeric_limits<int64_t>::min();
  }
  static Size symbol(int index);

  constexpr bool is_constant() const { return static_cast<uint64_t>(bits_) >> 48 != kTag; }
  constexpr operator int64_t() const { return is_constant() ? bits_ : pinned(); }
  int64_t hint() const;
  int64_t at(SymbolValues values) const { return is_constant() ? bits_ : evaluated(values); }

  // Constants wrap.
  static constexpr Size sum(Size a, Size b) {
    return a.is_constant() && b.is_constant() ? Size(a.word() + b.word()) : symbolic_sum(a, b);
  }
  static constexpr Size product(Size a, Size b) {
    return a.is_constant() && b.is_constant() ? Size(a.word() * b.word()) : symbolic_product(a, b);
  }
  /// Truncates, as `/` does.
  static constexpr Size quotient(Size a, Size b) {
    return a.is_constant() && b.is_constant() ? Size(a.bits_ / b.bits_) : symbolic_quotient(a, b);
  }
  static constexpr bool is_same(Size a, Size b) { return a.bits_ == b.bits_; }
  static constexpr bool is_less(Size a, Size b) {
    return a.is_constant() && b.is_constant() ? a.bits_ < b.bits_ : decide_less(a, b);
  }

  constexpr Size operator-() const { return product(-1, *this); }
  constexpr Size& operator+=(Size other) { return *this = sum(*this, other); }
  constexpr Size& operator-=(Size other) { return *this += -other; }
  constexpr Size& operator*=(Size other) { return *this = product(*this, other); }
  constexpr Size& operator/=(Size other) { return *this = quotient(*this, other); }

 private:
  friend class Polynomial;

  /// The top bits of an address of a polynomial. A constant that has them, which is below -2^62,
  /// saturates.
  static constexpr uint64_t kTag = 0x8001;

  constexpr uint64_t word() const { return static_cast<uint64_t>(bits_); }
  int64_t pinned() const;
  int64_t evaluated(SymbolValues values) const;
  static Size symbolic_sum(Size a, Size b);
  static Size symbolic_product(Size a, Size b);
  static Size symbolic_quotient(Size a, Size b);
  static bool decide_less(Size a, Size b);

  int64_t bits_ = 0;
};

/// Two sizes, or a size and an integer. As templates, the operators win over the built-in ones.
template <class A, class B>
concept SizeOperands = (std::same_as<A, Size> && (std::same_as<B, Size> || std::integral<B>)) ||
                       (std::integral<A> && std::same_as<B, Size>);

// clang-format off
template <class A, class B> requires SizeOperands<A, B>
constexpr Size operator+(A a, B b) { return Size::sum(a, b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr Size operator-(A a, B b) { return Size::sum(a, -Size(b)); }
template <class A, class B> requires SizeOperands<A, B>
constexpr Size operator*(A a, B b) { return Size::product(a, b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr Size operator/(A a, B b) { return Size::quotient(a, b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr Size operator%(A a, B b) { return a - (a / b * b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr bool operator==(A a, B b) { return Size::is_same(a, b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr bool operator!=(A a, B b) { return !Size::is_same(a, b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr bool operator<(A a, B b) { return Size::is_less(a, b); }
template <class A, class B> requires SizeOperands<A, B>
constexpr bool operator>(A a, B b) { return Size::is_less(b, a); }
template <class A, class B> requires SizeOperands<A, B>
constexpr bool operator<=(A a, B b) { return !Size::is_less(b, a); }
template <class A, class B> requires SizeOperands<A, B>
constexpr bool operator>=(A a, B b) { return !Size::is_less(a, b); }
// clang-format on

/// Such as "64*s0+1" or "((s1-1)//2)".
std::ostream& operator<<(std::ostream& out, Size size);

/// Sizes or strides.
class Sizes : public c10::SmallVector<Size, 5> {
 public:
  using SmallVector::SmallVector;
  Sizes() = default;
  Sizes(const Dims& constants) : SmallVector(constants.begin(), constants.end()) {}

  bool is_constant() const;
  Dims at(SymbolValues values) const;
  Dims hints() const;
  operator Dims() const { return {begin(), end()}; }
  /// For constants alone.
  operator c10::IntArrayRef() const;

  friend bool operator==(const Sizes& a, const Sizes& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend bool operator==(const Sizes& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
  friend bool operator!=(const Sizes& a, const Sizes& b) { return !(a == b); }
  friend bool operator!=(const Sizes& a, const Dims& b) { return !(a == b); }
  friend bool operator==(const Dims& a, const Sizes& b) { return b == a; }
  friend bool operator!=(const Dims& a, const Sizes& b) { return !(b == a); }
};

}  // namespace stoker::ir
