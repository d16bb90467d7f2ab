// Matrix products. Scaling and addition follow as pointwise ops, for a backend to fuse.

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

Expr any_matmul(Expr a, Expr b) {
  decline_unless(a.dtype() == b.dtype());
  if (!is_float(a.dtype())) {
    const int64_t depth = a.rank() - 1;
    return sum(a.unsqueeze(depth + 1) * b.unsqueeze(depth - 1), {depth})
        .regroup(depth, depth + 1, {});
  }
  // An accelerator's library multiplies half floats and rounds the result in one kernel.
  decline_unless(!is_half(a.dtype()) || a.type().device.is_cpu());
  if (a.size(a.rank() - 1) == 0) {
    return a.widened().scalar(0);
  }
  return matmul(a, b);
}

Expr matrix_vector(Expr matrix, Expr vector) { return any_matmul(matrix, vector.unsqueeze(1)); }

Expr dot(Expr a, Expr b) { return matrix_vector(a.unsqueeze(0), b); }

/// beta * addend + alpha * product. As in BLAS, a zero beta hides even a NaN.
Expr accumulate(Expr product, Expr addend, Number beta, Number alpha) {
  product = alpha.is(1) ? product : product * alpha;
  if (!beta.is_constant()) {
    return product +
           where(eq(beta.to(widen(addend.dtype()), addend.builder()), 0), 0, addend * beta);
  }
  if (beta.is(0)) {
    return product;
  }
  return product + (beta.is(1) ? addend : addend * beta);
}

Expr addmm(Expr addend, Expr a, Expr b, InRange<Number> beta, InRange<Number> alpha) {
  // A library skips the product if alpha is zero, and may scale each term by an infinite one.
  require(alpha, [](auto a) { return a / a > 0; }, "alpha is zero or not finite");
  return accumulate(any_matmul(a, b), addend, beta, alpha);
}

Expr addmv(Expr addend, Expr matrix, Expr vector, InRange<Number> beta, InRange<Number> alpha) {
  return addmm(addend.unsqueeze(addend.rank()), matrix, vector.unsqueeze(1), beta, alpha);
}

// The batch joins the axis that is summed over.
Expr addbmm(Expr addend, Expr a, Expr b, InRange<Number> beta, InRange<Number> alpha) {
  const Size depth = b.count({0, 1});
  return addmm(addend, a.permute({1, 0, 2}).regroup(1, 3, {depth}), b.regroup(0, 2, {depth}), beta,
               alpha);
}

Expr addr(Expr addend, Expr column, Expr row, InRange<Number> beta, InRange<Number> alpha) {
  return accumulate(column.unsqueeze(1) * row, addend, beta, alpha);
}

Expr cross(Expr a, Expr b, int64_t dim) {
  const int64_t axis = a.axis(dim);
  const auto rotated = [axis](Expr x, int64_t by) { return take(x, axis, (x.iota(3) + by) % 3); };
  return rotated(a, 1) * rotated(b, 2) - rotated(a, 2) * rotated(b, 1);
}

}  // namespace

void add_product_rules(Rules& rules) {
  rules.add({
      {"mm", any_matmul},
      {"bmm", any_matmul},
      {"mv", matrix_vector},
      {"dot", dot},
      {"vdot", dot},
      {"addmm", addmm},
      {"baddbmm", addmm},
      {"addmv", addmv},
      {"addbmm", addbmm},
      {"linalg_cross", cross},
  });
  rules.add(Promotion::Common, {{"addr", addr}});
}

}  // namespace stoker::passes::lowering
