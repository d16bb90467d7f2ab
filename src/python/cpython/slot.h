#pragma once

#include <cstdint>
#include <utility>

#include "python/cpython/objects.h"

namespace stoker::python {

/// A variable of a frame, or a place on its operand stack. It reads as its object, which may be
/// null. One that is constructed, and not found in a frame, gives up its reference when it goes.
///
/// From Python 3.14 the word is a tagged pointer. Its lowest bit says that the reference is not
/// counted: the object is immortal, or is borrowed from a variable that outlives the slot. So an
/// object with one reference may be in several slots.
class Slot {
 public:
  explicit Slot(py::object object) : word_(word_for(object.release().ptr())) {}
  Slot(Slot&& other) noexcept : word_(std::exchange(other.word_, word_for(nullptr))) {}
  Slot& operator=(Slot&&) = delete;
  ~Slot() { Py_XDECREF(is_counted() ? get() : nullptr); }

  PyObject* get() const {
    // An exception's handler keeps an offset on the stack, as a bare number with both bits set.
    const bool is_number = (word_ & kNumber) != 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return is_number ? Py_None : reinterpret_cast<PyObject*>(word_ & ~kUncounted);
  }
  operator PyObject*() const { return get(); }  // NOLINT(google-explicit-constructor)

  /// Returns what it held.
  py::object replace(py::object object) {
    py::object old = is_counted() ? py::reinterpret_steal<py::object>(get()) : borrow(get());
    word_ = word_for(object.release().ptr());
    return old;
  }

 private:
  static constexpr uintptr_t kUncounted = PY_MINOR_VERSION >= 14 ? 1 : 0;
  static constexpr uintptr_t kNumber = kUncounted << 1U;

  /// The interpreter knows null, `None` and the bools by their words, tag included.
  static uintptr_t word_for(PyObject* object) {
    const auto address = reinterpret_cast<uintptr_t>(object);
#if PY_VERSION_HEX >= 0x030E0000
    return address | (object == nullptr || PyUnstable_IsImmortal(object) != 0 ? kUncounted : 0);
#else
    return address;
#endif
  }

  bool is_counted() const { return (word_ & kUncounted) == 0; }

  uintptr_t word_;
};

}  // namespace stoker::python
