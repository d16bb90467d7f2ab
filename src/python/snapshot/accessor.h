#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "python/cpython/objects.h"

namespace stoker::python {

/// One way to get from an object to another that it refers to, without running Python code.
struct Accessor {
  enum class Kind : uint8_t {
    /// No owner: the object is held directly, and `key` names it.
    kRoot,
    /// No owner: argument `number` of the call, named `key`. What the tape gives follows the call's
    /// own arguments.
    kArgument,
    /// The item `key` of a dictionary, whose hash is `number`.
    kItem,
    /// Item `number` of a list or a tuple.
    kIndex,
    /// The pointer at byte `number` of the object, named `key`: a slot, the contents of a cell.
    kField,
    /// The object's `__dict__`, which reading makes if need be.
    kNamespace,
    /// The item `key` of the object's `__dict__`, if it has made one.
    kOwnAttribute,
    /// The attribute `key` of a class, its bases included.
    kClassAttribute,
    /// What a weak reference refers to.
    kReferent,
    /// The value of a context variable.
    kContextValue,
    /// The result of a native function, such as the getter of a setting. See `make_query`.
    kQuery,
    /// The table of Python hooks before (0) or after (1) the node that accumulates a `.grad`.
    kAccumulatorHooks,
  };

  Kind kind = Kind::kRoot;
  PyObject* key = nullptr;
  Py_ssize_t number = 0;

  static Accessor item(PyObject* key);
  static Accessor index(Py_ssize_t index) { return {.kind = Kind::kIndex, .number = index}; }
  static Accessor field(PyObject* name, Py_ssize_t offset) { return {Kind::kField, name, offset}; }
  static Accessor class_attribute(PyObject* name);
  static Accessor query(PyObject* question);

  /// Whether the two lead to the same place in one object.
  bool operator==(const Accessor& other) const;

  /// A borrowed reference, or null where there is nothing.
  PyObject* read(PyObject* owner) const;
  /// As `read`, but an attribute that a class only inherits is nothing.
  PyObject* read_own(PyObject* owner) const;
  /// Null removes what is there.
  void write(PyObject* owner, PyObject* value) const;
};

/// The key of a `kQuery`. `function` is the owner itself, which is then called with the arguments;
/// or a method, called on the owner; or a descriptor, read from it. The key also holds the latest
/// result, since reads are borrowed. `label` follows the owner's name in messages.
py::list make_query(py::handle function, const py::tuple& arguments, const std::string& label);
std::string_view label_of_query(PyObject* question);

inline PyObject*& field_at(PyObject* owner, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner) + offset);
}

/// The contents of a cell, whose variable is called `name`.
inline Accessor cell_contents(PyObject* name) {
  return Accessor::field(name, offsetof(PyCellObject, ob_ref));
}

/// The access that a member descriptor performs, if it yields an object. Otherwise a `kRoot`.
Accessor field_of(PyObject* descriptor);
/// The object-valued members that `type` and its bases declare, such as `__slots__`.
std::vector<Accessor> fields_of(PyTypeObject* type);
/// Whether instances of `type` can have a `__dict__`.
bool has_namespace(PyTypeObject* type);

}  // namespace stoker::python
