#pragma once

#include <optional>

#include "python/guards/tracer.h"
#include "python/host/call.h"
#include "python/host/guard.h"
#include "python/snapshot/effects.h"

namespace stoker::python {

/// What a traced call has returned, and the value of the tape that it is.
struct Returned {
  py::object object;
  ValueId value = kNoValue;
};

/// Calls the user's function, with `reader` told of all that it does. See `Tracer`.
Returned invoke_traced(Reader& reader, KeepAlive& keep, PyObject* callable,
                       const Arguments& arguments, Tracer::Options options = {});

/// The Python side of one recording: runs the user's code under a tracer, and makes a guard of what
/// it read, changed and returned.
class Observer {
 public:
  /// See `driver::Call::prepare`.
  Observer(UserFunction& function, PythonCall& call, Guard* model);

  driver::Preparation prepare();
  driver::Observation observe();

 private:
  void add_callable();
  void expect_varying_sizes(driver::Preparation& known);
  std::unique_ptr<OptimizerGuard> run();
  void write_epilogue(std::span<const HostWrite> writes, driver::Observation& seen);
  std::optional<HostRefusal> judge(const Effects& effects, GuardTable& table);
  void learn(const Effects& effects, std::optional<HostRefusal>& refusal);
  Guard::Forward describe_forward(KeepAlive& keep);
  void end_early(OptimizerScope& optimizers, const capture::Refusal& refusal);

  UserFunction& function_;
  PythonCall& call_;
  Snapshot snapshot_;
  Reader::Fresh fresh_;
  Reader reader_{snapshot_, fresh_};
  /// The function's own, unless the recording follows a model.
  std::shared_ptr<Variation> variation_;
  int64_t first_lessons_ = variation_->lessons();
  ValueId result_ = kNoValue;
  KeepAlive scratch_;
  /// Written before the call, which may change its arguments.
  Recipe arguments_recipe_;
  KeepAlive arguments_keep_;
  KeepAlive keep_;
  std::optional<WarningWatch> warnings_;
  CallTree calls_;
  bool has_ended_early_ = false;
  std::shared_ptr<void> descent_;
};

}  // namespace stoker::python
