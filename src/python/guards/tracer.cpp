#include "python/guards/tracer.h"

#include <c10/util/ScopeExit.h>
#include <frameobject.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "capture/recording.h"
#include "driver/forward/compiled_backward.h"
#include "python/guards/custom_ops.h"
#include "python/guards/taped_instructions.h"
#include "python/guards/warnings.h"
#include "support/check.h"
#include "support/redact.h"

namespace stoker::python {
namespace {

thread_local Tracer* innermost = nullptr;

constexpr int64_t kInstructionsInAReport = 64;

/// A signal handler is called with a number and the frame that it interrupts.
bool is_signal_handler(PyFrameObject* frame) {
  PyObject* before = nullptr;
  const auto is_interrupted_frame = [&](PyObject* argument) {
    PyObject* number = std::exchange(before, argument);
    if (number == nullptr || argument == nullptr || !PyLong_Check(number) ||
        !PyFrame_Check(argument)) {
      return false;
    }
    PyFrameObject* caller = PyFrame_GetBack(frame);
    Py_XDECREF(caller);
    return argument == reinterpret_cast<PyObject*>(caller);
  };
  return std::ranges::any_of(Frame(frame).variables(), [&](PyObject* variable) {
    if (variable != nullptr && PyTuple_CheckExact(variable) && PyTuple_GET_SIZE(variable) == 2) {
      before = PyTuple_GET_ITEM(variable, 0);
      variable = PyTuple_GET_ITEM(variable, 1);
    }
    return is_interrupted_frame(variable);
  });
}

}  // namespace

Tracer::Tracer(Reader& reader, KeepAlive& keep, Continuation continuation, Options options)
    : reader_(reader),
      keep_(keep),
      options_(std::move(options)),
      outer_(innermost),
      previous_(TraceFunction::current()),
      chained_(previous_.function == trace && outer_ != nullptr ? outer_->chained_ : previous_) {
  stack_.push_back({.frame = nullptr, .reader = &reader_, .continuation = continuation});
  if (is_inside_trace_function()) {
    reader_.refuse("it was called from a debugger's prompt or a trace function",
                   "Call it from the program.");
  }
  // `sys.gettrace` keeps returning the same object.
  TraceFunction{trace, previous_.argument}.install();
  innermost = this;
}

Tracer::~Tracer() { uninstall(); }

bool Tracer::is_in_try() {
  return std::ranges::any_of(std::span(innermost->stack_).subspan(1), [](const Activation& one) {
    const Frame frame(one.frame);
    return owner_of(frame.code()) != CodeOwner::kPlatform && frame.is_in_try();
  });
}

bool Tracer::is_retrying() {
  return innermost != nullptr && innermost->options_.ends_with_log &&
         !innermost->stack_.back().is_in_taped_call;
}

int Tracer::running_call() { return innermost == nullptr ? -1 : innermost->stack_.back().call; }

void Tracer::uninstall() {
  if (!std::exchange(is_installed_, false)) {
    return;
  }
  innermost = outer_;

  const py::error_scope pending;
  if (std::optional<HostRefusal> conflict =
          conflict_with_custom_ops(reader_.snapshot(), custom_ops_)) {
    reader_.refuse(std::move(*conflict));
  }
  if (TraceFunction::current().function == trace) {
    previous_.install();
  } else {
    reader_.refuse("it installs a trace function, as a debugger does", "Do that before the call.");
  }
  events_.reset();
  collector_.reset();
}

const Tracer::Code& Tracer::code_of(const Frame& frame) {
  PyCodeObject* code = frame.code();
  auto found = codes_.find(code);
  if (found == codes_.end()) {
    keep_(reinterpret_cast<PyObject*>(code));
    const auto* bytecode =
        reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(keep_(bytecode_of(code))));
    WarningWatch::cover_globals(frame.globals());
    found = codes_.emplace(code, Code{bytecode, platform_rule_for(frame), owner_of(code)}).first;
  }
  return found->second;
}

