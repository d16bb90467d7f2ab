#pragma once

#include "driver/program/program.h"
#include "export/package.h"

namespace stoker::exporting {

/// The program with its state as it is now. Most blocks are the live tensors' memory, not copies.
/// `order` has the positions of the program's arguments as the file is to take them, and may be
/// empty to leave them as they are. Throws `std::invalid_argument`, saying why, if it cannot be
/// exported.
Package package_of(const driver::Program& program, std::vector<int> order = {});

}  // namespace stoker::exporting
