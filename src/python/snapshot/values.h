#pragma once

// What kind of thing a Python object is, as far as guards care. Nothing here runs Python code.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "python/cpython/objects.h"

namespace stoker::python {

enum class ObjectKind : uint8_t {
  /// Immutable and compared by value: numbers, strings, dtypes, tuples of those.
  kConstant,
  kTensor,
  kTuple,
  kList,
  kDict,
  /// A set or a deque, whose members have no place of their own.
  kCollection,
  /// Holds nothing but references that can be read in place: an instance of a Python class, a
  /// function, a cell, a `functools.partial` and their like.
  kRecord,
  kClass,
  kModule,
  /// May hold state that cannot be seen.
  kNative,
};

/// A subclass written in Python has the kind of its native base, unless that is a constant.
ObjectKind kind_of(PyObject* object);

inline bool is_container(ObjectKind object_kind) {
  return object_kind == ObjectKind::kTuple || object_kind == ObjectKind::kList ||
         object_kind == ObjectKind::kDict || object_kind == ObjectKind::kCollection;
}

bool is_constant(PyObject* object);
/// Exactly an `int` or a `float`. `object` may be null.
inline bool is_number(PyObject* object) {
  return object != nullptr && (PyLong_CheckExact(object) || PyFloat_CheckExact(object));
}
/// One of NumPy's floats or integers.
bool is_numpy_real(PyObject* object);
/// Exactly a NumPy array.
inline bool is_array(PyObject* object) {
  return std::string_view(Py_TYPE(object)->tp_name) == "numpy.ndarray";
}
/// Whether no program could tell `other` from `constant` but with `is`: 1 differs from 1.0, 0.0
/// from -0.0, and a NaN equals itself.
bool same_constant(PyObject* constant, PyObject* other);
/// Identical, or the same constant. Either may be null.
bool same_value(PyObject* first, PyObject* second);

/// The nearest base of `type`, itself included, that is not written in Python.
PyTypeObject* native_base(PyTypeObject* type);
/// The types that `kind_of` knows by name.
struct KnownTypes {
  PyTypeObject* default_dict;
  PyTypeObject* deque;
  PyTypeObject* partial;
  PyTypeObject* simple_namespace;
  PyTypeObject* thread_local_data;
};
const KnownTypes& known_types();

/// The number of items of a container.
Py_ssize_t size_of(PyObject* container);
/// The keys of a dictionary or the members of a collection in order, whatever a subclass overrides.
py::list members_of(PyObject* container);

/// What the object shows to the garbage collector, borrowed.
std::vector<PyObject*> referents_of(PyObject* object);

/// The text of a `str`, or nothing for any other object.
std::string_view text_of(PyObject* object);
/// The `repr` of a constant, in ASCII. Empty for an integer that is too long to print.
std::string repr_of(PyObject* constant);
/// Whether it is a constant that messages leave out. See Note [What messages may show].
bool is_private(PyObject* object);
/// A few words for a message. `object` may be null.
std::string describe(PyObject* object);
/// The same for the key of an item, which is shown even if it is a string.
std::string describe_key(PyObject* key);

}  // namespace stoker::python
