#pragma once

// What custom ops did in a replay, so that no later attempt at the same call need run them again.
// See Note [Custom ops].

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <vector>

namespace stoker::capture {

struct LoggedCall;
/// In the order of the calls.
using CallLog = std::vector<std::shared_ptr<const LoggedCall>>;

/// Spans the attempts at one call of a function, or at one backward pass. Within it, the custom ops
/// that this thread calls next are not run: their logged results are used.
class RetryScope {
 public:
  /// `calls` are those of a forward that is about to run again.
  explicit RetryScope(const CallLog& calls = {});
  RetryScope(const RetryScope&) = delete;
  RetryScope& operator=(const RetryScope&) = delete;
  ~RetryScope();

  /// Queues the calls that a failed attempt made, for the next attempt to reuse.
  static void expect(const CallLog& calls);
  static bool expects_calls();
  /// The logged call to use in place of running `op`, or null.
  static std::shared_ptr<const LoggedCall> take(const c10::OperatorHandle& op);

 private:
  size_t outer_calls_;
};

}  // namespace stoker::capture
