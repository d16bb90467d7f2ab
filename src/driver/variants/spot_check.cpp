#include "driver/variants/spot_check.h"

#include <stoker/errors.h>

#include <algorithm>
#include <limits>

#include "driver/variants/audit.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::Refusal;

/// Recording a large step takes as long as about five replays.
constexpr int64_t kFewestReplaysBeforeACheck = 1000;
constexpr int64_t kMostReplaysBeforeACheck = 10000;
/// So a run of n replays has log4(n) checks at most.
constexpr int64_t kGrowthOfTheInterval = 4;

int64_t calls_served(ProgramCache& programs) {
  const Stats stats = programs.counters().read();
  return stats.replays + stats.recordings + stats.eager_calls + stats.spot_checks;
}

}  // namespace

int64_t first_spot_check(const Outline& outline) {
  // Rough costs, in the time that a replay takes for a byte: 150 us to begin a recording, 60 us to
  // record an op, and 1.5 us to begin a replay, at 20 GB/s.
  const int64_t recording = 3'000'000 + (1'200'000 * std::ssize(outline.ops));
  const int64_t replay = 30'000 + outline.bytes;
  return std::min(kFewestReplaysBeforeACheck + (10 * recording / replay), kMostReplaysBeforeACheck);
}

SpotCheck::SpotCheck(const std::shared_ptr<ProgramCache>& programs, VariantRef variant,
                     BoundTensors bound)
    : programs_(programs),
      variant_(std::move(variant)),
      bound_(std::move(bound)),
      is_strict_(programs->checks_every_call()),
      calls_before_(calls_served(*programs)) {}

std::optional<std::string> SpotCheck::prepare() {
  const Program& program = variant_->program;
  if (is_strict_ && can_run_twice(*program.compiled().graph)) {
    if (Outcome outcome = program.dry_run(bound_); outcome.failure) {
      return std::move(outcome.failure);
    }
  }
  if (!is_strict_) {
    variant_->next_spot_check =
        std::max(variant_->replays.load(), variant_->next_spot_check.load()) * kGrowthOfTheInterval;
    // The recording needs as much memory as an eager call, and no more.
    program.compiled().backend->release_memory();
  }
  // `bound_` would keep alive the gradients that the call is about to drop.
  const auto roots = program.signature().roots();
  for (size_t i = 0; i < roots.size(); ++i) {
    if (!variant_->boundary || roots[i].source == capture::Root::Source::Grad) {
      bound_.roots[i].reset();
    }
  }
  return std::nullopt;
}

/// The key covers what the outline leaves out: which tensors and slices the ops take, and what is
/// returned. But the guards let a call pass that has another key, if inputs that it only reads have
/// come to overlap, a captured tensor has become an argument, or a custom op draws only at times.
/// And the stride of an axis of size 1 is put in terms of whichever size it equals.
std::optional<Refusal> SpotCheck::compare_wiring(const Capture& capture) const {
  const Signature& signature = variant_->program.signature();
  if (capture.key == variant_->key || capture.trace.arguments != signature.arguments() ||
      capture.wiring.memory.size() != signature.memory().size() ||
      !can_run_twice(*variant_->captured) ||
      !std::ranges::equal(capture.trace.symbols.env.hints(), signature.symbols().env.hints())) {
    return std::nullopt;
  }
  return Refusal{.where = disagreement(*variant_->captured, *capture.graph).where,
                 .cause = "it now takes other tensors or slices, or returns other values"};
}

bool SpotCheck::compare(const Outline& outline, const Replayability& replayability,
                        const Capture* capture) {
  // Another thread's call may have changed what this one's guards had just seen.
  if (calls_served(*programs_.lock()) != calls_before_) {
    return false;
  }
  auto [difference, is_complete] = compare_ops(*variant_->outline, outline, capture == nullptr);
  if (!difference && is_complete && replayability.refusal && replayability.provisional) {
    // It may have only filled a cache again. The next call will tell.
    variant_->next_spot_check = variant_->replays.load();
    return false;
  }
  if (!difference && is_complete) {
    difference = replayability.refusal ? replayability.refusal
                                       : compare_effects(*variant_->outline, outline);
    difference = difference ? difference : compare_wiring(*capture);
  }
  if (difference) {
    find(std::move(*difference));
  }
  return is_complete && !finding_;
}

void SpotCheck::prepare_backward(const Backward& backward, BoundTensors& bound) const {
  if (bound_.outputs.empty() || !can_run_twice(*backward.program.compiled().graph)) {
    return;
  }
  for (const int position : backward.saved) {
    const auto& [from, index] = variant_->saved[position];
    bound.leading.push_back(from == passes::Partition::Saved::From::Input
                                ? variant_->program.memory_tensor(bound_, index)
                                : bound_.outputs[index]);
  }
  backward.program.dry_run(bound);
}

void SpotCheck::compare_backward(const Backward& backward, const Outline& outline, bool was_refused,
                                 const Replayability& replayability) {
  const auto [difference, is_complete] = compare_ops(*backward.outline, outline, was_refused);
  if (difference) {
    find({difference->where, "in its backward pass " + difference->cause});
  } else if (is_complete && replayability.refusal) {
    find(*replayability.refusal);
  }
}

void SpotCheck::find(Refusal difference) {
  const std::shared_ptr<ProgramCache> programs = programs_.lock();
  const bool was_promised = programs != nullptr && programs->settings().unwatched;
  finding_ = {std::move(difference.where),
              concat("a spot check found that ",
                     was_promised ? "it breaks the promise of `.pure = true`: "
                                  : "its guards had missed a change: ",
                     difference.cause),
              concat("Earlier replays may have been stale. ",
                     was_promised ? "Leave `.pure` off, or pass what changes as an argument."
                                  : "Please report this.")};
  if (programs != nullptr) {
    programs->invalidate(*finding_);
  }
}

void SpotCheck::raise_if_strict() const {
  if (finding_ && is_strict_) {
    throw InternalError("STOKER_CHECK: " + to_text(*finding_));
  }
}

}  // namespace stoker::driver
