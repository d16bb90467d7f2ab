#pragma once

// torch.optim inside a recording. Everything here needs the GIL, destructors included.
//
// Stock optimizers read their step counts on the host and bake hyperparameters into each op, so no
// two of their recordings agree. A recording runs the rules of optim/rules.h in their place.

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "driver/host/host.h"

namespace stoker::python {

class Reader;

/// One hyperparameter of one group, and the object that it was at some time, or null.
struct Hyperparameter {
  pybind11::object group, key, value;
};

/// What a recording assumes of the optimizers that it used: their groups, parameters, flags and
/// state. That the function still reaches the same optimizer objects is for the caller to guard.
class OptimizerGuard {
 public:
  virtual ~OptimizerGuard() = default;

  /// Whether the assumptions hold. If so, the tensors that carry hyperparameters are now current.
  virtual bool accepts() = 0;
  /// The first difference, after `accepts` has returned false.
  virtual std::string why_not() = 0;
  /// Appends the hyperparameters as they are now, and leaves their tensors alone. False if an
  /// assumption about groups, options or state fails.
  virtual bool list_hyperparameters(std::vector<Hyperparameter>& found) const = 0;

  /// Appends the optimizers' parameters (with no name), their state and their hyperparameters.
  virtual void list_state(std::vector<driver::NamedTensor>& state) const = 0;
  /// Visits the Python objects that the guard keeps alive, as `tp_traverse` does.
  virtual int traverse(visitproc visit, void* argument) const = 0;
};

/// While one lives, `step` of a stock optimizer called on this thread runs a recordable update.
/// Hooks, closures and schedulers' wrappers run as usual. A case that the rules do not cover runs
/// the stock code and calls `capture::refuse`.
///
/// It adds one attribute to each optimizer that steps, and `finish` takes it away again.
class OptimizerScope {
 public:
  /// `reader` follows the rest of the function's code, and outlives the scope.
  explicit OptimizerScope(Reader& reader);
  OptimizerScope(const OptimizerScope&) = delete;
  OptimizerScope& operator=(const OptimizerScope&) = delete;
  ~OptimizerScope();

  /// To be called as each Python frame starts. True for the stock methods that read `param_groups`
  /// and `state`, which the optimizer guard covers: neither the names in that frame nor its native
  /// calls are to be guarded or refused. The frames that it calls are ordinary, and so are the
  /// wrappers that run hooks.
  bool covers(PyFrameObject* frame);

  /// Ends the substitution, inside the recording, once the user's code has returned. Null if no
  /// optimizer was used.
  std::unique_ptr<OptimizerGuard> finish();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace stoker::python
