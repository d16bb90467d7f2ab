#include <stoker/ir/op.h>

#include <algorithm>
#include <array>

namespace stoker::ir {
namespace {

struct Row {
  Op op;
  OpInfo info;
};

constexpr int kVaries = -1;

constexpr Row structural(Op op, std::string_view name, int arity) {
  return {op, {name, arity, std::nullopt, false}};
}
constexpr Row pointwise(Op op, std::string_view name, int arity, Domain domain) {
  return {op, {name, arity, domain, false}};
}
constexpr Row commutative(Op op, std::string_view name, Domain domain) {
  return {op, {name, 2, domain, true}};
}

constexpr std::array kOps{
    structural(Op::Input, "input", 0),
    structural(Op::Constant, "constant", 0),
    structural(Op::Empty, "empty", 0),
    structural(Op::Data, "data", 0),
    structural(Op::Iota, "iota", 0),
    structural(Op::Extent, "extent", 0),
    structural(Op::Unpack, "unpack", 1),
    structural(Op::View, "view", 1),
    structural(Op::Update, "update", 2),
    structural(Op::Transfer, "transfer", 1),
    pointwise(Op::Convert, "convert", 1, Domain::Any),
    pointwise(Op::Bitcast, "bitcast", 1, Domain::Any),
    pointwise(Op::Neg, "neg", 1, Domain::Number),
    pointwise(Op::Abs, "abs", 1, Domain::Number),
    pointwise(Op::Not, "not", 1, Domain::Bits),
    pointwise(Op::Floor, "floor", 1, Domain::Real),
    pointwise(Op::Ceil, "ceil", 1, Domain::Real),
    pointwise(Op::Trunc, "trunc", 1, Domain::Real),
    pointwise(Op::Round, "round", 1, Domain::Real),
    pointwise(Op::Sqrt, "sqrt", 1, Domain::Real),
    pointwise(Op::Exp, "exp", 1, Domain::Real),
    pointwise(Op::Expm1, "expm1", 1, Domain::Real),
    pointwise(Op::Log, "log", 1, Domain::Real),
    pointwise(Op::Log1p, "log1p", 1, Domain::Real),
    pointwise(Op::Sin, "sin", 1, Domain::Real),
    pointwise(Op::Cos, "cos", 1, Domain::Real),
    pointwise(Op::Tanh, "tanh", 1, Domain::Real),
    pointwise(Op::Erf, "erf", 1, Domain::Real),
    pointwise(Op::Sigmoid, "sigmoid", 1, Domain::Real),
    commutative(Op::Add, "add", Domain::Number),
    pointwise(Op::Sub, "sub", 2, Domain::Number),
    commutative(Op::Mul, "mul", Domain::Number),
    pointwise(Op::Div, "div", 2, Domain::Number),
    pointwise(Op::Rem, "rem", 2, Domain::Number),
    pointwise(Op::Pow, "pow", 2, Domain::Real),
    pointwise(Op::Atan2, "atan2", 2, Domain::Real),
    commutative(Op::Min, "min", Domain::Ordered),
    commutative(Op::Max, "max", Domain::Ordered),
    commutative(Op::And, "and", Domain::Bits),
    commutative(Op::Or, "or", Domain::Bits),
    commutative(Op::Xor, "xor", Domain::Bits),
    pointwise(Op::Shl, "shl", 2, Domain::Integer),
    pointwise(Op::Shr, "shr", 2, Domain::Integer),
    commutative(Op::Eq, "eq", Domain::Ordered),
    commutative(Op::Ne, "ne", Domain::Ordered),
    pointwise(Op::Lt, "lt", 2, Domain::Ordered),
    pointwise(Op::Le, "le", 2, Domain::Ordered),
    pointwise(Op::Fma, "fma", 3, Domain::Real),
    pointwise(Op::Select, "select", 3, Domain::Any),
    structural(Op::Reduce, "reduce", 1),
    structural(Op::Scan, "scan", 1),
    structural(Op::Gather, "gather", 2),
    structural(Op::Scatter, "scatter", 3),
    structural(Op::MatMul, "matmul", 2),
    structural(Op::Check, "check", 1),
    structural(Op::Call, "call", kVaries),
    structural(Op::Group, "group", kVaries),
    structural(Op::Result, "result", 1),
};

constexpr bool rows_follow_the_enum() {
  for (size_t i = 0; i < kOps.size(); ++i) {
    if (static_cast<size_t>(kOps[i].op) != i) {
      return false;
    }
  }
  return kOps.back().op == Op::Result;
}
static_assert(rows_follow_the_enum());

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)].info; }

std::optional<Op> op_named(std::string_view name) {
  const auto* found =
      std::ranges::find_if(kOps, [&](const Row& row) { return row.info.name == name; });
  if (found == kOps.end()) {
    return std::nullopt;
  }
  return found->op;
}

}  // namespace stoker::ir
