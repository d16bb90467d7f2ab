#pragma once

// What differs between versions of CPython, outside its frames.

#include <cstdint>

#include "python/cpython/objects.h"

namespace stoker::python {

/// Whether a frame tells which function it runs. See `Frame::function`.
constexpr bool kFramesKnowTheirFunction = PY_MINOR_VERSION >= 11;

// The encoding of instructions. Their numbers come from the `opcode` module.

/// How many low bits of the argument are flags, below the index of the name.
constexpr int kLoadGlobalFlagBits = PY_MINOR_VERSION >= 11 ? 1 : 0;
constexpr int kLoadAttributeFlagBits = PY_MINOR_VERSION >= 12 ? 1 : 0;
constexpr int kComparisonFlagBits = PY_MINOR_VERSION >= 13 ? 5 : PY_MINOR_VERSION == 12 ? 4 : 0;
/// Whether one of those flags has `COMPARE_OP` give the truth of its result.
constexpr bool kComparisonsMayTest = PY_MINOR_VERSION >= 13;
/// Where `MAKE_FUNCTION` finds its code. The top of the stack is 1.
constexpr int kMakeFunctionCodeDepth = PY_MINOR_VERSION >= 11 ? 1 : 2;
/// Where `CALL_FUNCTION_EX` finds its callable, if it has no keywords.
constexpr int kUnpackingCallDepth = PY_MINOR_VERSION >= 13 ? 3 : 2;
/// Whether an instruction with `EXTENDED_ARG` prefixes has a trace event of its own. Otherwise the
/// only one comes at the first prefix.
constexpr bool kTracesPastPrefixes = PY_MINOR_VERSION >= 12;

/// The namespace of a class, borrowed. From Python 3.12, a built-in class has none in `tp_dict`.
inline PyObject* class_namespace(PyTypeObject* type) {
#if PY_VERSION_HEX >= 0x030C0000
  return checked(PyType_GetDict(type)).ptr();
#else
  return type->tp_dict;
#endif
}

// Version tags are unique in the process, so an unchanged tag means the same object with the same
// contents. 0 means that there is none.
inline uint64_t dict_version([[maybe_unused]] PyObject* dictionary) {
#if PY_VERSION_HEX < 0x030D0000
  // Python 3.12 deprecates the tag, and still keeps it up to date.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dictionary)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

inline uint64_t class_version(PyObject* type) {
#if PY_VERSION_HEX < 0x030D0000
  if (PyType_HasFeature(as_type(type), Py_TPFLAGS_VALID_VERSION_TAG) == 0) {
    return 0;
  }
#endif
  return as_type(type)->tp_version_tag;
}

}  // namespace stoker::python
