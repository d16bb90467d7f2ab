#pragma once

#include <span>
#include <vector>

#include "capture/scalar_rules.h"

namespace stoker::capture {

/// A use that is yet to come, of a number that a composite was given or an autograd node saved. It
/// is recognised by its op and argument, and by its value where one op has several.
struct PendingUse {
  ScalarUse use;
  c10::Scalar number;
  /// The run-time scalar. Undefined if the number is a constant.
  at::Tensor tensor;

  /// What the call will be given, on the host and in the program.
  c10::Scalar number_passed() const;
  at::Tensor tensor_passed() const;
};

/// The `uses` of one argument of an op.
std::vector<PendingUse> pending_uses(std::span<const ScalarUse> uses, std::string_view argument,
                                     const c10::Scalar& number, const at::Tensor& tensor);

/// Whether each of `own` will happen, and can be told from the rest of `all`.
bool can_follow(std::span<const PendingUse> own, std::span<const PendingUse> all);

/// Whether `held` is `number`, or the double that a float parameter makes of it.
bool is_same_number(const c10::Scalar& held, const c10::Scalar& number);

}  // namespace stoker::capture
