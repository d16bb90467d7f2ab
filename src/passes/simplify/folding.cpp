// Constant folding. Only correctly rounded ops are folded: a kernel's exp is not libm's, and a
// result must not depend on whether an operand happened to be constant.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ir/number.h"
#include "ir/polynomial.h"
#include "passes/simplify/simplifier.h"

namespace stoker::passes::simplification {
namespace {

using ir::Combine;
using ir::DType;
using Numbers = std::array<Number, 3>;

template <class T>
std::optional<T> real_result(Op op, T a, T b, T c) {
  switch (op) {
    case Op::Neg:
      return -a;
    case Op::Abs:
      return std::abs(a);
    case Op::Floor:
      return std::floor(a);
    case Op::Ceil:
      return std::ceil(a);
    case Op::Trunc:
      return std::trunc(a);
    case Op::Round:
      return std::nearbyint(a);
    case Op::Sqrt:
      return std::sqrt(a);
    case Op::Add:
      return a + b;
    case Op::Sub:
      return a - b;
    case Op::Mul:
      return a * b;
    case Op::Div:
      return a / b;
    case Op::Rem:
      return std::fmod(a, b);
    case Op::Fma:
      return std::fma(a, b, c);
    case Op::Min:
    case Op::Max:
      // Which of +0 and -0 results depends on the backend.
      if (a == b && std::signbit(a) != std::signbit(b)) {
        return std::nullopt;
      }
      return std::isnan(a) || (op == Op::Min ? a < b : a > b) ? a : b;
    default:
      return std::nullopt;
  }
}

/// To be wrapped to the dtype.
std::optional<uint64_t> integer_result(Op op, DType dtype, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool shifts_out = b < 0 || b >= 8 * ir::byte_size(dtype);
  switch (op) {
    case Op::Neg:
      return -x;
    case Op::Abs:
      return a < 0 ? -x : x;
    case Op::Not:
      return dtype == DType::Bool ? x ^ 1 : ~x;
    case Op::Add:
      return x + y;
    case Op::Sub:
      return x - y;
    case Op::Mul:
      return x * y;
    case Op::Div:
      return b == 0 || b == -1 ? x * y : static_cast<uint64_t>(a / b);
    case Op::Rem:
      return b == 0 || b == -1 ? 0 : a % b;
    case Op::Min:
      return std::min(a, b);
    case Op::Max:
      return std::max(a, b);
    case Op::And:
      return x & y;
    case Op::Or:
      return x | y;
    case Op::Xor:
      return x ^ y;
    case Op::Shl:
      return shifts_out ? 0 : x << y;
    case Op::Shr:
      return a >> (shifts_out ? 63 : b);
    default:
      return std::nullopt;
  }
}

template <class T>
Number compared(Op op, T a, T b) {
  const bool holds = op == Op::Eq ? a == b : op == Op::Ne ? a != b : op == Op::Lt ? a < b : a <= b;
  return {.integer = holds ? 1 : 0};
}

/// What a pointwise op gives for operands of the dtype `from`.
std::optional<Number> folded(Op op, DType from, DType to, const Numbers& operands) {
  const auto [a, b, c] = operands;
  if (op == Op::Convert) {
    return ir::converted(a, from, to);
  }
  if (op == Op::Bitcast) {
    return std::isnan(a.real) ? std::nullopt : ir::from_bits(to, ir::to_bits(from, a));
  }
  if (ir::is_comparison(op)) {
    return ir::is_float(from) ? compared(op, a.real, b.real) : compared(op, a.integer, b.integer);
  }
  if (!ir::is_float(from)) {
    const std::optional<uint64_t> bits = integer_result(op, from, a.integer, b.integer);
    return bits ? std::optional(ir::normalized(to, {.integer = static_cast<int64_t>(*bits)}))
                : std::nullopt;
  }
  const std::optional<double> real =
      from == DType::F64 ? real_result(op, a.real, b.real, c.real)
                         : std::optional<double>(real_result<float>(op, a.real, b.real, c.real));
  return real ? std::optional(Number{.real = *real}) : std::nullopt;
}

/// A value that is one of two numbers, as a dropout mask is. A constant has no condition.
struct Choice {
  std::optional<Value> condition;
  Number if_true;
  Number if_false;
};

std::optional<Choice> as_choice(const Simplifier& s, Value value) {
  const Node& node = s[value];
  if (node.op == Op::Constant) {
    return Choice{std::nullopt, node.get<Number>(), node.get<Number>()};
  }
  if (node.op == Op::Convert && s.type(node.operands[0]).dtype == DType::Bool) {
    return Choice{node.operands[0], ir::normalized(node.type.dtype, {1, 1}), {}};
  }
  if (node.op == Op::Select && s.number(node.operands[1]) && s.number(node.operands[2])) {
    return Choice{node.operands[0], *s.number(node.operands[1]), *s.number(node.operands[2])};
  }
  return std::nullopt;
}

/// An op on constants, and on choices by one condition, is a constant or such a choice.
Rewritten fold_pointwise(Simplifier& s, const Node& node) {
  std::optional<Value> condition;
  Numbers if_true;
  Numbers if_false;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const std::optional<Choice> choice = as_choice(s, node.operands[i]);
    if (!choice || (condition && choice->condition && condition != choice->condition)) {
      return std::nullopt;
    }
    condition = condition ? condition : choice->condition;
    if_true[i] = choice->if_true;
    if_false[i] = choice->if_false;
  }
  const DType from = s.type(node.operands[0]).dtype;
  const std::optional<Number> yes = folded(node.op, from, node.type.dtype, if_true);
  const std::optional<Number> no = folded(node.op, from, node.type.dtype, if_false);
  if (!yes || !no) {
    return std::nullopt;
  }
  const Value chosen = s.constant(node.type, *yes);
  return condition
             ? s.pointwise(Op::Select, node.type, {*condition, chosen, s.constant(node.type, *no)})
             : chosen;
}

/// This is what proves the bounds checks on indices that come from Iota.
Rewritten compare_ranges(Simplifier& s, const Node& node) {
  if (ir::is_float(s.type(node.operands[0]).dtype)) {
    return std::nullopt;
  }
  const Facts a = s.facts(node.operands[0]);
  const Facts b = s.facts(node.operands[1]);
  const bool orders = node.op == Op::Lt || node.op == Op::Le;
  const Number verdict = compared(node.op, a.high, b.low);
  const bool settled =
      orders ? verdict == compared(node.op, a.low, b.high) : a.high < b.low || b.high < a.low;
  return settled ? Rewritten(s.constant(node.type, verdict)) : std::nullopt;
}

/// The same for positions along an axis whose size is symbolic.
Rewritten is_below_extent(Simplifier& s, const Node& node) {
  const Node& limit = s[node.operands[1]];
  const Node& owner = limit.op == Op::View ? s[limit.operands[0]] : limit;
  if (owner.op != Op::Extent || limit.type.dtype != DType::I64) {
    return std::nullopt;
  }
  const std::optional<Size> last = s.facts(node.operands[0]).symbolic_high;
  return last && ir::always_at_most(*last + 1, owner.get<Size>())
             ? Rewritten(s.constant(node.type, {.integer = 1}))
             : std::nullopt;
}

Rewritten fold_reduction(Simplifier& s, const Node& node) {
  const Combine combine = node.get<ir::Reduction>().combine;
  const DType dtype = node.type.dtype;
  const Value x = node.operands[0];
  Size count = 1;
  for (const int64_t axis : node.get<ir::Reduction>().axes) {
    count *= s.type(x).sizes[axis];
  }
  if (count == 0) {
    return s.constant(node.type, ir::identity(combine, dtype));
  }
  if (count == 1) {
    // A sum starts from +0, which turns -0 into +0.
    return combine == Combine::Add ? s.pointwise(Op::Add, node.type, {x, s.constant(node.type, {})})
                                   : x;
  }
  const std::optional<Number> number = s.number(x);
  if (!number || combine == Combine::Mul) {
    return std::nullopt;
  }
  if (combine != Combine::Add) {
    return s.constant(node.type, *number);
  }
  if (!count.is_constant()) {
    return std::nullopt;
  }
  // Whole numbers that stay below 2^24 add up exactly, in any order.
  const double total = number->real * static_cast<double>(count) + 0.0;
  if (number->real != std::trunc(number->real) || std::abs(total) > 0x1p24) {
    return std::nullopt;
  }
  return s.constant(node.type, {total, static_cast<int64_t>(number->integer * count)});
}

Rewritten fold_uniform_data(Simplifier& s, const Node& node) {
  const std::vector<std::byte>& bytes = *node.get<ir::Bytes>().data;
  const int64_t width = ir::byte_size(node.type.dtype);
  if (ir::is_opaque(node.type.dtype) ||
      !std::equal(bytes.begin() + width, bytes.end(), bytes.begin())) {
    return std::nullopt;
  }
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data(), width);
  const std::optional<Number> number = ir::from_bits(node.type.dtype, bits);
  return number ? Rewritten(s.constant(node.type, *number)) : std::nullopt;
}

