// The part of a reader that knows how far native code looks into the objects that it is given.

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "python/guards/calls.h"
#include "python/guards/natives.h"
#include "python/guards/reader.h"
#include "python/snapshot/sym_ints.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

// NOLINTBEGIN(misc-no-recursion): see kDeepestWrapping

namespace stoker::python {
namespace {

/// Whether the object shows native code what other objects hold, as iterators and views do.
bool is_window(PyObject* object) {
  return (Py_TYPE(object)->tp_iternext != nullptr && !PyGen_Check(object)) ||
         PyDictKeys_Check(object) || PyDictValues_Check(object) || PyDictItems_Check(object);
}

}  // namespace

void Reader::use(PyObject* object, Depth depth) {
  if (object == nullptr) {
    return;
  }
  Pending pending;
  use_once(object, depth, pending);
  if (pending.empty()) {
    return;
  }
  for (std::unordered_set<PyObject*> used{object}; !pending.empty();) {
    PyObject* next = pending.back();
    pending.pop_back();
    if (next != nullptr && (!PyObject_IS_GC(next) || used.insert(next).second)) {
      use_once(next, Depth::kDeep, pending);
    }
  }
}

void Reader::use_once(PyObject* object, Depth depth, Pending& pending) {
  if (depth == Depth::kClass) {
    tape_.use_class(tape_.operand_of(object));
  } else {
    tape_.use(object);
  }
  if (tape_.shadow().is_spared(object) && is_sym_int(object)) {
    return;  // It stands in for an int.
  }
  const ObjectKind object_kind =
      PyTuple_Check(object) && tape_.has_values() ? ObjectKind::kTuple : kind_of(object);
  if (object_kind == ObjectKind::kConstant) {
    if (PySlice_Check(object) && tape_.has_values()) {
      std::ranges::copy(referents_of(object), std::back_inserter(pending));
    }
    return;
  }
  adopt_class(Py_TYPE(object));
  if (object_kind == ObjectKind::kClass) {
    adopt_class(as_type(object));
  }
  if (depth == Depth::kClass) {
    return;
  }
  use_special_methods(object, object_kind, depth);
  if (is_container(object_kind)) {
    use_container(object, depth, pending);
  } else if (object_kind == ObjectKind::kNative) {
    use_native(object, depth, pending);
  } else if (depth == Depth::kDeep &&
             PyObject_TypeCheck(object, known_types().simple_namespace) != 0) {
    // Its `==` and its `repr` are native.
    use_attributes(object);
    pending.push_back(Accessor{.kind = Accessor::Kind::kNamespace}.read(object));
  }
}

/// See Note [Calls that no instruction makes].
void Reader::use_special_methods(PyObject* object, ObjectKind object_kind, Depth& depth) {
  const auto known = classes_.find(Py_TYPE(object));
  if (known == classes_.end() || known->second.empty() || in_special_method_.contains(object)) {
    return;
  }
  for (PyObject* method : known->second) {
    // One of its native base's methods, under another name, reads no more than its contents.
    if ((Py_TYPE(method) == &PyMethodDescr_Type || Py_TYPE(method) == &PyWrapperDescr_Type) &&
        PyDescr_TYPE(method) != &PyBaseObject_Type &&
        (is_container(object_kind) || object_kind == ObjectKind::kTensor)) {
      depth = Depth::kDeep;
      continue;
    }
    in_special_method_.insert(object);
    const auto leave = c10::make_scope_exit([&] { in_special_method_.erase(object); });
    note_unseen_result(*this, note_method_call(*this, method, object, {}, /*is_open=*/true));
  }
}

void Reader::use_container(PyObject* container, Depth depth, Pending& pending) {
  const EntryId id = find(container);
  if (depth > Depth::kLength) {
    if (id != kNoEntry) {
      tape_.load_numbers(id);
    }
    tape_.shadow().release(container);
  }
  if (id != kNoEntry) {
    tape_.rely_on(id);
    if (depth == Depth::kLength) {
      snapshot_.read_size(id);
      return;
    }
    snapshot_.read_contents(id);
    // A copy has these too.
    if (PyObject_TypeCheck(container, known_types().deque) != 0) {
      get_field(container, "maxlen");
    } else if (PyObject_TypeCheck(container, known_types().default_dict) != 0) {
      get_field(container, "default_factory");
    }
    if (snapshot_[id].touched.code == nullptr) {
      snapshot_[id].touched = line;
    }
  }
  if (depth < Depth::kDeep) {
    return;
  }
  if (PyList_Check(container) || PyTuple_Check(container)) {
    PyObject** items = PySequence_Fast_ITEMS(container);
    pending.insert(pending.end(), items, items + Py_SIZE(container));
  } else if (PyDict_Check(container)) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t cursor = 0; PyDict_Next(container, &cursor, &key, &value) != 0;) {
      pending.insert(pending.end(), {key, value});
    }
  } else {
    for (const py::handle member : members_of(container)) {
      pending.push_back(member.ptr());
    }
  }
}

