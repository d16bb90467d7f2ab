#include "deferral/index_checks.h"

#include <algorithm>
#include <span>

#include "capture/schema.h"

namespace stoker::deferral {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Foresee = c10::function_ref<at::Tensor(const at::Tensor&)>;

struct Indexing {
  const at::Tensor& table;
  int64_t dim;
  const at::Tensor& indices;
  bool counts_from_end = false;
  std::optional<int64_t> ignored;

  bool is_out_of_range(Foresee foresee) const {
    if (dim < -table.dim() || dim >= table.dim() || !indices.is_cpu()) {
      return false;
    }
    at::Tensor values = foresee(indices);
    if (!values.defined()) {
      return false;
    }
    if (values.scalar_type() != at::kLong || !values.is_non_overlapping_and_dense()) {
      values = values.to(at::kLong).contiguous();
    }
    const int64_t size = table.size(dim);
    const int64_t least = counts_from_end ? -size : 0;
    return std::ranges::any_of(
        std::span(values.const_data_ptr<int64_t>(), static_cast<size_t>(values.numel())),
        [&](int64_t index) { return (index < least || index >= size) && index != ignored; });
  }
};

bool misses_row(Arguments arguments, Foresee foresee) {
  return Indexing{arguments[0].toTensor(), 0, arguments[1].toTensor()}.is_out_of_range(foresee);
}

bool misses_along_dim(Arguments arguments, Foresee foresee) {
  return arguments[1].isInt() &&
         Indexing{arguments[0].toTensor(), arguments[1].toInt(), arguments[2].toTensor()}
             .is_out_of_range(foresee);
}

bool misses_along_any_dim(Arguments arguments, Foresee foresee) {
  for (int64_t dim = 0; const c10::IValue& item : arguments[1].toListRef()) {
    const bool is_given = capture::is_operand(item);
    if (is_given && item.toTensor().element_size() == 1) {
      dim += item.toTensor().dim();  // A mask.
    } else if (is_given &&
               Indexing{arguments[0].toTensor(), dim, item.toTensor(), true}.is_out_of_range(
                   foresee)) {
      return true;
    } else {
      ++dim;
    }
  }
  return false;
}

bool misses_class(Arguments arguments, Foresee foresee) {
  const at::Tensor& scores = arguments[0].toTensor();
  return Indexing{scores, scores.dim() > 1 ? 1 : 0, arguments[1].toTensor(), false,
                  arguments[4].toInt()}
      .is_out_of_range(foresee);
}

}  // namespace

decltype(Operation::will_fail) index_check_for(const c10::FunctionSchema& schema) {
  const auto takes = [&](size_t position, std::string_view name, c10::TypeKind kind) {
    const std::vector<c10::Argument>& all = schema.arguments();
    return position < all.size() && all[position].name() == name &&
           all[position].type()->kind() == kind;
  };
  using enum c10::TypeKind;
  if (takes(0, "weight", TensorType) && takes(1, "indices", TensorType)) {
    return misses_row;
  }
  if (!takes(0, "self", TensorType)) {
    return nullptr;
  }
  if (takes(1, "dim", IntType) && takes(2, "index", TensorType)) {
    return misses_along_dim;
  }
  if (takes(1, "indices", ListType) && schema.name().find("index") != std::string::npos) {
    return misses_along_any_dim;
  }
  return takes(1, "target", TensorType) && takes(4, "ignore_index", IntType) ? misses_class
                                                                             : nullptr;
}

}  // namespace stoker::deferral
