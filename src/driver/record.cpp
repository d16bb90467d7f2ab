#include "driver/record.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <optional>
#include <utility>
#include <vector>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/results.h"
#include "driver/forward/boundary.h"
#include "driver/forward/checked_backward.h"
#include "driver/forward/recorded_backward.h"
#include "driver/forward/rewind.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::Refusal;

/// One run of the user's code under a recorder.
struct Recording {
  Observation seen;
  /// The host's results, and then those that the trace added.
  std::vector<at::Tensor> results;
  capture::Trace trace;
  std::optional<Boundary> boundary;
  InnerGraph inner;
  CallSummary summary;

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

/// Runs the user's code under a recorder.
capture::Trace observe(const Request& request, const Variant* model, capture::Recorder::Limit limit,
                       Observation& seen, std::vector<at::Tensor>& results) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): isolation resets the original.
  const auto hooks = at::SavedTensorDefaultHooks::get_tls_state();
  const capture::Isolation isolation;
  at::SavedTensorDefaultHooks::set_tls_state(hooks);
  const std::optional<HookCheck> check = check_hooks(request, /*records=*/true);
  capture::Recorder recorder([&request] { return request.call.locate(); });
  recorder.set_limit(std::move(limit));
  {
    const Preparation known = request.call.prepare(model != nullptr ? model->guard.get() : nullptr);
    for (const auto& [position, axis] : known.varying_sizes) {
      request.programs->sizes().expect(
          {capture::SizeSite::Kind::Size, static_cast<uint64_t>(position), axis});
    }
    recorder.sizes().generalize(model != nullptr ? model->program.signature().symbols().as_model()
                                                 : request.programs->varying_sizes());
    for (const at::Tensor& argument : known.arguments) {
      recorder.roots().add_argument(argument);
    }
    for (const NamedTensor& named : known.state) {
      recorder.roots().add_state(named.tensor, named.name);
    }
    for (const at::Tensor& candidate : request.programs->found_state()) {
      recorder.roots().add_candidate(candidate);
    }
    for (const ir::Device device : request.programs->found_devices()) {
      recorder.watch_device(device);
    }
  }
  const int given_arguments = recorder.trace().arguments;
  {
    const capture::Interception interception(&recorder);
    seen = request.call.observe();
  }
  for (const NamedTensor& named : seen.state) {
    recorder.roots().add_late_state(named.tensor, named.name);
  }
  results.assign(seen.results.begin(), seen.results.end());
  capture::Trace trace = std::move(recorder).finish(results);
  trace.made_arguments = trace.arguments - given_arguments;
  return trace;
}

Recording make_recording(const Request& request, const Variant* model,
                         capture::Recorder::Limit limit) {
  Recording recording{.summary = {.modes = request.modes}};
  capture::Trace& trace = recording.trace;
  try {
    trace = observe(request, model, std::move(limit), recording.seen, recording.results);
  } catch (...) {
    request.call.complete();
    throw;
  }
  const ir::SizeScope sizes(trace.symbols.env.hints());
  if (recording.seen.has_learnt) {
    request.programs->note_learning();
  }
  request.programs->judge(recording.seen.replayability, /*in_backward=*/false);
  request.programs->budget()->note_eager(tensor_cost(trace.progress.work));
  if (request.hooked && trace.ran_backward) {
    trace.refuse(
        {.cause = "it runs a backward pass under saved-tensor hooks that were set outside it",
         .remedy = "Set the hooks inside the function."});
  }
  request.programs->learn_state(trace);
  if (model == nullptr) {
    request.programs->learn_sizes(trace.symbols);
  }
  if (request.programs->settings().pure) {
    capture::unguard_unused_grads(trace);
  }
  if (request.programs->settings().unwatched) {
    capture::refuse_escapes(trace);
  }
  if (!trace.refusal) {
    recording.boundary = find_boundary(trace, recording.results, recording.inner);
  }
  if (recording.boundary && recording.seen.set_saved_tensor_hooks) {
    recording.boundary->has_host_code = true;
  }
  return recording;
}

/// Within the policy's limit, and at its expense even if the user's code throws.
Recording make_charged_recording(const Request& request, const std::string& cause) {
  ProgramCache& programs = *request.programs;
  Progress progress;
  const auto charge = c10::make_scope_exit([&] {
    programs.with_policy([&](RecordingPolicy& policy) { policy.note_recording(progress, cause); });
  });
  const Settings& settings = programs.settings();
  Recording recording = make_recording(request, nullptr, [&](const Progress& so_far) {
    progress = so_far;
    return RecordingPolicy::limit(settings.demand(), settings.descends, so_far);
  });
  progress = recording.trace.progress;
  return recording;
}

