#include "api/deferred_work.h"

#include <c10/util/ScopeExit.h>
#include <stoker/stoker.h>

#include "capture/recording.h"
#include "export/choice.h"

namespace stoker::api {
namespace {

/// Where `defer` puts its work; null outside compiled functions.
thread_local std::vector<Deferred>* deferred_work = nullptr;

}  // namespace

void collect_deferred(std::vector<Deferred>& into, c10::function_ref<void()> body) {
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(deferred_work, &into)] { deferred_work = outer; });
  body();
}

void run_deferred(const std::vector<Deferred>& all) {
  for (const auto& [work, arguments] : all) {
    detail::Reader reader{arguments.tensors.data(), arguments.words.data()};
    work(reader);
  }
}

void run_with_deferred(c10::function_ref<void()> body) {
  if (deferred_work != nullptr || capture::is_recording()) {
    return body();
  }
  std::vector<Deferred> all;
  try {
    collect_deferred(all, body);
  } catch (...) {
    run_deferred(all);
    throw;
  }
  run_deferred(all);
}

bool has_deferred() { return deferred_work != nullptr && !deferred_work->empty(); }

void decline_deferred() {
  exporting::decline(
      "the work that it defers stays behind, and may change what later calls do, as a scheduler "
      "does. Return the tensors that it needs, and do that work outside the function.");
}

}  // namespace stoker::api

namespace stoker::detail {

void defer(std::function<void(Reader&)> work, Flat arguments) {
  api::Deferred deferred{std::move(work), std::move(arguments)};
  if (api::deferred_work != nullptr) {
    api::deferred_work->push_back(std::move(deferred));
    return;
  }
  capture::refuse({.cause = "it reaches stoker::defer from a function that C++ did not compile",
                   .remedy = "Use stoker.defer from Python."});
  api::run_deferred({deferred});
}

}  // namespace stoker::detail
