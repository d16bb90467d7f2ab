// Reads and edits PyTorch's private autograd graph.

#include "autograd/recorded_node.h"

#include <algorithm>
#include <set>
#include <utility>

#include "autograd/boundary.h"
#include "autograd/call_node.h"
#include "autograd/rewind.h"
#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "driver/aliases.h"
#include "runtime/aten_types.h"

namespace stoker::autograd {
namespace {

using capture::Result;
using driver::Ledger;
using driver::Pacer;

/// Too few to have paid for compiling the variant.
constexpr int64_t kReplaysOfAShortLife = 16;

/// A copy with the same strides that overlaps nothing, so that the recording depends on no accident
/// of where this gradient lay.
at::Tensor private_copy(const at::Tensor& gradient) {
  if (!gradient.defined() || capture::unsupported_kind(gradient)) {
    return gradient;
  }
  at::Tensor copy = runtime::allocate_tensor(runtime::type_of(gradient));
  std::copy_n(static_cast<const std::byte*>(gradient.const_data_ptr()),
              runtime::type_of(gradient).bytes(), static_cast<std::byte*>(copy.mutable_data_ptr()));
  return copy;
}

class RecordedBackward final : public CallBackward {
 public:
  RecordedBackward(const std::shared_ptr<Ledger>& ledger,
                   std::shared_ptr<const driver::Capture> forward, InnerGraph inner)
      : CallBackward(std::make_shared<const driver::Boundary>(forward->boundary.value())),
        ledger_(ledger),
        forward_(std::move(forward)),
        roots_(lock_roots(forward_->trace)),
        forecast_(forward_->wiring.memory, roots_),
        published_(ledger->lookup(forward_->key).published) {
    set_eager_graph(std::move(inner));
  }
  RecordedBackward(const RecordedBackward&) = delete;
  RecordedBackward& operator=(const RecordedBackward&) = delete;
  ~RecordedBackward() override { stop_recording(); }

  std::string name() const override { return "StokerRecordedBackward"; }

 private:
  std::optional<variable_list> run_compiled(variable_list& gradients,
                                            const Wanted& wanted) override {
    const std::shared_ptr<Ledger> ledger = ledger_.lock();
    if (!forward_ || !ledger || ledger->lookup(forward_->key).published != published_) {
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
          /*may_pass=*/true);
    }
    InnerGraph inner = eager_graph();
    inner.wanted = wanted;
    // A hook that starts another pass must not free these.
    const auto forward = forward_;
    const std::vector<at::Tensor> roots = roots_;
    RecordedPass pass = record_backward(*ledger, *forward, std::move(inner), roots,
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
  driver::Predecessor predecessor() const {
    driver::Predecessor earlier{.variant = variant_.lock()};
    for (int root = 0; root < std::ssize(roots_); ++root) {
      earlier.roots.emplace_back(root);
    }
    return earlier;
  }

  /// After a replay, this pass would have been a rerun.
  void prepare_eager_graph() override {
    const std::shared_ptr<Ledger> ledger = ledger_.lock();
    if (ledger && forward_ && seen_.empty() &&
        ledger->lookup(forward_->key).published == published_ && forecast_.would_fail(roots_)) {
      ledger->set_back({.cause = "its backward pass would have to run it again, but its inputs "
                                 "have been changed in place by then",
                        .remedy = "Update them after the backward pass, or out of place."},
                       &Pacer::rest);
      forward_.reset();
    }
    stop_recording();
  }

  /// Lets the forward be compiled alone, if no pass came that could be recorded.
  void stop_recording() {
    if (const auto ledger = ledger_.lock(); ledger && forward_ && seen_.empty()) {
      ledger->note_no_backward(forward_->key);
    }
    forward_.reset();
    roots_.clear();
  }

  std::weak_ptr<Ledger> ledger_;
  /// Null once no more passes will be recorded.
  std::shared_ptr<const driver::Capture> forward_;
  std::vector<at::Tensor> roots_;
  RerunForecast forecast_;
  /// For each pass so far, which results had gradients.
  std::set<std::vector<bool>> seen_;
  std::weak_ptr<const driver::Variant> variant_;
  int published_;
};

driver::VariantRef compile_backward(Ledger& ledger, const driver::Capture& forward,
                                    capture::Trace trace, const driver::WatchedBackward& watched,
                                    const driver::Predecessor& predecessor) {
  const driver::Variant* replaced = predecessor.variant.get();
  const driver::Verdict& verdict = watched.verdict;
  const auto setback = [&](const capture::Refusal& refusal, bool may_pass) {
    ledger.set_back(refusal, may_pass ? &Pacer::strike : &Pacer::stop);
    // Plain eager calls are cheaper than a replay and a rerun.
    if (ledger.refusal()) {
      ledger.withdraw(replaced);
    }
    return nullptr;
  };
  ledger.learn_state(trace);
  if (verdict.refusal && !verdict.provisional) {
    return setback(*verdict.refusal, false);
  }
  if (trace.refusal) {
    return setback(*trace.refusal, trace.refusal_may_pass);
  }
  capture::unguard_unused_grads(trace);
  driver::VariantRef variant;
  const bool succeeded = ledger.attempt([&] {
    const driver::JointCapture joint(forward, std::move(trace));
    const bool needs_witness = (forward.boundary->has_host_code && !ledger.settings().pure) ||
                               !joint.trace.warnings.empty();
    if (needs_witness && ledger.witness(joint.key).recordings == 0) {
      setback({.cause = "its backward pass does something else on each call",
               .remedy = "Keep custom backwards and hooks free of values that vary."},
              true);
    } else if (verdict.refusal) {
      setback(*verdict.refusal, true);
    } else if (!joint.trace.complete) {
      setback(capture::new_state_refusal(), true);
    } else {
      variant = ledger.compiler().compile(forward, joint, watched, predecessor);
      if (replaced != nullptr && replaced->replays < kReplaysOfAShortLife) {
        variant->short_lived_forebears = replaced->short_lived_forebears + 1;
      }
      ledger.publish(variant, replaced);
    }
  });
  if (!succeeded) {
    ledger.withdraw(replaced);
  }
  return variant;
}

}  // namespace

bool can_record_backward(const driver::Capture& forward) {
  return forward.boundary && forward.boundary->overwritten.empty();
}

void renew_results(const driver::Capture& forward, std::vector<at::Tensor>& results) {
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
      results[i] = driver::as_view_of(results[i], base, result.creation);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const std::optional<int> twin = trace.results[i].is_result) {
      results[i] = results[*twin];
    }
  }
}

