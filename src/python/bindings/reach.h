#pragma once

#include "python/cpython/objects.h"

namespace stoker::python {

/// The objects that calling `work`, or what it holds, may touch, found without running it. The
/// user's code is taken to read each name that it mentions, in each object that it reaches.
py::list reach_of(PyObject* work);

}  // namespace stoker::python
