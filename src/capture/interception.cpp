#include "capture/interception.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/graph_task.h>

#include <exception>
#include <utility>

#include "capture/call_log.h"
#include "capture/logged_call.h"
#include "capture/overlap.h"
#include "capture/private_draws.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/schema.h"
#include "capture/sizes.h"
#include "capture/sparse_ops.h"
#include "capture/sym_nodes.h"
#include "runtime/aten_types.h"

namespace stoker::capture {
namespace {

thread_local Interception* innermost = nullptr;
thread_local bool paused = false;

size_t count_saved_tensor_hooks() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

/// Whether the op is recorded as the ops that its kernel calls. Composites arrive whole where
/// autograd is off, as under inference mode.
bool is_taken_apart(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                    ir::Device device) {
  const PlainSizes plain;
  // Where the CPU's kernel calls other ops, a device's own may reach memory directly.
  if (!device.is_cpu() && op.hasKernelForDispatchKey(runtime::dispatch_key_of(device))) {
    return false;
  }
  return (is_composite(op, device) && !is_native_composite(op, device)) ||
         has_trait(op, Trait::RecordedInParts) || items_overlap(op, arguments);
}

void run_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  take_hints(std::span(stack).last(op.schema().arguments().size()));
  const NoInterception no_interception;
  if (has_trait(op, Trait::Aten)) {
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
  const ir::Device device = device_of(arguments_of(op, stack));
  if (Recorder* const current = recorder();
      current != nullptr && !current->refusal() && is_sparse_op(op, arguments_of(op, stack)) &&
      record_sparse_op(*current, op, stack, [&] { run_kernel(op, keys, stack); })) {
    return;
  }
  if (is_taken_apart(op, arguments_of(op, stack), device)) {
    op.redispatchBoxed(keys, &stack);
    return;
  }
  if (PrivateDraws* draws = PrivateDraws::current();
      draws != nullptr && device.is_cpu() && innermost != nullptr && has_trait(op, Trait::Aten) &&
      has_trait(op, Trait::Random) &&
      !draws->redirect(op, stack, innermost->may_be_in_checkpoint())) {
    op.redispatchBoxed(keys, &stack);
    return;
  }
  Recorder* const current = recorder();
  if (current == nullptr) {
    run_kernel(op, keys, stack);
    return;
  }
  if (innermost->threads_ && innermost->threads_->saw_op_elsewhere()) {
    current->refuse(other_thread_refusal(), /*is_transient=*/true);
  }
  if (!device.is_cpu()) {
    innermost->keep_backward_on_this_thread();
  }
  current->record(op, stack, [&] {
    // Nothing follows this op's results, and it may resize its operands.
    if (current->refusal()) {
      current->sizes().stop();
    }
    run_kernel(op, keys, stack);
  });
}

Interception::Interception(Recorder* recorder)
    : recorder_(recorder),
      grad_mode_(c10::GradMode::is_enabled()),
      saved_tensor_hooks_(count_saved_tensor_hooks()),
      graph_task_(torch::autograd::get_current_graph_task_id()),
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
    sizes_.emplace(recorder->sizes().env(), ir::SizeScope::Pins::Allowed);
  }
  innermost = this;
  paused = false;
}

Interception::~Interception() {
  if (recorder_ != nullptr && std::uncaught_exceptions() == 0 &&
      (threads_->saw_op_elsewhere() || threads_->has_pending_work())) {
    recorder_->refuse(other_thread_refusal(), /*is_transient=*/true);
  }
  restore_multithreading();
  paused = outer_paused_;
  innermost = outer_;
}

/// Autograd runs a device's nodes on a thread of its own, where there is neither a recorder nor a
/// tracer. The switch waits for the first op on a device, so a call on the CPU never sees it.
void Interception::keep_backward_on_this_thread() {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  stopped_multithreading_ = stopped_multithreading_ || state.get_multithreading_enabled();
  state.set_multithreading_enabled(false);
}

void restore_multithreading() {
  if (innermost != nullptr && std::exchange(innermost->stopped_multithreading_, false)) {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
  }
}

/// One kind of checkpoint installs saved-tensor hooks, and the other turns grad mode off.
bool Interception::may_be_in_checkpoint() const {
  return (grad_mode_ && !c10::GradMode::is_enabled()) ||
         count_saved_tensor_hooks() != saved_tensor_hooks_;
}

bool Interception::has_recorder() {
  return innermost != nullptr && !paused && innermost->recorder_ != nullptr;
}

Recorder* Interception::recorder() {
  // The ops that a recorded op's kernel calls are not intercepted.
  return has_recorder() && intercepts() ? innermost->recorder_ : nullptr;
}

Pause::Pause() : was_paused_(std::exchange(paused, true)) {}
Pause::~Pause() { paused = was_paused_; }

Progress* progress() {
  Recorder* recorder = Interception::recorder();
  return recorder != nullptr ? &recorder->progress() : nullptr;
}

std::optional<Refusal> end_if_too_long() {
  // A backward pass puts the thread's keys back when it ends.
  if (!is_recording() || !innermost->recorder_->check_limit() ||
      innermost->graph_task_ != torch::autograd::get_current_graph_task_id()) {
    return std::nullopt;
  }
  restore_multithreading();
  c10::impl::tls_set_dispatch_key_included(kRecordingKey, FootprintWatch::is_on());
  c10::impl::tls_set_dispatch_key_included(kInterceptionKey, RetryScope::expects_calls());
  innermost->recorder_->sizes().stop();
  return std::exchange(innermost->recorder_, nullptr)->refusal();
}

bool is_recording() { return Interception::recorder() != nullptr; }

bool is_in_recorded_op() { return Interception::has_recorder() && !intercepts(); }

bool note_generator_restored(const at::Generator& generator, const at::Tensor& state) {
  Recorder* recorder = Interception::recorder();
  return recorder == nullptr || recorder->note_generator_restored(generator, state);
}

void refuse(Refusal refusal, bool is_transient) {
  if (Recorder* recorder = Interception::recorder()) {
    recorder->refuse(std::move(refusal), is_transient);
  }
}

void note_synchronization(c10::Device device) {
  if (Recorder* recorder = Interception::recorder()) {
    recorder->note_synchronization(device);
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
