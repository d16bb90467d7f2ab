#pragma once

#include "driver/variants/variant.h"

namespace stoker::exporting {

/// Whether `general` does the work of `special` for more sizes: it has more symbols, uses the same
/// state, and makes the same calls from the same lines, with the same numbers but for sizes.
bool generalizes(const driver::Variant& general, const driver::Variant& special);

}  // namespace stoker::exporting
