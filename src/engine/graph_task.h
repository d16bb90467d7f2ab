#pragma once

// The engine's current task, as far as a walk has to read and edit it. It uses the private members
// of `GraphTask`.

#include <torch/csrc/autograd/graph_task.h>

#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/graph_walk.h"

namespace stoker::engine {

/// What the engine's current task does with a node.
struct TaskRole {
  bool runs = false;
  bool is_captured = false;

  bool is_reached() const { return runs || is_captured; }
};

TaskRole role_in_task(Node* node);

/// While it lives, the engine's current task counts the walk's nodes among its own. Nodes ask the
/// task which of their outputs to compute, and hooks ask it which nodes will run.
class TaskMembership {
 public:
  explicit TaskMembership(const GraphWalk& walk);
  TaskMembership(const TaskMembership&) = delete;
  TaskMembership& operator=(const TaskMembership&) = delete;
  ~TaskMembership();

  /// Whether the walk serves a node of another walk, and not one of the engine's.
  bool is_nested() const { return is_nested_; }
  /// Whether the task runs a node at the walk's end.
  bool task_runs(Node& receiver) const;
  /// Whether the task has one gradient for such a node: the walk's.
  bool feeds_alone(Node& receiver) const;

 private:
  using ExecInfos = std::unordered_map<Node*, torch::autograd::GraphTask::ExecInfo>;
  using Members = std::unordered_set<Node*>;

  ExecInfos* exec_info_;
  Members* members_;
  std::vector<Node*> new_members_;
  std::vector<Node*> newly_needed_;
  bool is_nested_ = current_node() != torch::autograd::get_current_node().get();
};

/// How many edges lead to each node of the current task.
std::unordered_map<const Node*, int> count_edges_in_task();

/// Takes what the engine has for an accumulator so far, which may be undefined. None if it awaits
/// more than the one gradient of the running node.
std::optional<at::Tensor> take_earlier_gradient(Node& accumulator);

}  // namespace stoker::engine
