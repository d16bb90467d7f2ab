#pragma once

#include "loops/step.h"

namespace stoker::loops {

/// Whether it is a product, a convolution, a fill or a scatter that makes a large output from small
/// operands, as the weight's gradient of an embedding or of a wide layer over few rows is.
bool gains_from_postponing(const Step& step, const LoweredGraph& lowered, ir::SymbolValues values);

/// Delays each such step until just before its first successor. Until then, its output buffer is
/// reused for activations that would otherwise be in the arena. No loop changes, so it may go by
/// the values that the symbols have now.
void postpone_large_outputs(LoweredGraph& lowered, ir::SymbolValues values);

}  // namespace stoker::loops
