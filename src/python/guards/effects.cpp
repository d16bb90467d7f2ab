#include "python/guards/effects.h"

#include <set>

#include "support/check.h"

namespace stoker::python {
namespace {

using Kind = Access::Kind;
using Expect = Entry::Expect;

Objection objection_to_change(const Snapshot& snapshot, EntryId id, const std::string& change) {
  Line line;
  for (EntryId place = id; place != kNoEntry && line.code == nullptr;
       place = snapshot[place].owner) {
    line = snapshot[place].touched;
  }
  return {.refusal = {location_of(line), concat("it changes Python state on each call: ", change),
                      "Keep that state in a tensor, change it outside the function, or hand the "
                      "change to stoker.defer."},
          .subject = id == kNoEntry ? change : snapshot.name(id),
          .may_settle = true};
}

bool is_number(PyObject* object) {
  return object != nullptr && (PyLong_CheckExact(object) || PyFloat_CheckExact(object));
}

class Finder {
 public:
  explicit Finder(Snapshot& snapshot) : snapshot_(snapshot) {}

  Effects find() && {
    for (EntryId id = 0; id < snapshot_.size(); ++id) {
      compare_size(id);
      if (snapshot_[id].owner != kNoEntry) {
        compare_place(id);
      }
    }
    for (const EntryId dictionary : dictionaries_) {
      store_items(dictionary);
    }
    return std::move(effects_);
  }

 private:
  void object(EntryId id, const std::string& change) {
    if (!effects_.objection) {
      effects_.objection = objection_to_change(snapshot_, id, change);
    }
  }

  void compare_size(EntryId id) {
    const Entry& entry = snapshot_[id];
    if (entry.nature == Nature::kDict) {
      if (entry.whole) {
        dictionaries_.insert(id);
      }
    } else if (entry.size >= 0 && size_of(entry.value) != entry.size) {
      object(id, concat("the length of `", snapshot_.name(id), "` changed from ", entry.size,
                        " to ", size_of(entry.value)));
    } else if (entry.members != nullptr && first_other_member(entry.value, entry.members) >= 0) {
      object(id, concat("the members of `", snapshot_.name(id), "` changed"));
    }
  }

  static bool needs_store(const Entry& entry, PyObject* now) {
    // A place that was not read may hold anything before a replay. A number that is only equal to
    // the old one may have come from a tensor.
    return entry.expect == Expect::kAnything || entry.reinserted ||
           !(entry.access.kind == Kind::kQuery ? same_value(entry.value, now) : entry.value == now);
  }

  void compare_place(EntryId id) {
    const Entry& entry = snapshot_[id];
    const Kind kind = entry.access.kind;
    PyObject* now = entry.access.read(snapshot_[entry.owner].value);
    if (!needs_store(entry, now)) {
      return;
    }
    if (kind == Kind::kQuery || (entry.expect == Expect::kEqual && is_number(entry.value) &&
                                 is_number(now) && !same_value(entry.value, now))) {
      object(id, concat("`", snapshot_.name(id), "` changed",
                        describe_change(entry.access, entry.value, now)));
    } else if (kind == Kind::kItem && now != nullptr) {
      dictionaries_.insert(entry.owner);
    } else if (kind == Kind::kItem || kind == Kind::kField ||
               (kind == Kind::kClassAttribute && entry.written) ||
               ((kind == Kind::kIndex || kind == Kind::kContextValue) && now != nullptr)) {
      PyObject* own = entry.access.read_own(snapshot_[entry.owner].value);
      effects_.stores.push_back({entry.owner, entry.access, borrow(own)});
    } else if (kind != Kind::kClassAttribute) {
      object(id, concat("`", snapshot_.name(id), "` was replaced"));
    }
  }

  /// Goes by the dictionary's own order, so that a replay adds keys in that order.
  void store_items(EntryId id) {
    PyObject* dictionary = snapshot_[id].value;
    for (const py::handle key : members_of(dictionary)) {
      const Access access = Access::item(key.ptr());
      const EntryId place = snapshot_.place(id, access);
      PyObject* now = access.read(dictionary);
      if (place == kNoEntry ? !snapshot_[id].whole : !needs_store(snapshot_[place], now)) {
        continue;
      }
      if (place == kNoEntry && !is_constant(key.ptr())) {
        object(id, concat("`", snapshot_.name(id), "` got a new key"));
      }
      if (place != kNoEntry && snapshot_[place].reinserted) {
        effects_.stores.push_back({id, access, py::object()});
      }
      effects_.stores.push_back({id, access, borrow(now)});
    }
  }

  Snapshot& snapshot_;
  Effects effects_;
  std::set<EntryId> dictionaries_;
};

}  // namespace

Effects find_effects(Snapshot& snapshot) { return Finder(snapshot).find(); }

Objection unsettled(const Snapshot& snapshot, const Checklist& checklist,
                    const Arguments& arguments) {
  const EntryId id = checklist.failed();
  Objection objection = objection_to_change(snapshot, id, checklist.difference(arguments));
  objection.is_harmless = id != kNoEntry && snapshot[id].written && snapshot[id].value == nullptr;
  return objection;
}

}  // namespace stoker::python