void Reader::use_native(PyObject* object, Depth depth, Pending& pending) {
  const EntryId id = find(object);
  // What an iterator or a view shows may have been stored since it was made.
  std::unordered_set<PyObject*> seen;
  for (std::vector windows{object}; tape_.shadow().has_places() && !windows.empty();) {
    PyObject* window = windows.back();
    windows.pop_back();
    tape_.shadow().release(window);
    if (is_window(window) && seen.insert(window).second) {
      std::ranges::copy(referents_of(window), std::back_inserter(windows));
    }
  }
  if (Py_TYPE(object) == &PyDictProxy_Type) {
    const Accessor mapping = Accessor::field(nullptr, sizeof(PyObject));
    if (id != kNoEntry) {
      snapshot_.read(id, mapping);
    }
    use_once(mapping.read(object), std::max(depth, Depth::kItems), pending);
  } else if (id != kNoEntry && PyWeakref_CheckRef(object)) {
    // Its `==` and its `repr` depend on whether the object is alive.
    if (depth == Depth::kDeep) {
      snapshot_.read(id, {.kind = Accessor::Kind::kReferent});
    }
  } else if (id != kNoEntry) {
    if (const std::optional<RefusalText> refusal_text = refusal_text_for_state(Py_TYPE(object));
        refusal_text && !ignored_.contains(object)) {
      refuse(concat("it uses ", mention(object), ", ", refusal_text->cause),
             std::string(refusal_text->remedy));
    }
  } else if (PySlice_Check(object) || (depth == Depth::kDeep && is_window(object))) {
    std::ranges::copy(referents_of(object), std::back_inserter(pending));
  }
}

void Reader::use_hooks(EntryId tensor) {
  static const std::array names = {intern("_backward_hooks"),
                                   intern("_post_accumulate_grad_hooks")};
  PyObject* object = snapshot_[tensor].value;
  const auto offsets = hook_table_offsets(object);
  std::vector<Accessor> tables{Accessor::field(names[0], offsets[0]),
                               Accessor::field(names[1], offsets[1])};
  // The driver notices if an accumulator that has no hooks gets some.
  for (const Py_ssize_t side : {0, 1}) {
    if (const Accessor table{Accessor::Kind::kAccumulatorHooks, nullptr, side};
        table.read(object) != nullptr) {
      tables.push_back(table);
    }
  }
  for (const Accessor& table : tables) {
    if (const EntryId hooks = snapshot_.read(tensor, table); hooks != kNoEntry) {
      snapshot_.read_contents(hooks);
      for (const py::handle hook : checked(PyDict_Values(snapshot_[hooks].value))) {
        note_callback(*this, hook.ptr());
      }
    }
  }
}

void Reader::use_tensor_hooks() {
  for (EntryId id = 0; id < snapshot_.size(); ++id) {
    if (snapshot_[id].object_kind == ObjectKind::kTensor && snapshot_[id].same_as == id) {
      use_hooks(id);
    }
  }
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
