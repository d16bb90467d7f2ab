#pragma once

// Tensor expressions that append primitives to a graph, so that a rule reads as its formula.
//
// Operands broadcast and take the wider of their dtypes. Arithmetic widens half floats to f32 and
// leaves them so: a rule's results are rounded once, when they are delivered. A plain number takes
// the dtype that the operation is computed in, and so does a size.
//
// Sizes may be symbolic (Note [Sizes]). A rule that converts one to an integer declines the call.

#include <c10/util/FunctionRef.h>
#include <stoker/ir/builder.h>

#include <concepts>
#include <cstdint>
#include <exception>
#include <limits>
#include <optional>
#include <string>
#include <utility>

namespace stoker::passes::lowering {

using ir::Combine;
using ir::Dims;
using ir::DType;
using ir::Size;
using ir::Sizes;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Thrown by a rule that does not cover a call, which is then left to ATen.
class Declined : public std::exception {};

inline void decline_unless(bool covered) {
  if (!covered) {
    throw Declined();
  }
}

/// As `torch.promote_types`.
DType promote(DType a, DType b);
/// The dtype that arithmetic on `dtype` is done in.
constexpr DType widen(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

/// The axes from `first` up to, but without, `end`.
Dims axis_range(int64_t first, int64_t end);
Sizes broadcast_sizes(const Sizes& a, const Sizes& b);
Sizes with_size(Sizes sizes, int64_t axis, Size size);

/// A host number that keeps all 64 bits of an integer.
class Scalar {
 public:
  Scalar() = default;
  template <std::integral T>
  Scalar(T number) : real_(static_cast<double>(number)), integer_(static_cast<int64_t>(number)) {}
  Scalar(double number);

  double real() const { return real_; }
  int64_t integer() const { return integer_; }

 private:
  double real_ = 0;
  int64_t integer_ = 0;
};

class Number;

class Expr {
 public:
  /// Undefined: stands for a result that nobody asked for, or that is left to ATen. The op is then
  /// called after all, if something reads that result.
  Expr() = default;
  Expr(ir::Builder& builder, ir::Value value) : builder_(&builder), value_(value) {}

  bool defined() const { return builder_ != nullptr; }
  ir::Builder& builder() const { return *builder_; }
  ir::Value value() const { return value_; }
  /// Another value of the same graph.
  Expr sibling(ir::Value value) const { return {*builder_, value}; }

  ir::Type type() const { return builder_->type(value_); }
  DType dtype() const { return builder_->type(value_).dtype; }
  Sizes sizes() const { return builder_->type(value_).sizes; }
  Size size(int64_t axis) const { return builder_->type(value_).sizes[axis]; }
  int64_t rank() const { return builder_->type(value_).rank(); }
  Size numel() const { return builder_->type(value_).numel(); }
  /// The product of the sizes of `axes`.
  Size count(const Dims& axes) const;
  /// The axis that ATen means by `dim`, which may count from the end.
  int64_t axis(int64_t dim) const;
  Dims axes() const { return axis_range(0, rank()); }
  Dims axes_but(int64_t kept) const;

  Expr to(DType dtype) const { return sibling(builder_->convert(value_, dtype)); }
  Expr widened() const { return to(widen(dtype())); }
  Expr bitcast(DType dtype) const { return sibling(builder_->bitcast(value_, dtype)); }
  Expr with_type(const ir::Type& type) const { return sibling(builder_->with_type(value_, type)); }
  /// The same elements with no gaps or repeats in memory.
  Expr dense() const { return with_type(ir::Type::dense_like(dtype(), type())); }

  /// A constant of this dtype.
  Expr full(const Sizes& sizes, Scalar number) const;
  Expr scalar(Scalar number) const { return full({}, number); }
  /// A run-time scalar of this graph, unless the size is a constant.
  Number number(Size size) const;
  /// i64: 0, 1, ..., count - 1.
  Expr iota(Size count) const { return sibling(builder_->iota(count)); }
  /// Each element's position along `axis`, with size 1 on the other axes.
  Expr positions(int64_t axis) const { return iota(size(axis)).along(axis, rank()); }

  Expr reshape(const Sizes& sizes) const { return sibling(builder_->reshape(value_, sizes)); }
  Expr expand(const Sizes& sizes) const { return sibling(builder_->expand(value_, sizes)); }
  Expr permute(const Dims& order) const { return sibling(builder_->permute(value_, order)); }
  Expr slice(int64_t axis, Size start, Size count, int64_t step = 1) const;
  /// Inserts `count` axes of size 1, the first of them at `axis`.
  Expr unsqueeze(int64_t axis, int64_t count = 1) const;
  /// Replaces the axes from `first` up to `end` with axes of the given sizes.
  Expr regroup(int64_t first, int64_t end, const Sizes& sizes) const;
  /// This vector, placed on one of `rank` axes so that it broadcasts along the others.
  Expr along(int64_t axis, int64_t rank) const;
  /// Broadcasts `axis` alone.
  Expr stretch(int64_t axis, Size size) const;
  /// ATen lets a 0-dim tensor stand for a vector of one element.
  Expr at_least_1d() const { return rank() == 0 ? reshape({1}) : *this; }

 private:
  ir::Builder* builder_ = nullptr;
  ir::Value value_ = 0;
};

Expr constant(ir::Builder& builder, ir::Type type, Scalar number);

/// A plain number: a constant, or a run-time scalar. Arithmetic between two is done in f64.
class Number {
 public:
  Number() = default;
  template <std::convertible_to<Scalar> T>
  Number(T constant) : constant_(constant) {}
  /// From an f64[] or an i64[].
  explicit Number(Expr scalar) : scalar_(scalar) {}

  bool is_constant() const { return !scalar_.defined(); }
  /// Whether it is a constant, and this one.
  bool is(double value) const { return is_constant() && constant_.real() == value; }
  /// Declines a run-time scalar.
  Scalar constant() const;
  /// Undefined for a constant.
  Expr scalar() const { return scalar_; }
  /// As a 0-dim tensor.
  Expr to(DType dtype, ir::Builder& builder) const;

 private:
  Scalar constant_;
  Expr scalar_;
};

/// A tensor of this dtype and these sizes, with every element equal.
Expr filled(ir::Builder& builder, ir::Type type, Number number);

Number operator-(Number a, Number b);
Number operator*(Number a, Number b);
Number operator/(Number a, Number b);
inline Number operator-(Number x) { return -1 * x; }

/// An operand of a pointwise op: an expression, a plain number or a size.
struct Term {
  Term(Expr tensor) : expr(tensor) {}
  Term(Number plain) : number(plain) {}
  template <std::convertible_to<Scalar> T>
  Term(T plain) : number(plain) {}
  Term(Size count) : size(count) {}

  Expr expr;
  Number number;
  std::optional<Size> size;
};

/// A pointwise primitive. At least one operand is an expression.
Expr pointwise(ir::Op op, std::initializer_list<Term> operands);

/// On bool, as in ATen, `+` is "or" and `*` is "and".
Expr operator+(Term a, Term b);
Expr operator*(Term a, Term b);
/// a * b + c, for integers too.
Expr fma(Term a, Term b, Term c);
Expr where(Expr condition, Term if_true, Term if_false);

inline Expr operator-(Expr x) { return pointwise(ir::Op::Neg, {x}); }
inline Expr operator~(Expr x) { return pointwise(ir::Op::Not, {x}); }
inline Expr operator-(Term a, Term b) { return pointwise(ir::Op::Sub, {a, b}); }
inline Expr operator/(Term a, Term b) { return pointwise(ir::Op::Div, {a, b}); }
inline Expr operator%(Term a, Term b) { return pointwise(ir::Op::Rem, {a, b}); }
inline Expr operator&(Term a, Term b) { return pointwise(ir::Op::And, {a, b}); }
inline Expr operator|(Term a, Term b) { return pointwise(ir::Op::Or, {a, b}); }
inline Expr operator^(Term a, Term b) { return pointwise(ir::Op::Xor, {a, b}); }
inline Expr operator<<(Term a, Term b) { return pointwise(ir::Op::Shl, {a, b}); }
inline Expr operator>>(Term a, Term b) { return pointwise(ir::Op::Shr, {a, b}); }
inline Expr operator<(Term a, Term b) { return pointwise(ir::Op::Lt, {a, b}); }
inline Expr operator<=(Term a, Term b) { return pointwise(ir::Op::Le, {a, b}); }
inline Expr operator>(Term a, Term b) { return b < a; }
inline Expr operator>=(Term a, Term b) { return b <= a; }
inline Expr eq(Term a, Term b) { return pointwise(ir::Op::Eq, {a, b}); }
inline Expr ne(Term a, Term b) { return pointwise(ir::Op::Ne, {a, b}); }
inline Expr minimum(Term a, Term b) { return pointwise(ir::Op::Min, {a, b}); }
inline Expr maximum(Term a, Term b) { return pointwise(ir::Op::Max, {a, b}); }
inline Expr clamp(Expr x, Term low, Term high) { return minimum(maximum(x, low), high); }
inline Expr pow(Term a, Term b) { return pointwise(ir::Op::Pow, {a, b}); }
inline Expr atan2(Term y, Term x) { return pointwise(ir::Op::Atan2, {y, x}); }
inline Expr abs(Expr x) { return pointwise(ir::Op::Abs, {x}); }
inline Expr sqrt(Expr x) { return pointwise(ir::Op::Sqrt, {x}); }
inline Expr rsqrt(Expr x) { return 1 / sqrt(x); }
inline Expr exp(Expr x) { return pointwise(ir::Op::Exp, {x}); }
inline Expr expm1(Expr x) { return pointwise(ir::Op::Expm1, {x}); }
inline Expr log(Expr x) { return pointwise(ir::Op::Log, {x}); }
inline Expr log1p(Expr x) { return pointwise(ir::Op::Log1p, {x}); }
inline Expr sin(Expr x) { return pointwise(ir::Op::Sin, {x}); }
inline Expr cos(Expr x) { return pointwise(ir::Op::Cos, {x}); }
inline Expr tanh(Expr x) { return pointwise(ir::Op::Tanh, {x}); }
inline Expr erf(Expr x) { return pointwise(ir::Op::Erf, {x}); }
inline Expr sigmoid(Expr x) { return pointwise(ir::Op::Sigmoid, {x}); }
inline Expr square(Expr x) { return x * x; }
inline Expr is_nan(Expr x) { return ne(x, x); }
inline Expr log_sigmoid(Expr x) { return minimum(x, 0) - log1p(exp(-abs(x))); }

/// `value` as `dtype`, for the ops that throw if it overflows. Declines one that might.
Expr fill_value(Expr value, DType dtype);
/// Floor, Ceil, Trunc or Round. Integers stay as they are.
Expr rounded(ir::Op op, Expr x);
inline Expr floor(Expr x) { return rounded(ir::Op::Floor, x); }
/// The bits of a float, as a signed integer.
Expr bits_of(Expr x);
Expr copysign(Expr magnitude, Expr sign);
/// `x` to the power of a number, with ATen's shortcuts for squares, roots and their like.
Expr power(Expr x, Number exponent);

/// Reduced axes keep size 1. `axes` ascend, and may be none.
Expr reduce(Expr x, Combine combine, const Dims& axes);
inline Expr sum(Expr x, const Dims& axes) { return reduce(x, Combine::Add, axes); }
inline Expr mean(Expr x, const Dims& axes) { return sum(x, axes) / x.count(axes); }
/// In f64, and exact for equal elements. A norm would scale their error of one ulp up to 1.
Expr precise_mean(Expr x, const Dims& axes);
Expr scan(Expr x, Combine combine, int64_t axis);
/// Of two floats of one dtype, over a depth that is not zero.
inline Expr matmul(Expr a, Expr b) { return a.sibling(a.builder().matmul(a.value(), b.value())); }

/// `index` is broadcast against the other axes of `source`. Bounds are the caller's to check.
Expr gather(Expr source, int64_t axis, Expr index);
/// `index` and `value` are broadcast against the other axes of `base`.
Expr scatter(Expr base, int64_t axis, Expr index, Expr value, Combine combine);
/// Replaces `axis` with the axes of `index`, as `source[:, index]` does.
Expr take(Expr source, int64_t axis, Expr index);

/// Fails the run unless `condition` holds everywhere.
void check(Expr condition, std::string message);

/// Fails the run unless `holds` for a run-time scalar, which it is given as an f64[]. That is
/// tested where the scalar came from, so that the CPU need not wait for a device to hear of it.
void check_scalar(Expr scalar, c10::function_ref<Expr(Expr)> holds, std::string message);

/// Limits a rule to the numbers for which `holds`, a generic lambda, is true. It declines any other
/// constant, and any other value of a run-time scalar fails the run.
template <class Predicate>
void require(Number number, Predicate holds, std::string message) {
  if (number.is_constant()) {
    decline_unless(holds(number.constant().real()));
  } else {
    check_scalar(number.scalar(), holds, std::move(message));
  }
}

double largest_finite(DType dtype);
/// Fails the run if a run-time scalar is beyond the range of `dtype`.
void check_range(Expr scalar, DType dtype);

/// Some of a tensor's elements, chosen by position, to be read or replaced.
class Part {
 public:
  /// All of `whole`.
  explicit Part(Expr whole);

  Part& slice(int64_t axis, Size start, Size count, int64_t step = 1);
  /// As `torch.diagonal`.
  Part& diagonal(int64_t offset, int64_t row_axis, int64_t column_axis);

  Expr read() const;
  /// The whole tensor, with `value` broadcast into this part.
  Expr replaced_with(Expr value) const;

 private:
  Expr whole_;
  ir::Type type_;
  Size offset_ = 0;
};

/// Adds `before[i]` and `after[i]` elements of `fill` to each axis i. Negative counts cut instead.
Expr pad(Expr x, const Sizes& before, const Sizes& after, Number fill);

}  // namespace stoker::passes::lowering
