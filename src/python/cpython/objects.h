#pragma once

#include <pybind11/pybind11.h>

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030F0000
#error "stoker supports Python 3.10 to 3.14"
#elif defined(Py_GIL_DISABLED)
#error "stoker relies on the GIL, and does not support a free-threaded build of Python"
#endif

namespace stoker::python {

namespace py = pybind11;

/// Owns the references behind a structure of plain `PyObject*`. That keeps tables flat, and leaves
/// the garbage collector one list to visit.
class KeepAlive {
 public:
  /// Keeps `object`, which may be null, and returns it.
  PyObject* operator()(py::handle object) {
    if (object) {
      objects_.append(object);
    }
    return object.ptr();
  }
  PyTypeObject* operator()(PyTypeObject* type) {
    (*this)(py::handle(reinterpret_cast<PyObject*>(type)));
    return type;
  }

  PyObject* list() const { return objects_.ptr(); }
  /// Also true once the collector has cleared the list, after which the pointers dangle.
  bool empty() const { return objects_.empty(); }

 private:
  py::list objects_;
};

/// A new reference to `object`, which may be null.
inline py::object borrow(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

/// Takes over the result of a C API call, and throws if that failed.
inline py::object checked(PyObject* result) {
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

inline void check(int status) {
  if (status < 0) {
    throw py::error_already_set();
  }
}

/// Drops the pending error if it is of the expected kind, and throws any other. Many calls of the
/// C API run signal handlers, so any failure may be a Ctrl-C.
inline void clear_error_of(PyObject* kind) {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(kind) == 0) {
    throw py::error_already_set();
  }
  PyErr_Clear();
}

/// What `sys.exc_info()[1]` gives.
inline py::object handled_exception() {
  py::object type;
  py::object value;
  py::object traceback;
  PyErr_GetExcInfo(&type.ptr(), &value.ptr(), &traceback.ptr());
  return value ? value : py::none();
}

inline PyObject* as_object(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }
inline PyTypeObject* as_type(PyObject* type) { return reinterpret_cast<PyTypeObject*>(type); }

/// A string that lives as long as the process, for use as a dictionary key.
inline PyObject* intern(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release().ptr();
}

/// An attribute of a module, kept as long as the process lives.
inline PyObject* imported(const char* module, const char* name) {
  return py::object(py::module_::import(module).attr(name)).release().ptr();
}

/// A global of a module that has been imported, borrowed. No Python code runs, so this is safe in a
/// static initialiser and in the frame hook.
inline PyObject* imported_already(const char* module, const char* name) {
  PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  return found == nullptr ? nullptr : PyDict_GetItemString(PyModule_GetDict(found), name);
}

/// While one lives, an allocation starts no garbage collection. That would run finalizers, and with
/// them any Python code and other threads.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) {
      PyGC_Enable();
    }
  }

  bool was_enabled() const { return was_enabled_; }

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

/// The arguments of a call, as vectorcall passes them.
struct Arguments {
  PyObject* const* values = nullptr;
  Py_ssize_t positional = 0;
  /// A tuple that names the values after the positional ones, or null.
  PyObject* keywords = nullptr;

  Py_ssize_t size() const {
    return positional + (keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords));
  }
  py::list list() const {
    py::list all(size());
    for (Py_ssize_t position = 0; position < size(); ++position) {
      PyList_SET_ITEM(all.ptr(), position, Py_NewRef(values[position]));
    }
    return all;
  }
  /// The same call with other values, of which there may be more.
  Arguments with(const py::list& others) const {
    return {PySequence_Fast_ITEMS(others.ptr()), positional, keywords};
  }
};

/// What is called, and with what. A null callable stands for the first argument, which lets a
/// closure that is made anew for each call be guarded as any argument is.
struct Invocation {
  Invocation(PyObject* given, const Arguments& all)
      : callable(given != nullptr ? given : all.values[0]),
        arguments(given != nullptr ? all
                                   : Arguments{all.values + 1, all.positional - 1, all.keywords}) {}

  PyObject* callable;
  Arguments arguments;
};

}  // namespace stoker::python
