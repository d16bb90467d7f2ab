#include "driver/function.h"

#include <stoker/errors.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>

#include "autograd/boundary.h"
#include "autograd/checked_node.h"
#include "autograd/forward_node.h"
#include "autograd/recorded_node.h"
#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/results.h"
#include "driver/explain.h"
#include "driver/ledger.h"
#include "driver/spot_check.h"
#include "support/check.h"
#include "support/log.h"
#include "support/redact.h"

namespace stoker::driver {
namespace {

using capture::Refusal;

/// A variant whose checks fail more often than they pass costs more than it saves.
constexpr int64_t kFailuresForgiven = 8;

/// The circumstances of one call.
struct Situation {
  capture::Modes modes = capture::Modes::current();
  bool hooked = capture::has_saved_tensor_hooks();
  HookIdentity hook_identity;
  /// Null unless it is hooked. See Note [Saved-tensor hooks].
  std::shared_ptr<HookRecord> hooks;
  /// A variant fitted, but the call is better run eagerly.
  bool declined = false;
  /// The check that failed, if a variant got that far.
  std::optional<std::string> failure;
};

/// One run of the user's code under a recorder.
struct Recording {
  Observation seen;
  /// The host's results, and then those that the trace added.
  std::vector<at::Tensor> results;
  capture::Trace trace;
  std::optional<Boundary> boundary;
  autograd::InnerGraph inner;
  CallSummary summary{.modes = capture::Modes::current()};

  /// Takes the trace. Throws `capture::Inexpressible`.
  std::shared_ptr<Capture> functionalize() {
    auto capture = std::make_shared<Capture>(std::move(trace), seen.guard, seen.result_shape);
    capture->boundary = std::move(boundary);
    summary = capture->summary;
    return capture;
  }

  /// Ends a call whose results have been given new autograd nodes.
  void deliver(Call& call, const Capture& capture) {
    seen.guard->deliver(call, std::span(results).first(capture.trace.host_results));
  }
};

}  // namespace

class Function::Impl {
 public:
  explicit Impl(Settings settings) : ledger(std::make_shared<Ledger>(std::move(settings))) {}

  void serve(Call& call) {
    if (capture::is_recording() || autograd::is_rerunning()) {
      call.run();
      return;
    }
    if (disabled_) {
      ledger->counters().add(&Stats::eager_calls);
      call.run();
      return;
    }
    const capture::RetryScope retries;
    const capture::FreshCasts casts;
    Situation situation;
    if (situation.hooked ? serve_under_hooks(call, situation)
                         : replay(call, *ledger->variants(), situation)) {
      return;
    }
    std::optional<Refusal> refusal = situation.modes.refusal();
    if (situation.hooked && situation.hooks->is_lossy() && c10::GradMode::is_enabled()) {
      refusal = lossy_hooks_refusal();
    } else if (situation.declined && (!situation.hooked || situation.hooks->has_been_tried())) {
      const std::optional<HookCheck> check = check_hooks(call, situation, /*records=*/false);
      run_eagerly(call);
      return;
    }
    if (!refusal) {
      refusal = ledger->with_pacer([](Pacer& pacer) { return pacer.hold(); });
    }
    if (refusal) {
      report(call, *refusal);
      run_eagerly(call);
      return;
    }
    record(call, situation);
  }

  const std::shared_ptr<Ledger> ledger;

 private:
  /// Returns false if the call is left to be served as any miss is. See Note [Inside a checkpoint].
  bool serve_under_hooks(Call& call, Situation& situation) {
    const HookIdentity& hooks = situation.hook_identity = call.identify_hooks();
    situation.hooks = ledger->hook_record(hooks);
    const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
    Ledger::Variants candidates = *ledger->variants();
    if (hooks.recomputation) {
      const VariantRef served_by = hooks.checkpoint->next(this, *hooks.recomputation);
      candidates.assign(served_by ? 1 : 0, served_by);
    } else if (hooks.checkpoint) {
      hooks.checkpoint->add_call(this);
    } else if (in_backward) {
      was_recomputed_by_hooks_ = true;
    }
    if (replay(call, candidates, situation)) {
      return true;
    }
    if (in_backward || hooks.recomputation) {
      run_eagerly(call);
    }
    return in_backward || hooks.recomputation;
  }

