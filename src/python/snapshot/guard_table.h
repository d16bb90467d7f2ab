#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// The first position at which a container's keys or members differ from the list `members`, which
/// is as long, or -1.
Py_ssize_t first_other_member(PyObject* container, PyObject* members);

/// A finished snapshot, laid out to be checked before each replay. It keeps alive only what it
/// compares against, and so no argument. See Note [Guards on Python state].
///
/// `holds` walks from the starting objects and notes the object that it finds in each place. Those
/// are borrowed, and are valid from its success until Python code next runs.
class GuardTable {
 public:
  GuardTable(const Snapshot& snapshot, const Arguments& arguments, KeepAlive& keep);

  bool holds(const Arguments& arguments) { return walk(arguments, false); }
  /// Right after `holds`: whether nothing else refers to the objects that the call drops.
  bool drops_hold();
  /// After `holds`, and after the earlier stages: checks the stage that begins at `root`.
  bool holds_for_result(EntryId root, PyObject* result);
  /// Whether the state that the recorded call left would pass, with fresh arguments like its own.
  bool holds_again(const Arguments& arguments) { return walk(arguments, true); }

  /// After `holds` has failed: the entry that failed, or `kNoEntry` if it was the call's signature.
  EntryId failed() const { return failed_; }
  /// Right after `holds` has failed: what differs, with the old and the new value.
  std::string difference(const Arguments& arguments) const;

  Py_ssize_t positional() const { return positional_; }
  PyObject* found(EntryId id) const { return found_[id]; }
  std::span<const Entry> entries() const { return entries_; }
  /// From now on only `object`, the entry's recorded value, is accepted.
  void pin(EntryId id, PyObject* object, KeepAlive& keep);

 private:
  /// An object whose contents have to be checked.
  struct Visit {
    EntryId id;
    int stage = 0;
    /// Its places, as a range of `parts_`.
    uint32_t first = 0;
    uint32_t last = 0;
    /// Which version tag, if any, shows that all those places are unchanged.
    enum class Tag : uint8_t { kNone, kDict, kClass } tag = Tag::kNone;
    bool has_shape = false;
    /// The tag at the last check that passed, or 0.
    uint64_t version = 0;
    PyTypeObject* type = nullptr;
    /// For a tensor that is state.
    const void* identity = nullptr;
  };
  /// What is needed to check one place, kept apart from the entries so that a check
  /// reads few cache lines.
  struct Part {
    EntryId id;
    /// Where in its owner the place is, or 0 if it takes an `Accessor` to find it.
    int32_t offset;
    /// The only value accepted, unless any object of `type` is.
    PyObject* value;
    PyTypeObject* type;
  };
  enum class Fault : uint8_t { kSignature, kValue, kSize, kMembers, kSplit, kMerged, kShared };

  void plan(const Snapshot& snapshot);
  Part part_for(EntryId id) const;
  bool walk(const Arguments& arguments, bool skip_transient);
  bool signature_holds(const Arguments& arguments) const;
  bool object_holds(Visit& visit);
  bool shape_holds(EntryId id);
  bool place_holds(EntryId id, PyObject* value);
  bool sharing_holds(int stage);
  bool fail(Fault fault, EntryId id, EntryId other = kNoEntry);

  std::vector<Entry> entries_;
  std::vector<PyObject*> found_;
  /// By stage.
  std::vector<Visit> visits_;
  std::vector<Part> parts_;
  std::vector<EntryId> arguments_;
  std::vector<EntryId> aliases_;
  std::vector<EntryId> dropped_;
  /// The entries that stand for mutable objects, which must stay distinct, and those among them
  /// that have been found in a new object since that was last verified.
  std::vector<EntryId> distinct_;
  std::vector<EntryId> moved_;
  Py_ssize_t positional_;
  PyObject* keywords_;

  Fault fault_ = Fault::kSignature;
  EntryId failed_ = kNoEntry;
  EntryId other_ = kNoEntry;
};

}  // namespace stoker::python
