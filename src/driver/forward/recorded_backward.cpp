// Reads and edits PyTorch's private autograd graph.

#include "driver/forward/recorded_backward.h"

#include <algorithm>
#include <set>
#include <utility>

#include "capture/interception.h"
#include "capture/logged_call.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "driver/forward/boundary.h"
#include "driver/forward/call_node.h"
#include "driver/forward/rewind.h"
#include "driver/program/aliases.h"
#include "runtime/aten_types.h"

namespace stoker::driver {
namespace {

using capture::Result;

class RecordedBackward final : public CallBackward {
 public:
  RecordedBackward(const std::shared_ptr<ProgramCache>& programs,
                   std::shared_ptr<const Capture> forward, InnerGraph inner)
      : CallBackward(std::make_shared<const Boundary>(forward->boundary.value())),
        programs_(programs),
        forward_(std::move(forward)),
        roots_(lock_roots(forward_->trace)),
        forecast_(forward_->wiring.memory, roots_),
        published_(programs->lookup(forward_->key).published) {
    set_eager_graph(std::move(inner));
    set_awaited(true);
  }
  RecordedBackward(const RecordedBackward&) = delete;
  RecordedBackward& operator=(const RecordedBackward&) = delete;
  ~RecordedBackward() override { stop_recording(); }

  std::string name() const override { return "StokerRecordedBackward"; }

 private:
  std::optional<variable_list> run_compiled(variable_list& gradients, const Wanted& wanted,
                                            Handover* /*handover*/) override {
    set_awaited(false);
    const std::shared_ptr<ProgramCache> programs = programs_.lock();
    if (!forward_ || !programs || programs->lookup(forward_->key).published != published_) {
      stop_recording();
      return std::nullopt;
    }
    // A recording runs the whole graph.
    if (c10::GradMode::is_enabled() || skips_host_code(gradients, wanted)) {
      prepare_eager_graph();
      return std::nullopt;
    }
    std::vector<bool> given;
    std::ranges::transform(gradients, std::back_inserter(given), &at::Tensor::defined);
    if (may_meet_freed_nodes(gradients) || !seen_.insert(given).second) {
      return std::nullopt;
    }
    if (capture::is_recording()) {
      capture::refuse(
          {.cause = "it runs the backward pass of a forward that is still being recorded",
           .remedy = "This passes once that forward is compiled."},
          /*is_transient=*/true);
    }
    InnerGraph inner = eager_graph();
    inner.wanted = wanted;
    // A hook that starts another pass must not free these.
    const auto forward = forward_;
    const std::vector<at::Tensor> roots = roots_;
    RecordedPass pass = record_backward(*programs, *forward, std::move(inner), roots,
                                        std::move(gradients), keeps_graph(), predecessor());
    if (pass.variant) {
      variant_ = pass.variant;
      ++published_;
    }
    // Other results may have passes of their own to come.
    if (given.size() == 1 || (!keeps_graph() && std::ranges::count(given, false) == 0)) {
      stop_recording();
    }
    return std::move(pass.gradients);
  }

  /// The variant that an earlier pass through this call gave.
  Predecessor predecessor() const {
    Predecessor earlier{.variant = variant_.lock()};
    for (int root = 0; root < std::ssize(roots_); ++root) {
      earlier.roots.emplace_back(root);
    }
    return earlier;
  }

  /// After a replay, this pass would have been a rerun.
  void prepare_eager_graph() override {
    const std::shared_ptr<ProgramCache> programs = programs_.lock();
    const bool is_first_pass = programs && forward_ && seen_.empty() &&
                               programs->lookup(forward_->key).published == published_;
    if (is_first_pass && programs->settings().demand() == Demand::Chosen) {
      programs->note_refusal({.cause = "its results are differentiated twice, or only in part",
                              .remedy = "Put the forward and the backward pass in one function."},
                             Severity::Lasting);
      forward_.reset();
    } else if (is_first_pass && forecast_.would_fail(roots_)) {
      programs->note_refusal(update_refusal(), Severity::Lasting);
      forward_.reset();
    }
    stop_recording();
  }

  void set_awaited(bool is_awaited) {
    const auto programs = programs_.lock();
    if (std::exchange(is_awaited_, is_awaited) != is_awaited && programs) {
      programs->with_policy(
          [&](RecordingPolicy& policy) { policy.add_awaited_backwards(is_awaited ? 1 : -1); });
    }
  }

  /// Lets the forward be compiled alone, if no pass came that could be recorded.
  void stop_recording() {
    set_awaited(false);
    if (const auto programs = programs_.lock(); programs && forward_ && seen_.empty()) {
      programs->note_no_backward(forward_->key);
    }
    forward_.reset();
    roots_.clear();
  }

