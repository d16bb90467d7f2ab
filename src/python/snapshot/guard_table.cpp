#include "python/snapshot/guard_table.h"

#include <algorithm>
#include <utility>

#include "python/cpython/version.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using Kind = Accessor::Kind;
using Expect = Entry::Expect;

bool must_stay_distinct(const Entry& entry) {
  // The driver guards which tensors are identical.
  return entry.object_kind == ObjectKind::kList || entry.object_kind == ObjectKind::kDict ||
         entry.object_kind == ObjectKind::kCollection || entry.object_kind == ObjectKind::kRecord;
}

std::string signature(Py_ssize_t positional, PyObject* keywords) {
  return concat(positional, " positional",
                keywords == nullptr ? "" : " and the keywords " + repr_of(keywords));
}

}  // namespace

Py_ssize_t first_other_member(PyObject* container, PyObject* members) {
  const Py_ssize_t size = PyList_GET_SIZE(members);
  if (PyDict_Check(container) && (size < 2 || !PyODict_Check(container))) {
    PyObject* key = nullptr;
    for (Py_ssize_t cursor = 0, index = 0; PyDict_Next(container, &cursor, &key, nullptr) != 0;
         ++index) {
      if (!same_value(PyList_GET_ITEM(members, index), key)) {
        return index;
      }
    }
    return -1;
  }
  const py::list now = members_of(container);
  for (Py_ssize_t index = 0; index < size; ++index) {
    if (!same_value(PyList_GET_ITEM(members, index), PyList_GET_ITEM(now.ptr(), index))) {
      return index;
    }
  }
  return -1;
}

GuardTable::GuardTable(const Snapshot& snapshot, const Arguments& arguments, KeepAlive& keep)
    : entries_(snapshot.entries().begin(), snapshot.entries().end()),
      positional_(arguments.positional),
      keywords_(keep(arguments.keywords)) {
  plan(snapshot);
  for (Entry& entry : entries_) {
    found_.push_back(entry.value);
    const bool compared = entry.expect == Expect::kIdentity || entry.expect == Expect::kEqual;
    entry.value = compared ? keep(entry.value) : nullptr;
    entry.touched = {};
    keep(entry.accessor.key);
    keep(entry.type);
    keep(entry.members);
  }
}

GuardTable::Part GuardTable::part_for(EntryId id) const {
  const Entry& entry = entries_[id];
  const bool is_fixed = entry.expect == Expect::kIdentity || entry.expect == Expect::kEqual;
  return {.id = id,
          .offset =
              entry.accessor.kind == Kind::kField ? static_cast<int32_t>(entry.accessor.number) : 0,
          .value = is_fixed ? entry.value : nullptr,
          .type = is_fixed ? nullptr : entry.type};
}

void GuardTable::plan(const Snapshot& snapshot) {
  std::vector<std::vector<EntryId>> parts(entries_.size());
  for (EntryId id = 0; id < snapshot.size(); ++id) {
    const Entry& entry = entries_[id];
    if (entry.accessor.kind == Kind::kArgument) {
      if (entry.stage == 0) {
        arguments_.push_back(id);
      }
    } else if (entry.owner != kNoEntry && entry.expect != Expect::kAnything) {
      parts[entry.owner].push_back(id);
    }
    if (entry.is_dropped) {
      dropped_.push_back(id);
    }
    if (entry.expect == Expect::kSameAs) {
      aliases_.push_back(id);
    } else if (entry.same_as == id && must_stay_distinct(entry)) {
      distinct_.push_back(id);
    }
  }
  for (EntryId id = 0; id < snapshot.size(); ++id) {
    const Entry& entry = entries_[id];
    const bool is_state =
        entry.object_kind == ObjectKind::kTensor && entry.expect == Expect::kIdentity;
    const bool may_change_class =
        entry.object_kind == ObjectKind::kRecord && entry.type != native_base(entry.type);
    if (entry.same_as != id ||
        (parts[id].empty() && entry.size < 0 && !is_state && !may_change_class)) {
      continue;
    }
    const auto count_of = [&](Kind kind) {
      return std::ranges::count(parts[id], kind,
                                [&](EntryId part) { return entries_[part].accessor.kind; });
    };
    Visit visit{.id = id,
                .stage = entry.stage,
                .first = static_cast<uint32_t>(parts_.size()),
                .last = static_cast<uint32_t>(parts_.size() + parts[id].size()),
                .has_shape = entry.size >= 0,
                .type = entry.type,
                .identity = is_state ? tensor_identity(entry.value) : nullptr};
    // `move_to_end` leaves the tag alone.
    const bool has_hidden_order =
        entry.object_kind == ObjectKind::kDict && PyODict_Check(entry.value) && entry.size > 1;
    if (entry.object_kind == ObjectKind::kDict && count_of(Kind::kItem) == std::ssize(parts[id]) &&
        !has_hidden_order) {
      visit.tag = Visit::Tag::kDict;
    } else if (entry.object_kind == ObjectKind::kClass && count_of(Kind::kQuery) == 0) {
      // Setting a class's bases changes the tag too. From Python 3.13, setting its name does not.
      visit.tag = Visit::Tag::kClass;
    }
    for (const EntryId part : parts[id]) {
      parts_.push_back(part_for(part));
    }
    visits_.push_back(visit);
  }
  std::ranges::stable_sort(visits_, {}, &Visit::stage);
}

