#pragma once

#include "python/cpython/frame.h"
#include "python/guards/calls.h"

namespace stoker::python {

/// The state needed to trace a frame, besides the frame itself.
struct FrameTrace {
  /// The bytecode of the frame's code object.
  const uint8_t* bytecode = nullptr;
  /// The continuation of the instruction that the frame returns to.
  Continuation caller;
  /// The keyword names of the next call, as an earlier `KW_NAMES` set them.
  PyObject* keywords = nullptr;
};

/// Tells `reader` what the frame's next instruction is about to do.
Continuation note_instruction(Reader& reader, const Frame& frame, FrameTrace& frame_trace);

}  // namespace stoker::python
