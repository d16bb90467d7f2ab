#pragma once

#include "loops/step.h"

namespace stoker::loops {

/// Moves the steps that compute the new contents of inputs behind the last step that can fail,
/// unless one of those needs them.
void postpone_new_contents(LoweredGraph& lowered);

/// Empties `lowered.commits`. Where it can, it has the new contents of an input computed in the
/// input's own memory: after every step that can fail, and after every other reader of the old
/// contents. The remaining copies become the last steps.
void commit_writes(LoweredGraph& lowered);

}  // namespace stoker::loops
