#include "python/tape/variation.h"

#include "support/hash.h"

namespace stoker::python {
namespace {

/// A model reads a few numbers in each module.
constexpr size_t kMostPlaces = size_t{1} << 17U;

uint64_t hash_of_place(uint64_t owner, const Accessor& accessor) {
  return hash_of(owner, accessor.kind, accessor.number);
}

uint64_t hash_of_path(const Snapshot& snapshot, EntryId id) {
  uint64_t hash = 0;
  for (; snapshot[id].owner != kNoEntry; id = snapshot[id].owner) {
    hash = hash_of_place(hash, snapshot[id].accessor);
  }
  const Entry& root = snapshot[id];
  return root.accessor.kind == Accessor::Kind::kRoot ? hash_of(hash, root.value)
                                                     : hash_of_place(hash, root.accessor);
}

/// A container goes by its own address.
uint64_t hash_of_address(const Entry& entry, PyObject* owner, PyObject* object) {
  return entry.object_kind == ObjectKind::kConstant
             ? hash_of_place(reinterpret_cast<uintptr_t>(owner), entry.accessor)
             : hash_of(object);
}

Py_hash_t contents_of(const Entry& entry) {
  return entry.object_kind == ObjectKind::kConstant ? Accessor::item(entry.value).number
                                                    : size_of(entry.value);
}

}  // namespace

Variation Variation::without_places() const {
  Variation fixed;
  fixed.is_fixed_ = true;
  fixed.host_calls_ = host_calls_;
  fixed.keep_(keep_.list());
  return fixed;
}

Variation Variation::as_in(const GuardTable& table) const {
  Variation fixed = without_places();
  for (EntryId id = 0; id < std::ssize(table.entries()); ++id) {
    if (const Entry& entry = table.entries()[id]; entry.varies && entry.stage == 0) {
      PyObject* owner = entry.owner == kNoEntry ? nullptr : table.found(entry.owner);
      fixed.places_[hash_of_address(entry, owner, table.found(id))].state = Place::State::kVaries;
    } else if (entry.is_forbidden && entry.stage == 0) {
      fixed.places_[hash_of(table.found(id))].state = Place::State::kForbidden;
    }
  }
  return fixed;
}

void Variation::set_state(Place& place, Place::State state) {
  if (place.state < state) {
    place.state = state;
    ++lessons_;
  }
}

bool Variation::varies(const Snapshot& snapshot, EntryId id) {
  const Entry& entry = snapshot[id];
  if (is_fixed_) {
    PyObject* owner = entry.owner == kNoEntry ? nullptr : snapshot[entry.owner].value;
    const auto found = places_.find(hash_of_address(entry, owner, entry.value));
    return found != places_.end() && found->second.state == Place::State::kVaries;
  }
  if (is_forbidden_) {
    return false;
  }
  if (places_.size() >= kMostPlaces) {
    places_.clear();
  }
  const Py_hash_t contents = contents_of(entry);
  Place& place = places_.try_emplace(hash_of_path(snapshot, id), Place{contents}).first->second;
  if (place.contents != contents) {
    set_state(place, Place::State::kVaries);
  }
  return place.state == Place::State::kVaries;
}

void Variation::note_change(const Snapshot& snapshot, EntryId id) {
  // Only a place that has been asked about can go on the tape.
  if (const auto found = places_.find(hash_of_path(snapshot, id));
      found != places_.end() && !is_fixed_ && !is_forbidden_) {
    set_state(found->second, Place::State::kVaries);
  }
}

void Variation::expect_change(const Snapshot& snapshot, EntryId id) {
  if (!is_fixed_) {
    places_.try_emplace(hash_of_path(snapshot, id), Place{.state = Place::State::kVaries});
  }
}

void Variation::forbid(const Snapshot& snapshot, EntryId id) {
  if (!is_fixed_) {
    set_state(places_[hash_of_path(snapshot, id)], Place::State::kForbidden);
  }
}

bool Variation::is_forbidden(const Snapshot& snapshot, EntryId id) const {
  const auto found =
      places_.find(is_fixed_ ? hash_of(snapshot[id].value) : hash_of_path(snapshot, id));
  return found != places_.end() && found->second.state == Place::State::kForbidden;
}

void Variation::forbid_all() {
  if (!std::exchange(is_forbidden_, true)) {
    ++generation_;
  }
}

bool Variation::note_obstacle_in(PyObject* code) {
  if (is_fixed_ || is_host_call(code)) {
    return false;
  }
  // A first call does much that later ones do not.
  const auto [suspect, is_new] = suspects_.try_emplace(code, recordings_);
  if (is_new) {
    keep_(code);
  } else if (suspect->second != recordings_) {
    host_calls_.insert(code);
    ++lessons_;
    // An earlier program would log the calls inside it, and a later one the whole.
    ++generation_;
  }
  return true;
}

}  // namespace stoker::python
