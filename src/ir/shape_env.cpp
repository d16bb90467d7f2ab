#include "ir/shape_env.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "support/check.h"

namespace stoker::ir {
namespace {

using Kind = Guard::Kind;

thread_local SizeScope* innermost_scope = nullptr;

/// The same condition, with no common factor, and with a positive first term if the sign is free.
Guard reduced(Guard guard) {
  std::vector<Monomial> monomials = monomials_of(guard.size);
  int64_t divisor = 0;
  for (const Monomial& monomial : monomials) {
    const bool rounds = guard.kind == Kind::NonNegative && monomial.factors.empty();
    divisor = rounds ? divisor : std::gcd(divisor, monomial.coefficient);
  }
  const bool flips = guard.kind != Kind::NonNegative && monomials.front().coefficient < 0;
  guard.size = floor_divide(guard.size, flips ? -divisor : divisor);
  // A symbol is positive, so one that divides every term makes no difference, even to `> 0`.
  for (const int symbol : symbols_in(guard.size)) {
    for (const int strict : {0, guard.kind == Kind::NonNegative ? 1 : 0}) {
      while (const auto rest = exact_quotient(guard.size + strict, Size::symbol(symbol))) {
        guard.size = *rest - strict;
        if (guard.size.is_constant()) {
          return guard;
        }
      }
    }
  }
  return guard;
}

bool is_evident(const Guard& guard) {
  return guard.size.is_constant() ||
         (guard.kind == Kind::NonNegative && always_at_most(0, guard.size)) ||
         (guard.kind == Kind::NonZero &&
          (always_at_most(1, guard.size) || always_at_most(guard.size, -1)));
}

bool implies(const Guard& a, const Guard& b) {
  if (a == b) {
    return true;
  }
  if (a.kind != Kind::NonNegative || b.kind == Kind::Zero) {
    return false;
  }
  return b.kind == Kind::NonNegative
             ? always_at_most(a.size, b.size)
             : always_at_most(a.size + 1, b.size) || always_at_most(a.size + 1, -b.size);
}

}  // namespace

std::string to_text(const Guard& guard) {
  std::vector<Monomial> left;
  std::vector<Monomial> right;
  for (Monomial monomial : monomials_of(guard.size)) {
    const bool is_negative = monomial.coefficient < 0;
    monomial.coefficient = std::abs(monomial.coefficient);
    (is_negative ? right : left).push_back(std::move(monomial));
  }
  const Size greater = Polynomial::make(std::move(left));
  const Size less = Polynomial::make(std::move(right));
  if (guard.kind != Kind::NonNegative) {
    return concat(greater, guard.kind == Kind::Zero ? " == " : " != ", less);
  }
  return greater.is_constant() ? concat(less, " <= ", greater) : concat(greater, " >= ", less);
}

const Guard* first_failing(const Guards& guards, SymbolValues values) {
  const auto found =
      std::ranges::find_if(guards, [&](Guard guard) { return !guard.holds(values); });
  return found == guards.end() ? nullptr : &*found;
}

NeedsConstant::NeedsConstant(Size wanted)
    : InternalError(concat("the size ", wanted, " must be a constant")), size(wanted) {}

Size ShapeEnv::add_symbol(int64_t hint) {
  STOKER_ASSERT(hint >= 2, hint);
  hints_.push_back(hint);
  return Size::symbol(static_cast<int>(hints_.size()) - 1);
}

void ShapeEnv::assume(Guard guard) {
  STOKER_ASSERT(guard.holds(hints_), to_text(guard));
  if (is_evident(guard) || std::ranges::count(guards_, guard) > 0) {
    return;
  }
  guard = reduced(guard);
  if (!is_evident(guard) &&
      std::ranges::none_of(guards_, [&](const Guard& known) { return implies(known, guard); })) {
    std::erase_if(guards_, [&](const Guard& known) { return implies(guard, known); });
    guards_.push_back(guard);
  }
}

bool ShapeEnv::is_equal(Size a, Size b) {
  const bool equal = a.at(hints_) == b.at(hints_);
  assume({equal ? Kind::Zero : Kind::NonZero, a - b});
  return equal;
}

bool ShapeEnv::is_less(Size a, Size b) {
  const bool less = a.at(hints_) < b.at(hints_);
  assume({Kind::NonNegative, less ? b - a - 1 : a - b});
  return less;
}

int64_t ShapeEnv::pin(Size size) {
  const int64_t hint = size.at(hints_);
  assume({Kind::Zero, size - hint});
  return hint;
}

SizeScope::SizeScope(ShapeEnv& env, Pins pins)
    : env_(&env), pins_(pins), outer_(std::exchange(innermost_scope, this)) {}

SizeScope::SizeScope(SymbolValues values)
    : values_(values), outer_(std::exchange(innermost_scope, this)) {}

SizeScope::~SizeScope() { innermost_scope = outer_; }

ShapeEnv* SizeScope::env() { return innermost_scope != nullptr ? innermost_scope->env_ : nullptr; }

SymbolValues SizeScope::values() {
  const SizeScope* const scope = innermost_scope;
  return scope == nullptr         ? SymbolValues()
         : scope->env_ != nullptr ? scope->env_->hints()
                                  : scope->values_;
}

bool guard_equal(Size a, Size b) {
  if (a == b || (a.is_constant() && b.is_constant())) {
    return a == b;
  }
  ShapeEnv* const env = SizeScope::env();
  return env != nullptr ? env->is_equal(a, b) : a.hint() == b.hint();
}

int64_t Size::hint() const { return is_constant() ? bits_ : evaluated(SizeScope::values()); }

int64_t Size::pinned() const {
  ShapeEnv* const env = SizeScope::env();
  if (env != nullptr && innermost_scope->pins_ == SizeScope::Pins::Refused) {
    throw NeedsConstant(*this);
  }
  return env != nullptr ? env->pin(*this) : hint();
}

bool Size::decide_less(Size a, Size b) {
  ShapeEnv* const env = SizeScope::env();
  if (env == nullptr && !SizeScope::values().empty()) {
    return a.hint() < b.hint();
  }
  // The ends of the range stand for "no limit".
  if (constexpr int64_t kVast = int64_t{1} << 61; std::ranges::any_of(
          std::array{a, b}, [](Size x) { return x.is_constant() && (x > kVast || x < -kVast); })) {
    return a.is_constant() ? a < 0 : b > 0;
  }
  if (always_at_most(b, a) || always_at_most(a + 1, b)) {
    return !always_at_most(b, a);
  }
  return env != nullptr ? env->is_less(a, b) : a.hint() < b.hint();
}

Size Size::symbolic_quotient(Size a, Size b) {
  if (const std::optional<Size> exact = exact_quotient(a, b)) {
    return *exact;
  }
  return (a < 0) == (b < 0) ? floor_divide(a, b) : -floor_divide(-a, b);
}

bool Sizes::is_constant() const { return std::ranges::all_of(*this, &ir::Size::is_constant); }

Dims Sizes::at(SymbolValues values) const {
  Dims result;
  for (const ir::Size size : *this) {
    result.push_back(size.at(values));
  }
  return result;
}

Dims Sizes::hints() const { return at(SizeScope::values()); }

Sizes::operator c10::IntArrayRef() const {
  if (const auto* symbolic = std::ranges::find(*this, false, &ir::Size::is_constant);
      symbolic != end()) {
    throw NeedsConstant(*symbolic);
  }
  // A constant is stored as its value.
  return {reinterpret_cast<const int64_t*>(data()), size()};
}

}  // namespace stoker::ir
