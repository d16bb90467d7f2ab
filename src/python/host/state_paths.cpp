#include "python/host/state_paths.h"

#include <vector>

#include "python/snapshot/guard_table.h"
#include "support/check.h"

namespace stoker::python {
namespace {

bool is_state(const Entry& entry) {
  static PyTypeObject* const optimizer = as_type(imported("torch.optim", "Optimizer"));
  static PyTypeObject* const generator = as_type(imported("torch", "Generator"));
  return entry.expect == Entry::Expect::kIdentity && entry.value != nullptr &&
         (entry.object_kind == ObjectKind::kTensor ||
          PyType_IsSubtype(entry.type, optimizer) != 0 ||
          PyType_IsSubtype(entry.type, generator) != 0);
}

}  // namespace

StatePaths::StatePaths(const Snapshot& snapshot, KeepAlive& keep) {
  std::vector<bool> is_under_argument(snapshot.size());
  for (EntryId id = 0; id < snapshot.size(); ++id) {
    const Entry& entry = snapshot[id];
    is_under_argument[id] = entry.owner == kNoEntry
                                ? entry.accessor.kind == Accessor::Kind::kArgument
                                : is_under_argument[entry.owner];
    if (is_under_argument[id] && entry.object_kind == ObjectKind::kRecord &&
        entry.type->tp_weaklistoffset != 0) {
      references_.emplace(id, keep(checked(PyWeakref_NewRef(entry.value, nullptr))));
    }
  }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the path is long
std::optional<PyObject*> StatePaths::look_up(std::span<const Entry> entries, EntryId id) const {
  const Entry& entry = entries[id];
  if (entry.accessor.kind == Accessor::Kind::kRoot) {
    return entry.value;
  }
  if (const auto owner = entry.owner == kNoEntry ? std::nullopt : look_up(entries, entry.owner)) {
    const bool is_alike = *owner != nullptr && Py_TYPE(*owner) == entries[entry.owner].type;
    return is_alike ? entry.accessor.read(*owner) : nullptr;
  }
  if (const auto reference = references_.find(id); reference != references_.end()) {
    if (PyObject* object = Accessor{.kind = Accessor::Kind::kReferent}.read(reference->second)) {
      return object;
    }
  }
  return std::nullopt;
}

std::optional<std::string> StatePaths::change_at(std::span<const Entry> entries, EntryId id) const {
  using Expect = Entry::Expect;
  const Entry& entry = entries[id];
  const std::optional<PyObject*> found = look_up(entries, id);
  if (!found || entry.expect == Expect::kAnything) {
    return std::nullopt;
  }
  PyObject* now = *found;
  const auto say = [&](const std::string& what) {
    return concat('`', name_of(entries, id), "` ", what);
  };
  if (entry.expect == Expect::kEqual && !same_value(entry.value, now)) {
    return say("changed" + describe_change(entry.accessor, entry.value, now));
  }
  if ((entry.expect == Expect::kIdentity && now != entry.value) ||
      (entry.expect == Expect::kStructure && (now == nullptr || Py_TYPE(now) != entry.type)) ||
      (entry.expect == Expect::kSameAs && now != look_up(entries, entry.same_as).value_or(now))) {
    return say("was replaced");
  }
  if (entry.size >= 0 &&
      (size_of(now) != entry.size ||
       (entry.members != nullptr && first_other_member(now, entry.members) >= 0))) {
    return say("got other items");
  }
  return std::nullopt;
}

std::optional<std::string> StatePaths::first_change(std::span<const Entry> entries) const {
  const CollectorPause pause;
  // A replaced module differs in many places, of which its weights make the clearest message.
  for (const bool of_state : {true, false}) {
    for (EntryId id = 0; id < std::ssize(entries); ++id) {
      if (auto change = is_state(entries[id]) == of_state ? change_at(entries, id) : std::nullopt) {
        return change;
      }
    }
  }
  return std::nullopt;
}

}  // namespace stoker::python
