#pragma once

// Note [Windows]
// A scatter of a few rows into a large table, such as an embedding's gradient, cannot be cut by its
// own rows: two of them may meet. It gets a first axis over the rows of the table instead, and
// stores only where its index is the coordinate on that axis. Its kernel does not walk the axis. It
// takes the part that it is given as a window, and skips the rows whose index falls outside. To all
// else it is then a step that sweeps the table, so clearing the gradient, scattering into it and
// updating the weight share their tiles.

#include "loops/step.h"

namespace stoker::loops {

/// The loops have their final order of axes.
void window_scatters(LoweredGraph& lowered);

}  // namespace stoker::loops
