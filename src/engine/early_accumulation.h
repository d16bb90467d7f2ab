#pragma once

// The engine accumulates a leaf's gradient as soon as that is complete, and host code in the rest
// of the pass may read it, or a reducer send it off. A node that stands for many has to do the same
// ahead of the engine.

#include <torch/csrc/autograd/engine.h>

#include <unordered_map>

#include "engine/graph_task.h"

namespace stoker::engine {

/// Runs a leaf's accumulator, to which the walk has no more to add, if eager would have by now.
/// Returns false if it cannot tell, since another walk holds the other gradients of the pass.
bool accumulate_leaf(GraphWalk& walk, const GraphWalk::Visit& visit,
                     const TaskMembership& membership);

/// The leaf at the edge's end, if its accumulator has a hook as DDP's reducer adds. Otherwise null.
const at::Tensor* reduced_leaf(const Edge& edge);

/// Runs accumulators for the node that this thread is applying, for the engine or for a walk. When
/// their turn comes they get no gradient, and their hooks are not called again.
class EarlyAccumulation {
 public:
  /// Takes the gradient for an edge to an accumulator, unless the pass has more to add there later,
  /// or would not run it, or would run it on another stream.
  bool run(const Edge& edge, at::Tensor& gradient);

 private:
  /// Empty unless a walk is applying the node. The engine then knows nothing of what has arrived.
  std::unordered_map<const Node*, int> edge_counts_ =
      current_node() == torch::autograd::get_current_node().get()
          ? std::unordered_map<const Node*, int>()
          : count_edges_in_task();
};

}  // namespace stoker::engine
