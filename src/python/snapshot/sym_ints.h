#pragma once

// The sizes of a recording, where they cross between torch and Python. See Note [Sizes in Python].
// This leans on how torch's bindings convert a `c10::SymInt`.

#include <stoker/ir/size.h>

#include <optional>

#include "python/cpython/objects.h"

namespace stoker::python {

/// From now on, a size that torch hands to Python is a plain number, which is pinned.
void hide_sym_ints();
/// A `torch.SymInt`, which only torch's native code may be given.
py::object to_sym_int(ir::Size size);
bool is_sym_int(PyObject* object);

/// Whether any size has varied in this thread's recording so far.
bool has_symbols();
/// Whether an op that is given the object, which may be any, would call a `__torch_function__`.
bool diverts_ops(PyObject* object);

enum class Measure : uint8_t { kShape, kStrides };
/// None unless it is a tensor, and some of them vary.
std::optional<ir::Sizes> varying_sizes(PyObject* tensor, Measure measure = Measure::kShape);

}  // namespace stoker::python