void Tracer::enter(PyFrameObject* raw) {
  const bool is_in_taped_call = stack_.back().is_in_taped_call ||
                                stack_.back().reader->tape().shadow().flight().call != kNoValue;
  if (is_in_taped_call) {
    Reader* reader = stack_.back().reader;
    stack_.push_back(
        {.frame = raw, .reader = reader, .is_in_taped_call = true, .call = stack_.back().call});
    if (owner_of(Frame(raw).code()) == CodeOwner::kUser) {
      reader->tape().distrust_call();
    }
    return;
  }
  // Also if tracing fails, since `leave` follows.
  const auto enter_shadow = c10::make_scope_exit([&] {
    stack_.back().reader->tape().shadow().enter(Frame(raw),
                                                stack_.back().frame_trace.bytecode != nullptr);
  });
  begin_frame(raw);
}

void Tracer::begin_frame(PyFrameObject* raw) {
  const Activation caller = stack_.back();
  Reader& reader = is_in_custom_op() ? custom_op_reader_ : reader_;
  if (is_in_custom_op()) {
    reader_.ran_custom_ops = true;
    reader_.tape().note_custom_op();
  }
  reader_.wrote_before_custom_op |= is_in_custom_op() && reader_.has_written;
  stack_.push_back({.frame = raw,
                    .reader = &reader,
                    .ignores_callees = true,
                    .line = caller.line,
                    .code_owner = caller.code_owner,
                    .call = caller.call});
  const Frame frame(raw);
  if (chained_.function == nullptr) {
    frame.report_lines(false);
  }
  // A run that is not recorded is followed to leave out the host calls that have been made.
  const bool matters = ops_are_recorded() || is_in_custom_op() || driver::is_rerunning() ||
                       is_of_custom_op_ || options_.ends_with_log;
  if (caller.ignores_callees || !matters || is_signal_handler(raw)) {
    return;
  }
  const Code& code = code_of(frame);
  if (options_.calls != nullptr && &reader == &reader_) {
    stack_.back().call = options_.calls->enter(frame, caller.call, code.code_owner);
  }
  reader.line = caller.line;
  reader.line.call = stack_.back().call;
  if (code.rule != nullptr && !apply_platform_rule(*code.rule, reader, frame)) {
    return;
  }

  for (PyObject* variable : frame.variables()) {
    if (variable != nullptr && PyCell_Check(variable)) {
      reader.note_fresh(variable);
    }
  }
  Activation& activation = stack_.back();
  activation.ignores_callees = false;
  if (PyObject* function = frame.function(); function != nullptr && PyFunction_Check(function)) {
    reader.enter_function(function);
  }
  if (&reader == &reader_ && options_.covers && options_.covers(raw)) {
    cover(frame);
    activation.continuation = {.kind = Continuation::Kind::kDirect};
    return;
  }
  activation.frame_trace = {.bytecode = code.bytecode, .caller = caller.continuation};
  if (code.code_owner >= caller.code_owner) {
    activation.code_owner = code.code_owner;
    activation.owns_line = true;
  }
  events_.value().start(frame);
}

void Tracer::cover(const Frame& frame) {
  PyObject* self = frame.variables()[0];
  self = PyCell_Check(self) ? PyCell_GET(self) : self;
  // The guard that covers the frame is valid only for this `self`.
  reader_.snapshot().adopt(self, nullptr);
  // The frame's own calls go unseen, that of an optimizer's closure among them.
  if (frame.code()->co_argcount > 1 && frame.variables()[1] != nullptr) {
    relay(frame.variables()[1]);
  }
}

/// Leaves the running frames as a debugger expects to find them.
void Tracer::stop_tracing_frames() {
  for (Activation& activation : std::span(stack_).subspan(1)) {
    Frame(activation.frame).report_lines(true);
    InstructionEvents::stop(Frame(activation.frame));
    activation.frame_trace = {};
    activation.ignores_callees = true;
  }
}

void Tracer::report_progress() {
  capture::Progress* progress = capture::progress();
  const HostLog* log = reader_.tape().options().log;
  if (progress == nullptr || options_.calls == nullptr || (log != nullptr && log->has_more())) {
    return;
  }
  progress->instructions = instructions_;
  progress->guards = reader_.snapshot().size();
  progress->is_refused |= reader_.refusal() && !reader_.refusal()->may_settle;
  collector_.value().collect_if_due(progress->work.bytes, reader_);
  if (const std::optional<capture::Refusal> refusal = capture::end_if_too_long()) {
    stop_tracing_frames();
    uninstall();
    options_.after_early_end(*refusal);
  }
}

