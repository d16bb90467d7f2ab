#include "python/cpython/frame.h"

#include <frameobject.h>
#include <opcode.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "python/cpython/frame_hook.h"
#include "support/check.h"

#if PY_VERSION_HEX >= 0x030E0000
#error "stoker supports Python 3.10 to 3.13"
#elif PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace stoker::python {
namespace {

PyObject* set_eval_frame(PyObject* callback) {
  static PyObject* const set = imported("torch._C._dynamo.eval_frame", "set_eval_frame");
  return PyObject_CallOneArg(set, callback);
}

#if PY_VERSION_HEX >= 0x030B0000

/// A row of an exception table. Positions are code units.
struct Handler {
  int start;
  int length;
  int target;
  /// Of the stack at the target.
  int depth;
};

std::vector<Handler> handlers_of(PyCodeObject* code) {
  // Each row is a start, a length, a target and a depth with a flag, in groups of six bits.
  std::vector<int> numbers{0};
  for (const char byte :
       std::string_view(py::reinterpret_borrow<py::bytes>(code->co_exceptiontable))) {
    numbers.back() = (numbers.back() << 6) | (byte & 63);
    if ((byte & 64) == 0) {
      numbers.push_back(0);
    }
  }
  std::vector<Handler> handlers;
  for (size_t row = 0; row + 4 < numbers.size(); row += 4) {
    handlers.push_back({numbers[row], numbers[row + 1], numbers[row + 2],
                        (numbers[row + 3] >> 1) + (numbers[row + 3] & 1) + 1});
  }
  return handlers;
}

#endif
#if PY_VERSION_HEX >= 0x030C0000

// From Python 3.12 a frame does not tell a trace function how deep its stack is. But the depth at
// each instruction is fixed, and follows from the bytecode.

/// By code unit, and -1 where control never arrives.
using Depths = std::vector<int>;

enum class Flow : uint8_t { kOnward, kForward, kBackward };

struct Opcode {
  Flow jump = Flow::kOnward;
  bool falls_through = true;
};

std::array<Opcode, 256> describe_opcodes() {
  std::array<Opcode, 256> opcodes{};
  const py::module_ module = py::module_::import("opcode");
  for (const auto& [key, value] : module.attr("opmap").cast<py::dict>()) {
    const auto name = key.cast<std::string>();
    if (value.cast<size_t>() >= opcodes.size()) {
      continue;
    }
    Opcode& opcode = opcodes[value.cast<size_t>()];
    if (module.attr("hasjrel").contains(value)) {
      opcode.jump = name.starts_with("JUMP_BACKWARD") ? Flow::kBackward : Flow::kForward;
    }
    opcode.falls_through = !name.starts_with("JUMP_") && name != "RETURN_VALUE" &&
                           name != "RETURN_CONST" && name != "RAISE_VARARGS" && name != "RERAISE";
  }
  return opcodes;
}

/// Where control starts, as a code unit and a depth: at the top, and in each exception handler.
std::vector<std::pair<int, int>> entrances(PyCodeObject* code) {
  // Python 3.12 does not count the value that a generator is first resumed with.
  const bool is_resumed =
      (code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) != 0;
  std::vector<std::pair<int, int>> found{{0, is_resumed && PY_MINOR_VERSION == 12 ? 1 : 0}};
  for (const Handler& handler : handlers_of(code)) {
    found.emplace_back(handler.target, handler.depth);
  }
  return found;
}

Depths find_depths(PyCodeObject* code) {
  static const std::array<Opcode, 256> opcodes = describe_opcodes();
  const py::bytes held = bytecode_of(code);
  const auto* bytes = reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(held.ptr()));
  const auto size = static_cast<int>(PyBytes_GET_SIZE(held.ptr()) / 2);
  Depths depths(size, -1);
  for (auto pending = entrances(code); !pending.empty();) {
    auto [unit, depth] = pending.back();
    pending.pop_back();
    for (int argument = 0; unit < size && depths[unit] < 0;) {
      depths[unit] = depth;
      const int opcode = bytes[2 * unit];
      argument = (argument << 8) | bytes[(2 * unit) + 1];
      do {
        ++unit;
      } while (unit < size && bytes[2 * unit] == CACHE);
      if (opcode == EXTENDED_ARG) {
        continue;
      }
      if (const Flow jump = opcodes[opcode].jump; jump != Flow::kOnward) {
        pending.emplace_back(jump == Flow::kForward ? unit + argument : unit - argument,
                             depth + PyCompile_OpcodeStackEffectWithJump(opcode, argument, 1));
      }
      if (!opcodes[opcode].falls_through) {
        break;
      }
      depth += PyCompile_OpcodeStackEffectWithJump(opcode, std::exchange(argument, 0), 0);
    }
  }
  return depths;
}

