#include "passes/lowering/expr.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "ir/layout.h"
#include "support/check.h"

namespace stoker::passes::lowering {
namespace {

using ir::Op;

/// A term that is an expression, to say which graph the others belong in.
Expr anchor_of(std::initializer_list<Term> terms) {
  const auto* anchor = std::ranges::find_if(terms, [](const Term& t) { return t.expr.defined(); });
  STOKER_ASSERT(anchor != terms.end(), "plain numbers have no dtype");
  return anchor->expr;
}

DType common_dtype(std::initializer_list<Term> terms) {
  DType common = anchor_of(terms).dtype();
  for (const Term& term : terms) {
    common = term.expr.defined() ? promote(common, term.expr.dtype()) : common;
  }
  return common;
}

Number number_of(ir::Builder& builder, Size size) {
  return size.is_constant() ? Number(int64_t{size}) : Number(Expr(builder, builder.extent(size)));
}

ir::Value value_of(const Term& term, DType dtype, ir::Builder& builder) {
  if (term.expr.defined()) {
    return term.expr.to(dtype).value();
  }
  return (term.size ? number_of(builder, *term.size) : term.number).to(dtype, builder).value();
}

template <class Operation>
Number combine_numbers(Number a, Number b, Operation operation) {
  if (a.is_constant() && b.is_constant()) {
    return operation(a.constant().real(), b.constant().real());
  }
  ir::Builder& builder = (a.is_constant() ? b : a).scalar().builder();
  return Number(operation(a.to(DType::F64, builder), b.to(DType::F64, builder)));
}

/// Arithmetic on bool is logic.
Combine for_dtype(Combine combine, DType dtype) {
  if (dtype == DType::Bool && combine == Combine::Add) {
    return Combine::Max;
  }
  return dtype == DType::Bool && combine == Combine::Mul ? Combine::Min : combine;
}

Expr integer_power(Expr x, int64_t exponent) {
  if (exponent <= 1) {
    return exponent == 1 ? x : x.scalar(1);
  }
  const Expr even = square(integer_power(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

}  // namespace

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::U8 && high == DType::I8) {
    return DType::I16;
  }
  return low == DType::F16 && high == DType::BF16 ? DType::F32 : high;
}

Dims axis_range(int64_t first, int64_t end) {
  Dims axes(std::max<int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Sizes broadcast_sizes(const Sizes& a, const Sizes& b) {
  Sizes sizes = a.size() < b.size() ? b : a;
  const Sizes& shorter = a.size() < b.size() ? a : b;
  std::transform(shorter.rbegin(), shorter.rend(), sizes.rbegin(), sizes.rbegin(),
                 [](Size one, Size other) { return one == 1 ? other : one; });
  return sizes;
}

Sizes with_size(Sizes sizes, int64_t axis, Size size) {
  sizes[axis] = size;
  return sizes;
}

Scalar::Scalar(double number)
    : real_(number),
      integer_(std::abs(number) < 0x1p63 ? static_cast<int64_t>(number)
                                         : std::numeric_limits<int64_t>::min()) {}

Expr constant(ir::Builder& builder, ir::Type type, Scalar number) {
  ir::Number bits;
  if (is_float(type.dtype)) {
    bits.real = number.real();
  } else {
    bits.integer = type.dtype == DType::Bool ? int64_t{number.real() != 0} : number.integer();
  }
  return {builder, builder.constant(std::move(type), bits)};
}

Scalar Number::constant() const {
  decline_unless(is_constant());
  return constant_;
}

Expr Number::to(DType dtype, ir::Builder& builder) const {
  return is_constant() ? lowering::constant(builder, ir::Type::contiguous(dtype, {}), constant_)
                       : scalar_.to(dtype);
}

Expr filled(ir::Builder& builder, ir::Type type, Number number) {
  return number.is_constant() ? constant(builder, std::move(type), number.constant())
                              : number.to(type.dtype, builder).expand(type.sizes);
}

Number operator-(Number a, Number b) { return combine_numbers(a, b, std::minus()); }
Number operator*(Number a, Number b) { return combine_numbers(a, b, std::multiplies()); }
Number operator/(Number a, Number b) { return combine_numbers(a, b, std::divides()); }

Size Expr::count(const Dims& axes) const {
  return std::transform_reduce(axes.begin(), axes.end(), Size(1), std::multiplies(),
                               [this](int64_t axis) { return size(axis); });
}

int64_t Expr::axis(int64_t dim) const { return dim < 0 ? dim + std::max<int64_t>(rank(), 1) : dim; }

Dims Expr::axes_but(int64_t kept) const {
  Dims others = axes();
  others.erase(others.begin() + kept);
  return others;
}

Expr Expr::full(const Sizes& sizes, Scalar number) const {
  return constant(*builder_, ir::Type::contiguous(dtype(), sizes), number);
}

Number Expr::number(Size size) const { return number_of(*builder_, size); }

Expr Expr::slice(int64_t axis, Size start, Size count, int64_t step) const {
  return sibling(builder_->slice(value_, axis, start, count, step));
}

Expr Expr::unsqueeze(int64_t axis, int64_t count) const {
  return regroup(axis, axis, Sizes(count, 1));
}

Expr Expr::regroup(int64_t first, int64_t end, const Sizes& sizes) const {
  Sizes all = this->sizes();
  all.insert(all.erase(all.begin() + first, all.begin() + end), sizes.begin(), sizes.end());
  return reshape(all);
}

Expr Expr::along(int64_t axis, int64_t rank) const {
  return reshape(with_size(Sizes(rank, 1), axis, numel()));
}

Expr Expr::stretch(int64_t axis, Size size) const { return expand(with_size(sizes(), axis, size)); }

Expr pointwise(Op op, std::initializer_list<Term> operands) {
  ir::Builder& builder = anchor_of(operands).builder();
  const DType dtype = widen(common_dtype(operands));
  const auto operand = [&](size_t i) { return value_of(std::data(operands)[i], dtype, builder); };
  if (operands.size() == 1) {
    return {builder, builder.pointwise(op, {operand(0)})};
  }
  if (operands.size() == 2) {
    return {builder, builder.pointwise(op, {operand(0), operand(1)})};
  }
  return {builder, builder.pointwise(op, {operand(0), operand(1), operand(2)})};
}

Expr operator+(Term a, Term b) {
  return pointwise(common_dtype({a, b}) == DType::Bool ? Op::Or : Op::Add, {a, b});
}

Expr operator*(Term a, Term b) {
  return pointwise(common_dtype({a, b}) == DType::Bool ? Op::And : Op::Mul, {a, b});
}

Expr fma(Term a, Term b, Term c) {
  return is_float(common_dtype({a, b, c})) ? pointwise(Op::Fma, {a, b, c}) : a * b + c;
}

Expr where(Expr condition, Term if_true, Term if_false) {
  ir::Builder& builder = condition.builder();
  const DType dtype = common_dtype({if_true, if_false});
  return {builder, builder.pointwise(Op::Select, {condition.to(DType::Bool).value(),
                                                  value_of(if_true, dtype, builder),
                                                  value_of(if_false, dtype, builder)})};
}

// ATen accepted a constant when the call was recorded.
Expr fill_value(Expr value, DType dtype) {
  decline_unless(value.builder()[value.value()].op == Op::Constant ||
                 promote(dtype, value.dtype()) == dtype);
  return value.to(dtype);
}

Expr rounded(Op op, Expr x) { return is_float(x.dtype()) ? pointwise(op, {x}) : x; }

Expr bits_of(Expr x) {
  if (is_half(x.dtype())) {
    return x.bitcast(DType::I16);
  }
  return x.bitcast(x.dtype() == DType::F32 ? DType::I32 : DType::I64);
}

Expr copysign(Expr magnitude, Expr sign) {
  const Expr size = abs(magnitude);
  return where(bits_of(sign) < 0, -size, size);
}

Expr power(Expr x, Number exponent) {
  if (!exponent.is_constant() && is_float(x.dtype())) {
    // Only the roots differ from `pow` by more than rounding: at -0 and at minus infinity.
    const Expr e = exponent.scalar().to(DType::F64);
    return where(eq(abs(e), 0.5), where(e > 0, sqrt(x), rsqrt(x)), pow(x, exponent));
  }
  const double e = exponent.constant().real();
  if (!is_float(x.dtype()) || e == 0 || e == 1 || e == 2 || e == 3) {
    decline_unless(e >= 0);
    return integer_power(x, exponent.constant().integer());
  }
  if (e == 0.5) {
    return sqrt(x);
  }
  return e == -0.5 || e == -1 || e == -2 ? 1 / power(x, -e) : pow(x, e);
}

Expr reduce(Expr x, Combine combine, const Dims& axes) {
  x = x.widened();
  if (axes.empty()) {
    return x;
  }
  return x.sibling(x.builder().reduce(x.value(), for_dtype(combine, x.dtype()), axes));
}

Expr precise_mean(Expr x, const Dims& axes) {
  const Expr estimate = mean(x.to(DType::F64), axes);
  // With no bits to spare, a second pass takes the error out.
  return x.dtype() == DType::F64 ? estimate + mean(x - estimate, axes) : estimate;
}

Expr scan(Expr x, Combine combine, int64_t axis) {
  return x.sibling(x.builder().scan(x.widened().value(), for_dtype(combine, x.dtype()), axis));
}

Expr gather(Expr source, int64_t axis, Expr index) {
  decline_unless(source.size(axis) != 0);
  index = index.to(DType::I64).expand(with_size(source.sizes(), axis, index.size(axis)));
  return source.sibling(source.builder().gather(source.value(), index.value(), axis));
}

Expr scatter(Expr base, int64_t axis, Expr index, Expr value, Combine combine) {
  decline_unless(base.size(axis) != 0);
  const Sizes sizes = with_size(base.sizes(), axis, index.size(axis));
  base = combine == Combine::Assign ? base : base.widened();
  index = index.to(DType::I64).expand(sizes);
  value = value.to(base.dtype()).expand(sizes);
  return base.sibling(base.builder().scatter(base.value(), index.value(), value.value(), axis,
                                             for_dtype(combine, base.dtype())));
}

// The source is broadcast over the leading axes of the index. Flattening the index instead would
// put a reshape between the gather and its users.
Expr take(Expr source, int64_t axis, Expr index) {
  if (index.rank() == 0) {
    return take(source, axis, index.at_least_1d()).regroup(axis, axis + 1, {});
  }
  const int64_t leading = index.rank() - 1;
  Sizes sizes = source.sizes();
  const Sizes index_sizes = index.sizes();
  sizes.insert(sizes.begin() + axis, index_sizes.begin(), index_sizes.end() - 1);
  index = index.to(DType::I64).unsqueeze(index.rank(), source.rank() - axis - 1).unsqueeze(0, axis);
  return gather(source.unsqueeze(axis, leading).expand(sizes), axis + leading, index);
}

void check(Expr condition, std::string message) {
  if (condition.numel() != 0) {
    condition.builder().check(condition.value(), std::move(message));
  }
}

void check_scalar(Expr scalar, c10::function_ref<Expr(Expr)> holds, std::string message) {
  ir::Builder& builder = scalar.builder();
  const ir::Node& node = builder[scalar.value()];
  const Expr source = node.op == Op::Transfer ? scalar.sibling(node.operands[0]) : scalar;
  builder.set_device(source.type().device);
  check(holds(source.to(DType::F64)), std::move(message));
  builder.set_device(scalar.type().device);
}

double largest_finite(DType dtype) {
  if (is_half(dtype)) {
    return dtype == DType::F16 ? 0x1.ffcp15 : 0x1.fep127;
  }
  return dtype == DType::F32 ? std::numeric_limits<float>::max()
                             : std::numeric_limits<double>::max();
}

void check_range(Expr scalar, DType dtype) {
  const bool always_fits = dtype == DType::Bool || dtype == DType::F64 || dtype == scalar.dtype() ||
                           (is_float(dtype) && dtype != DType::F16 && !is_float(scalar.dtype()));
  if (always_fits) {
    return;
  }
  const auto fits = [dtype](Expr x) {
    if (is_float(dtype)) {
      return ~(abs(x) > largest_finite(dtype)) | eq(abs(x), kInfinity);
    }
    // Symmetric, because `sub` negates its factor. The largest i64 rounds up as a double.
    const int bits = static_cast<int>(8 * ir::byte_size(dtype)) - (dtype == DType::U8 ? 0 : 1);
    const double largest = std::min(std::ldexp(1.0, bits) - 1, std::nextafter(0x1p63, 0));
    return (x >= (dtype == DType::U8 ? 0 : -largest)) & (x <= largest);
  };
  check_scalar(scalar, fits, "a number overflows the dtype");
}

Part::Part(Expr whole) : whole_(whole.dense()), type_(whole_.type()) {}

Part& Part::slice(int64_t axis, Size start, Size count, int64_t step) {
  offset_ += start * type_.strides[axis];
  type_.sizes[axis] = count;
  type_.strides[axis] *= ir::is_long(count) ? step : 1;
  return *this;
}

Part& Part::diagonal(int64_t offset, int64_t row_axis, int64_t column_axis) {
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  const Size count = ir::lesser(type_.sizes[row_axis] - row, type_.sizes[column_axis] - column);
  offset_ += row * type_.strides[row_axis] + column * type_.strides[column_axis];
  type_.sizes.push_back(std::max<Size>(count, 0));
  type_.strides.push_back(type_.strides[row_axis] + type_.strides[column_axis]);
  for (const int64_t axis : {std::max(row_axis, column_axis), std::min(row_axis, column_axis)}) {
    type_.sizes.erase(type_.sizes.begin() + axis);
    type_.strides.erase(type_.strides.begin() + axis);
  }
  return *this;
}

Expr Part::read() const {
  const Size offset = type_.numel() == 0 ? Size(0) : offset_;
  return whole_.sibling(whole_.builder().view(whole_.value(), type_, offset));
}

Expr Part::replaced_with(Expr value) const {
  if (type_.numel() == 0) {
    return whole_;
  }
  value = value.to(type_.dtype).expand(type_.sizes);
  const ir::Window window{.offset = offset_, .strides = type_.strides};
  return whole_.sibling(whole_.builder().update(whole_.value(), value.value(), window));
}

Expr pad(Expr x, const Sizes& before, const Sizes& after, Number fill) {
  Sizes sizes = x.sizes();
  for (const int64_t axis : x.axes()) {
    const Size cut = ir::lesser(-ir::lesser(0, before[axis]), sizes[axis]);
    const Size kept = sizes[axis] - cut + ir::lesser(0, after[axis]);
    x = x.slice(axis, cut, ir::greater(0, kept));
    sizes[axis] += before[axis] + after[axis];
  }
  if (x.sizes() == sizes) {
    return x;
  }
  ir::Type model = x.type();
  model.sizes = sizes;
  Part inner(filled(x.builder(), ir::Type::dense_like(x.dtype(), model), fill));
  for (const int64_t axis : x.axes()) {
    inner.slice(axis, ir::greater(0, before[axis]), x.size(axis));
  }
  return inner.replaced_with(x);
}

}  // namespace stoker::passes::lowering
