#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace stoker::ir {

/// The primitives. `graph.h` says what values, layouts and arithmetic mean; the name in braces is
/// the attribute that a node of the op carries.
// clang-format off
enum class Op : uint8_t {
  // Sources.
  Input,     ///< {Position} Memory that the caller owns.
  Constant,  ///< {Number} Every element equal. Occupies no memory, so it may have any strides.
  Empty,     ///< Unspecified elements, to be filled by updates. Any strides, as a constant.
  Data,      ///< {Bytes} A tensor literal, in the layout of its type.
  Iota,      ///< i64[n]: 0, 1, ..., n - 1.
  Extent,    ///< {Size} i64[]: the value of a symbolic size. A constant one is a Constant.

  // Memory.
  Unpack,  ///< (bits: u8[(n + 7) / 8 + 7]) -> bool[n], where element i is bit i % 8 of byte i / 8.
  View,    ///< (base) {Window} Reads the memory of `base` through this node's type.
  Update,  ///< (base, value) {Window} `base`, with `value` stored in a window that has no overlap.
  Transfer,  ///< (x) The memory of a dense value, copied to another device.

  // Pointwise. Operands have the result's sizes, and, unless noted, its dtype.
  Convert,  ///< Any dtype to any dtype, as ATen casts. Between equal dtypes it is a plain copy.
  Bitcast,  ///< Between an integer and a float of one width, or two integers of one width.
  Neg, Abs,
  Not,  ///< Logical on bool, bitwise on integers.
  Floor, Ceil, Trunc,
  Round,  ///< Halves go to the even neighbour.
  Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf, Sigmoid,
  Add, Sub, Mul,
  Div,  ///< Truncates on integers, where x / 0 is 0 and MIN / -1 is MIN.
  Rem,  ///< Takes the sign of the dividend. On integers x % 0 and MIN % -1 are 0.
  Pow,  ///< Floats only, with C's special cases.
  Atan2,
  Min, Max,  ///< NaN if either operand is.
  And, Or, Xor,
  Shl, Shr,  ///< As ATen's: a count outside the width shifts everything out. Signed is arithmetic.
  Eq, Ne, Lt, Le,  ///< Operands of one dtype; the result is bool.
  Fma,             ///< a * b + c, rounded once. Floats only.
  Select,          ///< (condition: bool, if_true, if_false)

  // Across elements.
  Reduce,   ///< (x) {Reduction} Reduced axes keep size 1. An empty axis gives the identity.
  Scan,     ///< (x) {Along} The inclusive running combination along an axis.
  Gather,   ///< (source, index: i64) {Along} See Note [Indexing].
  Scatter,  ///< (base, index: i64, value) {Along} See Note [Indexing].
  MatMul,   ///< [batch..., m, k] x [batch..., k, n], floats of one dtype. Halves give f32.

  // Everything else.
  Check,   ///< (condition: bool) {Message} The run fails unless every element is true. No value.
  Call,    ///< (operands...) {CallSpec} A dispatcher op. Its values are read through `Result`.
  Group,   ///< (operands...) {Subgraph} A nested graph without writes, read through `Result`.
  Result,  ///< (call or group) {Position}
};
// clang-format on

// Note [Indexing]
// Gather and Scatter follow `torch.gather` and `torch.scatter`: `index` has the sizes of the
// gathered result or of the scattered value, which equal those of the indexed operand on every axis
// but the indexed one. Rows are selected by broadcasting `index` with a view. An index outside the
// axis is clamped into it, so both are total and may run ahead of the Check that rejects it; the
// indexed axis is therefore never empty. On the CPU, Scatter applies its elements in order along
// the axis. On another device the order is unspecified, as it is in ATen.

/// The dtypes that a pointwise op accepts. Half floats are storage types: only ops of the `Any`
/// domain take them, so every rounding to half precision is an explicit Convert.
enum class Domain : uint8_t {
  Any,      ///< Every dtype that is not opaque.
  Ordered,  ///< bool, integers, f32, f64.
  Number,   ///< Integers, f32, f64.
  Real,     ///< f32, f64.
  Bits,     ///< bool and integers.
  Integer,
};

struct OpInfo {
  std::string_view name;
  /// The number of operands, or -1 if it varies.
  int arity;
  /// Set for pointwise ops alone.
  std::optional<Domain> domain;
  bool commutative;
};

const OpInfo& info(Op op);
std::optional<Op> op_named(std::string_view name);

constexpr bool is_pointwise(Op op) { return op >= Op::Convert && op <= Op::Select; }
constexpr bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }

}  // namespace stoker::ir
