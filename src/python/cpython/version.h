#pragma once

// What differs between versions of CPython, outside its frames and its bytecode.

#include <cstdint>

#include "python/cpython/objects.h"

namespace stoker::python {

/// Whether a frame tells which function it runs. See `Frame::function`.
constexpr bool kFramesKnowTheirFunction = PY_MINOR_VERSION >= 11;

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
#if PY_VERSION_HEX >= 0x030D0000
uint64_t dict_version(PyObject* dictionary);
#else
inline uint64_t dict_version(PyObject* dictionary) {
  // Python 3.12 deprecates the tag, and still keeps it up to date.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dictionary)->ma_version_tag;
#pragma GCC diagnostic pop
}
#endif

inline uint64_t class_version(PyObject* type) {
#if PY_VERSION_HEX < 0x030D0000
  if (PyType_HasFeature(as_type(type), Py_TPFLAGS_VALID_VERSION_TAG) == 0) {
    return 0;
  }
#endif
  return as_type(type)->tp_version_tag;
}

}  // namespace stoker::python
