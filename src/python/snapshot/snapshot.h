#pragma once

// Note [Guards on Python state]
// An object is *lasting* if it existed before the call, and *fresh* if the call made it. Code gets
// at a lasting object by starting from a root (its arguments, its globals, a class) and reading one
// place after another: an item, a slot, a cell. A snapshot has an entry for each place that the
// code read or wrote, made just before it first did so, and so describes the state before the call.
// It has three uses:
//  - An object is known to be lasting exactly when it is the value of an entry.
//  - If all the places that were read hold the same again, the code does the same again.
//  - The places that differ when the call ends are its side effects.
//
// "The same" is structural wherever all reads of an object can be seen: another dictionary, config
// or closure is accepted if it has the same type, agrees in the places that were read, and is
// shared among places as the first one was. Other objects are *pinned*: only the object itself is
// accepted. A constant that *varies* is accepted by its type, and its value goes to the tape. So is
// an array. See Note [The tape].

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "python/snapshot/accessor.h"
#include "python/snapshot/source.h"
#include "python/snapshot/values.h"

namespace stoker::python {

using EntryId = int32_t;
inline constexpr EntryId kNoEntry = -1;

struct Entry {
  /// What a later call must find in the place.
  enum class Expect : uint8_t {
    /// The place was written before it was read.
    kAnything,
    /// `value` itself, which is null for an empty place.
    kIdentity,
    kEqual,
    /// An object of `type` for which the entries that it owns hold.
    kStructure,
    /// Whatever it finds at the entry `same_as`.
    kSameAs,
  };

  EntryId owner = kNoEntry;
  Accessor accessor;
  Expect expect = Expect::kAnything;
  ObjectKind object_kind = ObjectKind::kConstant;
  PyObject* value = nullptr;
  PyTypeObject* type = nullptr;
  /// The first entry with this value, which stands for the object and owns the places in it.
  EntryId same_as = kNoEntry;

  /// The container's length, if that was read.
  Py_ssize_t size = -1;
  /// A list of the keys or the members in order, if those were read.
  PyObject* members = nullptr;
  /// Whether every item was read.
  bool whole = false;

  /// 0 for what a call begins with, and n for what it reaches through the nth result of the tape.
  int stage = 0;
  /// Whether the tape has loaded the constant, or looks into the container anew on each replay.
  bool varies = false;
  /// A container that the tape was not allowed to look into.
  bool is_forbidden = false;
  /// How many host calls had been made when the code last relied on the guard, or -1.
  int last_use = -1;

  bool written = false;
  /// Whether a write since the last host call has stored a value of the tape.
  bool holds_value = false;
  /// What the tape had stored in the place by the last host call, unless it was written since.
  std::optional<PyObject*> stored;
  /// Whether a replay has to store in the place, as it did before a host call.
  bool was_stored = false;
  /// A container that one of the call's writes went to.
  bool has_writes = false;
  /// A container that the tape has changed, so that no guard can be on its contents from here on.
  bool is_on_tape = false;
  /// An item that was written while it was missing, after an earlier write. Its key moves to the
  /// end.
  bool reinserted = false;
  /// Whether only this place held the object when the call began.
  bool is_sole = false;
  /// Whether the call has then dropped it, so that what it did to it is no effect.
  bool is_dropped = false;
  /// A tensor that may be another one on each call.
  bool is_argument = false;
  /// A container that brought tensors as arguments. The next call is likely to bring another.
  bool transient = false;
  /// The last line that may have changed the place, or the container in it.
  Line touched;
};

/// Whether the entry is one of the dictionaries in which a module keeps what look like attributes.
bool is_module_table(const Entry& entry);
/// How the user would write the place, such as `model.0.weight` or `batch['ids']`.
std::string name_of(std::span<const Entry> entries, EntryId id);
/// Such as " from 1 to 2", to follow "changed". Empty if the values must not be shown.
std::string describe_change(const Accessor& place, PyObject* before, PyObject* now);

/// See Note [Guards on Python state]. Owners come before the entries that they own.
class Snapshot {
 public:
  /// The entry that stands for a lasting object, or `kNoEntry`. Constants have none.
  EntryId find(PyObject* object) const;
  /// As `find`, for an object that is known to be lasting. If it is new it becomes a root.
  EntryId adopt(PyObject* object, PyObject* name);
  /// Returns the entry of the place, as the next does.
  EntryId add_argument(Py_ssize_t position, PyObject* name, PyObject* value);
  /// Begins a stage with what a call on the tape has returned.
  EntryId add_result(PyObject* name, PyObject* value);
  /// Is told of each tensor that is reached through such a result, which is an argument.
  std::function<void(EntryId)> on_result_tensor;
  /// Is told of a container whose contents the code reads after the tape has changed them.
  std::function<void(EntryId)> on_stale_read;

  /// Notes that the code reads the place. Returns the entry that stands for the object there, or
  /// `kNoEntry` if that is a constant, nothing, or something that the call itself put there.
  EntryId read(EntryId owner, const Accessor& accessor);
  /// The entry for a place, which is made if need be. What `read` would make is guarded.
  EntryId enter(EntryId owner, const Accessor& accessor);
  /// Notes that the code is about to write the place, and returns its entry.
  EntryId write(EntryId owner, const Accessor& accessor);
  void read_size(EntryId container);
  /// Reads the length, the order and every item, but does not look into the items.
  void read_contents(EntryId container);

  /// From now on only the recorded object, or an equal constant, is accepted.
  void pin(EntryId id);
  /// Guards a place that was written before it was read, as if it had been read first.
  void expect_value(EntryId id);
  void note_host_call() { ++host_calls_; }
  int host_calls() const { return host_calls_; }
  int stages() const { return stages_; }
  /// Holds the object for as long as the snapshot lives.
  PyObject* keep(py::handle object) { return keep_(object); }
  void set_argument_count(Py_ssize_t count) { argument_count_ = count; }
  /// Lets a tensor be another one on each call. See Note [Arguments and state].
  void make_argument(EntryId tensor);

  /// The entry for a place, or `kNoEntry` if the code never touched it.
  EntryId place(EntryId owner, const Accessor& accessor) const;
  /// The keys that a dictionary had before the call wrote to it, or null if it did not.
  PyObject* keys_before(EntryId dictionary) const;

  Entry& operator[](EntryId id) { return entries_[id]; }
  const Entry& operator[](EntryId id) const { return entries_[id]; }
  EntryId size() const { return static_cast<EntryId>(entries_.size()); }
  std::span<const Entry> entries() const { return entries_; }
  std::span<const EntryId> arguments() const { return arguments_; }
  std::string name(EntryId id) const { return name_of(entries_, id); }

 private:
  struct Place {
    EntryId owner;
    Accessor accessor;
    bool operator==(const Place&) const = default;
  };
  struct PlaceHash {
    size_t operator()(const Place& place) const;
  };

  EntryId append(EntryId owner, const Accessor& accessor, PyObject* value);
  void note_use(EntryId container);

  KeepAlive keep_;
  Py_ssize_t argument_count_ = 0;
  int stages_ = 0;
  int host_calls_ = 0;
  std::vector<Entry> entries_;
  std::vector<EntryId> arguments_;
  std::unordered_map<PyObject*, EntryId> objects_;
  std::unordered_map<Place, EntryId, PlaceHash> places_;
  std::unordered_map<EntryId, PyObject*> keys_before_;
};

}  // namespace stoker::python
