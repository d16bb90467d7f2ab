#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "capture/trace.h"
#include "driver/host/host.h"

namespace stoker::driver {

/// What a recording did, in order: enough to find the line at which another departs from it.
struct Outline {
  struct Op {
    /// A hash of the op, its arguments and the types of its operands.
    uint64_t call = 0;
    /// A hash of what a replay checks: the values that the host read, and the types of the results.
    uint64_t outcome = 0;
    ir::OriginRef origin;
  };

  explicit Outline(const capture::Trace& trace, std::vector<HostEffect> effects = {});

  std::vector<Op> ops;
  std::vector<HostEffect> effects;
  /// How many bytes the ops read and made.
  int64_t bytes = 0;
};

struct Comparison {
  /// Set if the recording did something that the program does not.
  std::optional<capture::Refusal> departure;
  /// False if a checked value differed or the recording was cut short, so the rest is not
  /// comparable.
  bool is_complete = true;
};

/// Compares the ops alone. A recording that was refused has only those before the refusal.
Comparison compare_ops(const Outline& program, const Outline& recording, bool was_refused);
std::optional<capture::Refusal> compare_effects(const Outline& program, const Outline& recording);

}  // namespace stoker::driver
