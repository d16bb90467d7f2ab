// Sorting along a short axis, by counting the elements that come before each one.
//
// `topk` and `kthvalue` have no rule. ATen finds them by partitioning, which leaves equal elements
// in an order that no formula gives, and a router that meets a tie must choose eager's experts.

#include <ATen/ops/arange.h>

#include "passes/lowering/rule.h"
#include "runtime/aten_types.h"
#include "runtime/plain_dispatch.h"

namespace stoker::passes::lowering {
namespace {

/// Counting takes quadratic time. At this length it was still four times as fast as ATen.
constexpr int64_t kLongestSort = 64;
/// Up to this length, libstdc++'s `std::sort` is an insertion sort, which is stable.
constexpr int64_t kLongestInsertionSort = 16;

/// Whether ATen keeps equal elements in order although it was not asked to. A build of torch with
/// another library, or with a vectorised sort, may not.
bool happens_to_be_stable(DType dtype, int64_t length, bool descending) {
  if (length > kLongestInsertionSort) {
    return false;
  }
  constexpr int64_t kRows = 64;
  const runtime::PlainDispatch plain;
  const at::Tensor ties = runtime::allocate_tensor(ir::Type::contiguous(dtype, {kRows, length}));
  const at::Tensor positions = at::arange(ties.numel(), at::kLong).view_as(ties);
  ties.copy_(positions.square().remainder(101).remainder(3));
  const auto order = [&](bool stable) { return std::get<1>(ties.sort(stable, 1, descending)); };
  return order(false).equal(order(true));
}

/// NaN is the largest, and the two zeros are equal.
Expr is_less_for_sorting(Expr a, Expr b) {
  return is_float(a.dtype()) ? ~(a >= b) & ~is_nan(a) : a < b;
}

/// Where a stable sort puts each element.
Expr ranks_along(Expr x, int64_t axis, bool descending) {
  const Expr own = x.unsqueeze(axis + 1);
  const Expr other = x.unsqueeze(axis);
  const auto precedes = [&](Expr a, Expr b) {
    return descending ? is_less_for_sorting(b, a) : is_less_for_sorting(a, b);
  };
  const Expr is_earlier =
      other.positions(axis + 1).to(DType::I32) < own.positions(axis).to(DType::I32);
  const Expr is_ahead = precedes(other, own) | (is_earlier & ~precedes(own, other));
  return sum(is_ahead.to(DType::I32), {axis + 1}).reshape(x.sizes());
}

Results sort_by_ranks(Expr x, std::optional<bool> stable, int64_t dim, bool descending) {
  x = x.at_least_1d();
  const int64_t axis = x.axis(dim);
  const Size length = x.size(axis);
  decline_unless(x.type().device.is_cpu() && length.is_constant() && length <= kLongestSort);
  decline_unless(stable.value_or(false) || happens_to_be_stable(x.dtype(), length, descending));
  const Expr positions = x.positions(axis);
  const Expr order = scatter(positions.full(x.sizes(), 0), axis, ranks_along(x, axis, descending),
                             positions, Combine::Assign);
  return {gather(x, axis, order), order};
}

}  // namespace

void add_sorting_rules(Rules& rules) {
  // clang-format off
  rules.add({
      {"sort", sort_by_ranks},
      {"sort", [](Expr x, int64_t dim, bool descending) {
         return sort_by_ranks(x, /*stable=*/false, dim, descending);
       }},
  });
  // clang-format on
}

}  // namespace stoker::passes::lowering
