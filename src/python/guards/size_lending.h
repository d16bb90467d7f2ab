#pragma once

// How the ints of the tape reach ops as sizes. See Note [Sizes in Python].

#include "python/guards/call_kinds.h"
#include "python/guards/calls.h"

namespace stoker::python {

// Python code must never be given a stand-in, so the op may not be diverted to a handler.

/// The callee is an op. Replaces the values that it takes as sizes, at the site and in `callee`.
void lend_sizes(Reader& reader, Callee& callee, const CallSite& site);
/// The same for a slot that holds a subscript of a tensor, or a bound of one.
void lend_sizes(Reader& reader, Slot& subscript);
/// After that: torch's indexing would pin a stand-in that is no bound of a slice. This selects by
/// those, and leaves the result and the rest of the subscript in the slots.
void select_ahead(Reader& reader, Slot& tensor, Slot& subscript);

}  // namespace stoker::python
