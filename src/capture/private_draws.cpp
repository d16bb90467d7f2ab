#include "capture/private_draws.h"

#include <ATen/CPUGeneratorImpl.h>

namespace stoker::capture {
namespace {

thread_local PrivateDraws* private_draws = nullptr;

}  // namespace

PrivateDraws::PrivateDraws() : outer_(std::exchange(private_draws, this)) {}
PrivateDraws::~PrivateDraws() { private_draws = outer_; }

at::Generator PrivateDraws::add(const at::Generator& original) {
  return generators_.emplace_back(original, at::detail::createCPUGenerator()).second;
}

PrivateDraws* PrivateDraws::current() { return private_draws; }

at::Generator PrivateDraws::substitute(const at::Generator& original) const {
  for (const auto& [shared, own] : generators_) {
    if (shared == original) {
      return own;
    }
  }
  return original;
}

bool PrivateDraws::redirect(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                            bool may_be_repeated) {
  const std::optional<int> position = op.schema().argumentIndexWithName("generator");
  if (!position) {
    return false;
  }
  may_be_repeated_ = may_be_repeated_ || may_be_repeated;
  c10::IValue& given = torch::jit::peek(stack, *position, op.schema().arguments().size());
  given = substitute(given.isGenerator() && given.toGenerator().defined()
                         ? given.toGenerator()
                         : at::detail::getDefaultCPUGenerator());
  return true;
}

}  // namespace stoker::capture
