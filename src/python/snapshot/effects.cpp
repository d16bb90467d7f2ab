#include "python/snapshot/effects.h"

#include <set>

#include "support/check.h"

namespace stoker::python {
namespace {

using Kind = Accessor::Kind;
using Expect = Entry::Expect;

HostRefusal refusal_of_change(const Snapshot& snapshot, EntryId id, const std::string& change) {
  Line line;
  for (EntryId place = id; place != kNoEntry && line.code == nullptr;
       place = snapshot[place].owner) {
    line = snapshot[place].touched;
  }
  return {
      .reason = {location_of(line), concat("it relies on Python state that it changes: ", change),
                 "Keep that state in a tensor, or change it outside the function."},
      .subject = id == kNoEntry ? change : snapshot.name(id),
      .may_settle = true};
}

class Finder {
 public:
  explicit Finder(Snapshot& snapshot) : snapshot_(snapshot) {}

  Effects find() && {
    for (EntryId id = 0; id < snapshot_.size(); ++id) {
      Entry& entry = snapshot_[id];
      // The one reference is the snapshot's.
      entry.is_dropped = entry.is_sole && entry.stage == 0 && entry.expect == Expect::kStructure &&
                         (entry.whole || entry.has_writes || entry.size >= 0) &&
                         is_container(entry.object_kind) && Py_REFCNT(entry.value) == 1;
      if (!entry.is_on_tape && !entry.is_dropped) {
        compare_size(id);
      }
      if (entry.owner != kNoEntry && !snapshot_[entry.owner].is_on_tape &&
          !snapshot_[entry.owner].is_dropped) {
        compare_place(id);
      }
    }
    for (const EntryId dictionary : dictionaries_) {
      add_item_writes(dictionary);
    }
    return std::move(effects_);
  }

 private:
  void refuse(EntryId id, const std::string& change) {
    const Entry& entry = snapshot_[id];
    // A window of recent values shows as items that have moved.
    const bool has_moved = entry.accessor.kind == Kind::kIndex && !entry.written;
    effects_.varying.push_back(has_moved ? entry.owner : id);
    if (constexpr size_t kMostRefusals = 64; effects_.refusals.size() < kMostRefusals) {
      effects_.refusals.push_back(refusal_of_change(snapshot_, id, change));
    }
  }

  void compare_size(EntryId id) {
    const Entry& entry = snapshot_[id];
    if (entry.object_kind == ObjectKind::kDict) {
      if (entry.whole) {
        dictionaries_.insert(id);
      }
    } else if (entry.size >= 0 && size_of(entry.value) != entry.size) {
      refuse(id, concat("the length of `", snapshot_.name(id), "` changed from ", entry.size,
                        " to ", size_of(entry.value)));
    } else if (entry.members != nullptr && first_other_member(entry.value, entry.members) >= 0) {
      refuse(id, concat("the members of `", snapshot_.name(id), "` changed"));
    }
  }

  static bool needs_write(const Entry& entry, PyObject* now) {
    if (entry.stored) {
      return *entry.stored != now;
    }
    // A place that was not read may hold anything before a replay, and one that varies too.
    return entry.expect == Expect::kAnything || entry.reinserted || entry.holds_value ||
           entry.was_stored || (entry.written && entry.varies) ||
           !(entry.accessor.kind == Kind::kQuery ? same_value(entry.value, now)
                                                 : entry.value == now);
  }

  void compare_place(EntryId id) {
    const Entry& entry = snapshot_[id];
    const Kind kind = entry.accessor.kind;
    PyObject* now = entry.accessor.read(snapshot_[entry.owner].value);
    if (!needs_write(entry, now)) {
      return;
    }
    const auto is_numeric = [](PyObject* object) {
      return object != nullptr && is_constant(object) && PyNumber_Check(object) != 0 &&
             !PyBool_Check(object);
    };
    if (kind == Kind::kQuery || (entry.expect == Expect::kEqual && is_numeric(entry.value) &&
                                 is_numeric(now) && !same_value(entry.value, now))) {
      refuse(id, concat("`", snapshot_.name(id), "` changed",
                        describe_change(entry.accessor, entry.value, now)));
    } else if (kind == Kind::kItem && now != nullptr) {
      dictionaries_.insert(entry.owner);
    } else if (kind == Kind::kItem || kind == Kind::kField ||
               (kind == Kind::kClassAttribute && entry.written) ||
               ((kind == Kind::kIndex || kind == Kind::kContextValue) && now != nullptr)) {
      PyObject* own = entry.accessor.read_own(snapshot_[entry.owner].value);
      effects_.writes.push_back({entry.owner, entry.accessor, borrow(own)});
    } else if (kind != Kind::kClassAttribute) {
      refuse(id, concat("`", snapshot_.name(id), "` was replaced"));
    }
  }

  /// Goes by the dictionary's own order, so that a replay adds keys in that order.
  void add_item_writes(EntryId id) {
    PyObject* dictionary = snapshot_[id].value;
    for (const py::handle key : members_of(dictionary)) {
      const Accessor accessor = Accessor::item(key.ptr());
      const EntryId place = snapshot_.place(id, accessor);
      PyObject* now = accessor.read(dictionary);
      if (place == kNoEntry ? !snapshot_[id].whole : !needs_write(snapshot_[place], now)) {
        continue;
      }
      if (place == kNoEntry && !is_constant(key.ptr())) {
        refuse(id, concat("`", snapshot_.name(id), "` got a new key"));
      }
      if (place != kNoEntry && snapshot_[place].reinserted) {
        effects_.writes.push_back({id, accessor, py::object()});
      }
      effects_.writes.push_back({id, accessor, borrow(now)});
    }
  }

  Snapshot& snapshot_;
  Effects effects_;
  std::set<EntryId> dictionaries_;
};

}  // namespace

Effects find_effects(Snapshot& snapshot) { return Finder(snapshot).find(); }

HostRefusal refusal_of_failed_recheck(const Snapshot& snapshot, const GuardTable& table,
                                      const Arguments& arguments) {
  const EntryId id = table.failed();
  HostRefusal refusal = refusal_of_change(snapshot, id, table.difference(arguments));
  refusal.is_harmless = id != kNoEntry && snapshot[id].written && snapshot[id].value == nullptr;
  return refusal;
}

}  // namespace stoker::python
