// The part of a reader that knows subscripts.

#include <array>

#include "python/guards/calls.h"
#include "python/guards/reader.h"
#include "python/snapshot/tensors.h"

// NOLINTBEGIN(misc-no-recursion): see kDeepestWrapping

namespace stoker::python {
namespace {

bool hashes_by_identity(PyObject* object) {
  return Py_TYPE(object)->tp_hash == PyBaseObject_Type.tp_hash || is_tensor(object);
}

}  // namespace

py::object peek_item(PyObject* container, PyObject* key) {
  static PyObject* const hook = intern("__getitem__");
  if (!is_constant(key) || PySlice_Check(key) || override_of(Py_TYPE(container), hook) != nullptr) {
    return {};
  }
  PyObject* item = nullptr;
  if (PyDict_Check(container)) {
    item = Py_XNewRef(Accessor::item(key).read(container));
  } else if (is_container(kind_of(container)) || Py_TYPE(container) == &PyDictProxy_Type) {
    item = PyObject_GetItem(container, key);
    clear_error_of(PyExc_Exception);
  }
  return py::reinterpret_steal<py::object>(item);
}

EntryId Reader::pin_object_with_id(PyObject* number) {
  const bool is_address =
      PyLong_CheckExact(number) && _PyLong_NumBits(number) < 64 && _PyLong_Sign(number) > 0;
  const EntryId id =
      is_address ? snapshot_.find(static_cast<PyObject*>(PyLong_AsVoidPtr(number))) : kNoEntry;
  if (id != kNoEntry) {
    snapshot_.pin(id);
  }
  return id;
}

/// The one place that subscripting a lasting container touches, or nothing if that is hard to tell.
std::optional<Accessor> Reader::place_of_item(EntryId container, PyObject* key) {
  const ObjectKind object_kind = snapshot_[container].object_kind;
  if (object_kind == ObjectKind::kDict) {
    pin_object_with_id(key);
    const EntryId meant = find(key);
    if (meant != kNoEntry) {
      snapshot_.pin(meant);
    }
    if ((is_constant(key) && !PySlice_Check(key)) ||
        (meant != kNoEntry && hashes_by_identity(key))) {
      return Accessor::item(key);
    }
  } else if (object_kind != ObjectKind::kCollection && PyLong_CheckExact(key)) {
    const Py_ssize_t size = size_of(snapshot_[container].value);
    const Py_ssize_t index = PyNumber_AsSsize_t(key, nullptr);
    if (index < 0) {
      snapshot_.read_size(container);
    }
    const bool was_resized = snapshot_[container].size >= 0 && snapshot_[container].size != size;
    if (!was_resized && index >= -size && index < size) {
      return Accessor::index(index < 0 ? index + size : index);
    }
  }
  return std::nullopt;
}

/// The same for a container that the call made, which matters only to shadows. If the place is hard
/// to tell, they are released.
std::optional<Accessor> Reader::place_in_fresh(PyObject* container, PyObject* key) {
  if (!tape_.shadow().has_places() && tape_.shadow().flight().is_idle()) {
    return std::nullopt;
  }
  if (PyDict_Check(container) && is_constant(key) && !PySlice_Check(key)) {
    return Accessor::item(key);
  }
  if ((PyList_Check(container) || PyTuple_Check(container)) && PyLong_CheckExact(key)) {
    const Py_ssize_t index = PyNumber_AsSsize_t(key, nullptr);
    if (index >= -Py_SIZE(container)) {
      return Accessor::index(index < 0 ? index + Py_SIZE(container) : index);
    }
  }
  tape_.shadow().release(container);
  return std::nullopt;
}

void Reader::look_up(PyObject* container, PyObject* key) {
  use(key, Depth::kDeep);
  use(container, Depth::kClass);
  const ObjectKind object_kind = kind_of(container);
  const EntryId id = is_container(object_kind) ? find(container) : kNoEntry;
  tape_.use(container);
  if (const std::optional<Accessor> place =
          id == kNoEntry ? place_in_fresh(container, key) : place_of_item(id, key)) {
    if (id != kNoEntry && place->read(container) == nullptr) {
      tape_.rely_on(id);
    }
    load(container, id, *place);
  } else if (id != kNoEntry || object_kind == ObjectKind::kNative) {
    use(container, Depth::kItems);
  }
}

Continuation Reader::get_item(PyObject* container, PyObject* key, bool directly) {
  static PyObject* const hook = intern("__getitem__");
  static PyObject* const missing = intern("__missing__");
  PyTypeObject* type = Py_TYPE(container);
  adopt_class(type);
  if (PyObject* method = directly ? nullptr : override_of(type, hook)) {
    return note_method_call(*this, method, container, {&key, 1});
  }
  look_up(container, key);
  if (!PyDict_Check(container) || _PyType_Lookup(type, missing) == nullptr ||
      peek_item(container, key)) {
    return kDirect;
  }
  if (PyObject* method = override_of(type, missing)) {
    return note_method_call(*this, method, container, {&key, 1});
  }
  if (PyObject* factory = PyObject_TypeCheck(container, known_types().default_dict) != 0
                              ? get_field(container, "default_factory")
                              : Py_None;
      factory != Py_None) {
    set_item(container, key, Py_None);
    return note_call(*this, factory, {});
  }
  return kDirect;
}

void Reader::set_item(PyObject* container, PyObject* key, PyObject* value, bool directly) {
  static const std::array hooks = {intern("__setitem__"), intern("__delitem__")};
  PyTypeObject* type = Py_TYPE(container);
  adopt_class(type);
  if (PyObject* method = directly ? nullptr : override_of(type, hooks[value == nullptr ? 1 : 0])) {
    const std::array arguments{key, value};
    note_unseen_result(*this,
                       note_method_call(*this, method, container,
                                        Operands(arguments).first(value == nullptr ? 1 : 2)));
    return;
  }
  use(key, Depth::kDeep);
  const ObjectKind object_kind = kind_of(container);
  // A container only keeps the value, unless it takes the value's items for a slice.
  if (!is_container(object_kind) || PySlice_Check(key)) {
    use(value, Depth::kDeep);
  }
  const EntryId id = is_container(object_kind) ? find(container) : kNoEntry;
  const std::optional<Accessor> place =
      id == kNoEntry || object_kind == ObjectKind::kTuple ? std::nullopt : place_of_item(id, key);
  if (const auto fresh =
          id == kNoEntry && is_container(object_kind) && object_kind != ObjectKind::kTuple
              ? place_in_fresh(container, key)
              : std::nullopt;
      fresh && (value != nullptr || object_kind == ObjectKind::kDict)) {
    tape_.use(container);
    write(container, id, *fresh, value);
    return;
  }
  if (!place) {
    // No write will be replayed, so the value has to stay what it is.
    use(id == kNoEntry ? nullptr : value, Depth::kDeep);
    use(container, Depth::kItems);
    return;
  }
  if (object_kind == ObjectKind::kList) {
    snapshot_.read_size(id);
  }
  write(container, id, *place, value);
}

void Reader::test_membership(PyObject* container, PyObject* item) {
  static PyObject* const hook = intern("__contains__");
  adopt_class(Py_TYPE(container));
  if (PyDict_Check(container) && override_of(Py_TYPE(container), hook) == nullptr) {
    if (const EntryId id = find(container); id != kNoEntry) {
      tape_.rely_on(id);
    }
    look_up(container, item);
    tape_.shadow().flight().offers.clear();
    return;
  }
  if (find(container) != kNoEntry) {
    pin_object_with_id(item);
  }
  use(container, PyAnySet_Check(container) ? Depth::kItems : Depth::kDeep);
  use(item, Depth::kDeep);
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
