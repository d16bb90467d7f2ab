#pragma once

#include "loops/step.h"

namespace stoker::loops {

/// Merges neighbouring loops that traverse the same memory in the same order into loops with
/// several results, and drops the stores that nothing reads any more.
void merge_loops(LoweredGraph& lowered);

}  // namespace stoker::loops
