#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>

#include "python/snapshot/guard_table.h"

namespace stoker::python {

/// What a function's recordings have shown to vary: the places whose numbers, and the containers
/// whose lengths, differ from one to the next. It also knows the functions that cannot be traced.
/// Any answer is safe, since what does not vary is guarded.
class Variation {
 public:
  /// Knows only the host calls, and learns nothing.
  Variation without_places() const;
  /// Answers as in the recording behind `table`, which has just held, and learns nothing.
  Variation as_in(const GuardTable& table) const;

  /// Compares what the entry holds with what its place held in the last recording.
  bool varies(const Snapshot& snapshot, EntryId id);
  void note_change(const Snapshot& snapshot, EntryId id);
  /// The same before it has been seen to, which is no lesson.
  void expect_change(const Snapshot& snapshot, EntryId id);
  /// From now on the place is guarded as any other.
  void forbid(const Snapshot& snapshot, EntryId id);
  bool is_forbidden(const Snapshot& snapshot, EntryId id) const;
  /// The same for all places.
  void forbid_all();

  /// Whether the function is called on each replay, and not traced.
  bool is_host_call(PyObject* code) const { return host_calls_.contains(code); }
  /// Something in the function has kept a recording from being replayed. If that recurs, it becomes
  /// a host call. Returns whether this is news.
  bool note_obstacle_in(PyObject* code);
  void begin_recording() { ++recordings_; }

  /// Rises with all that is learnt.
  int64_t lessons() const { return lessons_; }
  /// Rises when the programs that exist should no longer be replayed.
  int64_t generation() const { return generation_; }

 private:
  struct Place {
    enum class State : uint8_t { kConstant, kVaries, kForbidden };
    Py_hash_t contents = 0;
    State state = State::kConstant;
  };

  void set_state(Place& place, Place::State state);

  /// By a hash of their paths, or if `is_fixed_` of their owners' addresses.
  std::unordered_map<uint64_t, Place> places_;
  std::unordered_set<PyObject*> host_calls_;
  /// The latest recording in which each had an obstacle.
  std::unordered_map<PyObject*, int64_t> suspects_;
  int64_t recordings_ = 0;
  KeepAlive keep_;
  bool is_fixed_ = false;
  bool is_forbidden_ = false;
  int64_t lessons_ = 0;
  int64_t generation_ = 0;
};

}  // namespace stoker::python
