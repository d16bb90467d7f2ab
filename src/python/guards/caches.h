#pragma once

#include "python/guards/reader.h"

namespace stoker::python {

/// The `subject` of a `Continuation`, for a call of an `lru_cache` that is about to happen.
py::tuple describe_cached_call(PyObject* wrapper);

/// Notes the result of an `lru_cache` as lasting, and guards that it is still in the cache.
/// `result` may be null.
void note_cached_result(Reader& reader, PyObject* call, PyObject* result);

}  // namespace stoker::python
