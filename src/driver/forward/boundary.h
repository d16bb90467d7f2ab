#pragma once

// Finds where a recording's eager autograd graph begins and ends, and which results reach which
// roots.

#include <optional>
#include <span>

#include "capture/trace.h"
#include "driver/forward/inner_graph.h"
#include "driver/variants/variant.h"

namespace stoker::driver {

/// The tensors that a backward pass may need, by root, with the others undefined.
std::vector<at::Tensor> lock_roots(const capture::Trace& trace);

/// Finds the eager graph between a recording's differentiable results and its roots. None if no
/// result is differentiable, or if the trace had to be refused.
std::optional<Boundary> find_boundary(capture::Trace& trace, std::span<const at::Tensor> results,
                                      InnerGraph& inner);

}  // namespace stoker::driver
