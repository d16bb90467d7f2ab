#pragma once

// Arithmetic on single numbers as Python does it, in primitives. A number is a 0-dim value: f64 for
// a float, i64 for an int, or bool.

#include <stoker/ir/builder.h>

#include <cstdint>
#include <span>
#include <string_view>

namespace stoker::ir {

/// The `Origin::op` of arithmetic that the user's code does on numbers.
inline constexpr std::string_view kHostArithmetic = "arithmetic";

// clang-format off
enum class ScalarOp : uint8_t {
  // Of two numbers. `Min` and `Max` give the first unless the second beats it.
  Add, Sub, Mul, Div, FloorDiv, Mod, Pow, Min, Max,
  Lt, Le, Gt, Ge, Eq, Ne,
  // Of one.
  Neg, Abs, Truth, Not, IsNan, IsInf, IsFinite,
  Float, Int, Floor, Ceil, Round,
  Sqrt, Exp, Log, Log2, Log10, Log1p, Sin, Cos, Tanh,
};
// clang-format on

constexpr size_t arity(ScalarOp op) { return op <= ScalarOp::Ne ? 2 : 1; }
/// Whether Python raises an error for some numbers.
bool may_raise(ScalarOp op);
/// Whether the result may differ from Python's in its last bits.
constexpr bool is_inexact(ScalarOp op) { return op == ScalarOp::Pow || op >= ScalarOp::Exp; }

/// Adds a check that fails where Python would raise an error, or give a number of another type. An
/// int must be below 2^53 in magnitude, so that a float holds it too.
Value apply(Builder& builder, ScalarOp op, std::span<const Value> operands);

}  // namespace stoker::ir
