#include "deferral/index_checks.h"

#include <algorithm>
#include <span>

namespace stoker::deferral {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using IsKnown = c10::function_ref<bool(const at::Tensor&)>;

/// Whether an index, other than `ignored`, is not one of the dimension `dim` of `table`.
bool is_out_of_range(const at::Tensor& table, int64_t dim, const at::Tensor& indices,
                     IsKnown is_known, std::optional<int64_t> ignored = {}) {
  if (dim < -table.dim() || dim >= table.dim() || !indices.is_cpu() ||
      indices.scalar_type() != at::kLong || !indices.is_non_overlapping_and_dense() ||
      !is_known(indices)) {
    return false;
  }
  const int64_t size = table.size(dim);
  return std::ranges::any_of(
      std::span(indices.const_data_ptr<int64_t>(), static_cast<size_t>(indices.numel())),
      [&](int64_t index) { return (index < 0 || index >= size) && index != ignored; });
}

bool misses_embedding(Arguments arguments, IsKnown is_known) {
  return is_out_of_range(arguments[0].toTensor(), 0, arguments[1].toTensor(), is_known);
}

bool misses_along_dim(Arguments arguments, IsKnown is_known) {
  return arguments[1].isInt() && is_out_of_range(arguments[0].toTensor(), arguments[1].toInt(),
                                                 arguments[2].toTensor(), is_known);
}

bool misses_class(Arguments arguments, IsKnown is_known) {
  const at::Tensor& scores = arguments[0].toTensor();
  return is_out_of_range(scores, scores.dim() > 1 ? 1 : 0, arguments[1].toTensor(), is_known,
                         arguments[4].toInt());
}

}  // namespace

decltype(Operation::will_fail) index_check_for(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  if (name == "aten::embedding") {
    return misses_embedding;
  }
  if (name == "aten::index_select" || name == "aten::gather") {
    return misses_along_dim;
  }
  return name == "aten::nll_loss_forward" || name == "aten::nll_loss2d_forward" ? misses_class
                                                                                : nullptr;
}

}  // namespace stoker::deferral
