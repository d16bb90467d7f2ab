#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "driver/host/host.h"
#include "driver/program/program.h"
#include "driver/variants/call_history.h"
#include "driver/variants/outline.h"
#include "ir/hash.h"
#include "passes/partition/partition.h"

namespace stoker::driver {

/// Where autograd enters and leaves a recording whose results need gradients, and which paths lead
/// from the one to the other.
struct Boundary {
  /// Where the eager graph leads from one result, short of passing another.
  struct Paths {
    /// The results that it was computed from, as positions in `results`.
    std::vector<int> results;
    /// The roots that it was computed from, as positions in `root_groups`.
    std::vector<int> root_groups;
    /// Equal for results whose graphs are connected by more than a root.
    int component = 0;
    /// Whether the function itself registered a hook on the result.
    bool has_hooks = false;
  };

  /// The roots that its backward pass reaches.
  std::vector<int> roots;
  /// The differentiable results.
  std::vector<int> results;
  /// For each of `results`.
  std::vector<Paths> paths;
  /// Positions in `results`, each after those that it was computed from.
  std::vector<int> order;
  /// Positions in `roots`, grouped by which results reach them.
  std::vector<std::vector<int>> root_groups;
  /// The positions in `results` of the arguments to which an in-place op gave a new history.
  std::vector<int> overwritten;
  /// The positions in `roots` of the leaves that a reducer has hooks on, in the order in which
  /// eager completes their gradients. See Note [Handing over gradients].
  std::vector<int> reduced;
  /// How many nodes the eager graph has.
  int64_t size = 0;
  /// Whether that graph has custom functions or hooks, which may look at strides.
  bool has_host_code = false;
  /// For each node with such code, the positions in `roots` that it leads to.
  std::vector<std::vector<int>> roots_of_host_code;
};

/// One backward pass of a compiled forward. Its arguments are the results' gradients and then the
/// forward's roots; its results are the gradients of the boundary's roots.
struct Backward {
  Program program;
  capture::Modes modes;
  WatchedBackward watched;
  std::shared_ptr<const Outline> outline;
  /// The forward's root for each argument after the gradients.
  std::vector<std::optional<int>> roots;
  /// For each of the graph's leading inputs, its position in `Variant::saved`.
  std::vector<int> saved;
  /// The forward's roots and outputs that eager saves, so that changing one is an error.
  std::vector<int> kept_roots;
  std::vector<int> kept_outputs;
};

/// One way in which calls of a function can be replayed.
struct Variant {
  /// Unique in the process.
  uint64_t id = 0;
  /// What two recordings agreed on.
  Digest key;
  CallSummary summary;
  std::shared_ptr<HostGuard> guard;
  capture::Modes modes;
  /// Whether it holds a backward pass, which saved-tensor hooks would have to see.
  bool ran_backward = false;
  Program program;
  std::optional<Boundary> boundary;
  /// One for each kind of backward pass that has been recorded, the latest first. They differ in
  /// which results have gradients, in the layout of those, or in what host code read.
  std::vector<Backward> backwards;
  /// What a replay saves, for all of them.
  std::vector<passes::Partition::Saved> saved;

  ir::Subgraph captured;
  ir::Subgraph joint;
  std::shared_ptr<const Outline> outline;

  /// The replay count at which the next spot check is due. See Note [Spot checks].
  mutable std::atomic<int64_t> next_spot_check = 0;
  mutable std::atomic<int64_t> replays = 0;
  mutable ProgramPolicy policy;
  /// By stretch of memory: whether a call has outlived an in-place update of it. No rerun is
  /// possible then, so later calls do not copy it.
  mutable std::vector<std::atomic<bool>> is_updated =
      std::vector<std::atomic<bool>>(program.signature().memory().size());
};

using VariantRef = std::shared_ptr<const Variant>;

}  // namespace stoker::driver