void attach_recorded_backward(const std::shared_ptr<Ledger>& ledger,
                              std::shared_ptr<const driver::Capture> forward, InnerGraph inner,
                              std::vector<at::Tensor>& results) {
  renew_results(*forward, results);
  edge_list roots = inner.boundary;
  std::make_shared<RecordedBackward>(ledger, std::move(forward), std::move(inner))
      ->attach(results, std::move(roots));
}

TracedPass trace_backward(Ledger& ledger, const driver::Capture& forward, InnerGraph inner,
                          std::span<const at::Tensor> roots, variable_list gradients,
                          bool keep_graph) {
  capture::Recorder recorder(forward.trace, [] { return capture::Location{}; });
  for (at::Tensor& gradient : gradients) {
    gradient = private_copy(gradient);
    recorder.roots().add_argument(gradient);
  }
  for (const at::Tensor& root : roots) {
    recorder.roots().add_argument(root);
  }
  for (const at::Tensor& candidate : ledger.found_state()) {
    recorder.roots().add_candidate(candidate);
  }
  // The program gives the gradients of all roots, but only what leads to the wanted ones is freed.
  const InnerGraph whole{.roots = inner.roots, .boundary = inner.boundary};
  const bool is_partial = std::ranges::count(inner.wanted, false) > 0;
  variable_list results;
  driver::WatchedBackward watched;
  {
    const capture::Interception interception(&recorder);
    const auto run = [&] {
      results = run_inner_graph(whole, gradients, keep_graph || is_partial, false);
    };
    if (forward.boundary->has_host_code) {
      watched = forward.guard->watch_backward(run);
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

RecordedPass record_backward(Ledger& ledger, const driver::Capture& forward, InnerGraph inner,
                             std::span<const at::Tensor> roots, variable_list gradients,
                             bool keep_graph, const driver::Predecessor& predecessor) {
  TracedPass pass =
      trace_backward(ledger, forward, std::move(inner), roots, std::move(gradients), keep_graph);
  const capture::Interception unrecorded(nullptr);
  return {std::move(pass.gradients),
          compile_backward(ledger, forward, std::move(pass.trace), pass.watched, predecessor)};
}

}  // namespace stoker::autograd
