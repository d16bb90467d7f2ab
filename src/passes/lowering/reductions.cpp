// Reductions and scans, and the ops that hand one number to the host.

#include <algorithm>

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

/// The axes that ATen means by a list of dims, where no dims stand for all.
Dims axes_of(Expr x, const OptionalDims& dims) {
  if (!dims || dims->empty() || x.rank() == 0) {
    return x.axes();
  }
  Dims axes;
  for (const int64_t dim : *dims) {
    axes.push_back(x.axis(dim));
  }
  std::ranges::sort(axes);
  return axes;
}

// The rules below ignore `keepdim` and `dtype`, which show in the result's type.

template <Combine kCombine>
Expr over_dims(const Call& call, Expr x, const OptionalDims& dims, Rest /*keepdim, dtype*/) {
  return reduce(x.to(call.dtype()), kCombine, axes_of(x, dims));
}

template <Combine kCombine>
Expr over_all(const Call& call, Expr x) {
  return reduce(x.to(call.dtype()), kCombine, x.axes());
}

template <Combine kCombine>
Expr over_all_as(const Call& call, Expr x, Unused /*dtype*/) {
  return over_all<kCombine>(call, x);
}

Expr product_along(const Call& call, Expr x, int64_t dim, Unused /*keepdim*/, Unused /*dtype*/) {
  return over_dims<Combine::Mul>(call, x, Dims{dim}, {});
}

Expr mean_over(const Call& call, Expr x, const OptionalDims& dims, Rest /*keepdim, dtype*/) {
  return mean(x.to(widen(call.dtype())), axes_of(x, dims));
}

Expr nansum(const Call& call, Expr x, const OptionalDims& dims, Rest /*keepdim, dtype*/) {
  return over_dims<Combine::Add>(call, where(is_nan(x), 0, x), dims, {});
}

/// `all` for Min and `any` for Max. Here an empty list of dims does mean none.
template <Combine kCombine>
Expr truth_over(Expr x, const OptionalDims& dims, Unused /*keepdim*/) {
  return reduce(x.to(DType::Bool), kCombine, dims && dims->empty() ? Dims() : axes_of(x, dims));
}

template <Combine kCombine>
Expr truth_along(Expr x, int64_t dim, Unused /*keepdim*/) {
  return truth_over<kCombine>(x, Dims{dim}, {});
}

template <Combine kCombine>
Expr truth_of_all(Expr x) {
  return truth_over<kCombine>(x, std::nullopt, {});
}

Expr count_nonzero(Expr x, const OptionalDims& dims) {
  return sum(x.to(DType::Bool).to(DType::I64), axes_of(x, dims));
}

/// The extreme value along an axis, and the first position that has it. NaN is the most extreme.
template <Combine kCombine>
Results extreme_along(Expr x, int64_t dim, Unused /*keepdim*/) {
  x = x.at_least_1d();
  const int64_t axis = x.axis(dim);
  const Expr extreme = reduce(x, kCombine, {axis});
  const Expr found = where(eq(x, extreme) | is_nan(x), x.positions(axis), x.size(axis));
  return {extreme, reduce(found, Combine::Min, {axis})};
}

template <Combine kCombine>
Expr position_of_extreme(Expr x, std::optional<int64_t> dim, Unused /*keepdim*/) {
  return extreme_along<kCombine>(dim ? x : x.reshape({x.numel()}), dim.value_or(0), {})[1];
}

Results min_and_max(Expr x, std::optional<int64_t> dim, Unused /*keepdim*/) {
  const Dims axes = dim ? axes_of(x, Dims{*dim}) : x.axes();
  return {reduce(x, Combine::Min, axes), reduce(x, Combine::Max, axes)};
}

// In f64, as in ATen, so that equal elements have a variance of exactly zero.
Results var_mean(Expr x, const OptionalDims& dims, std::optional<double> correction,
                 Unused /*keepdim*/) {
  const Dims axes = axes_of(x, dims);
  const Expr center = precise_mean(x, axes);
  const Number freedom = x.number(x.count(axes)) - correction.value_or(1);
  decline_unless(x.numel() != 0);
  const Number divisor = freedom.is_constant() ? Number(std::max(freedom.constant().real(), 0.0))
                                               : Number(maximum(freedom.scalar(), 0));
  return {sum(square(x - center), axes) / divisor, center};
}

Results std_mean(Expr x, const OptionalDims& dims, std::optional<double> correction,
                 Unused /*keepdim*/) {
  const Results moments = var_mean(x, dims, correction, {});
  return {sqrt(moments[0]), moments[1]};
}

Expr sum_of_powers(Expr x, double order, const Dims& axes) {
  return sum(order == 2 ? square(x) : power(abs(x), order), axes);
}

Expr norm_over(Expr x, double order, const Dims& axes) {
  if (order == 0) {
    return sum(ne(x, 0).to(widen(x.dtype())), axes);
  }
  if (order == kInfinity || order == -kInfinity) {
    decline_unless(x.numel() != 0);
    return reduce(abs(x), order > 0 ? Combine::Max : Combine::Min, axes);
  }
  // The power of a lone element may overflow where its norm does not.
  return x.count(axes) == 1 ? abs(x) : power(sum_of_powers(x, order, axes), 1 / order);
}