void GuardTable::pin(EntryId id, PyObject* object, KeepAlive& keep) {
  if (entries_[id].expect != Expect::kStructure) {
    return;
  }
  entries_[id].expect = Expect::kIdentity;
  entries_[id].value = keep(object);
  for (Part& part : parts_) {
    part = part_for(part.id);
  }
  for (Visit& visit : visits_) {
    visit.version = 0;
  }
}

bool GuardTable::fail(Fault fault, EntryId id, EntryId other) {
  fault_ = fault;
  failed_ = id;
  other_ = other;
  return false;
}

bool GuardTable::signature_holds(const Arguments& arguments) const {
  return arguments.positional == positional_ && same_value(keywords_, arguments.keywords);
}

bool GuardTable::place_holds(EntryId id, PyObject* value) {
  const Entry& entry = entries_[id];
  PyObject* before = std::exchange(found_[id], value);
  bool holds = true;
  if (entry.expect == Expect::kIdentity) {
    holds = value == entry.value;
  } else if (entry.expect == Expect::kEqual) {
    holds = value == entry.value || same_constant(entry.value, value);
  } else if (entry.expect == Expect::kStructure) {
    holds = value != nullptr && Py_TYPE(value) == entry.type;
    // What a result holds may have turned up in an earlier stage.
    if ((value != before || entry.stage > 0) && must_stay_distinct(entry) &&
        std::ranges::find(moved_, id) == moved_.end()) {
      moved_.push_back(id);
    }
  }
  return holds || fail(Fault::kValue, id);
}

bool GuardTable::shape_holds(EntryId id) {
  const Entry& entry = entries_[id];
  if (size_of(found_[id]) != entry.size) {
    return fail(Fault::kSize, id);
  }
  return entry.members == nullptr || entry.size == 0 ||
         first_other_member(found_[id], entry.members) < 0 || fail(Fault::kMembers, id);
}

bool GuardTable::object_holds(Visit& visit) {
  PyObject* object = found_[visit.id];
  // Assigning to `__class__` changes the type without touching the place.
  if (Py_TYPE(object) != visit.type ||
      (visit.identity != nullptr && tensor_identity(object) != visit.identity)) {
    return fail(Fault::kValue, visit.id);
  }
  uint64_t version = 0;
  if (visit.tag != Visit::Tag::kNone) {
    version = visit.tag == Visit::Tag::kDict ? dict_version(object) : class_version(object);
    if (version == visit.version && version != 0) [[likely]] {
      return true;
    }
    visit.version = 0;
  }
  if (visit.has_shape && !shape_holds(visit.id)) {
    return false;
  }
  for (const Part& part : std::span(parts_).subspan(visit.first, visit.last - visit.first)) {
    PyObject* value =
        part.offset != 0 ? field_at(object, part.offset) : entries_[part.id].accessor.read(object);
    const bool is_unchanged =
        value == found_[part.id] &&
        (part.type == nullptr ? value == part.value
                              : value != nullptr && Py_TYPE(value) == part.type);
    if (!is_unchanged && !place_holds(part.id, value)) {
      return false;
    }
  }
  visit.version = version;
  return true;
}

