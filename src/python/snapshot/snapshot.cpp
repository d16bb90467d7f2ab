#include "python/snapshot/snapshot.h"

#include <c10/util/hash.h>

#include <cstddef>
#include <utility>

#include "support/check.h"

namespace stoker::python {
namespace {

using Kind = Accessor::Kind;
using Expect = Entry::Expect;

bool is_pinned(const Entry& entry) {
  const ObjectKind object_kind = entry.object_kind;
  return (object_kind == ObjectKind::kTensor && entry.stage == 0) ||
         (object_kind == ObjectKind::kNative && !is_array(entry.value)) ||
         object_kind == ObjectKind::kClass || object_kind == ObjectKind::kModule;
}

std::string joined(const std::string& owner, std::string_view attribute) {
  return owner.empty() || attribute.empty() ? concat(owner, attribute)
                                            : concat(owner, ".", attribute);
}

}  // namespace

bool is_module_table(const Entry& entry) {
  const std::string_view key =
      entry.accessor.kind == Kind::kItem ? text_of(entry.accessor.key) : "";
  return key == "_modules" || key == "_parameters" || key == "_buffers";
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the name is long
std::string name_of(std::span<const Entry> entries, EntryId id) {
  const Entry& entry = entries[id];
  const Accessor& accessor = entry.accessor;
  if (entry.owner == kNoEntry) {
    return std::string(text_of(accessor.key));
  }
  const Entry& owner = entries[entry.owner];
  if (accessor.kind == Kind::kItem && is_module_table(owner) && PyUnicode_Check(accessor.key)) {
    return joined(name_of(entries, owner.owner), text_of(accessor.key));
  }
  // A closure's variables go by their own names.
  if (owner.object_kind == ObjectKind::kRecord && owner.type == &PyCell_Type &&
      accessor.key != nullptr) {
    return std::string(text_of(accessor.key));
  }
  std::string prefix = name_of(entries, entry.owner);
  switch (accessor.kind) {
    case Kind::kItem:
      if (PyUnicode_Check(accessor.key) &&
          (owner.accessor.kind == Kind::kNamespace || prefix.empty())) {
        return joined(prefix, text_of(accessor.key));
      }
      if (owner.object_kind == ObjectKind::kDict && !is_constant(accessor.key)) {
        return concat(prefix, "[...]");
      }
      return concat(prefix, "[", describe_key(accessor.key), "]");
    case Kind::kIndex:
      return concat(prefix, "[", accessor.number, "]");
    case Kind::kField:
    case Kind::kOwnAttribute:
    case Kind::kClassAttribute:
      return joined(prefix, text_of(accessor.key));
    case Kind::kReferent:
      return prefix + "()";
    case Kind::kQuery:
      return concat(prefix, label_of_query(accessor.key));
    case Kind::kAccumulatorHooks:
      return prefix + "'s accumulator's hooks";
    case Kind::kContextValue:
      return prefix + ".get()";
    default:
      return prefix;
  }
}

std::string describe_change(const Accessor& place, PyObject* before, PyObject* now) {
  // The answers to queries are torch's settings.
  if (place.kind == Kind::kQuery && !text_of(before).empty() && !text_of(now).empty()) {
    return concat(" from ", describe_key(before), " to ", describe_key(now));
  }
  // The old value may have been a variable's, before that changed too.
  const bool is_shown =
      before == nullptr || now == nullptr || !(is_private(before) || is_private(now));
  return is_shown ? concat(" from ", describe(before), " to ", describe(now)) : "";
}

size_t Snapshot::PlaceHash::operator()(const Place& place) const {
  return c10::get_hash(place.owner, place.accessor.number, place.accessor.kind);
}

EntryId Snapshot::find(PyObject* object) const {
  const auto found = objects_.find(object);
  return found == objects_.end() ? kNoEntry : found->second;
}

EntryId Snapshot::place(EntryId owner, const Accessor& accessor) const {
  const auto found = places_.find({owner, accessor});
  return found == places_.end() ? kNoEntry : found->second;
}

PyObject* Snapshot::keys_before(EntryId dictionary) const {
  const auto found = keys_before_.find(dictionary);
  return found == keys_before_.end() ? nullptr : found->second;
}

EntryId Snapshot::append(EntryId owner, const Accessor& accessor, PyObject* value) {
  const EntryId id = size();
  keep_(accessor.key);
  const bool is_sole = value != nullptr && owner != kNoEntry && Py_REFCNT(value) == 1;
  entries_.push_back(
      {.owner = owner, .accessor = accessor, .value = keep_(value), .is_sole = is_sole});
  if (owner != kNoEntry) {
    entries_[id].stage = entries_[owner].stage;
    places_.emplace(Place{owner, accessor}, id);
  }
  return id;
}

void Snapshot::expect_value(EntryId id) {  // NOLINT(misc-no-recursion): for bound methods
  Entry& entry = entries_[id];
  if (entry.value == nullptr) {
    entry.expect = Expect::kIdentity;
    return;
  }
  entry.type = keep_(Py_TYPE(entry.value));
  entry.object_kind = kind_of(entry.value);
  if (entry.object_kind == ObjectKind::kConstant) {
    entry.expect = Expect::kEqual;
    return;
  }
  entry.same_as = objects_.try_emplace(entry.value, id).first->second;
  if (entry.same_as == id) {
    entry.expect = is_pinned(entry) ? Expect::kIdentity : Expect::kStructure;
    if (entry.stage > 0 && entry.object_kind == ObjectKind::kTensor) {
      entry.is_argument = true;
      on_result_tensor(id);
    }
    // The interpreter takes bound methods apart without an instruction that says so.
    if (PyMethod_Check(entry.value)) {
      static PyObject* const function = intern("__func__");
      static PyObject* const self = intern("__self__");
      read(id, Accessor::field(function, offsetof(PyMethodObject, im_func)));
      read(id, Accessor::field(self, offsetof(PyMethodObject, im_self)));
    }
  } else {
    entry.expect =
        entries_[entry.same_as].expect == Expect::kIdentity ? Expect::kIdentity : Expect::kSameAs;
  }
}

EntryId Snapshot::adopt(PyObject* object, PyObject* name) {
  EntryId id = find(object);
  if (id == kNoEntry) {
    id = append(kNoEntry, {.kind = Kind::kRoot, .key = name}, object);
    expect_value(id);
  }
  // The code did not reach it through a guarded place, so no other object can take its place.
  pin(id);
  return entries_[id].same_as;
}

EntryId Snapshot::add_argument(Py_ssize_t position, PyObject* name, PyObject* value) {
  const EntryId id = append(kNoEntry, {Kind::kArgument, name, position}, value);
  expect_value(id);
  return id;
}

EntryId Snapshot::add_result(PyObject* name, PyObject* value) {
  const EntryId id = append(kNoEntry, {Kind::kArgument, name, argument_count_ + stages_}, value);
  entries_[id].stage = ++stages_;
  expect_value(id);
  return id;
}

void Snapshot::note_use(EntryId container) {
  if (entries_[container].is_on_tape) {
    on_stale_read(container);
  }
}

EntryId Snapshot::enter(EntryId owner, const Accessor& accessor) {  // NOLINT(misc-no-recursion)
  note_use(owner);
  EntryId id = place(owner, accessor);
  if (id == kNoEntry) {
    id = append(owner, accessor, accessor.read(entries_[owner].value));
    expect_value(id);
  }
  return id;
}

EntryId Snapshot::read(EntryId owner, const Accessor& accessor) {  // NOLINT(misc-no-recursion)
  const EntryId id = enter(owner, accessor);
  Entry& entry = entries_[id];
  entry.last_use = host_calls_;
  if (entry.varies && entry.object_kind == ObjectKind::kConstant && !entry.written) {
    pin(id);
  }
  return entry.same_as;
}

EntryId Snapshot::write(EntryId owner, const Accessor& accessor) {
  note_use(owner);
  entries_[owner].has_writes = true;
  PyObject* object = entries_[owner].value;
  if (accessor.kind == Kind::kItem && !keys_before_.contains(owner)) {
    keys_before_.emplace(owner, keep_(members_of(object)));
  }
  EntryId id = place(owner, accessor);
  if (id == kNoEntry) {
    id = append(owner, accessor, accessor.read(object));
  }
  Entry& entry = entries_[id];
  entry.reinserted = entry.reinserted || (entry.written && accessor.kind == Kind::kItem &&
                                          accessor.read(object) == nullptr);
  entry.written = true;
  entry.stored.reset();
  return id;
}

void Snapshot::read_size(EntryId container) {
  note_use(container);
  Entry& entry = entries_[container];
  entry.last_use = host_calls_;
  if (entry.size >= 0) {
    return;
  }
  if (PyObject* keys = keys_before(container)) {
    // Whether the writes so far added keys depends on which keys there were.
    entry.members = keys;
    entry.size = PyList_GET_SIZE(keys);
  } else {
    entry.size = size_of(entry.value);
  }
}

void Snapshot::read_contents(EntryId container) {
  // The items are read again after a host call, which may have changed them.
  if (entries_[container].whole && entries_[container].last_use == host_calls_) {
    note_use(container);
    return;
  }
  read_size(container);
  Entry& entry = entries_[container];
  entry.whole = true;
  const ObjectKind object_kind = entry.object_kind;
  if (object_kind == ObjectKind::kList || object_kind == ObjectKind::kTuple) {
    for (Py_ssize_t index = 0, size = entry.size; index < size; ++index) {
      read(container, Accessor::index(index));
    }
    return;
  }
  PyObject* before = keys_before(container);
  if (entry.members == nullptr) {
    entry.members = before != nullptr ? before : keep_(members_of(entry.value));
  }
  for (const py::handle member : py::handle(entry.members)) {
    if (!is_constant(member.ptr())) {
      adopt(member.ptr(), nullptr);
    }
    if (object_kind == ObjectKind::kDict) {
      read(container, Accessor::item(member.ptr()));
    }
  }
}

void Snapshot::pin(EntryId id) {
  if (entries_[id].expect == Expect::kStructure) {
    entries_[id].expect =
        entries_[id].object_kind == ObjectKind::kConstant ? Expect::kEqual : Expect::kIdentity;
  }
}

void Snapshot::make_argument(EntryId tensor) {
  if (!std::exchange(entries_[tensor].is_argument, true)) {
    entries_[tensor].expect = Expect::kStructure;
    arguments_.push_back(tensor);
  }
}

}  // namespace stoker::python
