#include "driver/variants/cached_passes.h"

#include <bit>

#include "cache/programs.h"
#include "ir/symbols.h"
#include "passes/partition/rematerialize.h"
#include "passes/pipeline.h"
#include "support/log.h"

namespace stoker::driver {
namespace {

using Saved = passes::Partition::Saved;

/// The log shows the graph after each pass, so the passes have to run for it.
cache::DiskCache disk_cache_for(const Settings& settings) {
  return settings.pure || log_enabled() ? cache::DiskCache() : cache::DiskCache::open();
}

}  // namespace

ir::Graph cached_optimize(const ir::Graph& captured, const Settings& settings) {
  cache::Prepared prepared = cache::prepare(disk_cache_for(settings), captured, {}, [&] {
    cache::Prepared made;
    made.graphs.push_back(passes::optimize(captured));
    return made;
  });
  return std::move(prepared.graphs.at(0));
}

ir::Graph cached_optimize_step(const ir::Graph& captured, const Settings& settings) {
  return passes::rematerialize(captured, cached_optimize(captured, settings),
                               settings.memory_budget);
}

passes::Partition cached_partition(const passes::Joint& captured, const Settings& settings) {
  // The cut is chosen by its costs at the hints, so a stored one might not be a cold cache's.
  if (ir::has_symbols(captured.graph)) {
    return passes::partition(captured, settings.memory_budget, [&](const ir::Graph& joint) {
      return cached_optimize(joint, settings);
    });
  }
  std::vector<int64_t> shape{std::bit_cast<int64_t>(settings.memory_budget),
                             captured.forward_inputs, captured.forward_outputs,
                             captured.first_backward_node};
  shape.insert(shape.end(), captured.input_is_kept.begin(), captured.input_is_kept.end());
  shape.insert(shape.end(), captured.output_is_kept.begin(), captured.output_is_kept.end());

  cache::Prepared prepared = cache::prepare(disk_cache_for(settings), captured.graph, shape, [&] {
    passes::Partition partition = passes::partition(captured, settings.memory_budget);
    cache::Prepared made;
    made.graphs.push_back(std::move(partition.forward));
    made.graphs.push_back(std::move(partition.backward));
    for (const auto& [from, index] : partition.saved) {
      made.numbers.insert(made.numbers.end(), {static_cast<int64_t>(from), index});
    }
    return made;
  });

  passes::Partition partition{std::move(prepared.graphs.at(0)), std::move(prepared.graphs.at(1))};
  for (size_t i = 0; i + 1 < prepared.numbers.size(); i += 2) {
    partition.saved.push_back(
        {static_cast<Saved::From>(prepared.numbers[i]), prepared.numbers[i + 1]});
  }
  return partition;
}

}  // namespace stoker::driver