  std::weak_ptr<ProgramCache> programs_;
  /// Null once no more passes will be recorded.
  std::shared_ptr<const Capture> forward_;
  std::vector<at::Tensor> roots_;
  RerunForecast forecast_;
  /// For each pass so far, which results had gradients.
  std::set<std::vector<bool>> seen_;
  std::weak_ptr<const Variant> variant_;
  int published_;
  /// Until the first backward pass comes.
  bool is_awaited_ = false;
};

VariantRef compile_backward(ProgramCache& programs, const Capture& forward, capture::Trace trace,
                            const WatchedBackward& watched, const Predecessor& predecessor) {
  const Variant* replaced = predecessor.variant.get();
  const Replayability& replayability = watched.replayability;
  const auto refuse = [&](const capture::Refusal& refusal, bool is_transient) {
    programs.note_refusal(refusal, is_transient ? Severity::Transient : Severity::Final);
    // Plain eager calls are cheaper than a replay and a rerun.
    if (programs.refusal()) {
      programs.withdraw(replaced);
    }
    return nullptr;
  };
  programs.learn_state(trace);
  if (replayability.refusal && !replayability.provisional) {
    return refuse(*replayability.refusal, false);
  }
  if (trace.refusal) {
    return refuse(*trace.refusal, trace.refusal_is_transient);
  }
  capture::unguard_unused_grads(trace);
  VariantRef variant;
  const capture::Symbols symbols = trace.symbols;
  programs.learn_sizes(symbols);
  const bool succeeded = programs.try_compile(symbols, [&] {
    const JointCapture joint(forward, std::move(trace));
    const bool needs_second_recording =
        (forward.boundary->has_host_code && !programs.settings().pure) ||
        !joint.trace.warnings.empty();
    if (needs_second_recording && programs.count_recording(joint.key).recordings == 0) {
      refuse({.cause = "its backward pass does something else on each call",
              .remedy = "Keep custom backwards and hooks free of values that vary."},
             true);
    } else if (replayability.refusal) {
      refuse(*replayability.refusal, true);
    } else if (!joint.trace.complete) {
      refuse(capture::new_state_refusal(), true);
    } else {
      variant = programs.compiler().compile(forward, joint, watched, predecessor);
      if (replaced != nullptr) {
        variant->policy.succeed(replaced->policy, replaced->replays);
      }
      programs.publish(variant, replaced);
    }
  });
  if (!succeeded) {
    programs.withdraw(replaced);
  }
  return variant;
}

}  // namespace

bool can_record_backward(const Capture& forward) {
  return forward.boundary && forward.boundary->overwritten.empty();
}

void renew_results(const Capture& forward, std::vector<at::Tensor>& results) {
  const capture::Trace& trace = forward.trace;
  const std::vector<int>& differentiable = forward.boundary.value().results;
  for (const int i : differentiable) {
    results[i] = results[i].tensor_data();
  }
  for (const int i : differentiable) {
    const Result& result = trace.results[i];
    if (result.view_of_root || result.view_of_result) {
      const at::Tensor base = result.view_of_root
                                  ? capture::lock(trace.roots[*result.view_of_root].tensor)
                                  : results[*result.view_of_result];
      results[i] = as_view_of(results[i], base, result.creation);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const std::optional<int> twin = trace.results[i].is_result) {
      results[i] = results[*twin];
    }
  }
}

void attach_recorded_backward(const std::shared_ptr<ProgramCache>& programs,
                              std::shared_ptr<const Capture> forward, InnerGraph inner,
                              std::vector<at::Tensor>& results) {
  renew_results(*forward, results);
  edge_list roots = inner.boundary;
  std::make_shared<RecordedBackward>(programs, std::move(forward), std::move(inner))
      ->attach(results, std::move(roots));
}

TracedPass trace_backward(ProgramCache& programs, const Capture& forward, InnerGraph inner,
                          std::span<const at::Tensor> roots, variable_list gradients,
                          bool keep_graph) {
  capture::Recorder recorder(forward.trace, [] { return capture::Location{}; });
  recorder.sizes().generalize(programs.varying_sizes());
  for (size_t i = 0; at::Tensor& gradient : gradients) {
    // The recording must not depend on what this gradient happens to alias.
    gradient = capture::exact_copy(gradient);
    const Result& result = forward.trace.results[forward.boundary->results[i++]];
    if (gradient.defined()) {
      recorder.sizes().set_sizes(
          gradient, (result.is_root ? forward.trace.roots[*result.is_root].region : result.region)
                        .type.sizes);
    }
    recorder.roots().add_argument(gradient);
  }
  for (const at::Tensor& root : roots) {
    recorder.roots().add_argument(root);
  }
  for (const at::Tensor& candidate : programs.found_state()) {
    recorder.roots().add_candidate(candidate);
  }
  // The program gives the gradients of all roots, but only what leads to the wanted ones is freed.
  const InnerGraph whole{.roots = inner.roots, .boundary = inner.boundary};
  const bool is_partial = std::ranges::count(inner.wanted, false) > 0;
  variable_list results;
  WatchedBackward watched;
  {
    const capture::Interception interception(&recorder);
    const auto run = [&] {
      results = run_inner_graph(whole, gradients, keep_graph || is_partial, false);
    };
    if (forward.boundary->has_host_code) {
      watched = forward.guard->watch_backward(run);
      programs.judge(watched.replayability, /*in_backward=*/true);
    } else {
      run();
    }
  }
  const size_t count = results.size();
  capture::Trace trace = std::move(recorder).finish(results);
  results.resize(count);
  if (is_partial && !keep_graph) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      inner.roots[i] = gradients[i].defined() ? inner.roots[i] : Edge();
    }
    release_inner_graph(inner);
  }
  return {std::move(results), std::move(trace), std::move(watched)};
}

RecordedPass record_backward(ProgramCache& programs, const Capture& forward, InnerGraph inner,
                             std::span<const at::Tensor> roots, variable_list gradients,
                             bool keep_graph, const Predecessor& predecessor) {
  TracedPass pass =
      trace_backward(programs, forward, std::move(inner), roots, std::move(gradients), keep_graph);
  const capture::Interception unrecorded(nullptr);
  return {std::move(pass.gradients),
          compile_backward(programs, forward, std::move(pass.trace), pass.watched, predecessor)};
}

}  // namespace stoker::driver
