#pragma once

#include <c10/util/FunctionRef.h>

#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// Enters a call's arguments in an empty snapshot, under the names that `callable` gives them. The
/// tensors among them and in their tuples, lists, dictionaries and dataclasses become arguments of
/// the program. A number that the function never looks at, such as a batch index, is left out.
void add_arguments(Snapshot& snapshot, PyObject* callable, const Arguments& arguments);

/// Reports the tensors among the arguments and near the front of their containers.
void sample_tensors(const Arguments& arguments, c10::function_ref<void(PyObject*)> report);
/// Whether an argument is a container that is too long to guard on each call.
bool has_long_container(const Arguments& arguments);

/// For a call that is not traced: reads every container to its end, and pins all other objects.
void read_everything(Snapshot& snapshot);

}  // namespace stoker::python
