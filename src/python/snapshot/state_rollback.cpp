#include "python/snapshot/state_rollback.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "python/snapshot/guard_table.h"

namespace stoker::python {
namespace {

using Kind = Accessor::Kind;
using Expect = Entry::Expect;

/// An instance that none of the user's code has initialised.
template <class... Items>
py::object instantiate(PyTypeObject* type, const Items&... items) {
  return checked(native_base(type)->tp_new(type, py::make_tuple(items...).ptr(), nullptr));
}

bool can_put(PyObject* owner, const Accessor& accessor, PyObject* value) {
  switch (accessor.kind) {
    case Kind::kItem:
      return true;
    case Kind::kField:
      return !PyType_Check(owner);
    case Kind::kClassAttribute:
      return value != nullptr || accessor.read_own(owner) != nullptr;
    case Kind::kIndex:
    case Kind::kContextValue:
      return value != nullptr && accessor.read(owner) != nullptr;
    default:
      return false;
  }
}

/// The items of a sequence, the members of a collection, or the keys of a dictionary.
py::list keys_or_items(PyObject* container) {
  if (!PyList_Check(container) && !PyTuple_Check(container)) {
    return members_of(container);
  }
  py::list items;
  for (PyObject* item : std::span(PySequence_Fast_ITEMS(container), Py_SIZE(container))) {
    items.append(item);
  }
  return items;
}

/// For a dictionary, pairs each key with its value there, or with None.
py::list with_values(PyObject* container, const py::list& members) {
  if (!PyDict_Check(container)) {
    return members;
  }
  py::list pairs;
  for (const py::handle key : members) {
    PyObject* value = Accessor::item(key.ptr()).read(container);
    pairs.append(py::make_tuple(key, py::handle(value != nullptr ? value : Py_None)));
  }
  return pairs;
}

/// `contents` is as `with_values` gives it.
void refill(PyObject* container, const py::object& contents) {
  const py::handle base = as_object(native_base(Py_TYPE(container)));
  base.attr("clear")(py::handle(container));
  if (!PyDict_Check(container)) {
    base.attr(PyAnySet_Check(container) ? "update" : "extend")(py::handle(container), contents);
    return;
  }
  for (const py::handle pair : contents) {
    Accessor::item(PyTuple_GET_ITEM(pair.ptr(), 0))
        .write(container, PyTuple_GET_ITEM(pair.ptr(), 1));
  }
}

/// Passes over the class's own `__setattr__`.
void set_class(const py::object& object, const py::object& type) {
  static PyObject* const name = intern("__class__");
  check(PyObject_GenericSetAttr(object.ptr(), name, type.ptr()));
}

}  // namespace

StateRollback::~StateRollback() {
  const py::error_scope pending;
  for (const std::function<void()>& undo : std::views::reverse(undo_)) {
    try {
      undo();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the place is gone
    }
  }
}

void StateRollback::cover(PyObject* owner, const Accessor& accessor) {
  // A rollback may outlive its entries, which own the key.
  undo_.emplace_back(
      [owner = borrow(owner), accessor, key = borrow(accessor.key),
       value = borrow(accessor.read_own(owner))] { accessor.write(owner.ptr(), value.ptr()); });
}

void StateRollback::cover_contents(PyObject* container) {
  undo_.emplace_back(
      [container = borrow(container), contents = with_values(container, keys_or_items(container))] {
        refill(container.ptr(), contents);
      });
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the way is long
PyObject* StateRollback::look_up(EntryId id) const {
  const Entry& entry = entries_[id];
  if (entry.owner == kNoEntry) {
    return entry.accessor.kind == Kind::kRoot
               ? entry.value
               : Accessor::index(entry.accessor.number).read(arguments_.ptr());
  }
  PyObject* owner = look_up(entry.owner);
  return owner != nullptr && Py_TYPE(owner) == entries_[entry.owner].type
             ? entry.accessor.read(owner)
             : nullptr;
}

/// A tuple on the way is replaced by a copy.
void StateRollback::put(EntryId id, py::object value) {
  for (; entries_[id].owner != kNoEntry; id = entries_[id].owner) {
    const Entry& entry = entries_[id];
    PyObject* owner = look_up(entry.owner);
    if (owner == nullptr || Py_TYPE(owner) != entries_[entry.owner].type ||
        entry.accessor.read(owner) == value.ptr() || !can_put(owner, entry.accessor, value.ptr())) {
      return;
    }
    if (!PyTuple_Check(owner)) {
      // A key that is removed would come back at the end.
      if (!value && entry.accessor.kind == Kind::kItem) {
        cover_contents(owner);
      }
      cover(owner, entry.accessor);
      entry.accessor.write(owner, value.ptr());
      return;
    }
    const py::list items = keys_or_items(owner);
    items[entry.accessor.number] = value;
    value = instantiate(Py_TYPE(owner), items);
  }
  if (const Accessor& root = entries_[id].accessor;
      root.kind == Kind::kArgument && value && root.number < std::ssize(arguments_)) {
    arguments_[root.number] = value;
  }
}

void StateRollback::restore(EntryId id, PyObject* recorded) {
  const Entry& entry = entries_[id];
  if (entry.same_as == id) {
    restore_class(entry.expect == Expect::kIdentity ? entry.value : recorded, entry.type);
  }
  PyObject* now = look_up(id);
  if (entry.expect == Expect::kIdentity || entry.expect == Expect::kEqual) {
    if (!same_value(entry.value, now)) {
      put(id, borrow(entry.value));
    }
  } else if (entry.expect == Expect::kSameAs) {
    put(id, borrow(look_up(entry.same_as)));
  } else if (entry.expect == Expect::kStructure) {
    if (recorded != nullptr) {
      put(id, borrow(recorded));
    } else if (is_container(entry.object_kind) && (now == nullptr || Py_TYPE(now) != entry.type)) {
      put(id, instantiate(entry.type));
    }
  }
  if (entry.same_as == id && is_container(entry.object_kind)) {
    restore_shape(id);
  }
}

/// Undoes an assignment to `__class__`, such as a parametrization makes.
void StateRollback::restore_class(PyObject* object, PyTypeObject* type) {
  if (object != nullptr && Py_TYPE(object) != type) {
    undo_.emplace_back([object = borrow(object), now = borrow(as_object(Py_TYPE(object)))] {
      set_class(object, now);
    });
    set_class(borrow(object), borrow(as_object(type)));
  }
}

/// How long a sequence must be to have all the items that were read.
Py_ssize_t StateRollback::least_size(EntryId id) const {
  Py_ssize_t size = 0;
  for (const Entry& item : entries_.subspan(id)) {
    if (item.owner == id && item.accessor.kind == Kind::kIndex && item.type != nullptr) {
      size = std::max(size, item.accessor.number + 1);
    }
  }
  return size;
}

/// Gives a container its length and its keys. What is missing is None until its own entry is
/// restored.
void StateRollback::restore_shape(EntryId id) {
  const Entry& entry = entries_[id];
  PyObject* container = look_up(id);
  if (container == nullptr || Py_TYPE(container) != entry.type) {
    return;
  }
  const bool is_sequence =
      entry.object_kind == ObjectKind::kList || entry.object_kind == ObjectKind::kTuple;
  const Py_ssize_t size_now = size_of(container);
  const Py_ssize_t size =
      entry.size >= 0 ? entry.size : std::max(size_now, is_sequence ? least_size(id) : 0);
  if (size == size_now &&
      (entry.members == nullptr || first_other_member(container, entry.members) < 0)) {
    return;
  }
  const py::object known =
      entry.members != nullptr ? borrow(entry.members) : keys_or_items(container);
  py::list members = checked(PyList_GetSlice(known.ptr(), 0, size));
  while (is_sequence && std::cmp_less(members.size(), size)) {
    members.append(py::none());
  }
  if (entry.object_kind == ObjectKind::kTuple) {
    put(id, instantiate(entry.type, members));
  } else {
    cover_contents(container);
    refill(container, with_values(container, members));
  }
}

}  // namespace stoker::python