void Tracer::step(Activation& activation) {
  const Frame frame(activation.frame);
  if (activation.owns_line) {
    activation.line = {frame.code(), frame.offset()};
  }
  activation.reader->line = activation.line;
  activation.reader->line.call = activation.call;
  activation.continuation = note_instruction(*activation.reader, frame, activation.frame_trace);
  if (activation.continuation.kind == Continuation::Kind::kDebugs) {
    stop_tracing_frames();
  }
}

void Tracer::leave(PyFrameObject* raw) {
  // A generator may be resumed after tracing has ended.
  const Frame frame(raw);
  frame.report_lines(true);
  const bool was_followed = stack_.back().frame_trace.bytecode != nullptr;
  if (was_followed && stack_.back().is_silent) {
    reader_.refuse("the interpreter did not report its instructions",
                   "A debugger may be in the way. Otherwise, please report this.");
  }
  const int call = stack_.back().call;
  if (!stack_.back().is_in_taped_call) {
    stack_.back().reader->tape().shadow().leave();
  }
  stack_.pop_back();
  if (call != stack_.back().call) {
    options_.calls->leave(call);
  }
  if (was_followed) {
    InstructionEvents::stop(frame);
  }
}

void Tracer::handle(PyFrameObject* frame, int event) {
  if (event == PyTrace_CALL) {
    enter(frame);
    return;
  }
  Activation& activation = stack_.back();
  if (activation.frame != frame) {
    return;
  }
  const bool is_followed = activation.frame_trace.bytecode != nullptr;
  if (event == InstructionEvents::kEvent && is_followed) {
    activation.is_silent = false;
    activation.reader->line = activation.line;
    activation.reader->line.call = activation.call;
    land_instruction(*activation.reader, Frame(frame), std::exchange(activation.continuation, {}));
    // Nothing of this instruction has been noted or diverted yet, so tracing can end here.
    if (options_.ends_with_log && !reader_.tape().options().log->has_more()) {
      stop_tracing_frames();
      uninstall();
    } else if (++instructions_ % kInstructionsInAReport == 0) {
      report_progress();
    }
    if (is_installed_) {
      step(activation);
    }
  } else if (event == PyTrace_EXCEPTION && is_followed) {
    activation.is_silent = false;
    activation.continuation = {};
    abandon_instruction(*activation.reader);
  } else if (event == PyTrace_RETURN) {
    leave(frame);
  }
}

int Tracer::trace(PyObject* /*argument*/, PyFrameObject* frame, int event, PyObject* detail) {
  Tracer* self = innermost;
  if (self == nullptr) {
    return 0;
  }
  try {
    self->handle(frame, event);
  } catch (py::error_already_set& error) {
    // The function may catch the error and go on, with this instruction unread.
    self->reader_.refuse(concat("watching it failed (", redacted(error.what()), ")"),
                         "Please report this.");
    // An error with a traceback is the program's own: it comes from Python code that the reader
    // called, such as a `__hash__`, or from a signal handler that ran there.
    if (error.trace() || !error.matches(PyExc_Exception)) {
      error.restore();
      return -1;
    }
  } catch (const std::exception& error) {
    self->reader_.refuse(concat("watching it failed (", redacted(error.what()), ")"),
                         "Please report this.");
  }
  const TraceFunction& chained = self->chained_;
  if (chained.function == nullptr || event == InstructionEvents::kEvent) {
    return 0;
  }
  return chained.function(chained.argument.ptr(), frame, event, detail);
}

bool tracing_works() {
  static bool is_proven = false;
  if (is_proven) {
    return true;
  }
  const py::handle probe = imported("stoker._tracing", "probe");
  Snapshot snapshot;
  Reader::Fresh fresh;
  Reader reader(snapshot, fresh);
  py::object known;
  {
    Tracer tracer(reader, reader.keep, kDirect);
    tracer.chained_ = {};
    known = probe();
  }
  is_proven = !reader.refusal() && snapshot.find(known.ptr()) != kNoEntry;
  return is_proven;
}

}  // namespace stoker::python