/// The depths are kept in the code object, which frees them.
int stack_depth(PyCodeObject* code, int offset) {
  static const Py_ssize_t slot = PyUnstable_Eval_RequestCodeExtraIndex(
      [](void* depths) { std::default_delete<Depths>()(static_cast<Depths*>(depths)); });
  auto* object = reinterpret_cast<PyObject*>(code);
  void* depths = nullptr;
  check(PyUnstable_Code_GetExtra(object, slot, &depths));
  if (depths == nullptr) {
    depths = std::make_unique<Depths>(find_depths(code)).release();
    check(PyUnstable_Code_SetExtra(object, slot, depths));
  }
  const int depth = static_cast<Depths*>(depths)->at(offset / 2);
  STOKER_ASSERT(depth >= 0 && depth <= code->co_stacksize, "no stack depth at ", offset);
  return depth;
}

/// When a second tool such as a profiler starts, CPython gives instrumented code a table of the
/// tools for each instruction, and leaves out those that were there already.
void subscribe_to_instructions(PyCodeObject* code) {
  constexpr uint8_t kTraceFunctionsTool = 1U << 7U;
  const _PyCoMonitoringData* monitoring = code->_co_monitoring;
  if (monitoring == nullptr || monitoring->per_instruction_tools == nullptr) {
    return;
  }
  for (uint8_t& tools : std::span(monitoring->per_instruction_tools, Py_SIZE(code))) {
    tools |= kTraceFunctionsTool;
  }
}

#endif

}  // namespace

#if PY_VERSION_HEX >= 0x030B0000

PyCodeObject* Frame::code() const {
  PyCodeObject* code = PyFrame_GetCode(frame_);
  Py_DECREF(code);
  return code;
}

PyObject* Frame::function() const {
#if PY_VERSION_HEX >= 0x030C0000
  return frame_->f_frame->f_funcobj;
#else
  return reinterpret_cast<PyObject*>(frame_->f_frame->f_func);
#endif
}

PyObject* Frame::globals() const { return frame_->f_frame->f_globals; }
PyObject* Frame::builtins() const { return frame_->f_frame->f_builtins; }
int Frame::offset() const { return PyFrame_GetLasti(frame_); }

std::span<PyObject*> Frame::stack() const {
  PyObject** slots = frame_->f_frame->localsplus;
  const int bottom = code()->co_nlocalsplus;
#if PY_VERSION_HEX >= 0x030C0000
  return {slots + bottom, slots + bottom + stack_depth(code(), offset())};
#else
  return {slots + bottom, slots + std::max(bottom, frame_->f_frame->stacktop)};
#endif
}

PyObject** Frame::stack_bottom() const {
  return frame_->f_frame->localsplus + code()->co_nlocalsplus;
}

std::span<PyObject*> Frame::variables() const {
  PyObject** slots = frame_->f_frame->localsplus;
  return {slots, slots + code()->co_nlocalsplus - code()->co_nfreevars};
}

PyObject* Frame::cell(int argument) const { return frame_->f_frame->localsplus[argument]; }

PyObject* Frame::cell_name(int argument) const {
  return PyTuple_GET_ITEM(code()->co_localsplusnames, argument);
}

bool Frame::is_in_try() const {
  const std::vector<Handler> handlers = handlers_of(code());
  const py::bytes held = bytecode_of(code());
  const auto opcode_at = [&](int unit) -> uint8_t { return std::string_view(held)[2 * unit]; };
  // The handler of a `with`, and the compiler's own, raise the error again.
  for (int unit = offset() / 2;;) {
    const auto handler = std::ranges::find_if(handlers, [unit](const Handler& row) {
      return row.start <= unit && unit < row.start + row.length;
    });
    if (handler == handlers.end() || handler->target == unit) {
      return false;
    }
    unit = handler->target;
    if (opcode_at(unit) == PUSH_EXC_INFO && opcode_at(unit + 1) != WITH_EXCEPT_START) {
      return true;
    }
  }
}

