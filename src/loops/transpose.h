#pragma once

// A loop can reach a transposed operand only lane by lane, which costs more than a copy that
// transposes whole squares of vectors. So such a copy is put before the loop, or after it for a
// result, and the two usually share a tile.

#include "loops/step.h"

namespace stoker::loops {

/// If the step only copies, from rows along one axis to rows along the last, that one axis.
std::optional<int> transposed_axis(const Step& step);

/// The loops have their final order of axes.
void stage_transposes(LoweredGraph& lowered);

}  // namespace stoker::loops
