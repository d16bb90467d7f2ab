#pragma once

// Temporarily restores the Python state that a call began with: for a rerun, or to hide what
// a custom op or a host call has changed. See Note [Guards on Python state].

#include <functional>
#include <span>
#include <vector>

#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// Changes the places that some entries stand for, and changes them back when it ends.
class StateRollback {
 public:
  /// `arguments` is a list, whose items may be replaced. The results of the tape may follow them.
  StateRollback(std::span<const Entry> entries, py::list arguments)
      : entries_(entries), arguments_(std::move(arguments)) {}
  StateRollback(const StateRollback&) = delete;
  StateRollback& operator=(const StateRollback&) = delete;
  ~StateRollback();

  /// Notes what the place holds now.
  void cover(PyObject* owner, const Accessor& accessor);
  void cover_contents(PyObject* container);
  /// Puts `value`, which may be null, in an entry's place, if that can be reached and written.
  void put(EntryId id, py::object value);
  /// Makes an entry that is no argument tensor hold again, given that those before it do.
  /// `recorded` is the object that the recording found there, or null if that was not kept.
  void restore(EntryId id, PyObject* recorded);
  /// What is in an entry's place now, or null if the way there has changed.
  PyObject* look_up(EntryId id) const;

 private:
  Py_ssize_t least_size(EntryId id) const;
  void restore_class(PyObject* object, PyTypeObject* type);
  void restore_shape(EntryId id);

  std::span<const Entry> entries_;
  py::list arguments_;
  std::vector<std::function<void()>> undo_;
};

}  // namespace stoker::python
