#pragma once

// A task of `at::launch`, or a callback from `wrapPropagateTLSState`, runs on another thread with a
// copy of the thread-local state that it was made under. The recorder does not go with it, so a
// replay would drop its work. A token in that state lets the recording detect this.

#include <c10/core/SafePyObject.h>

#include <memory>

namespace stoker::capture {

/// Watches the state of this thread for as long as it lives.
class ThreadWatch {
 public:
  ThreadWatch();
  ThreadWatch(const ThreadWatch&) = delete;
  ThreadWatch& operator=(const ThreadWatch&) = delete;
  ~ThreadWatch();

  /// Called for each op, on whichever thread it runs.
  static void note_op();

  bool saw_op_elsewhere() const;
  /// Whether a copy of the state is alive, and so work that has yet to run.
  bool has_pending_work() const;

  /// Hides the token while an op runs that a replay calls too, with whatever threads it uses.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    std::shared_ptr<c10::SafePyObject> outer_token_;
  };

 private:
  std::shared_ptr<c10::SafePyObject> token_;
  std::shared_ptr<c10::SafePyObject> outer_token_;
};

}  // namespace stoker::capture
