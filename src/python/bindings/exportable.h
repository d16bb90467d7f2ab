#pragma once

#include <vector>

#include "driver/variants/variant.h"
#include "python/cpython/objects.h"

namespace stoker::python {

/// Rejects the export if the Python around the variant's program could make later calls differ.
/// `function` is what was compiled.
void check_exportable(const driver::Variant& variant, py::handle function);

/// The positions of the variant's arguments, in the order of the function's `parameters`, which is
/// a list of their names. Rejects the export if two could be confused.
std::vector<int> order_arguments(const driver::Variant& variant, const py::list& parameters);

}  // namespace stoker::python
