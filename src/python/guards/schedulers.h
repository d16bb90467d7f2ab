#pragma once

#include <optional>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "python/guards/source.h"

namespace stoker::python {

class Reader;

/// Lets a step call `scheduler.step()`. A scheduler counts and computes on the host, which no
/// replay can do. But if nothing later in the call looks at the scheduler or at the rates that it
/// sets, or changes what it reads, it may as well be stepped after the call, as if through
/// `stoker.defer`.
class Schedulers {
 public:
  /// Whether `function` is the `step` of one of torch's schedulers.
  static bool is_step(PyObject* function);
  /// The objects that calling `work`, or what it holds, may touch. It is found as for a scheduler.
  static py::list reach_of(PyObject* work);

  /// Takes the place of calling `step` on `scheduler`.
  void postpone(Reader& reader, PyObject* step, PyObject* scheduler);
  /// Whether the postponed steps may change the object, or read what it contains.
  bool may_touch(PyObject* object) const {
    return !steps_.empty() && (reached_.contains(object) || may_touch_storage(object));
  }
  /// Whether they would have changed what the optimizer's next update does.
  bool may_touch_optimizer(PyObject* optimizer) const;
  /// Whether the user's code in them may read an attribute or a variable of this name.
  bool may_read(PyObject* name) const;
  /// Removes and returns the postponed steps, in the form of `DeferralScope`'s items.
  std::vector<py::object> take();
  /// Puts them at the front of `deferred`, as they would have run before any of that.
  void defer(std::vector<py::object>& deferred);

  /// Set if the steps had to be run after all, which no replay would do.
  std::optional<Line> ran_early_at;

 private:
  class Search;

  bool may_touch_storage(PyObject* object) const;

  KeepAlive keep_;
  std::vector<py::object> steps_;
  std::unordered_set<PyObject*> reached_;
  std::unordered_set<const void*> storages_;
  std::unordered_set<std::string_view> names_;
};

}  // namespace stoker::python
