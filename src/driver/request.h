#pragma once

#include <memory>
#include <optional>
#include <string>

#include "capture/facts.h"
#include "driver/variants/program_cache.h"

namespace stoker::driver {

/// One call on its way through the driver: its modes and hooks, and what has been tried.
struct Request {
  Call& call;
  const std::shared_ptr<ProgramCache>& programs;
  capture::Modes modes = capture::Modes::current();

  /// Whether saved-tensor hooks are in force. The next three mean nothing otherwise. See Note
  /// [Saved-tensor hooks].
  bool hooked = capture::has_saved_tensor_hooks();
  HookIdentity hook_identity;
  std::shared_ptr<HookRecord> hooks;
  /// Whether the function has ever been called in a backward pass, under hooks other than a
  /// checkpoint's. See Note [Inside a checkpoint].
  bool was_recomputed_by_hooks = false;

  /// A variant's guards held, but the call is better run eagerly.
  bool declined = false;
  /// The check that failed, if a variant got that far.
  std::optional<std::string> failure;
  std::vector<VariantRef> failed;
  /// A variant whose guard accepted the call, but whose signature or else whose prologue did not.
  struct NearMiss {
    VariantRef variant;
    Tensors arguments;
    bool is_hosts_doing;
  };
  std::optional<NearMiss> nearest;
};

/// None if the call has no hooks that need checking. `records` says whether it will be recorded.
std::optional<HookCheck> check_hooks(const Request& request, bool records);

/// Tells the user why the function runs eagerly: raises under `fullgraph`, and otherwise warns
/// once.
void report_refusal(const Request& request, capture::Refusal refusal);

}  // namespace stoker::driver
