#pragma once

// Routes each op that runs below autograd. See Note [Dispatch keys] for how it gets here.

#include <optional>

#include "capture/dispatch.h"
#include "capture/thread_watch.h"
#include "ir/shape_env.h"

namespace stoker::capture {

class Recorder;

/// While one lives, this thread's ops go to `recorder`, if there is one. Scopes nest, and the
/// innermost decides.
class Interception {
 public:
  explicit Interception(Recorder* recorder);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();

  /// The recorder that this thread's ops go to, or null.
  static Recorder* recorder();
  /// Also true inside the kernel of an op that is being recorded.
  static bool has_recorder();
  /// Takes an op from the dispatcher. `keys` lead on to its kernel.
  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack& stack);

 private:
  friend void restore_multithreading();
  friend std::optional<Refusal> end_if_too_long();

  bool may_be_in_checkpoint() const;
  void keep_backward_on_this_thread();

  Diversion undeferred_{nullptr};
  Recorder* recorder_;
  // As they were when the scope began.
  bool grad_mode_;
  size_t saved_tensor_hooks_;
  int graph_task_;
  Interception* outer_;
  bool outer_paused_;
  /// Whether it was this scope that switched autograd's threads off.
  bool stopped_multithreading_ = false;
  /// Unset if the keys are another library's.
  std::optional<KeySwitch> interception_key_;
  std::optional<KeySwitch> recording_key_;
  std::optional<ThreadWatch> threads_;
  std::optional<ir::SizeScope> sizes_;
};

}  // namespace stoker::capture
