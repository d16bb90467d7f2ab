#pragma once

#include <memory>

#include "driver/forward/compiled_backward.h"

namespace stoker::driver {

/// Whether autograd allows the in-place ops that the variant does to this call's arguments.
bool may_overwrite(const Variant& variant, const BoundTensors& bound);

/// Gives the results of one replay of a compiled forward their autograd history. It is made before
/// the replay, and its methods are the replay's `Program::Callbacks`.
class ForwardReplay {
 public:
  /// `hooks` is null unless saved-tensor hooks are in force.
  ForwardReplay(const VariantRef& variant, BoundTensors& bound, std::shared_ptr<HookRecord> hooks)
      : variant_(variant), bound_(bound), hooks_(std::move(hooks)), start_(*variant, bound) {}

  void before_results(const std::shared_ptr<ProgramCache>& programs);
  void after_results();

 private:
  const VariantRef& variant_;
  BoundTensors& bound_;
  std::shared_ptr<HookRecord> hooks_;
  StartingState start_;
  std::shared_ptr<CompiledBackward> backward_;
  edge_list roots_;
};

}  // namespace stoker::driver
