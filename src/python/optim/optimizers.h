#pragma once

// torch.optim inside a recording. Everything here needs the GIL, destructors included.
//
// Stock optimizers read their step counts on the host and bake hyperparameters into each op, so no
// two of their recordings agree. A recording runs the rules of optim/rules.h in their place.

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "driver/host/host.h"

namespace stoker::python {

class Reader;

/// What a recording assumes of the optimizers that it used: their groups, parameters, flags and
/// state. That the function still reaches the same optimizer objects is for the caller to guard.
class OptimizerGuard {
 public:
  virtual ~OptimizerGuard() = default;

  /// The first assumption that fails.
  virtual std::optional<std::string> first_change() const = 0;
  /// Whether those about groups, options and state hold, whatever the step counts are.
  virtual bool has_same_containers() const = 0;

  /// Appends the optimizers' parameters (with no name), their state, and the hyperparameters
  /// that are tensors.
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
