// Identities that hold for every operand: NaN, infinity, signed zero and overflow included. That
// rules out x * 0, x - x and x + 0 on floats, and every change of association.

#include <cmath>

#include "ir/number.h"
#include "passes/simplify/simplifier.h"

namespace stoker::passes::simplification {
namespace {

using ir::Combine;
using ir::DType;

/// `number` in the dtype of the value, so -1 is all ones, or true. Zero is +0.
bool equals(const Simplifier& s, Value value, int number) {
  return s.number(value) ==
         ir::normalized(s.type(value).dtype, {static_cast<double>(number), number});
}

/// Whether adding `zero` to `x` leaves it as it is.
bool adds_nothing(Simplifier& s, Value x, Value zero) {
  return equals(s, zero, 0) ? !s.facts(x).may_be_negative_zero
                            : s.number(zero) == Number{.real = -0.0};
}

Rewritten when(bool condition, Value value) { return condition ? Rewritten(value) : std::nullopt; }

/// The operand of `value`, if that applies `op`.
Rewritten inside(const Simplifier& s, Op op, Value value) {
  return s[value].op == op ? Rewritten(s[value].operands[0]) : std::nullopt;
}

/// A rule on the first two operands.
using PairRule = Rewritten (*)(Simplifier& s, const Node& node, Value x, Value y);

template <PairRule kRule>
Rewritten in_order(Simplifier& s, const Node& node) {
  return kRule(s, node, node.operands[0], node.operands[1]);
}

template <PairRule kRule>
Rewritten in_either_order(Simplifier& s, const Node& node) {
  const Rewritten result = kRule(s, node, node.operands[0], node.operands[1]);
  return result ? result : kRule(s, node, node.operands[1], node.operands[0]);
}

template <int kNumber>
Rewritten neutral(Simplifier& s, const Node& /*node*/, Value x, Value y) {
  return when(equals(s, y, kNumber), x);
}

template <int kNumber>
Rewritten absorbing(Simplifier& s, const Node& node, Value /*x*/, Value y) {
  return when(!ir::is_float(node.type.dtype) && equals(s, y, kNumber), y);
}

Rewritten idempotent(Simplifier& /*s*/, const Node& /*node*/, Value x, Value y) {
  return when(x == y, x);
}

Rewritten involution(Simplifier& s, const Node& node) {
  return inside(s, node.op, node.operands[0]);
}

Rewritten add_zero(Simplifier& s, const Node& /*node*/, Value x, Value y) {
  return when(adds_nothing(s, x, y), x);
}

template <Op kOpposite>
Rewritten negated_term(Simplifier& s, const Node& node, Value x, Value y) {
  const Rewritten positive = inside(s, Op::Neg, y);
  return positive ? Rewritten(s.pointwise(kOpposite, node.type, {x, *positive})) : std::nullopt;
}

Rewritten times_minus_one(Simplifier& s, const Node& node, Value x, Value y) {
  return equals(s, y, -1) ? Rewritten(s.pointwise(Op::Neg, node.type, {x})) : std::nullopt;
}

Rewritten divide_by_power_of_two(Simplifier& s, const Node& node, Value x, Value y) {
  const double divisor = s.number(y).value_or(Number{}).real;
  int exponent = 0;
  // Within these exponents the reciprocal is a normal float.
  if (std::abs(std::frexp(divisor, &exponent)) != 0.5 || std::abs(exponent) > 120) {
    return std::nullopt;
  }
  return s.pointwise(Op::Mul, node.type, {x, s.constant(node.type, {.real = 1 / divisor})});
}

Rewritten exact_factor(Simplifier& s, const Node& node, Value x, Value y) {
  if (equals(s, y, 1)) {
    return s.pointwise(Op::Add, node.type, {x, node.operands[2]});
  }
  return equals(s, y, -1) ? Rewritten(s.pointwise(Op::Sub, node.type, {node.operands[2], x}))
                          : std::nullopt;
}

template <Combine kCombine>
Rewritten never_wins(Simplifier& s, const Node& node, Value x, Value y) {
  if (ir::is_float(node.type.dtype)) {
    return when(s.number(y) == ir::identity(kCombine, node.type.dtype), x);
  }
  return when(kCombine == Combine::Min ? s.facts(x).high <= s.facts(y).low
                                       : s.facts(x).low >= s.facts(y).high,
              x);
}

Rewritten decided_select(Simplifier& s, const Node& node) {
  const Value condition = node.operands[0];
  const Value yes = node.operands[1];
  const Value no = node.operands[2];
  if (yes == no || s.number(condition)) {
    return equals(s, condition, 0) ? no : yes;
  }
  if (const Rewritten opposite = inside(s, Op::Not, condition)) {
    return s.pointwise(Op::Select, node.type, {*opposite, no, yes});
  }
  if (node.type.dtype == DType::Bool && s.number(yes) && s.number(no)) {
    return equals(s, yes, 1) ? condition : s.pointwise(Op::Not, node.type, {condition});
  }
  return std::nullopt;
}

/// Whether `wide` holds every value of `narrow`, within one kind of number.
bool holds_all_of(DType wide, DType narrow) {
  return narrow == DType::Bool || (ir::is_float(wide) == ir::is_float(narrow) &&
                                   ir::byte_size(wide) > ir::byte_size(narrow));
}

/// A copy is its source: the rewriter restores the layout for the users that can observe it.
Rewritten needless_conversion(Simplifier& s, const Node& node) {
  const Value x = node.operands[0];
  if (s.type(x).dtype == node.type.dtype) {
    return x;
  }
  const Rewritten source = inside(s, Op::Convert, x);
  if (source && holds_all_of(s.type(x).dtype, s.type(*source).dtype)) {
    return s.pointwise(Op::Convert, node.type, {*source});
  }
  return std::nullopt;
}

}  // namespace

void add_arithmetic_rules(Rules& rules) {
  rules.add({
      {Op::Convert, needless_conversion},
      {Op::Neg, involution},
      {Op::Not, involution},
      {Op::Add, in_either_order<add_zero>},
      {Op::Add, in_either_order<negated_term<Op::Sub>>},
      {Op::Sub, in_order<neutral<0>>},
      {Op::Sub, in_order<negated_term<Op::Add>>},
      {Op::Mul, in_either_order<neutral<1>>},
      {Op::Mul, in_either_order<absorbing<0>>},
      {Op::Mul, in_either_order<times_minus_one>},
      {Op::Div, in_order<neutral<1>>},
      {Op::Div, in_order<divide_by_power_of_two>},
      {Op::Pow, in_order<neutral<1>>},
      {Op::Fma, in_either_order<exact_factor>},
      {Op::Min, in_order<idempotent>},
      {Op::Min, in_either_order<never_wins<Combine::Min>>},
      {Op::Max, in_order<idempotent>},
      {Op::Max, in_either_order<never_wins<Combine::Max>>},
      {Op::And, in_order<idempotent>},
      {Op::And, in_either_order<neutral<-1>>},
      {Op::And, in_either_order<absorbing<0>>},
      {Op::Or, in_order<idempotent>},
      {Op::Or, in_either_order<neutral<0>>},
      {Op::Or, in_either_order<absorbing<-1>>},
      {Op::Xor, in_either_order<neutral<0>>},
      {Op::Shl, in_order<neutral<0>>},
      {Op::Shr, in_order<neutral<0>>},
      {Op::Select, decided_select},
  });
}

}  // namespace stoker::passes::simplification
