#pragma once

#include "python/guards/calls.h"
#include "python/guards/instruction.h"

namespace stoker::python {

/// Tells `reader` what the frame's next instruction is about to do.
Continuation note_instruction(Reader& reader, const Frame& frame, FrameTrace& frame_trace);

}  // namespace stoker::python
