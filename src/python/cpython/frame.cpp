#include "python/cpython/frame.h"

#include <opcode.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "python/cpython/bytecode.h"
#include "python/cpython/frame_hook.h"
#include "python/cpython/internals.h"
#include "support/check.h"

namespace stoker::python {
namespace {

PyObject* set_eval_frame(PyObject* callback) {
  static PyObject* const set = imported("torch._C._dynamo.eval_frame", "set_eval_frame");
  return PyObject_CallOneArg(set, callback);
}

}  // namespace

PyCodeObject* Frame::code() const { return code_in(raw_frame(frame_)); }
PyObject* Frame::function() const { return function_in(raw_frame(frame_)); }
PyObject* Frame::globals() const { return raw_frame(frame_)->f_globals; }
PyObject* Frame::builtins() const { return raw_frame(frame_)->f_builtins; }

#if PY_VERSION_HEX >= 0x030B0000

int Frame::offset() const { return PyFrame_GetLasti(frame_); }

std::span<Slot> Frame::stack() const {
#if PY_VERSION_HEX >= 0x030E0000
  return {stack_bottom(), &as_slot(*frame_->f_frame->stackpointer)};
#elif PY_VERSION_HEX >= 0x030C0000
  return {stack_bottom(), stack_bottom() + stack_depth(code(), offset())};
#else
  return {stack_bottom(),
          stack_bottom() + std::max(0, frame_->f_frame->stacktop - code()->co_nlocalsplus)};
#endif
}

Slot* Frame::stack_bottom() const { return slots_in(frame_->f_frame) + code()->co_nlocalsplus; }

std::span<Slot> Frame::variables() const {
  return {slots_in(frame_->f_frame), stack_bottom() - code()->co_nfreevars};
}

PyObject* Frame::cell(int argument) const { return slots_in(frame_->f_frame)[argument]; }

PyObject* Frame::cell_name(int argument) const {
  return PyTuple_GET_ITEM(code()->co_localsplusnames, argument);
}

bool Frame::is_in_try() const {
  const std::vector<ExceptionHandler> handlers = handlers_of(code());
  const py::bytes held = bytecode_of(code());
  const auto opcode_at = [&](int unit) -> uint8_t { return std::string_view(held)[2 * unit]; };
  // The handler of a `with`, and the compiler's own, raise the error again.
  for (int unit = offset() / 2;;) {
    const auto handler = std::ranges::find_if(handlers, [unit](const ExceptionHandler& row) {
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

#else

int Frame::offset() const { return frame_->f_lasti * 2; }

std::span<Slot> Frame::stack() const {
  return {stack_bottom(), stack_bottom() + std::max(0, frame_->f_stackdepth)};
}

Slot* Frame::stack_bottom() const { return &as_slot(*frame_->f_valuestack); }

std::span<Slot> Frame::variables() const {
  Slot* slots = slots_in(frame_);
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

#endif

PyCodeObject* Frame::caller() const {
  PyFrameObject* caller = PyFrame_GetBack(frame_);
  Py_XDECREF(caller);
  return caller == nullptr ? nullptr : Frame(caller).code();
}

void Frame::report_lines(bool on) const { frame_->f_trace_lines = on ? 1 : 0; }

std::string Frame::qualified_name() const {
#if PY_VERSION_HEX >= 0x030B0000
  return py::handle(code()->co_qualname).cast<std::string>();
#else
  const auto name = py::handle(code()->co_name).cast<std::string>();
  const std::span<Slot> all = variables();
  return all.empty() || all[0] == nullptr ? name
                                          : concat(Py_TYPE(all[0].get())->tp_name, ".", name);
#endif
}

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
