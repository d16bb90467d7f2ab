#pragma once

// The ways in which a step can be cut into tiles along one of its axes.

#include "jit/target.h"
#include "loops/step.h"

namespace stoker::cpu {

/// What a schedule or a tiling is made for. A schedule holds for any values of the symbols: it
/// takes what must be true from the polynomials, and goes by `values` only for speed.
struct Conditions {
  jit::Target target;
  int threads = 1;
  ir::SymbolValues values;
};

/// A cache line of f32, and whole vectors on every target. Threads share no such part of a row.
constexpr int64_t kLineElements = 16;

struct Cut {
  int axis = 0;
  /// For each access, see Note [Periods].
  c10::SmallVector<ir::Size, 8> periods;
  /// Whether the step may be cut like this in a chain with other steps, but is better uncut when
  /// alone.
  bool only_when_fused = false;
};
using Cuts = c10::SmallVector<Cut, 2>;

// Note [Periods]
// An access has period P if it stays within one aligned block of P bytes of its buffer, and sweeps
// that block evenly: the points in any fraction of the axis touch only the same fraction of the
// block. Otherwise its period is 0. Two steps whose accesses to a buffer have one period can run
// tile by tile, one after the other, with no barrier between them, however different their axes.

/// Best first. Empty if the step must run whole.
Cuts cuts_of(const loops::Step& step, const loops::LoweredGraph& lowered,
             const Conditions& conditions);

/// Whether each thread reduces or scatters to a whole copy of the access's buffer, so that the
/// copies must be combined afterwards.
bool is_partial(const loops::Access& access, int axis);

/// A rough time on one core.
int64_t cycles_of(const loops::Step& step, const Conditions& conditions);

/// The bytes between the first element that an access touches and the last.
int64_t bytes_of(const loops::Access& access, const loops::Step& step, ir::SymbolValues values);

/// Whether `units` equal pieces of work keep the threads about equally busy.
bool is_balanced(int64_t units, int64_t threads);

}  // namespace stoker::cpu