bool GuardTable::sharing_holds(int stage) {
  for (const EntryId id : aliases_) {
    if (const EntryId first = entries_[id].same_as;
        found_[id] != found_[first] &&
        std::max(entries_[id].stage, entries_[first].stage) == stage) {
      return fail(Fault::kSplit, id, first);
    }
  }
  for (const EntryId id : moved_) {
    // An object with one reference is in one place, but any number of arguments may borrow it.
    const bool is_argument = entries_[id].accessor.kind == Kind::kArgument;
    if (entries_[id].stage != stage || (Py_REFCNT(found_[id]) == 1 && !is_argument)) {
      continue;
    }
    for (const EntryId other : distinct_) {
      if (found_[other] == found_[id] && other != id && entries_[other].stage <= stage) {
        return fail(Fault::kMerged, id, other);
      }
    }
  }
  std::erase_if(moved_, [&](EntryId id) { return entries_[id].stage == stage; });
  return true;
}

bool GuardTable::walk(const Arguments& arguments, bool skip_transient) {
  const CollectorPause pause;
  if (!signature_holds(arguments)) {
    return fail(Fault::kSignature, kNoEntry);
  }
  for (const EntryId id : arguments_) {
    if (!place_holds(id, arguments.values[entries_[id].accessor.number])) {
      return false;
    }
  }
  for (Visit& visit : visits_) {
    if (visit.stage > 0) {
      break;
    }
    if (!(skip_transient && entries_[visit.id].transient) && !object_holds(visit)) {
      return false;
    }
  }
  return sharing_holds(0);
}

bool GuardTable::drops_hold() {
  return std::ranges::all_of(dropped_, [this](EntryId id) {
    return Py_REFCNT(found_[id]) == 1 || fail(Fault::kShared, id);
  });
}

bool GuardTable::holds_for_result(EntryId root, PyObject* result) {
  const CollectorPause pause;
  const int stage = entries_[root].stage;
  return place_holds(root, result) &&
         std::ranges::all_of(std::ranges::equal_range(visits_, stage, {}, &Visit::stage),
                             [this](Visit& visit) { return object_holds(visit); }) &&
         sharing_holds(stage);
}

std::string GuardTable::difference(const Arguments& arguments) const {
  if (fault_ == Fault::kSignature) {
    return concat("the arguments changed from ", signature(positional_, keywords_), " to ",
                  signature(arguments.positional, arguments.keywords));
  }
  const Entry& entry = entries_[failed_];
  const std::string name = concat("`", name_of(entries_, failed_), "`");
  PyObject* now = found_[failed_];
  switch (fault_) {
    case Fault::kSize:
      return concat("the length of ", name, " changed from ", entry.size, " to ", size_of(now));
    case Fault::kMembers: {
      const Py_ssize_t index = first_other_member(now, entry.members);
      return concat("the ", entry.object_kind == ObjectKind::kDict ? "keys" : "members", " of ",
                    name, " changed",
                    describe_change(entry.accessor, PyList_GET_ITEM(entry.members, index),
                                    members_of(now)[index].ptr()));
    }
    case Fault::kSplit:
      return concat(name, " is no longer the same object as `", name_of(entries_, other_), "`");
    case Fault::kShared:
      return concat(name, ", which it drops, is now held elsewhere too");
    case Fault::kMerged:
      return concat(name, " is now the same object as `", name_of(entries_, other_), "`");
    default:
      break;
  }
  if (now != nullptr && Py_TYPE(now) == entry.type && !is_constant(now) && !PyType_Check(now)) {
    return concat(name, " is another ", entry.type->tp_name, " than it was");
  }
  const bool has_value = entry.type == nullptr || entry.expect == Expect::kEqual ||
                         entry.object_kind == ObjectKind::kClass;
  return concat(name, " changed",
                has_value ? describe_change(entry.accessor, entry.value, now)
                          : concat(" from a ", entry.type->tp_name, " to ", describe(now)));
}

}  // namespace stoker::python
