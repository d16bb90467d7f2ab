#pragma once

// Note [Custom ops]
// The code of a custom op may do anything, so each call of a function runs it exactly as often as
// eager does, in eager's order and context (`runtime::CallContext`). Two things stand in the way.
//
// A replay that fails is followed by another attempt, and a compiled forward may be run again for
// its backward. So a replay logs what each custom op did (`LoggedCall`), and those later attempts
// take its results from the log (`RetryScope`).
//
// A replay holds intermediate values in private memory, reads its inputs at any time and writes
// them at the end. So an op must not reach, other than as an operand, memory that the step has
// written, nor write memory that the step uses. The ops that it calls show what it reaches
// (`Footprint`). A recording with such a conflict is refused, and `driver::CustomCalls` handles one
// that first arises later.

#include <limits>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "capture/footprint.h"
#include "capture/trace.h"
#include "runtime/custom_call.h"

namespace stoker::capture {

/// For each buffer of a trace, when a custom op must not access it.
class Conflicts {
 public:
  explicit Conflicts(const Trace& trace);

  int calls() const { return calls_; }
  /// Whether the step reads or writes the buffer.
  bool is_used(int buffer) const { return buffers_[buffer].is_used; }
  /// Whether, at custom call number `call`, a replay has yet to make a write that eager has made.
  bool is_stale(int buffer, int call) const { return call >= buffers_[buffer].stale_from; }
  /// Whether these are the warnings that custom call number `call` gave when it was recorded.
  bool expects(const runtime::Warnings& warnings, int call) const;

 private:
  struct Use {
    bool is_used = false;
    int stale_from = std::numeric_limits<int>::max();
  };

  void note_event(const Event& event);
  void note_write(int buffer, int call);

  std::vector<Use> buffers_;
  int calls_ = 0;
  std::vector<runtime::Warnings> warnings_;
};

/// Follows the custom ops of one recording.
class CustomOpTracker {
 public:
  explicit CustomOpTracker(Trace& trace) : trace_(trace) {}

  /// Calls `run`, and adds to `spec` the op's context and the operands that it wrote undeclared.
  /// Returns a refusal if the call cannot be replayed.
  std::optional<Refusal> record(std::span<const at::Tensor> operands, ir::CallSpec& spec,
                                const ir::OriginRef& origin, c10::function_ref<void()> run);
  /// For a call that a compiled program made.
  void add(Footprint footprint, runtime::Warnings warnings, const ir::OriginRef& origin,
           std::string op);
  /// Refuses the trace if a call has a conflict. The trace must have its assignments.
  void finish();

 private:
  struct Call {
    Footprint footprint;
    std::string op;
    Location where;
    /// How many buffers the trace had. Those made since hold the op's own results.
    int buffers;
  };

  std::optional<std::string> changed_mode() const;
  Footprint watch(c10::function_ref<void()> run) const;
  std::optional<std::string> conflict_of(const Call& call, int index, const Conflicts& conflicts,
                                         const std::unordered_map<const void*, int>& buffers) const;

  Trace& trace_;
  runtime::CallContext first_context_ = runtime::CallContext::current();
  std::vector<Call> calls_;
};

}  // namespace stoker::capture