py::bytes bytecode_of(PyCodeObject* code) { return checked(PyCode_GetCode(code)); }

#else

PyCodeObject* Frame::code() const { return frame_->f_code; }
PyObject* Frame::function() const { return nullptr; }
PyObject* Frame::globals() const { return frame_->f_globals; }
PyObject* Frame::builtins() const { return frame_->f_builtins; }
int Frame::offset() const { return frame_->f_lasti * 2; }

std::span<PyObject*> Frame::stack() const {
  return {frame_->f_valuestack, frame_->f_valuestack + std::max(0, frame_->f_stackdepth)};
}

PyObject** Frame::stack_bottom() const { return frame_->f_valuestack; }

std::span<PyObject*> Frame::variables() const {
  PyObject** slots = frame_->f_localsplus;
  return {slots, slots + code()->co_nlocals + PyTuple_GET_SIZE(code()->co_cellvars)};
}

PyObject* Frame::cell(int argument) const {
  return frame_->f_localsplus[code()->co_nlocals + argument];
}

PyObject* Frame::cell_name(int argument) const {
  const Py_ssize_t own = PyTuple_GET_SIZE(code()->co_cellvars);
  return argument < own ? PyTuple_GET_ITEM(code()->co_cellvars, argument)
                        : PyTuple_GET_ITEM(code()->co_freevars, argument - own);
}

bool Frame::is_in_try() const {
  const char* bytes = PyBytes_AS_STRING(code()->co_code);
  return std::ranges::any_of(std::span(frame_->f_blockstack, frame_->f_iblock), [&](auto& block) {
    return block.b_type == SETUP_FINALLY && bytes[2 * block.b_handler] != WITH_EXCEPT_START;
  });
}

py::bytes bytecode_of(PyCodeObject* code) {
  return py::reinterpret_borrow<py::bytes>(code->co_code);
}

#endif

PyCodeObject* Frame::caller() const {
  PyFrameObject* caller = PyFrame_GetBack(frame_);
  Py_XDECREF(caller);
  return caller == nullptr ? nullptr : Frame(caller).code();
}

void Frame::report_instructions(bool on) const {
#if PY_VERSION_HEX >= 0x030C0000
  // The setter has the code instrumented, in Python 3.13 only for a frame that has an `f_trace`.
  const bool lend = on && frame_->f_trace == nullptr;
  if (lend) {
    frame_->f_trace = Py_None;
  }
  const int status = PyObject_SetAttrString(reinterpret_cast<PyObject*>(frame_), "f_trace_opcodes",
                                            on ? Py_True : Py_False);
  if (lend) {
    frame_->f_trace = nullptr;
  }
  check(status);
  if (on) {
    subscribe_to_instructions(code());
  }
#else
  frame_->f_trace_opcodes = on ? 1 : 0;
#endif
}

void Frame::report_lines(bool on) const { frame_->f_trace_lines = on ? 1 : 0; }

std::string Frame::qualified_name() const {
#if PY_VERSION_HEX >= 0x030B0000
  return py::handle(code()->co_qualname).cast<std::string>();
#else
  const auto name = py::handle(code()->co_name).cast<std::string>();
  const std::span<PyObject*> all = variables();
  return all.empty() || all[0] == nullptr ? name : concat(Py_TYPE(all[0])->tp_name, ".", name);
#endif
}

TraceFunction TraceFunction::current() {
  const PyThreadState* thread = PyThreadState_Get();
  return {thread->c_tracefunc, borrow(thread->c_traceobj)};
}

void TraceFunction::install() const {
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
  // Python 3.12 reports instructions only if some frame had asked before the function was set.
  if (PyFrameObject* frame = PyEval_GetFrame(); frame != nullptr && frame->f_trace_opcodes == 0) {
    Frame(frame).report_instructions(true);
    Frame(frame).report_instructions(false);
  }
#endif
  PyEval_SetTrace(function, argument.ptr());
}

bool is_inside_trace_function() { return PyThreadState_Get()->tracing != 0; }

DynamoPause::DynamoPause() {
  if (has_foreign_frame_hook()) {
    callback_ = checked(set_eval_frame(Py_None));
  }
}

DynamoPause::~DynamoPause() {
  if (callback_) {
    const py::error_scope pending;
    Py_XDECREF(set_eval_frame(callback_.ptr()));
  }
}

}  // namespace stoker::python
