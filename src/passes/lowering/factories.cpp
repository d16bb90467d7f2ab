// Ops that make a tensor from numbers. Sizes, dtype and layout all show in the result's type.

#include "passes/lowering/rule.h"

namespace stoker::passes::lowering {
namespace {

Expr empty(const Call& call, Rest /*all*/) { return call.empty(); }
Expr zeros(const Call& call, Rest /*all*/) { return call.full(0); }
Expr ones(const Call& call, Rest /*all*/) { return call.full(1); }

Expr full(const Call& call, Unused /*sizes or model*/, InRange<Number> number, Rest /*options*/) {
  return call.full(number);
}

/// The position of each element of a vector result, in the widest dtype of its kind.
Expr steps(const Call& call) {
  return call.empty()
      .iota(call.result().numel())
      .to(is_float(call.dtype()) ? DType::F64 : DType::I64);
}

Expr arange(const Call& call, Number start, Number step) {
  const Expr index = steps(call);
  return start.is(0) && step.is(1) ? index : index * step + start;
}

// Each half is measured from its own end, so both ends are exact.
Expr linspace(const Call& call, double start, double end, int64_t count, Rest /*options*/) {
  // In half floats, ATen rounds the ends and the step first.
  decline_unless(is_float(call.dtype()) && !is_half(call.dtype()));
  if (count == 1) {
    return call.full(start);
  }
  const Expr index = steps(call);
  const double step = (end - start) / static_cast<double>(count - 1);
  return where(index < count / 2, index * step + start, end - (count - 1 - index) * step);
}

Expr logspace(const Call& call, double start, double end, int64_t count, double base,
              Rest /*options*/) {
  decline_unless(count > 1);
  return pow(base, linspace(call, start, end, count, {}));
}

Expr eye(const Call& call, Rest /*all*/) {
  const Expr matrix = call.empty();
  return eq(matrix.positions(0), matrix.positions(1));
}

}  // namespace

void add_factory_rules(Rules& rules) {
  // clang-format off
  rules.add({
      {"empty", empty},
      {"empty_like", empty},
      {"empty_strided", empty},
      {"empty_permuted", empty},
      {"new_empty", empty},
      {"new_empty_strided", empty},
      {"zeros", zeros},
      {"zeros_like", zeros},
      {"new_zeros", zeros},
      {"zero", zeros},
      {"ones", ones},
      {"ones_like", ones},
      {"new_ones", ones},
      {"full", full},
      {"full_like", full},
      {"new_full", [](const Call& call, Unused /*model*/, Unused /*sizes*/, InRange<Number> number,
                      Rest) {
         return call.full(number);
       }},
      {"scalar_tensor", [](const Call& call, InRange<Number> number, Rest) {
         return call.full(number);
       }},
      {"fill", full},
      {"fill", [](Expr x, Expr value) { return fill_value(value, x.dtype()); }},

      // The three forms of `arange` end in four options, or in none beside `out=`.
      {"arange", [](const Call& call, Unused /*end*/) { return arange(call, 0, 1); }},
      {"arange", [](const Call& call, Unused /*end*/, Unused, Unused, Unused, Unused) {
         return arange(call, 0, 1);
       }},
      {"arange", [](const Call& call, Number start, Unused /*end*/, Unused, Unused, Unused, Unused) {
         return arange(call, start, 1);
       }},
      {"arange", [](const Call& call, Number start, Unused /*end*/, Number step, Rest) {
         return arange(call, start, step);
       }},
      {"linspace", linspace},
      {"logspace", logspace},
      {"eye", eye},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
