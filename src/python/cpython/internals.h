#pragma once

// CPython's private record of a frame. Only the sources of this folder include this.

#include <frameobject.h>

#include "python/cpython/slot.h"

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

#if PY_VERSION_HEX >= 0x030D0000
/// Exported, but declared in a header that is not valid C++.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" PyAPI_FUNC(void) _PyEval_FrameClearAndPop(PyThreadState*, _PyInterpreterFrame*);
#endif

namespace stoker::python {

#if PY_VERSION_HEX >= 0x030B0000
using RawFrame = _PyInterpreterFrame;
inline RawFrame* raw_frame(PyFrameObject* frame) { return frame->f_frame; }
#else
using RawFrame = PyFrameObject;
inline RawFrame* raw_frame(PyFrameObject* frame) { return frame; }
#endif

/// `word` is whatever this version keeps a reference of a frame in.
template <class Word>
Slot& as_slot(Word& word) {
  static_assert(sizeof(word) == sizeof(Slot));  // NOLINT(bugprone-sizeof-expression)
  return reinterpret_cast<Slot&>(word);
}

inline PyCodeObject* code_in(RawFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return reinterpret_cast<PyCodeObject*>(as_slot(frame->f_executable).get());
#else
  return frame->f_code;
#endif
}

/// Null in Python 3.10.
inline PyObject* function_in([[maybe_unused]] RawFrame* frame) {
#if PY_VERSION_HEX >= 0x030C0000
  return as_slot(frame->f_funcobj);
#elif PY_VERSION_HEX >= 0x030B0000
  return reinterpret_cast<PyObject*>(frame->f_func);
#else
  return nullptr;
#endif
}

/// Its variables, then the cells of its closure, and then its operand stack.
inline Slot* slots_in(RawFrame* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return &as_slot(frame->localsplus[0]);
#else
  return &as_slot(frame->f_localsplus[0]);
#endif
}

inline RawFrame* innermost_frame(const PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#elif PY_VERSION_HEX >= 0x030B0000
  return thread->cframe->current_frame;
#else
  return thread->frame;
#endif
}

/// Whether it only marks where native code has entered the interpreter, and has no globals.
inline bool is_entry_frame([[maybe_unused]] const RawFrame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->owner >= FRAME_OWNED_BY_INTERPRETER;
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->owner == FRAME_OWNED_BY_CSTACK;
#else
  return false;
#endif
}

}  // namespace stoker::python
