#include "python/guards/custom_ops.h"

#include <algorithm>

#include "python/snapshot/guard_table.h"
#include "support/check.h"

namespace stoker::python {
namespace {

/// Each entry holds the container's shape at its own snapshot's first read, so they differ if it
/// changed in between.
bool saw_other_shapes(const Entry& first, const Entry& second) {
  return first.size >= 0 && second.size >= 0 &&
         (first.size != second.size || (first.members != nullptr && second.members != nullptr &&
                                        first_other_member(first.members, second.members) >= 0));
}

/// An optimizer's groups have a guard of their own, so the function has no entries in them.
EntryId optimizer_with_group(const Snapshot& function, PyObject* group) {
  static PyObject* const groups = intern("param_groups");
  for (EntryId id = 0; id < function.size(); ++id) {
    PyObject* list = function[id].object_kind == ObjectKind::kRecord && function[id].same_as == id
                         ? Accessor{Accessor::Kind::kOwnAttribute, groups}.read(function[id].value)
                         : nullptr;
    if (list != nullptr && PyList_Check(list) &&
        std::ranges::count(std::span(PySequence_Fast_ITEMS(list), Py_SIZE(list)), group) != 0) {
      return id;
    }
  }
  return kNoEntry;
}

/// The function's entry for something that conflicts with the kernels' entry, or `kNoEntry`.
EntryId conflict_with(const Snapshot& function, const Snapshot& custom_ops, const Entry& entry) {
  if (const EntryId object = entry.same_as == kNoEntry ? kNoEntry : function.find(entry.value);
      object != kNoEntry && saw_other_shapes(function[object], entry)) {
    return object;
  }
  // A replay gives an op the modes of its line.
  if (entry.owner == kNoEntry || entry.accessor.kind == Accessor::Kind::kQuery) {
    return kNoEntry;
  }
  const EntryId owner = function.find(custom_ops[entry.owner].value);
  const EntryId place = owner == kNoEntry ? kNoEntry : function.place(owner, entry.accessor);
  const bool conflicts = place != kNoEntry && (entry.written || function[place].written ||
                                               !same_value(entry.value, function[place].value));
  if (conflicts) {
    return place;
  }
  return entry.written ? optimizer_with_group(function, custom_ops[entry.owner].value) : kNoEntry;
}

}  // namespace

std::optional<HostRefusal> conflict_with_custom_ops(const Snapshot& function,
                                                    const Snapshot& custom_ops) {
  for (const Entry& entry : custom_ops.entries()) {
    if (const EntryId id = conflict_with(function, custom_ops, entry); id != kNoEntry) {
      const std::string name = function.name(id);
      const Line& line =
          function[id].touched.code != nullptr ? function[id].touched : entry.touched;
      return HostRefusal{
          .reason = {location_of(line),
                     concat("both it and a custom op use `", name, "`, and one of them changes it"),
                     "Pass that to the op as an argument, or have the op return it."},
          .subject = name};
    }
  }
  return std::nullopt;
}

}  // namespace stoker::python
