#include "python/descent/site.h"

#include <algorithm>
#include <functional>

#include "driver/explain.h"
#include "python/host/backward_engine.h"
#include "python/host/guard.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

std::string name_of_call(const NewFrame& frame, const CallKey& key) {
  // A decorator gives its wrapper the name of what it wraps.
  std::string_view name =
      text_of(reinterpret_cast<PyFunctionObject*>(frame.function())->func_qualname);
  if (constexpr std::string_view kLocal = "<locals>."; name.rfind(kLocal) != std::string::npos) {
    name.remove_prefix(name.rfind(kLocal) + kLocal.size());
  }
  // Such as "Module._wrapped_call_impl", where the user knows a `Sequential`.
  if (key.receiver != nullptr && owner_of(frame.code()) == CodeOwner::kPlatform) {
    const std::string_view method = name.substr(name.rfind('.') + 1);
    return concat('`', key.receiver->ob_type->tp_name,
                  method.ends_with("_call_impl") ? "" : concat('.', method), '`');
  }
  return concat('`', name, '`');
}

driver::Settings named(driver::Settings settings, std::string name) {
  settings.name = std::move(name);
  return settings;
}

}  // namespace

FunctionSite::FunctionSite(const NewFrame& frame, const CallKey& key, driver::Settings settings,
                           bool defers)
    : Site(name_of_call(frame, key)), compiled_(py::object(), named(std::move(settings), name())) {
  compiled_.user.defers = defers;
  const NewFrame::Call call = frame.call();
  const uint64_t shapes = PythonCall(compiled_.user, call.arguments()).shapes();
  programs().note_miss(shapes);
}

void FunctionSite::expect(const driver::Work& work) {
  if (!has_been_recorded()) {
    programs().with_policy([&](driver::RecordingPolicy& policy) { policy.expect(work); });
    // A backward pass takes up to twice as long as its forward.
    programs().counters().limit_cost((work.nodes > 0 ? 2 : 1) * driver::tensor_cost(work));
  }
}

std::optional<FunctionSite::Setback> FunctionSite::take_setback() {
  std::optional<capture::Refusal> refusal = programs().refusal();
  if (!refusal) {
    return std::nullopt;
  }
  Setback setback{std::move(*refusal)};
  if (setback.refusal.where.file.empty()) {
    setback.refusal.where = where();
  }
  if (replayed_calls_ == 0 || programs().variants()->empty()) {
    setback.calls_to_skip =
        programs().with_policy(std::mem_fn(&driver::RecordingPolicy::take_calls_to_skip));
  }
  if (setback.calls_to_skip > 0) {
    programs().clear();
  }
  return setback;
}

driver::Findings::Part FunctionSite::describe(bool with_kernels) const {
  return {name(), where(), replayed_calls_, programs().counters().replayed(),
          with_kernels ? driver::list_kernels(programs()) : ""};
}

int FunctionSite::traverse(visitproc visit, void* argument) const {
  return compiled_.traverse(visit, argument);
}

bool FunctionSite::serves_any_of(const std::unordered_set<PyObject*>& objects) const {
  const auto pins_one = [&](const Entry& entry) {
    return entry.expect == Entry::Expect::kIdentity && objects.contains(entry.value) &&
           (is_tensor(entry.value) || is_receiver(entry.value));
  };
  bool does = false;
  compiled_.function.visit_guards([&](const std::shared_ptr<driver::HostGuard>& guard) {
    does = does || std::ranges::any_of(dynamic_cast<const Guard&>(*guard).parts().table.entries(),
                                       pins_one);
  });
  return does;
}

BackwardSite::BackwardSite(driver::Settings settings) : Site("the backward pass") {
  settings.descends = false;
  scope_ = make_backward_scope(settings);
}

PyObject* BackwardSite::evaluate(NewFrame& frame, int64_t passes) {
  if (!policy_.admit()) {
    return frame.evaluate();
  }
  const Stats before = scope_->stats();
  scope_->note_earlier_passes(passes - last_recorded_pass_);
  enter_backward_scope(*scope_);
  PyObject* result = frame.evaluate();
  leave_backward_scope(*scope_);
  const Stats after = scope_->stats();
  if (after.recordings > before.recordings) {
    last_recorded_pass_ = passes;
  }
  if (after.replays > before.replays) {
    ++replayed_passes_;
  } else if (scope_->used_programs()) {
    policy_.note_loss();
  } else {
    policy_.note_futility();
  }
  return result;
}

driver::Findings::Part BackwardSite::describe(bool with_kernels) const {
  return {name(), where(), replayed_passes_, scope_->replayed(),
          with_kernels ? '\n' + scope_->explain(true) : ""};
}

}  // namespace stoker::python