/// Returns the recording if it may be replayed. Otherwise the recording policy
/// gets any refusal, and may back off or stop.
std::shared_ptr<Capture> accept_recording(const std::shared_ptr<ProgramCache>& programs,
                                          Recording& recording) {
  const Observation& seen = recording.seen;
  const capture::Trace& trace = recording.trace;
  const auto refuse = [&](const Refusal& refusal, Severity severity) {
    programs->note_refusal(refusal, severity);
    return nullptr;
  };
  if (seen.replayability.refusal && !seen.replayability.provisional) {
    return refuse(*seen.replayability.refusal, Severity::Final);
  }
  if (trace.is_too_long) {
    return seen.replayability.refusal ? refuse(*seen.replayability.refusal, Severity::Transient)
                                      : refuse(trace.refusal.value(), Severity::Final);
  }
  if (trace.refusal) {
    return refuse(*trace.refusal,
                  trace.refusal_is_transient ? Severity::Transient : Severity::Lasting);
  }
  if (const auto loss = programs->with_policy([&](RecordingPolicy& policy) {
        return policy.loss(trace.progress, at::globalContext().deterministicAlgorithms());
      })) {
    return refuse(*loss, Severity::Lasting);
  }
  std::shared_ptr<Capture> capture;
  const capture::Symbols symbols = trace.symbols;
  try {
    capture = recording.functionalize();
  } catch (const capture::Inexpressible& error) {
    return refuse(seen.replayability.refusal.value_or(error.refusal), Severity::Transient);
  } catch (const InternalError& error) {
    programs->note_fault(symbols, error);
    return nullptr;
  } catch (const std::exception& error) {
    return refuse(compiler_fault(error), Severity::Lasting);
  }
  // A pass with no program may come at any time. Serving the calls inside is better than raising.
  if (programs->settings().descends) {
    if (const std::optional<Refusal> refusal = overwrite_refusal(*capture)) {
      return refuse(*refusal, Severity::Lasting);
    }
  }

  const ProgramCache::KeyHistory earlier = programs->count_recording(capture->key);
  const bool agreed =
      (programs->settings().pure && capture->trace.warnings.empty()) || earlier.recordings > 0;
  const std::optional<Refusal> difference =
      agreed ? std::nullopt : programs->compare_with_last(*capture);
  // An op that is to blame will not settle, in a call that is past its first.
  if (difference && difference->where.call >= 0 &&
      programs->settings().demand() == Demand::Chosen) {
    return refuse(*difference, Severity::Lasting);
  }
  if (seen.replayability.refusal || difference) {
    return refuse(seen.replayability.refusal ? *seen.replayability.refusal : *difference,
                  Severity::Transient);
  }
  if (agreed && !capture->trace.complete) {
    return refuse(capture::new_state_refusal(), Severity::Transient);
  }
  if (!agreed) {
    return nullptr;
  }
  capture->outline = std::make_shared<const Outline>(capture->trace, seen.effects);
  return capture;
}

void compile(const Request& request, const Capture& capture) {
  VariantRef variant;
  request.call.unlocked([&] {
    request.programs->try_compile(capture.trace.symbols,
                                  [&] { variant = request.programs->compiler().compile(capture); });
  });
  if (variant) {
    request.programs->publish(std::move(variant));
  }
}

}  // namespace

void record(const Request& request, const std::string& cause) {
  request.programs->counters().add(&Stats::recordings);
  const Stats stats = request.programs->counters().read();
  request.programs->note(concat("recording ", stats.recordings, ": ", cause));

  Recording recording = make_charged_recording(request, cause);
  const ir::Dims hints(recording.trace.symbols.env.hints());
  const ir::SizeScope sizes(hints);
  const std::shared_ptr<Capture> capture = accept_recording(request.programs, recording);
  request.programs->calls().add(recording.summary);
  const bool awaits_backward = capture && can_record_backward(*capture);
  if (capture &&
      (!awaits_backward || request.programs->lookup(capture->key).went_without_backward)) {
    compile(request, *capture);
  }
  if (awaits_backward) {
    attach_recorded_backward(request.programs, capture, std::move(recording.inner),
                             recording.results);
    recording.deliver(request.call, *capture);
  } else {
    request.call.complete();
  }
  if (const auto refusal = request.programs->refusal()) {
    report_refusal(request, *refusal);
  }
}

bool spot_check(Request& request, const Variant& variant, const std::shared_ptr<SpotCheck>& check) {
  std::optional<std::string> failure;
  request.call.unlocked([&] { failure = check->prepare(); });
  if (failure) {
    request.failure = std::move(failure);
    return false;
  }
  Recording recording = make_recording(request, &variant, nullptr);
  const ir::Dims hints(recording.trace.symbols.env.hints());
  const ir::SizeScope sizes(hints);
  const bool is_comparable = recording.trace.symbols.is_like(variant.program.signature().symbols());
  const Outline outline(recording.trace, std::move(recording.seen.effects));
  std::shared_ptr<Capture> capture;
  try {
    capture = recording.trace.refusal ? nullptr : recording.functionalize();
  } catch (const capture::Inexpressible&) {  // NOLINT(bugprone-empty-catch): its ops still count
  }
  // Sizes that are equal by chance make another trace.
  const bool agrees =
      is_comparable && check->compare(outline, recording.seen.replayability, capture.get());
  request.programs->counters().add(&Stats::spot_checks);
  request.programs->counters().add(&Stats::replays, request.programs->checks_every_call() ? 1 : 0);
  if (agrees && can_record_backward(*capture)) {
    attach_checked_backward(check, request.programs, capture, std::move(recording.inner),
                            recording.results);
    recording.deliver(request.call, *capture);
  } else {
    request.call.complete();
  }
  if (check->finding()) {
    check->raise_if_strict();
    report_refusal(request, *check->finding());
  }
  return true;
}

}  // namespace stoker::driver
