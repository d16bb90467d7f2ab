#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// Tells, between calls, whether a function would still find what one recording did: the same
/// tensors, optimizers, generators and values on the same paths. An export must not write any
/// other.
///
/// A path may start at an argument, such as `self`, which no guard keeps alive. It is then followed
/// from the first object on it that takes a weak reference and still exists.
class StatePaths {
 public:
  StatePaths(const Snapshot& snapshot, KeepAlive& keep);

  /// Describes the first place that holds something else now. `entries` are the guard table's.
  std::optional<std::string> first_change(std::span<const Entry> entries) const;
  /// What the place holds now, which is null if the path is broken. Empty if that cannot be
  /// determined.
  std::optional<PyObject*> look_up(std::span<const Entry> entries, EntryId id) const;

 private:
  std::optional<std::string> change_at(std::span<const Entry> entries, EntryId id) const;

  /// Weak references to the objects that were reached through arguments.
  std::unordered_map<EntryId, PyObject*> references_;
};

}  // namespace stoker::python
