#pragma once

#include <string>

#include "capture/refusal.h"

namespace stoker::python {

// The remedies that many refusals share.
constexpr const char* kDefer = "Move that out of the function, or hand it to stoker.defer.";
constexpr const char* kOutside = "Do that outside the function.";

/// Why one run of the user's code cannot be replayed for later calls.
struct HostRefusal {
  capture::Refusal reason;
  /// Equal for two refusals with the same cause, whatever values they quote.
  std::string subject;
  /// Whether the cause is a change of state that may stop recurring, such as filling a cache.
  bool may_settle = false;
  /// Whether the run only filled an empty place. Its recording is sound then, if of little use.
  bool is_harmless = false;
};

}  // namespace stoker::python