  bool replay(Call& call, const Ledger::Variants& variants, Situation& situation) {
    Tensors arguments;
    bool knows_arguments = false;
    for (const VariantRef& variant : variants) {
      // The host's guards cost most, so variants for other shapes are weeded out without them.
      if (!suits(*variant, situation) ||
          (knows_arguments && variant->program.signature().rules_out(arguments))) {
        continue;
      }
      arguments.clear();
      knows_arguments = variant->guard->accepts(call, arguments);
      Frame frame;
      if (!knows_arguments || !variant->program.signature().bind(arguments, frame)) {
        continue;
      }
      if (is_due_for_a_spot_check(*variant, situation)) [[unlikely]] {
        if (spot_check(call, std::make_shared<SpotCheck>(ledger, variant, std::move(frame)),
                       situation)) {
          ledger->calls().add(variant->summary);
          return true;
        }
      } else if (run(call, variant, frame, situation)) {
        ledger->calls().add(variant->summary);
        if (variant != variants.front()) {
          ledger->promote(variant);
        }
        variant->guard->deliver(call,
                                std::span(frame.results).first(variant->program.host_results()));
        return true;
      }
    }
    return false;
  }

  static bool suits(const Variant& variant, const Situation& situation) {
    return variant.modes == situation.modes && !(situation.hooked && variant.ran_backward);
  }

  /// A recording under hooks would have to show them its tensors, and check them.
  bool is_due_for_a_spot_check(const Variant& variant, const Situation& situation) const {
    return (variant.replays.load(std::memory_order_relaxed) >=
                variant.next_spot_check.load(std::memory_order_relaxed) ||
            ledger->checks_every_call()) &&
           !situation.hooked;
  }

  bool should_replay_forward(const Variant& variant, const Frame& frame,
                             const Situation& situation) const {
    const HookIdentity& hooks = situation.hook_identity;
    if (situation.hooked && !hooks.checkpoint &&
        (was_recomputed_by_hooks_ || !situation.hooks->is_lossless())) {
      return false;
    }
    return hooks.recomputation ||
           (autograd::can_afford_watches(variant, frame) && variant.reruns.admit());
  }

  static std::optional<HookCheck> check_hooks(Call& call, const Situation& situation,
                                              bool records) {
    return situation.hooked && (records || !situation.hook_identity.checkpoint)
               ? std::optional<HookCheck>(std::in_place, call, situation.hooks, records)
               : std::nullopt;
  }

  bool run(Call& call, const VariantRef& variant, Frame& frame, Situation& situation) {
    const Program& program = variant->program;
    std::optional<autograd::StartingState> start;
    if (variant->boundary) {
      if (!autograd::may_overwrite(*variant, frame)) {
        return false;
      }
      if (!should_replay_forward(*variant, frame, situation)) {
        situation.declined = true;
        return false;
      }
      start.emplace(*variant, frame);
    }
    frame.call = &call;
    frame.guard = variant->guard.get();
    Outcome outcome;
    call.unlocked([&] { outcome = program.run(frame); });
    ledger->counters().add(&Stats::aten_calls, outcome.aten_calls);
    if (outcome.failure) {
      situation.failure = std::move(outcome.failure);
      if (++variant->failures > variant->replays + kFailuresForgiven) {
        ledger->withdraw(variant.get());
      }
      return false;
    }
    ledger->counters().add(&Stats::replays);
    variant->replays.fetch_add(1, std::memory_order_relaxed);
    if (const HookIdentity& hooks = situation.hook_identity;
        hooks.checkpoint && !hooks.recomputation) {
      hooks.checkpoint->note_replay(this, variant);
    }
    if (start) {
      autograd::make_differentiable_results(ledger, variant, frame, std::move(*start),
                                            situation.hooks);
    } else {
      program.make_results(frame);
    }
    program.store(frame);
    return true;
  }

  std::string why_missed(Call& call, const Situation& situation) const {
    if (situation.failure) {
      return "a check failed: " + redacted(*situation.failure);
    }
    const auto variants = ledger->variants();
    if (variants->empty()) {
      return "no program had been compiled yet";
    }
    const Variant& latest = *variants->front();
    if (latest.modes != situation.modes) {
      return latest.modes.difference(situation.modes);
    }
    Tensors arguments;
    if (!latest.guard->accepts(call, arguments)) {
      return latest.guard->why_not(call);
    }
    Frame frame;
    std::string reason = "saved-tensor hooks came on";
    latest.program.signature().bind(arguments, frame, &reason);
    return reason;
  }

