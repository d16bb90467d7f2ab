#pragma once

// A program gets its symbols from the sizes and strides of its arguments, and from numbers of the
// host. A file gets its own from sizes and from calls alone, since it takes tensors in any layout.

#include <stoker/ir/builder.h>

#include "driver/program/signature.h"

namespace stoker::exporting {

/// For each of the program's symbols, what stands for it in a file.
ir::Sizes symbols_in_file(const driver::Signature& signature);

/// Adds a call that defines `symbol` as the element of `number`, an i64[].
void define_symbol(ir::Builder& builder, int symbol, ir::Value number);

}  // namespace stoker::exporting
