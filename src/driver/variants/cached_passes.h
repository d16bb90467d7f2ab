#pragma once

// The passes, behind the disk cache. A pure function's programs are not kept there: the code that
// came before it, which nothing watched, may have read any of its numbers from a tensor.

#include "driver/host/settings.h"
#include "passes/partition/partition.h"

namespace stoker::driver {

/// As `passes::optimize`.
ir::Graph cached_optimize(const ir::Graph& captured, const Settings& settings);
/// The same for a graph that is not partitioned, within the memory budget if it holds a backward
/// pass. One entry of the cache serves every budget, which is applied to what that gives.
ir::Graph cached_optimize_step(const ir::Graph& captured, const Settings& settings);
/// As `passes::partition`.
passes::Partition cached_partition(const passes::Joint& captured, const Settings& settings);

}  // namespace stoker::driver
