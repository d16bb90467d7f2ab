#pragma once

// The Python functions of the standard library and of torch that are not traced as ordinary code.

#include "python/cpython/frame.h"
#include "python/guards/reader.h"

namespace stoker::python {

struct PlatformRule;

/// Null for ordinary code.
const PlatformRule* platform_rule_for(const Frame& frame);
/// As the frame starts. Returns whether it, and what it calls, are to be traced.
bool apply_platform_rule(const PlatformRule& rule, Reader& reader, const Frame& frame);

}  // namespace stoker::python
