#pragma once

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// Where a function's recordings found tensors other than among its arguments. The driver must be
/// told of them before the next recording starts. A place that holds another tensor by then is one
/// that gets rebound, and its tensor is an argument from there on.
/// See Note [Arguments and state].
class AccessPaths {
 public:
  struct State {
    std::string name;
    py::object tensor;
  };

  /// Follows each path. Adds the tensors in places that get rebound to the snapshot's arguments,
  /// and returns the others.
  std::vector<State> follow(Snapshot& snapshot, const Arguments& arguments);
  /// Learns the state that a recording reached, and returns it.
  std::vector<State> learn(const Snapshot& snapshot);

  /// Reports the tensors that are now in the places that get rebound.
  void list_rebound(const Arguments& arguments, c10::function_ref<void(PyObject*)> report) const;

  int traverse(visitproc visit, void* argument) const;

 private:
  struct Link {
    PyTypeObject* owner_type;
    Accessor accessor;
  };
  struct Path {
    KeepAlive keep;
    std::string name;
    /// A `kRoot` with its object, or a `kArgument`.
    Accessor start;
    PyObject* root = nullptr;
    std::vector<Link> links;
    /// Of the tensor that was last found. It is only compared.
    const void* identity = nullptr;
    bool is_rebound = false;
    /// How many recordings have passed since one reached it.
    int age = 0;

    PyObject* end(const Arguments& arguments) const;
    EntryId enter(Snapshot& snapshot, const Arguments& arguments) const;
  };

  std::vector<Path> paths_;
};

}  // namespace stoker::python
