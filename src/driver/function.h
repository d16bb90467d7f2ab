#pragma once

#include <stoker/stats.h>

#include <memory>
#include <string>
#include <string_view>

#include "driver/findings.h"
#include "driver/host/host.h"
#include "driver/host/settings.h"

namespace stoker::driver {

class ProgramCache;

/// A compiled function: decides for each call whether to replay, record or run eagerly. Safe to
/// call from several threads.
class Function {
 public:
  /// Throws `std::invalid_argument`, naming the value, for a wrong setting.
  explicit Function(Settings settings);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  /// Inside a call that is recorded or deferred, the user's code simply runs, as a part of that.
  void operator()(Call& call);

  /// How much is replayed, what keeps the rest from it, and why the latest recordings happened.
  std::string explain(const ExplainOptions& options = {}) const;
  /// The IR text of the latest program at one of the stages "captured", "joint", "forward",
  /// "backward" and "optimized". Throws `std::invalid_argument` if there is no such graph.
  std::string graph(std::string_view stage) const;
  /// Writes an HTML page on the most replayed program: source lines, kernels, time and memory.
  /// Throws `std::invalid_argument` if none has been replayed, or its backend keeps no timings.
  void report(const std::string& path) const;
  Stats stats() const;
  /// Its variants and call history, for export.
  ProgramCache& programs() const;

  /// For a garbage collector: visits each guard that the function holds.
  void visit_guards(c10::function_ref<void(const std::shared_ptr<HostGuard>&)> visit) const;
  /// Drops every program and guard.
  void clear();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace stoker::driver
