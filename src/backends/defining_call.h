#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/shape_env.h"
#include "report/timeline.h"
#include "runtime/aten_call.h"

namespace stoker::backends {

/// The symbols of one run, and the conditions on them.
struct Bindings {
  /// The `ir::SizeScope` reads these. Below 2 for a symbol that has no value yet.
  std::span<int64_t> symbols;
  std::span<const ir::Guards* const> guards;
};

/// Runs the segment of a call that defines symbols. See `passes::split_at_definitions`.
class DefiningCall {
 public:
  explicit DefiningCall(ir::Subgraph segment);

  std::span<const int> symbols() const { return call_.call().defines; }

  /// Gives the call's symbols their values, and leaves the memory of each of the segment's outputs
  /// in `outputs`. Returns why it failed, or which guard the values break.
  std::optional<std::string> run(const Bindings& bindings, std::span<void* const> inputs,
                                 std::span<std::shared_ptr<void>> outputs) const;

  std::string describe() const;
  report::TimedStage timing() const;

 private:
  /// Where an operand lies.
  struct Place {
    int64_t input;
    ir::Size byte_offset;
  };

  std::optional<std::string> broken_guard(const Bindings& bindings) const;

  ir::Subgraph segment_;
  const ir::Node& call_;
  runtime::AtenCall aten_;
  std::vector<Place> operands_;
  /// The least seen, or 0.
  mutable std::atomic<double> seconds_ = 0;
};

}  // namespace stoker::backends
