#pragma once

#include <optional>
#include <vector>

#include "python/snapshot/guard_table.h"
#include "python/snapshot/refusal.h"

namespace stoker::python {

/// A place in a lasting object, and what the call left there: null if it removed what was there.
struct HostWrite {
  EntryId owner;
  Accessor accessor;
  py::object value;
};

struct Effects {
  std::vector<HostWrite> writes;
  /// The first few changes that repeating `writes` would not reproduce.
  std::vector<HostRefusal> refusals;
  /// The numbers and the containers that have changed, and so are better left to the tape.
  std::vector<EntryId> varying;
};

/// Compares each place with what it held before the call. What the call changed and then changed
/// back is no effect.
Effects find_effects(Snapshot& snapshot);

/// The refusal for a call that leaves state in which its own guards fail, as a counter does. It
/// could never be replayed. `table` has just failed `holds_again`.
HostRefusal refusal_of_failed_recheck(const Snapshot& snapshot, const GuardTable& table,
                                      const Arguments& arguments);

}  // namespace stoker::python
