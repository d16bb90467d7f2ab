#pragma once

// The work that `stoker::defer` is given.

#include <c10/util/FunctionRef.h>
#include <stoker/detail/flat.h>

#include <functional>
#include <vector>

namespace stoker::api {

struct Deferred {
  std::function<void(detail::Reader&)> work;
  detail::Flat arguments;
};

/// Runs `body`, and appends the work that it defers.
void collect_deferred(std::vector<Deferred>& into, c10::function_ref<void()> body);
void run_deferred(const std::vector<Deferred>& all);
/// Runs `body` and then its work, even if it throws. Inside another compiled function, or Python's
/// recording of one, the work is the outer call's.
void run_with_deferred(c10::function_ref<void()> body);
/// Whether the innermost call has deferred anything so far.
bool has_deferred();

/// For an export.
[[noreturn]] void decline_deferred();

}  // namespace stoker::api