  /// Raises under `fullgraph`, and otherwise warns once.
  void report(Call& call, Refusal refusal) {
    if (refusal.where.file.empty()) {
      refusal.where = call.locate();
    }
    const Settings& settings = ledger->settings();
    if (settings.fullgraph) {
      throw Unsupported(
          concat("stoker cannot compile ", settings.name, " because ", to_text(refusal)));
    }
    if (ledger->should_warn()) {
      call.warn(refusal.where,
                concat("stoker runs ", settings.name, " eagerly because ", to_text(refusal)));
    }
  }

  void run_eagerly(Call& call) {
    ledger->calls().add({.modes = capture::Modes::current()});
    ledger->counters().add(&Stats::eager_calls);
    const capture::Interception unrecorded(nullptr);
    call.run();
  }

  void record(Call& call, const Situation& situation) {
    const std::string cause = why_missed(call, situation);
    ledger->counters().add(&Stats::recordings);
    const Stats stats = ledger->counters().read();
    ledger->note(concat("recording ", stats.recordings, ": ", cause));

    Recording recording = make_recording(call, situation);
    const std::shared_ptr<Capture> capture = weigh(recording, cause);
    ledger->calls().add(recording.summary);
    const bool awaits_backward = capture && autograd::can_record_backward(*capture);
    if (capture && (!awaits_backward || ledger->lookup(capture->key).went_without_backward)) {
      compile(call, *capture);
    }
    if (awaits_backward) {
      autograd::attach_recorded_backward(ledger, capture, std::move(recording.inner),
                                         recording.results);
      recording.deliver(call, *capture);
    } else {
      call.complete();
    }
    if (const auto refusal = ledger->refusal()) {
      report(call, *refusal);
    }
  }

  /// Serves the call, unless one of the variant's checks is known to fail. See Note [Spot checks].
  bool spot_check(Call& call, const std::shared_ptr<SpotCheck>& check, Situation& situation) {
    std::optional<std::string> failure;
    call.unlocked([&] { failure = check->prepare(); });
    if (failure) {
      situation.failure = std::move(failure);
      return false;
    }
    Recording recording = make_recording(call, situation);
    const Outline outline(recording.trace, std::move(recording.seen.effects));
    std::shared_ptr<Capture> capture;
    try {
      capture = recording.trace.refusal ? nullptr : recording.functionalize();
    } catch (const capture::Inexpressible&) {  // NOLINT(bugprone-empty-catch): its ops still count
    }
    const bool agrees = check->compare(outline, recording.seen.verdict, capture.get());
    ledger->counters().add(&Stats::spot_checks);
    ledger->counters().add(&Stats::replays, ledger->checks_every_call() ? 1 : 0);
    if (agrees && autograd::can_record_backward(*capture)) {
      autograd::attach_checked_backward(check, ledger, capture, std::move(recording.inner),
                                        recording.results);
      recording.deliver(call, *capture);
    } else {
      call.complete();
    }
    if (check->finding()) {
      check->raise_if_strict();
      report(call, *check->finding());
    }
    return true;
  }

  Recording make_recording(Call& call, const Situation& situation) {
    Recording recording;
    capture::Trace& trace = recording.trace;
    try {
      trace = observe(call, situation, recording.seen, recording.results);
    } catch (...) {
      call.complete();
      throw;
    }
    if (situation.hooked && trace.ran_backward) {
      trace.refuse(
          {.cause = "it runs a backward pass under saved-tensor hooks that were set outside it",
           .remedy = "Set the hooks inside the function."});
    }
    ledger->learn_state(trace);
    if (ledger->settings().pure) {
      capture::unguard_unused_grads(trace);
    }
    if (ledger->settings().unwatched) {
      capture::refuse_escapes(trace);
    }
    if (!trace.refusal) {
      recording.boundary = autograd::find_boundary(trace, recording.results, recording.inner);
    }
    if (recording.boundary && recording.seen.set_saved_tensor_hooks) {
      recording.boundary->has_host_code = true;
    }
    return recording;
  }

