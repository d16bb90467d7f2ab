#include "driver/replay.h"

#include <optional>
#include <utility>

#include "cuda/gpu/nvidia.h"
#include "driver/forward/forward_replay.h"
#include "driver/record.h"
#include "support/redact.h"

namespace stoker::driver {
namespace {

bool suits(const Variant& variant, const Request& request) {
  return variant.modes == request.modes && !(request.hooked && variant.ran_backward);
}

/// A recording under hooks would have to show them its tensors, and check them.
bool is_due_for_a_spot_check(const Variant& variant, const Request& request) {
  return (variant.replays.load(std::memory_order_relaxed) >=
              variant.next_spot_check.load(std::memory_order_relaxed) ||
          request.programs->checks_every_call()) &&
         !request.hooked && !cuda::is_being_captured();
}

bool should_replay_forward(const Variant& variant, const BoundTensors& bound,
                           const Request& request) {
  const HookIdentity& hooks = request.hook_identity;
  if (request.hooked && !hooks.checkpoint &&
      (request.was_recomputed_by_hooks || !request.hooks->is_lossless())) {
    return false;
  }
  return hooks.recomputation || (can_afford_watches(variant, bound) && variant.policy.admit());
}

/// `bound` is bound to the variant.
bool run_variant(Request& request, const VariantRef& variant, BoundTensors& bound) {
  std::optional<ForwardReplay> forward;
  if (variant->boundary) {
    if (!may_overwrite(*variant, bound)) {
      return false;
    }
    if (!should_replay_forward(*variant, bound, request)) {
      request.declined = true;
      return false;
    }
    forward.emplace(variant, bound, request.hooks);
  }
  const auto before_results = [&] {
    variant->replays.fetch_add(1, std::memory_order_relaxed);
    if (const HookIdentity& hooks = request.hook_identity;
        hooks.checkpoint && !hooks.recomputation) {
      hooks.checkpoint->note_replay(request.programs.get(), variant);
    }
    if (forward) {
      forward->before_results(request.programs);
    }
  };
  const auto after_results = [&] {
    if (forward) {
      forward->after_results();
    }
  };
  bound.call = &request.call;
  bound.guard = variant->guard.get();
  Outcome outcome = variant->program.replay(bound, &request.programs->counters(),
                                            {before_results, after_results});
  if (!outcome.failure) {
    return true;
  }
  request.failure = std::move(outcome.failure);
  request.failed.push_back(variant);
  return false;
}

class GivenArguments final : public ArgumentsSoFar {
 public:
  GivenArguments(const Signature& signature, const Tensors& arguments)
      : signature_(signature), arguments_(arguments) {}

  bool fit() override { return signature_.fits_so_far(arguments_, nullptr); }
  std::optional<int64_t> value_of(ir::Size size) override {
    return signature_.value_of(size, arguments_);
  }

 private:
  const Signature& signature_;
  const Tensors& arguments_;
};

/// The variant's guard has just accepted the call, and given `arguments`.
bool bind(Request& request, const VariantRef& variant, Tensors arguments, BoundTensors& bound) {
  const Signature& signature = variant->program.signature();
  GivenArguments so_far(signature, arguments);
  Prologue prologue = variant->guard->begin(request.call, arguments, so_far);
  if (prologue.has_failed || !signature.bind(arguments, bound)) {
    if (!request.nearest || (request.nearest->is_hosts_doing && !prologue.has_failed)) {
      request.nearest = {variant, std::move(arguments), prologue.has_failed};
    }
    return false;
  }
  if (!signature.is_apart_from(prologue.memory, bound)) {
    request.failure = "an array shares its memory with a tensor, and one of them is written";
    request.failed.push_back(variant);
    return false;
  }
  bound.memo = std::move(prologue.memo);
  return true;
}

}  // namespace

bool try_replay(Request& request, const ProgramCache::Variants& variants) {
  Tensors arguments;
  bool knows_arguments = false;
  for (const VariantRef& variant : variants) {
    // The host's guards cost most, so variants for other shapes are ruled out without them.
    if (!suits(*variant, request) ||
        (knows_arguments && variant->program.signature().rules_out(arguments))) {
      continue;
    }
    arguments.clear();
    knows_arguments = variant->guard->accepts(request.call, arguments);
    BoundTensors bound;
    if (!knows_arguments || !bind(request, variant, arguments, bound)) {
      continue;
    }
    if (is_due_for_a_spot_check(*variant, request)) [[unlikely]] {
      if (spot_check(request, *variant,
                     std::make_shared<SpotCheck>(request.programs, variant, std::move(bound)))) {
        request.programs->calls().add(variant->summary);
        return true;
      }
      continue;
    }
    const ir::SizeScope sizes(bound.symbols);
    if (run_variant(request, variant, bound)) {
      request.programs->calls().add(variant->summary);
      if (variant != variants.front()) {
        request.programs->promote(variant);
      }
      variant->guard->deliver(request.call,
                              std::span(bound.results).first(variant->program.host_results()));
      return true;
    }
  }
  // A check that only led to the other side of a branch is no fault of its program.
  for (const VariantRef& variant : std::exchange(request.failed, {})) {
    if (variant->policy.note_failed_check(variant->replays)) {
      request.programs->withdraw(variant.get());
    }
  }
  return false;
}

std::string why_missed(const Request& request, const ProgramCache::Variants& variants) {
  if (request.failure) {
    return "a check failed: " + redacted(*request.failure);
  }
  if (variants.empty()) {
    return "no program had been compiled yet";
  }
  std::string reason = "saved-tensor hooks came on";
  if (const auto& nearest = request.nearest) {
    const Signature& signature = nearest->variant->program.signature();
    if (nearest->is_hosts_doing && signature.fits_so_far(nearest->arguments, &reason)) {
      return nearest->variant->guard->why_not(request.call);
    }
    if (BoundTensors bound; !nearest->is_hosts_doing) {
      signature.bind(nearest->arguments, bound, &reason);
    }
    return reason;
  }
  const Variant& latest = *variants.front();
  if (latest.modes != request.modes) {
    return latest.modes.difference(request.modes);
  }
  Tensors arguments;
  return latest.guard->accepts(request.call, arguments) ? reason
                                                        : latest.guard->why_not(request.call);
}

}  // namespace stoker::driver
