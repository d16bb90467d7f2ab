#pragma once

#include <stoker/backend.h>

#include "jit/jit.h"
#include "loops/step.h"

namespace stoker::cpu {

/// Compiles graphs to fused vector code for this machine.
std::unique_ptr<Backend> make_backend();

/// The steps of a graph that has no groups. They serve any number of threads, and any values of
/// its symbols.
loops::LoweredGraph lower_and_fuse(const ir::Graph& graph, bool recomputes,
                                   jit::KernelBatch& kernels,
                                   std::span<const ir::Value> short_sums = {});

}  // namespace stoker::cpu
