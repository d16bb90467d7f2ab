#pragma once

// The instructions that ask a tensor for its sizes. See Note [Sizes in Python].

#include <optional>

#include "python/guards/reader.h"
#include "python/snapshot/sym_ints.h"

namespace stoker::python {

/// The result is a tuple of them all, or with an `axis` other than `None`, one of them.
void read_sizes(TapeWriter& tape, PyObject* tensor, Measure measure, PyObject* axis = Py_None);
void read_element_count(TapeWriter& tape, PyObject* tensor);

}  // namespace stoker::python
