#pragma once

#include "export/exporter.h"
#include "python/host/guard.h"

namespace stoker::python {

/// The arithmetic of a guard's tape, with its numbers as they are now. It refers to the guard.
/// Throws `std::invalid_argument`, naming the line, if the tape does what a file cannot hold.
exporting::Schedule schedule_of(Guard& guard);

}  // namespace stoker::python
