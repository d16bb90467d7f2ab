#include "driver/request.h"

namespace stoker::driver {

std::optional<HookCheck> check_hooks(const Request& request, bool records) {
  return request.hooked && (records || !request.hook_identity.checkpoint)
             ? std::optional<HookCheck>(std::in_place, request.call, request.hooks, records)
             : std::nullopt;
}

void report_refusal(const Request& request, capture::Refusal refusal) {
  if (!request.programs->settings().fullgraph && !request.programs->owes_warning()) {
    return;
  }
  if (refusal.where.file.empty()) {
    refusal.where = request.call.locate();
  }
  if (const auto warning = warning_for(*request.programs, refusal)) {
    request.call.warn(refusal.where, *warning);
  }
}

}  // namespace stoker::driver
