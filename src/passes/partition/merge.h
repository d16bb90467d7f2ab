#pragma once

#include <optional>
#include <vector>

#include "passes/partition/partition.h"

namespace stoker::passes {

/// A forward that saves values for several backwards.
struct MergedForward {
  ir::Graph graph;
  /// Where each of the added partition's saved values is now.
  std::vector<Partition::Saved> saved;
};

/// Extends `forward` to give what `added`, another partition of the same forward pass, saves. The
/// two have their first `results` outputs in common, and all of `forward`'s keep their positions.
/// None if that would repeat an effect.
std::optional<MergedForward> merge_forwards(const ir::Graph& forward, const Partition& added,
                                            int64_t results);

}  // namespace stoker::passes
