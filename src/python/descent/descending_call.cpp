#include "python/descent/descending_call.h"

#include "driver/variants/program_cache.h"

namespace stoker::python {

PyObject* DescendingCall::serve(bool is_on_only_thread) {
  const Unwatched unwatched(is_on_only_thread);
  PyObject* returned = compiled_.serve(*this);
  if (was_observed && descent_) {
    if (auto refusal = compiled_.function.programs().refusal()) {
      if (refusal->where.file.empty() && returned != nullptr) {
        const int call = refusal->where.call;
        refusal->where = running_line();
        refusal->where.call = call;
      }
      block_calls(*refusal);
    }
  }
  return returned;
}

void DescendingCall::descend() {
  // A call that was served inside would make its own host calls.
  log.rewind();
  std::optional<Watched> watched;
  if (descent_ && !log.has_more()) {
    watched.emplace(descent_);
  }
  const Descent::Entrance entrance;
  run();
}

void DescendingCall::note_calls(const CallTree& calls, std::span<const HostRefusal> refusals) {
  if (descent_) {
    calls_ = calls;
    refusals_.assign(refusals.begin(), refusals.end());
  }
}

std::shared_ptr<void> DescendingCall::descend_from_here(const capture::Refusal& refusal) {
  if (!descent_) {
    return nullptr;
  }
  block_calls(refusal);
  return std::make_shared<Watched>(descent_);
}

/// A call with an obstacle in it is an obstacle to the calls around it. Each is blamed on the first
/// that was found in it.
void DescendingCall::block_calls(const capture::Refusal& refusal) {
  for (const HostRefusal& inner : refusals_) {
    descent_->block(calls_.path_to(inner.reason.where.call), inner.reason);
  }
  const int call = refusal.where.call;
  descent_->block(call >= 0 ? calls_.path_to(call) : calls_.wrappers(), refusal);
}

}  // namespace stoker::python
