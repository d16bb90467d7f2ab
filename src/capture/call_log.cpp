#include "capture/call_log.h"

#include <algorithm>

#include "capture/logged_call.h"

namespace stoker::capture {
namespace {

/// In reverse order: the next call is at the back.
thread_local CallLog expected;

}  // namespace

RetryScope::RetryScope(const CallLog& calls) : outer_calls_(expected.size()) { expect(calls); }
RetryScope::~RetryScope() { expected.resize(std::min(expected.size(), outer_calls_)); }

void RetryScope::expect(const CallLog& calls) {
  expected.insert(expected.end(), calls.rbegin(), calls.rend());
}

bool RetryScope::expects_calls() { return !expected.empty(); }

std::shared_ptr<const LoggedCall> RetryScope::take(const c10::OperatorHandle& op) {
  if (expected.empty() || expected.back()->op != op.operator_name()) {
    expected.clear();
    return nullptr;
  }
  std::shared_ptr<const LoggedCall> call = std::move(expected.back());
  expected.pop_back();
  return call;
}

}  // namespace stoker::capture
