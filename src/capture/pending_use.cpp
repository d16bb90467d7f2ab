#include "capture/pending_use.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cmath>

namespace stoker::capture {

c10::Scalar PendingUse::number_passed() const {
  return use.function ? use.function.on_host(number.toDouble()) : number;
}

at::Tensor PendingUse::tensor_passed() const {
  return use.function ? use.function.in_program(tensor.to(at::kDouble)) : tensor;
}

std::vector<PendingUse> pending_uses(std::span<const ScalarUse> uses, std::string_view argument,
                                     const c10::Scalar& number, const at::Tensor& tensor) {
  std::vector<PendingUse> pending;
  for (ScalarUse use : uses) {
    use.argument = use.argument.empty() ? argument : use.argument;
    pending.push_back({use, number, tensor});
  }
  return pending;
}

bool can_follow(std::span<const PendingUse> own, std::span<const PendingUse> all) {
  return std::ranges::all_of(own, [&](const PendingUse& pending) {
    const ScalarUse& use = pending.use;
    const auto looks_alike = [&](const PendingUse& other) {
      return other.use.op == use.op && other.use.argument == use.argument &&
             is_same_number(other.number_passed().toDouble(), pending.number_passed());
    };
    const bool is_skipped = use.skips_one && pending.number.toDouble() == 1;
    return !is_skipped && std::ranges::count_if(all, looks_alike) == 1 &&
           (use.function.is_exact || !at::globalContext().deterministicAlgorithms());
  });
}

bool is_same_number(const c10::Scalar& held, const c10::Scalar& number) {
  if (!held.isFloatingPoint()) {
    return !number.isFloatingPoint() && held.toLong() == number.toLong();
  }
  return held.toDouble() == number.toDouble() ||
         (std::isnan(held.toDouble()) && std::isnan(number.toDouble()));
}

}  // namespace stoker::capture
