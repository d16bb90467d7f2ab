#pragma once

// The passes, behind the disk cache. A pure function's programs are not kept there: the code that
// came before it, which nothing watched, may have read any of its numbers from a tensor.

#include "driver/host/settings.h"
#include "passes/partition/partition.h"

namespace stoker::driver {

/// As `passes::optimize`.
ir::Graph cached_optimize(const ir::Graph& captured, const Settings& settings);
/// As `passes::partition`.
passes::Partition cached_partition(const passes::Joint& captured, const Settings& settings);

}  // namespace stoker::driver
