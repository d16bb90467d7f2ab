#include "capture/interception.h"

#include <ATen/SavedTensorHooks.h>

#include <algorithm>
#include <array>
#include <exception>
#include <string_view>
#include <utility>

#include "capture/call_log.h"
#include "capture/logged_call.h"
#include "capture/overlap.h"
#include "capture/private_draws.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/schema.h"

namespace stoker::capture {
namespace {

thread_local Interception* innermost = nullptr;
thread_local bool paused = false;

/// Ops that ATen writes in terms of others, and that are best recorded as those. The first three
/// must be: they address their operand's whole storage, of which a call sees only a part.
bool is_recorded_in_parts(const c10::OperatorHandle& op) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"aten::as_strided_copy", "aten::as_strided_scatter", "aten::_reshape_alias_copy",
       "aten::unfold_copy", "aten::rot90", "aten::dist", "aten::allclose", "aten::_chunk_cat",
       "aten::_trilinear", "aten::_euclidean_dist", "aten::_unsafe_masked_index",
       "aten::_unsafe_masked_index_put_accumulate", "aten::rrelu_with_noise_backward"});
  return std::ranges::find(kNames, op.operator_name().name) != kNames.end();
}

size_t count_saved_tensor_hooks() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

/// Composites arrive whole where autograd is off, as under inference mode.
bool is_taken_apart(const c10::OperatorHandle& op) {
  return (is_composite(op) && !is_native_composite(op)) || is_recorded_in_parts(op);
}

void run_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const Unseen unseen;
  if (is_aten(op)) {
    op.redispatchBoxed(keys, &stack);
  } else if (const auto logged = is_custom(op) ? RetryScope::take(op) : nullptr) {
    logged->repeat(op, stack);
  } else {
    const ThreadWatch::Pause own_threads;
    op.redispatchBoxed(keys, &stack);
  }
}

}  // namespace

void Interception::intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             torch::jit::Stack& stack) {
  if (is_taken_apart(op) ||
      items_overlap(op, torch::jit::last(stack, op.schema().arguments().size()))) {
    op.redispatchBoxed(keys, &stack);
    return;
  }
  if (PrivateDraws* draws = PrivateDraws::current();
      draws != nullptr && innermost != nullptr && op.hasTag(at::Tag::nondeterministic_seeded) &&
      is_aten(op) && !draws->redirect(op, stack, innermost->may_be_in_checkpoint())) {
    op.redispatchBoxed(keys, &stack);
    return;
  }
  Recorder* const current = recorder();
  if (current == nullptr) {
    run_kernel(op, keys, stack);
    return;
  }
  if (innermost->threads_ && innermost->threads_->saw_op_elsewhere()) {
    current->refuse(other_thread_refusal(), /*may_pass=*/true);
  }
  current->record(op, stack, [&] { run_kernel(op, keys, stack); });
}

Interception::Interception(Recorder* recorder)
    : recorder_(recorder),
      grad_mode_(c10::GradMode::is_enabled()),
      saved_tensor_hooks_(count_saved_tensor_hooks()),
      outer_(innermost),
      outer_paused_(paused) {
  if (std::optional<Refusal> refusal = register_fallbacks(); !refusal) {
    interception_key_.emplace(kInterceptionKey, recorder != nullptr ||
                                                    RetryScope::expects_calls() ||
                                                    PrivateDraws::current() != nullptr);
    recording_key_.emplace(kRecordingKey, recorder != nullptr || FootprintWatch::is_on());
  } else if (recorder != nullptr) {
    recorder->refuse(std::move(*refusal));
  }
  if (recorder != nullptr) {
    threads_.emplace();
  }
  innermost = this;
  paused = false;
}

Interception::~Interception() {
  if (threads_ && std::uncaught_exceptions() == 0 &&
      (threads_->saw_op_elsewhere() || threads_->has_pending_work())) {
    recorder_->refuse(other_thread_refusal(), /*may_pass=*/true);
  }
  paused = outer_paused_;
  innermost = outer_;
}

/// One kind installs saved-tensor hooks, and the other turns grad mode off.
bool Interception::may_be_in_checkpoint() const {
  return (grad_mode_ && !c10::GradMode::is_enabled()) ||
         count_saved_tensor_hooks() != saved_tensor_hooks_;
}

bool Interception::has_recorder() {
  return innermost != nullptr && !paused && innermost->recorder_ != nullptr;
}

Recorder* Interception::recorder() {
  // What a recorded op does inside is its own affair, and is not intercepted.
  return has_recorder() && intercepts() ? innermost->recorder_ : nullptr;
}

Pause::Pause() : was_paused_(std::exchange(paused, true)) {}
Pause::~Pause() { paused = was_paused_; }

bool is_recording() { return Interception::recorder() != nullptr; }

bool is_in_recorded_op() { return Interception::has_recorder() && !intercepts(); }

bool note_generator_restored(const at::Generator& generator, const at::Tensor& state) {
  Recorder* recorder = Interception::recorder();
  return recorder == nullptr || recorder->note_generator_restored(generator, state);
}

void refuse(Refusal refusal, bool may_pass) {
  if (Recorder* recorder = Interception::recorder()) {
    recorder->refuse(std::move(refusal), may_pass);
  }
}

void check_contents(const at::Tensor& tensor) {
  if (Recorder* recorder = Interception::recorder()) {
    recorder->check_contents(tensor);
  }
}

std::optional<at::Tensor> release_last_read() {
  Recorder* recorder = Interception::recorder();
  return recorder != nullptr ? recorder->release_last_read() : std::nullopt;
}

}  // namespace stoker::capture
