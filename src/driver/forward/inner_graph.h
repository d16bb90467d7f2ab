#pragma once

// The eager autograd graph behind a call's nodes, which those nodes run themselves.

#include <unordered_map>
#include <vector>

#include "engine/graph_walk.h"

namespace stoker::driver {

using engine::Edge;
using engine::edge_list;
using engine::GraphWalk;
using engine::Node;
using engine::variable_list;

struct InnerGraph {
  /// Invalid edges are allowed, and take no part.
  edge_list roots;
  /// Where the graph ends. These nodes do not run and their hooks are not called. Invalid edges are
  /// allowed, and get no gradient.
  edge_list boundary;
  /// Which boundary edges need their gradient. Empty means all of them.
  std::vector<bool> wanted;
};

/// Runs the nodes on the paths from the roots to the wanted boundary edges, and returns the
/// gradient that arrives at each boundary edge: undefined where none does, and for an edge that is
/// listed a second time. `gradients` has one element for each root. A root whose gradient is
/// undefined takes no part, unless all are.
variable_list run_inner_graph(const InnerGraph& graph, variable_list gradients, bool keep_graph,
                              bool create_graph);

/// For a node or a hook inside `run_inner_graph` that is about to read `leaf.grad`. If eager would
/// have accumulated the leaf's gradient by now, this does, and the run returns none for the leaf.
/// Throws if it cannot tell, as under compiled autograd for a leaf that other nodes feed too.
void accumulate_early(const at::Tensor& leaf);

/// Frees what the nodes that `run_inner_graph` would run have saved.
void release_inner_graph(const InnerGraph& graph);

/// A walk through an inner graph whose roots get their gradients one at a time, so that the caller
/// can see and replace what has arrived at a root before its node runs.
class StagedWalk {
 public:
  StagedWalk(InnerGraph graph, bool keep_graph);

  /// Adds the last gradient for one of the roots.
  void complete(size_t root, at::Tensor gradient);
  /// Runs every node that has all its gradients.
  void advance();
  /// Removes what has arrived so far at a root or at the boundary.
  at::Tensor take(const Edge& edge);

 private:
  struct Progress {
    const GraphWalk::Visit* visit = nullptr;
    /// How many gradients are yet to come.
    int awaited = 0;
  };

  void arrive(const Edge& edge);

  InnerGraph graph_;
  GraphWalk walk_;
  std::unordered_map<Node*, Progress> progress_;
  /// A heap, with the youngest node on top.
  std::vector<const GraphWalk::Visit*> ready_;
};

}  // namespace stoker::driver
