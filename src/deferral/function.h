#pragma once

// Note [Deferral]
// C++ code cannot be watched, so it runs on every call. Below autograd, each op is compared with
// the recordings (op_tree.h), and returns tensors that have their layout and no memory yet. The ops
// run when the function returns, or when something needs them sooner: a read by the host
// (host_access.h), or an op whose results cannot be foreseen. That is a *cut*.
//
// The ops between two cuts are a *segment*. To the driver it is a call of a pure function, whose
// arguments are the memory that the ops found and the numbers that vary, and whose results are
// those of the ops' results that are still alive. So it is recorded, compiled and checked as any
// call is.
//
// Autograd lies above all this and works as in eager. See Note [Skipping a backward pass] for the
// one exception.

#include <memory>
#include <mutex>
#include <optional>

#include "deferral/deferrer.h"
#include "driver/function.h"

namespace stoker::deferral {

/// Safe to call from several threads.
class Function : public std::enable_shared_from_this<Function> {
 public:
  /// Is shown a call that has returned, before its last segment runs.
  using Witness = c10::function_ref<void(const Segment& last, const Deferrer::Tally& so_far)>;

  /// Throws `std::invalid_argument`, naming the value, for a wrong setting.
  Function(driver::Settings settings, capture::Location where);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  /// Runs `body` with its ops deferred, where that pays. They have all run when this returns or
  /// throws.
  void operator()(c10::function_ref<void()> body, Witness witness = nullptr);

  /// Whose programs they are.
  driver::Function& compiled() { return compiled_; }

 private:
  /// Null if the call should run eagerly.
  std::shared_ptr<OpTree> admit();
  void account_for(const Deferrer& call, driver::Cost replayed);
  void report(capture::Refusal refusal);

  driver::Function compiled_;
  const capture::Location where_;
  const bool is_disabled_;
  /// Set if no call can be deferred.
  const std::optional<capture::Refusal> obstacle_;

  std::mutex mutex_;
  std::shared_ptr<OpTree> tree_;
  driver::DeferralPolicy policy_;
};

}  // namespace stoker::deferral
