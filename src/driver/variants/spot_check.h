#pragma once

// Note [Spot checks]
// A guard can miss something. So now and then a call that a variant has accepted is recorded
// instead of replayed, and the recording is compared with the one that the variant was made from.
// The call gets the recording's results, which are right either way. A difference proves that the
// guards are not to be trusted, so the function runs eagerly from then on.
//
// `STOKER_CHECK=1` makes every call a spot check, and a difference an error. It also runs the
// program on copies of its inputs (`Program::dry_run`), so that audit.h can compare its values with
// ATen's.

#include <memory>
#include <optional>

#include "driver/variants/program_cache.h"

namespace stoker::driver {

/// After how many replays a program with this outline is first checked.
int64_t first_spot_check(const Outline& outline);

/// One spot check. For a compiled forward it lasts until the backward pass, which is checked too.
class SpotCheck {
 public:
  /// `bound` is bound to the variant.
  SpotCheck(const std::shared_ptr<ProgramCache>& programs, VariantRef variant, BoundTensors bound);

  const Variant& variant() const { return *variant_; }
  /// The forward's tensor for a root of the variant, if it has a boundary.
  const at::Tensor& root(int index) const { return bound_.roots[index]; }

  /// Before the recording. Returns the check that fails, if a dry run shows that one does.
  std::optional<std::string> prepare();
  /// Whether the recording did as the variant does. `capture` is null if it has no graph.
  bool compare(const Outline& outline, const Replayability& replayability, const Capture* capture);

  /// Before a backward pass is recorded. `bound` is bound to `backward`.
  void prepare_backward(const Backward& backward, BoundTensors& bound) const;
  void compare_backward(const Backward& backward, const Outline& outline, bool was_refused,
                        const Replayability& replayability);

  /// What the last comparison found, as the reason why the function now runs eagerly.
  const std::optional<capture::Refusal>& finding() const { return finding_; }
  /// Under `STOKER_CHECK=1`, throws `InternalError` if there is a finding.
  void raise_if_strict() const;

 private:
  std::optional<capture::Refusal> compare_wiring(const Capture& capture) const;
  void find(capture::Refusal difference);

  std::weak_ptr<ProgramCache> programs_;
  VariantRef variant_;
  /// Has outputs only after a dry run.
  BoundTensors bound_;
  bool is_strict_;
  /// How many calls the function had served when the check began.
  int64_t calls_before_;
  std::optional<capture::Refusal> finding_;
};

}  // namespace stoker::driver
