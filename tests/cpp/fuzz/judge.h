#pragma once

// Compares a program's compiled run with its plain one, and shrinks a program whose runs differ.

#include <stoker/stats.h>

#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "program.h"

namespace stoker::fuzz {

struct Difference {
  /// The number of observations that agree before it.
  size_t position;
  std::string text;
};

struct Verdict {
  std::optional<Difference> fault;
  /// The runs differed, but no sooner than plain libtorch differs from itself on nudged data. So
  /// the program met a near tie or diverged, and rounding explains the difference.
  bool ill_conditioned = false;
  Stats stats;
};

Verdict judge(const Program& program);

/// Drops whatever the fault does not need.
std::pair<Program, Difference> shrink(Program program, Difference fault);

}  // namespace stoker::fuzz
