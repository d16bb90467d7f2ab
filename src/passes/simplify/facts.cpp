#include "passes/simplify/facts.h"

#include <algorithm>
#include <cmath>

#include "ir/number.h"
#include "ir/polynomial.h"

namespace stoker::passes::simplification {
namespace {

using ir::DType;
using ir::Node;
using ir::Op;

/// Holds any sum or product of two bounds.
__extension__ using Wide = __int128;

Facts anything(DType dtype) {
  if (ir::is_float(dtype) || ir::is_opaque(dtype)) {
    return {.may_be_negative_zero = true};
  }
  return {.low = ir::identity(ir::Combine::Max, dtype).integer,
          .high = ir::identity(ir::Combine::Min, dtype).integer};
}

/// The range of the candidates, unless one of them would wrap.
Facts spanning(DType dtype, std::initializer_list<Wide> candidates) {
  const auto [low, high] = std::minmax(candidates);
  const Facts all = anything(dtype);
  if (low < all.low || high > all.high) {
    return all;
  }
  return {.low = static_cast<int64_t>(low), .high = static_cast<int64_t>(high)};
}

/// Of the elements of an Iota from `first` to `last`.
Facts positions(ir::Size first, ir::Size last) {
  // No type has more elements.
  constexpr int64_t kLastPosition = int64_t{1} << 56;
  const int64_t low = std::max<int64_t>(ir::lower_bound(first).value_or(0), 0);
  return last.is_constant() ? Facts{low, last}
                            : Facts{.low = low, .high = kLastPosition, .symbolic_high = last};
}

Facts either(const Facts& a, const Facts& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high),
          a.may_be_negative_zero || b.may_be_negative_zero};
}

Facts of_integer_op(Op op, DType dtype, const Facts& a, const Facts& b) {
  const Wide low = a.low;
  const Wide high = a.high;
  switch (op) {
    case Op::Neg:
      return spanning(dtype, {-low, -high});
    case Op::Abs:
      return spanning(dtype, {0, std::max(-low, high)});
    case Op::Add:
      return spanning(dtype, {low + b.low, high + b.high});
    case Op::Sub:
      return spanning(dtype, {low - b.high, high - b.low});
    case Op::Mul:
      return spanning(dtype, {low * b.low, low * b.high, high * b.low, high * b.high});
    case Op::Div:
      return b.low > 0 ? spanning(dtype, {low / b.low, low / b.high, high / b.low, high / b.high})
                       : anything(dtype);
    case Op::Rem:
      return low >= 0 && b.low > 0 ? spanning(dtype, {0, std::min(a.high, b.high - 1)})
                                   : anything(dtype);
    case Op::Min:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    default:
      return anything(dtype);
  }
}

}  // namespace

Facts facts_of(const Node& node, std::span<const Node> earlier, std::span<const Facts> known) {
  const DType dtype = node.type.dtype;
  if (node.op == Op::Constant) {
    const auto [real, integer] = node.get<ir::Number>();
    return {integer, integer, real == 0 && std::signbit(real)};
  }
  if (node.op == Op::Iota) {
    return positions(0, node.type.numel() - 1);
  }
  if (node.operands.empty()) {
    return anything(dtype);
  }
  const auto same_dtype = [&](size_t i) {
    return earlier[node.operands[i]].type.dtype == dtype ? known[node.operands[i]]
                                                         : anything(dtype);
  };
  const Node& source = earlier[node.operands.front()];
  const Facts& first = known[node.operands.front()];
  const Facts& last = known[node.operands.back()];
  switch (node.op) {
    case Op::View:
      if (source.op == Op::Iota && dtype == DType::I64) {
        const ir::Size start = node.get<ir::Window>().offset;
        return positions(start, start + node.type.span() - 1);
      }
      return same_dtype(0);
    case Op::Gather:
      return first;
    case Op::Update:
      return either(first, same_dtype(1));
    case Op::Select:
      return either(known[node.operands[1]], last);
    case Op::Convert:
      if (ir::is_float(source.type.dtype) || ir::is_float(dtype)) {
        return same_dtype(0);
      }
      return spanning(dtype, {first.low, first.high});
    default:
      break;
  }
  if (ir::is_integer(dtype) && source.type.dtype == dtype) {
    return of_integer_op(node.op, dtype, first, last);
  }
  // A sum is -0 only if both terms are.
  if (node.op == Op::Add) {
    return {.may_be_negative_zero = first.may_be_negative_zero && last.may_be_negative_zero};
  }
  return anything(dtype);
}

}  // namespace stoker::passes::simplification
