#pragma once

// Native code that rearranges or compares the items of tuples and lists, as of shapes. Each of
// these returns whether it has seen to the instruction, and does so only if a shadow is at stake.
// See Note [Following values].

#include "python/guards/call_kinds.h"
#include "python/guards/reader.h"

namespace stoker::python {

bool follow_slicing(Reader& reader, const Operand& sequence, const Operand& slice);
/// `+` and `*`.
bool follow_concatenation(Reader& reader, const Operand& left, const Operand& right, bool in_place);
bool follow_repetition(Reader& reader, const Operand& sequence, const Operand& count);
/// For `list.insert` and its like. The shadows of the arguments are then the caller's to remove.
bool follow_list_method(Reader& reader, const Callee& callee);
/// `a, *rest, z = sequence`, which is in `top`, with that many names before and after the star.
bool follow_starred_unpacking(Reader& reader, Slot& top, int before, int after);

/// `==` and `!=`, and `in`, of sizes. The answer is guarded.
bool follow_comparison(Reader& reader, const Operand& left, const Operand& right);
bool follow_search(Reader& reader, const Operand& sequence, const Operand& item);

}  // namespace stoker::python
