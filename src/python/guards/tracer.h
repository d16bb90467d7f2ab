#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "python/cpython/tracing.h"
#include "python/guards/call_tree.h"
#include "python/guards/collector.h"
#include "python/guards/instructions.h"
#include "python/guards/platform.h"

namespace stoker::python {

/// While one lives, it is this thread's trace function, and tells a reader of each instruction
/// before it runs. A debugger or a coverage tool that was installed goes on getting its events.
///
/// A profile function would be cheaper, but it sees neither which object an attribute is read from,
/// nor calls of Cython functions, classes and ufuncs.
class Tracer {
 public:
  /// Called as each frame starts. True if another guard covers that frame's own instructions, which
  /// are then not traced.
  using Covers = std::function<bool(PyFrameObject*)>;

  /// What the recording of a whole call adds to tracing.
  struct Options {
    Covers covers;
    /// Receives the calls.
    CallTree* calls = nullptr;
    /// Called with the recording's refusal if the recording ends early, for being too long. The
    /// tracer has stopped by then.
    std::function<void(const capture::Refusal&)> after_early_end;
    /// For a run that is not recorded: tracing stops once the tape's log has been used up.
    bool ends_with_log = false;
  };

  /// `keep` holds the code that the reader's lines refer to. `continuation` is that of the call to
  /// come.
  Tracer(Reader& reader, KeepAlive& keep, Continuation continuation, Options options);
  Tracer(Reader& reader, KeepAlive& keep, Continuation continuation = {})
      : Tracer(reader, keep, continuation, Options()) {}
  /// For a custom op of a replay, outside any recording.
  struct OfCustomOp {};
  Tracer(Reader& reader, KeepAlive& keep, OfCustomOp /*tag*/) : Tracer(reader, keep) {
    is_of_custom_op_ = true;
  }
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  /// False once it has stopped early.
  bool is_installed() const { return is_installed_; }

  /// The innermost call that this thread's tracer is in, as in `Line`.
  static int running_call();
  /// Whether code that it traces, other than the platform's, might catch an error.
  static bool is_in_try();
  /// Whether it is there to keep host calls from being made again.
  static bool is_retrying();

 private:
  friend bool tracing_works();

  struct Code {
    const uint8_t* bytecode;
    const PlatformRule* rule;
    CodeOwner code_owner;
  };
  struct Activation {
    PyFrameObject* frame;
    /// Receives the frame's instructions.
    Reader* reader;
    /// Has no bytecode if the frame's instructions are not followed.
    FrameTrace frame_trace;
    /// Until the frame's first instruction or exception is reported.
    bool is_silent = true;
    bool ignores_callees = false;
    /// Replays run this frame too.
    bool is_in_taped_call = false;
    /// The line for messages: in this frame if `owns_line`, and otherwise in a caller.
    Line line;
    CodeOwner code_owner = CodeOwner::kPlatform;
    bool owns_line = false;
    Continuation continuation;
    int call = -1;
  };

  static int trace(PyObject* argument, PyFrameObject* frame, int event, PyObject* detail);
  const Code& code_of(const Frame& frame);
  void handle(PyFrameObject* frame, int event);
  void enter(PyFrameObject* frame);
  void begin_frame(PyFrameObject* frame);
  void step(Activation& activation);
  void leave(PyFrameObject* frame);
  void cover(const Frame& frame);
  void stop_tracing_frames();
  void report_progress();
  void uninstall();

  Reader& reader_;
  KeepAlive& keep_;
  /// What the Python code of custom ops reads and writes. See custom_ops.h.
  Snapshot custom_ops_;
  Reader::Fresh fresh_in_custom_ops_;
  Reader custom_op_reader_{custom_ops_, fresh_in_custom_ops_};
  Options options_;
  int64_t instructions_ = 0;
  bool is_installed_ = true;
  bool is_of_custom_op_ = false;
  Tracer* outer_;
  TraceFunction previous_;
  /// The trace function that events are forwarded to.
  TraceFunction chained_;
  std::optional<InstructionEvents> events_{std::in_place, trace};
  std::optional<Collector> collector_{std::in_place};
  std::unordered_map<PyCodeObject*, Code> codes_;
  /// The first stands for the caller.
  std::vector<Activation> stack_;
};

/// Whether a tracer notes the reads of a known function. If not, the interpreter is unsupported,
/// and tracing would guard nothing. To be called inside a recording.
bool tracing_works();

}  // namespace stoker::python