Rewritten fold_gather(Simplifier& s, const Node& node) {
  const std::optional<Number> number = s.number(node.operands[0]);
  return number ? Rewritten(s.constant(node.type, *number)) : std::nullopt;
}

Rewritten fold_transfer(Simplifier& s, const Node& node) {
  const Node& source = s[node.operands[0]];
  if (source.op == Op::Transfer && s.type(source.operands[0]) == node.type) {
    return source.operands[0];
  }
  if (!source.operands.empty() || source.op == Op::Input) {
    return std::nullopt;
  }
  return s.add({.op = source.op, .type = node.type, .attribute = source.attribute});
}

/// Constants that differ only in strides become one node.
Rewritten forget_strides(Simplifier& s, const Node& node) {
  return s.constant(node.type, node.get<Number>());
}

}  // namespace

bool always_holds(const Simplifier& s, const Node& check) {
  const Value condition = check.operands[0];
  return s.type(condition).numel() == 0 || s.number(condition) == Number{.integer = 1};
}

void add_folding_rules(Rules& rules) {
  rules.add_for_pointwise(fold_pointwise);
  rules.add({
      {Op::Constant, forget_strides},
      {Op::Data, fold_uniform_data},
      {Op::Eq, compare_ranges},
      {Op::Ne, compare_ranges},
      {Op::Lt, compare_ranges},
      {Op::Lt, is_below_extent},
      {Op::Le, compare_ranges},
      {Op::Reduce, fold_reduction},
      {Op::Gather, fold_gather},
      {Op::Transfer, fold_transfer},
  });
}

}  // namespace stoker::passes::simplification
