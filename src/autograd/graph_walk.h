#pragma once

// What PyTorch's autograd engine does for a graph, in pieces that a caller can take one node at a
// time. It stands on the engine's private interfaces, and follows `Engine::evaluate_function`.
//
// A walk runs inside some node's `apply`, on that thread, as part of the engine's current task. So
// final callbacks, task ids and reentrant backward calls behave as they do for any other node.

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/input_buffer.h>

#include <cstdint>
#include <limits>
#include <span>
#include <unordered_map>
#include <vector>

namespace stoker::autograd {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// The node that this thread is evaluating, for the engine or for a walk, or null. The engine's own
/// `get_current_node` cannot be told about a walk's nodes.
Node* current_node();

/// What the engine's current task does with a node.
struct Plan {
  bool runs = false;
  bool is_captured = false;

  bool is_reached() const { return runs || is_captured; }
};

Plan plan_for(Node* node);

/// The nodes of a graph in the engine's order, and the gradients on their way to them.
class GraphWalk {
 public:
  enum class Role : uint8_t {
    Skip,     ///< Gradients for the node are dropped.
    Receive,  ///< They are summed, but the node does not run.
    Run,
  };

  /// One input of one node, where the gradients for it are summed.
  using Slot = uint32_t;
  static constexpr Slot kDropped = std::numeric_limits<Slot>::max();

  struct Step {
    Node* node;
    Role role;
    /// The node's inputs have consecutive slots.
    Slot first_slot;
    uint32_t first_target;
  };

  /// `gradients` are valid for `roots`, which keep the graph alive for as long as the walk lasts.
  GraphWalk(const edge_list& roots, variable_list gradients, bool keep_graph,
            c10::function_ref<Role(Node&)> role_of);

  /// Every node that is not skipped, after all those that send it a gradient.
  std::span<const Step> steps() const { return steps_; }
  /// Where each of the node's outputs goes. The step's role is `Run`.
  std::span<const Slot> targets(const Step& step) const {
    return std::span(targets_).subspan(step.first_target, step.node->num_outputs());
  }

  size_t slot_count() const { return slots_.buffer.size(); }
  /// Undefined until a gradient arrives, and again once its node has run.
  at::Tensor& operator[](Slot slot) { return slots_.buffer[slot]; }

  /// Adds a gradient to those that have arrived at one of the step's inputs.
  void add(const Step& step, uint32_t input, at::Tensor gradient);

  static bool has_pre_hooks(Node& node);
  /// Lets the hooks that come before a node replace its inputs. A node that only receives has those
  /// of its tensors called, but not its own.
  void call_pre_hooks(const Step& step);
  /// Applies the node to its inputs, calls its post hooks, and sends the outputs on.
  void evaluate(const Step& step);
  /// Drops the node's inputs and, unless the graph is kept, what it saved. For a node whose work
  /// has been done by other means.
  void retire(const Step& step);

 private:
  variable_list take_inputs(const Step& step);
  void send(Slot slot, at::Tensor gradient, Node& from, Node& to);

  bool keep_graph_;
  std::vector<Step> steps_;
  std::vector<Slot> targets_;
  torch::autograd::InputBuffer slots_{0};
};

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
    const GraphWalk::Step* step = nullptr;
    /// How many gradients are yet to come.
    int awaited = 0;
  };

  void arrive(const Edge& edge);

  InnerGraph graph_;
  GraphWalk walk_;
  std::unordered_map<Node*, Progress> progress_;
  /// A heap, with the youngest node on top.
  std::vector<const GraphWalk::Step*> ready_;
};

}  // namespace stoker::autograd