Expr vector_norm(const Call& call, Expr x, std::optional<double> order, const OptionalDims& dims,
                 Rest /*keepdim, dtype*/) {
  return norm_over(x.to(widen(call.dtype())), order.value_or(2), axes_of(x, dims));
}

Expr whole_norm(const Call& call, Expr x, std::optional<double> order, Unused /*dtype*/) {
  return vector_norm(call, x, order, std::nullopt, {});
}

Expr power_sum(const Call& call, Expr x, double order, const OptionalDims& dims,
               Rest /*keepdim, dtype*/) {
  return sum_of_powers(x.to(widen(call.dtype())), order, axes_of(x, dims));
}

Expr renorm(Expr x, double order, int64_t dim, double limit) {
  const Expr norm = norm_over(x, order, x.axes_but(x.axis(dim)));
  return x * where(norm > limit, limit / (norm + 1e-7), 1);
}

Expr logsumexp(const Call& call, Expr x, const Dims& dims, Unused /*keepdim*/) {
  x = x.to(widen(call.dtype()));
  const Dims axes = axes_of(x, dims);
  const Expr largest = reduce(x, Combine::Max, axes);
  const Expr shift = where(eq(abs(largest), kInfinity), 0, largest);
  return log(sum(exp(x - shift), axes)) + shift;
}

// ATen carries the running value of f32 in f64.
template <Combine kCombine>
Expr running(const Call& call, Expr x, int64_t dim, Unused /*dtype*/) {
  x = x.to(call.dtype()).at_least_1d();
  return scan(x.dtype() == DType::F32 ? x.to(DType::F64) : x, kCombine, x.axis(dim));
}

/// The running extreme, and the last position that has it.
template <Combine kCombine>
Results running_extreme(Expr x, int64_t dim) {
  x = x.at_least_1d();
  const int64_t axis = x.axis(dim);
  const Expr extreme = scan(x, kCombine, axis);
  const Expr found = where(eq(x, extreme) | is_nan(x), x.positions(axis), 0);
  return {extreme, scan(found, Combine::Max, axis)};
}

Expr equal(Expr a, Expr b) {
  decline_unless(a.dtype() == b.dtype() && a.sizes() == b.sizes());
  return truth_of_all<Combine::Min>(eq(a, b));
}

Results assert_true(Expr x, Rest /*message*/) {
  check(x.to(DType::Bool), "an assertion failed");
  return {};
}

}  // namespace

void add_reduction_rules(Rules& rules) {
  using enum Combine;
  // clang-format off
  rules.add({
      {"sum", over_all_as<Add>},
      {"sum", over_dims<Add>},
      {"nansum", nansum},
      {"prod", over_all_as<Mul>},
      {"prod", product_along},
      {"mean", [](const Call& call, Expr x, Unused /*dtype*/) { return mean_over(call, x, {}, {}); }},
      {"mean", mean_over},
      {"logsumexp", logsumexp},
      {"trace", [](const Call& call, Expr x) {
         return over_all<Add>(call, Part(x).diagonal(0, 0, 1).read());
       }},
      {"count_nonzero", count_nonzero},
      {"count_nonzero", [](Expr x, int64_t dim) { return count_nonzero(x, Dims{dim}); }},

      {"var", var_mean},
      {"var_mean", var_mean},
      {"std", std_mean},
      {"std_mean", std_mean},
      {"linalg_vector_norm", vector_norm},
      {"norm", whole_norm},
      {"norm", [](const Call& call, Expr x, double order) { return whole_norm(call, x, order, {}); }},
      {"norm", vector_norm},
      {"linalg__powsum", power_sum},
      {"powsum", [](const Call& call, Expr x, double order, Unused /*dtype*/) {
         return power_sum(call, x, order, {}, {});
       }},
      {"renorm", renorm},

      {"max", over_all<Max>},
      {"min", over_all<Min>},
      {"max", extreme_along<Max>},
      {"min", extreme_along<Min>},
      {"amax", over_dims<Max>},
      {"amin", over_dims<Min>},
      {"aminmax", min_and_max},
      {"argmax", position_of_extreme<Max>},
      {"argmin", position_of_extreme<Min>},

      {"all", truth_of_all<Min>},
      {"any", truth_of_all<Max>},
      {"all", truth_along<Min>},
      {"any", truth_along<Max>},
      {"all", truth_over<Min>},
      {"any", truth_over<Max>},
      {"_is_all_true", truth_of_all<Min>},
      {"_is_any_true", truth_of_all<Max>},

      {"cumsum", running<Add>},
      {"cumprod", running<Mul>},
      {"cummax", running_extreme<Max>},
      {"cummin", running_extreme<Min>},

      {"_local_scalar_dense", [](Expr x) { return x; }},
      {"equal", equal},
      {"_assert_async", assert_true},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
