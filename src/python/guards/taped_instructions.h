#pragma once

#include <optional>

#include "python/guards/instruction.h"

namespace stoker::python {

/// Moves the shadows that the instruction moves, and puts it on the tape if it computes with a
/// value. A result means that the reader has nothing more to note. Calls are left to `follow_call`.
/// See Note [Following values].
std::optional<Continuation> follow_values(const Instruction& instruction);

/// The frame's last instruction has run, with this continuation.
void land_instruction(Reader& reader, const Frame& frame, const Continuation& continuation);
/// It has raised an error instead.
void abandon_instruction(Reader& reader);

}  // namespace stoker::python
