#include "driver/function.h"

#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <functional>
#include <optional>
#include <utility>

#include "capture/interception.h"
#include "capture/recording.h"
#include "cuda/gpu/nvidia.h"
#include "driver/explain.h"
#include "driver/forward/compiled_backward.h"
#include "driver/record.h"
#include "driver/replay.h"
#include "support/environment.h"

namespace stoker::driver {
namespace {

void run_eagerly(const Request& request, bool may_descend = false) {
  ProgramCache& programs = *request.programs;
  programs.calls().add({.modes = request.modes});
  const Settings& settings = programs.settings();
  programs.counters().add(&Stats::eager_calls, settings.demand() == Demand::Chosen ? 0 : 1);
  // Descent keeps count of what it runs.
  if (!may_descend || !settings.descends) {
    programs.budget()->note_eager(
        programs.with_policy([](RecordingPolicy& policy) { return tensor_cost(policy.work()); }));
  }
  const capture::Interception unrecorded(nullptr);
  may_descend ? request.call.descend() : request.call.run();
}

/// Why the policy does not want the call recorded, if it does not.
std::optional<capture::Refusal> ask_policy(const Request& request) {
  ProgramCache& programs = *request.programs;
  if (auto reason = programs.with_policy(std::mem_fn(&RecordingPolicy::skip_reason))) {
    return reason;
  }
  const uint64_t own = request.call.shapes();
  const uint64_t shapes = request.call.has_symbolic_shapes() ? own : programs.class_of_shapes(own);
  const int64_t replays = programs.counters().read().replays;
  return programs.with_policy([&](RecordingPolicy& policy) {
    return policy.admits(shapes, replays) ? std::nullopt : policy.refusal();
  });
}

}  // namespace

class Function::Impl {
 public:
  explicit Impl(Settings settings)
      : programs(std::make_shared<ProgramCache>(std::move(settings))) {}

  void serve(Call& call) {
    if (capture::is_recording() || capture::Diversion::is_on() || is_rerunning() ||
        call.is_nested()) {
      call.run();
      return;
    }
    if (disabled_) {
      programs->counters().add(&Stats::eager_calls);
      call.run();
      return;
    }
    const capture::RetryScope retries;
    const capture::FreshCasts casts;
    Request request{call, programs};
    if (request.hooked ? serve_under_hooks(request) : try_replay(request, *programs->variants())) {
      return;
    }
    // A recording reads the device's memory, which would break the user's CUDA graph.
    if (cuda::is_being_captured()) {
      run_eagerly(request);
      return;
    }
    std::optional<capture::Refusal> refusal = request.modes.refusal(call.guards_function_modes());
    if (request.hooked && request.hooks->is_lossy() && c10::GradMode::is_enabled()) {
      refusal = lossy_hooks_refusal();
    } else if (request.declined && (!request.hooked || request.hooks->has_been_tried())) {
      const std::optional<HookCheck> check = check_hooks(request, /*records=*/false);
      run_eagerly(request);
      return;
    }
    if (refusal) {
      report_refusal(request, *refusal);
      run_eagerly(request);
      return;
    }
    if (c10::GradMode::is_enabled() &&
        programs->with_policy(std::mem_fn(&RecordingPolicy::awaits_backward))) {
      run_eagerly(request);
      return;
    }
    if (const auto reason = ask_policy(request)) {
      report_refusal(request, *reason);
      run_eagerly(request, /*may_descend=*/true);
      return;
    }
    const std::string cause = why_missed(request, *programs->variants());
    request.nearest.reset();
    record(request, cause);
  }

  const std::shared_ptr<ProgramCache> programs;

 private:
  /// Returns false if the call is left to be served as any miss is. See Note [Inside a checkpoint].
  bool serve_under_hooks(Request& request) {
    const HookIdentity& hooks = request.hook_identity = request.call.identify_hooks();
    request.hooks = programs->hook_record(hooks);
    const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
    ProgramCache::Variants candidates = *programs->variants();
    if (hooks.recomputation) {
      const VariantRef served_by = hooks.checkpoint->next(programs.get(), *hooks.recomputation);
      candidates.assign(served_by ? 1 : 0, served_by);
    } else if (hooks.checkpoint) {
      hooks.checkpoint->add_call(programs.get());
    } else if (in_backward) {
      was_recomputed_by_hooks_ = true;
    }
    request.was_recomputed_by_hooks = was_recomputed_by_hooks_;
    if (try_replay(request, candidates)) {
      return true;
    }
    // The checkpoint would hand eager's saved tensors to the program in place of its own.
    TORCH_CHECK(!hooks.recomputation || candidates.empty() || !candidates.front()->boundary,
                "stoker: a checkpoint cannot recompute a compiled call as it ran, because ",
                why_missed(request, candidates),
                ". Make that change after the backward pass, or compile the function that calls "
                "`checkpoint`.");
    if (in_backward || hooks.recomputation) {
      run_eagerly(request);
    }
    return in_backward || hooks.recomputation;
  }

  const bool disabled_ = env_flag("STOKER_DISABLE");
  std::atomic<bool> was_recomputed_by_hooks_ = false;
};

Function::Function(Settings settings) : impl_(std::make_shared<Impl>(std::move(settings))) {}
Function::~Function() = default;

void Function::operator()(Call& call) { impl_->serve(call); }

std::string Function::explain(const ExplainOptions& options) const {
  return driver::explain(*impl_->programs, options);
}
std::string Function::graph(std::string_view stage) const {
  return graph_text(*impl_->programs, stage);
}
void Function::report(const std::string& path) const { write_report(*impl_->programs, path); }
Stats Function::stats() const { return impl_->programs->counters().read(); }

ProgramCache& Function::programs() const { return *impl_->programs; }

void Function::visit_guards(
    c10::function_ref<void(const std::shared_ptr<HostGuard>&)> visit) const {
  const auto variants = impl_->programs->variants();
  for (const VariantRef& variant : *variants) {
    // One that an autograd node also holds is alive whatever becomes of the function.
    if (variant.use_count() == 1) {
      visit(variant->guard);
    }
  }
}

void Function::clear() { impl_->programs->clear(); }

}  // namespace stoker::driver
