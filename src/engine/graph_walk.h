#pragma once

// What PyTorch's autograd engine does for a graph, in pieces that a caller can take one node at a
// time. It uses the engine's private interfaces, and follows `Engine::evaluate_function`.
//
// A walk runs inside some node's `apply`, on that thread, as part of the engine's current task. So
// final callbacks, task ids and reentrant backward calls behave as they do for any other node.
// All of its nodes run on that thread's current streams.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "engine/nodes.h"

namespace stoker::engine {

/// The node that this thread is evaluating, for the engine or for a walk, or null. The engine's own
/// `get_current_node` cannot be told about a walk's nodes.
Node* current_node();

/// Applies the node, checks its outputs and calls its post hooks.
variable_list apply_with_post_hooks(Node& node, variable_list inputs);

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

  struct Visit {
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
  std::span<const Visit> visits() const { return visits_; }
  /// Where each of the node's outputs goes. The visit's role is `Run`.
  std::span<const Slot> targets(const Visit& visit) const {
    return std::span(targets_).subspan(visit.first_target, visit.node->num_outputs());
  }

  size_t slot_count() const { return slots_.size(); }
  /// Undefined until a gradient arrives, and again once its node has run.
  at::Tensor& operator[](Slot slot) { return slots_[slot]; }

  /// Adds a gradient to those that have arrived at one of the node's inputs.
  void add(const Visit& visit, uint32_t input, at::Tensor gradient);

  static bool has_pre_hooks(Node& node);
  /// Lets the hooks that come before a node replace its inputs. A node that only receives has those
  /// of its tensors called, but not its own.
  void call_pre_hooks(const Visit& visit);
  /// Applies the node to its inputs, calls its post hooks, and sends the outputs on. If `mend` is
  /// given and the node throws, that is called and the node gets a second try.
  void evaluate(const Visit& visit, c10::function_ref<void()> mend = nullptr);
  /// Drops the node's inputs and, unless the graph is kept, what it saved. For a node whose work
  /// has been done by other means.
  void retire(const Visit& visit);

 private:
  variable_list take_inputs(const Visit& visit);
  void send(Slot slot, at::Tensor gradient, Node& to);

  bool keep_graph_;
  std::vector<Visit> visits_;
  std::vector<Slot> targets_;
  variable_list slots_;
};

}  // namespace stoker::engine
