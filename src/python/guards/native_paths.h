#pragma once

// Native code that goes from attribute to attribute: `attrgetter("a.b")`, `"{0.a[1]}".format` and
// class patterns. A path is a list of steps, each a pair of whether it is an attribute, and its
// name or key.

#include "python/guards/reader.h"

namespace stoker::python {

/// The path of a name with dots in it.
py::list dotted_path(py::handle name);
/// The paths of the fields of a format string, from its arguments or else from a mapping of them.
py::list paths_of_fields(py::handle text, bool from_mapping);

/// Notes the reads along each path from `object`, and uses what lies at the ends to `depth`. Where
/// Python code supplies a step, the continuation has `resume_paths` called on what that returns.
Continuation follow_paths(Reader& reader, PyObject* object, const py::list& paths, Depth depth);
/// `object` lies at some step of one of the paths.
void resume_paths(Reader& reader, PyObject* object, PyObject* paths);

}  // namespace stoker::python