  /// Runs the user's code under a recorder.
  capture::Trace observe(Call& call, const Situation& situation, Observation& seen,
                         std::vector<at::Tensor>& results) {
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): isolation resets the original.
    const auto hooks = at::SavedTensorDefaultHooks::get_tls_state();
    const capture::Isolation isolation;
    at::SavedTensorDefaultHooks::set_tls_state(hooks);
    const std::optional<HookCheck> check = check_hooks(call, situation, /*records=*/true);
    capture::Recorder recorder([&call] { return call.locate(); });
    {
      const Preparation known = call.prepare();
      for (const at::Tensor& argument : known.arguments) {
        recorder.roots().add_argument(argument);
      }
      for (const NamedTensor& state : known.state) {
        recorder.roots().add_state(state.tensor, state.name);
      }
      for (const at::Tensor& candidate : ledger->found_state()) {
        recorder.roots().add_candidate(candidate);
      }
    }
    {
      const capture::Interception interception(&recorder);
      seen = call.observe();
    }
    for (const NamedTensor& state : seen.state) {
      recorder.roots().add_late_state(state.tensor, state.name);
    }
    results.assign(seen.results.begin(), seen.results.end());
    return std::move(recorder).finish(results);
  }

  /// Accounts for a recording, and returns it if it may be replayed.
  std::shared_ptr<Capture> weigh(Recording& recording, const std::string& cause) {
    const Observation& seen = recording.seen;
    const capture::Trace& trace = recording.trace;
    const auto setback = [&](const Refusal& refusal, void (Pacer::*response)(Refusal)) {
      ledger->set_back(refusal, response);
      return nullptr;
    };
    if (seen.verdict.refusal && !seen.verdict.provisional) {
      return setback(*seen.verdict.refusal, &Pacer::stop);
    }
    if (trace.refusal) {
      return setback(*trace.refusal, trace.refusal_may_pass ? &Pacer::strike : &Pacer::rest);
    }
    std::shared_ptr<Capture> capture;
    try {
      capture = recording.functionalize();
    } catch (const capture::Inexpressible& error) {
      return setback(seen.verdict.refusal.value_or(error.refusal), &Pacer::strike);
    } catch (const std::exception& error) {
      return setback(compiler_fault(error), &Pacer::rest);
    }

    const Ledger::Witness earlier = ledger->witness(capture->key);
    // A forward is recorded again and again until its first backward comes, through no fault.
    if (!capture->boundary || earlier.recordings < 2 || earlier.published > 0) {
      const int64_t replays = ledger->counters().read().replays;
      ledger->with_pacer([&](Pacer& pacer) {
        pacer.charge(replays,
                     {.cause = "it keeps needing new recordings, lately as " + cause,
                      .remedy = "Pad to fewer shapes, and pass numbers that vary as tensors."});
      });
    }
    const bool agreed =
        (ledger->settings().pure && capture->trace.warnings.empty()) || earlier.recordings > 0;
    const std::optional<Refusal> difference =
        agreed ? std::nullopt : ledger->compare_with_last(*capture);
    if (seen.verdict.refusal || difference) {
      return setback(seen.verdict.refusal ? *seen.verdict.refusal : *difference, &Pacer::strike);
    }
    if (agreed && !capture->trace.complete) {
      return setback(capture::new_state_refusal(), &Pacer::strike);
    }
    if (!agreed) {
      return nullptr;
    }
    capture->outline = std::make_shared<const Outline>(capture->trace, seen.effects);
    return capture;
  }

  void compile(Call& call, const Capture& capture) {
    VariantRef variant;
    call.unlocked([&] { ledger->attempt([&] { variant = ledger->compiler().compile(capture); }); });
    if (variant) {
      ledger->publish(std::move(variant));
    }
  }

  const bool disabled_ = env_flag("STOKER_DISABLE");
  /// See Note [Inside a checkpoint].
  std::atomic<bool> was_recomputed_by_hooks_ = false;
};

Function::Function(Settings settings) : impl_(std::make_shared<Impl>(std::move(settings))) {}
Function::~Function() = default;

void Function::operator()(Call& call) { impl_->serve(call); }

std::string Function::explain() const { return driver::explain(*impl_->ledger); }
std::string Function::graph(std::string_view stage) const {
  return graph_text(*impl_->ledger, stage);
}
void Function::report(const std::string& path) const { write_report(*impl_->ledger, path); }
Stats Function::stats() const { return impl_->ledger->counters().read(); }

Ledger& Function::ledger() const { return *impl_->ledger; }

void Function::visit_guards(
    c10::function_ref<void(const std::shared_ptr<HostGuard>&)> visit) const {
  const auto variants = impl_->ledger->variants();
  for (const VariantRef& variant : *variants) {
    // One that an autograd node also holds is alive whatever becomes of the function.
    if (variant.use_count() == 1) {
      visit(variant->guard);
    }
  }
}

void Function::clear() { impl_->ledger->clear(); }

}  // namespace stoker::driver
