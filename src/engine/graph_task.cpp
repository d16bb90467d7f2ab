#include "engine/graph_task.h"

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <utility>

namespace stoker::engine {
namespace {

using torch::autograd::GraphTask;

/// The engine shows only some members of its current task.
GraphTask& current_task() {
  const auto* member =
      reinterpret_cast<const std::byte*>(torch::autograd::get_current_graph_task_nodes_in_graph());
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the task is not const.
  return *reinterpret_cast<GraphTask*>(
      const_cast<std::byte*>(member - offsetof(GraphTask, nodes_in_graph_)));
#pragma GCC diagnostic pop
}

}  // namespace

TaskRole role_in_task(Node* node) {
  const auto* members = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (members == nullptr || !members->contains(node)) {
    return {};
  }
  const auto& infos = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = infos.find(node);
  return found == infos.end() ? TaskRole{.runs = infos.empty()}
                              : TaskRole{found->second.needed_, found->second.captures_ != nullptr};
}

TaskMembership::TaskMembership(const GraphWalk& walk)
    // NOLINTBEGIN(cppcoreguidelines-pro-type-const-cast): the task's tables are not const.
    : exec_info_(const_cast<ExecInfos*>(torch::autograd::get_current_graph_task_exec_info())),
      members_(const_cast<Members*>(torch::autograd::get_current_graph_task_nodes_in_graph())) {
  // NOLINTEND(cppcoreguidelines-pro-type-const-cast)
  if (exec_info_ == nullptr) {
    return;
  }
  // An empty table means that every node of the graph runs.
  const bool is_selective = !exec_info_->empty();
  for (const GraphWalk::Visit& visit : walk.visits()) {
    if (members_->insert(visit.node).second) {
      new_members_.push_back(visit.node);
    }
    if (is_selective && !(*exec_info_)[visit.node].should_execute()) {
      (*exec_info_)[visit.node].needed_ = true;
      newly_needed_.push_back(visit.node);
    }
  }
}

TaskMembership::~TaskMembership() {
  for (Node* node : new_members_) {
    members_->erase(node);
  }
  for (Node* node : newly_needed_) {
    exec_info_->erase(node);
  }
}

bool TaskMembership::task_runs(Node& receiver) const {
  return role_in_task(&receiver).runs && std::ranges::count(newly_needed_, &receiver) == 0;
}

bool TaskMembership::feeds_alone(Node& receiver) const {
  const auto feeds = [&, walker = torch::autograd::get_current_node().get()](const Node* node) {
    return node != walker && std::ranges::any_of(node->next_edges(), [&](const Edge& edge) {
             return edge.function.get() == &receiver;
           });
  };
  return std::ranges::count_if(*members_, feeds) == std::ranges::count_if(new_members_, feeds);
}

std::unordered_map<const Node*, int> count_edges_in_task() {
  std::unordered_map<const Node*, int> counts;
  const auto count = [&](const Node* node) {
    for (const Edge& edge : node->next_edges()) {
      ++counts[edge.function.get()];
    }
  };
  const auto& members = *torch::autograd::get_current_graph_task_nodes_in_graph();
  std::ranges::for_each(members, count);
  // A task does not count the node that it starts from among its own.
  if (Node* running = torch::autograd::get_current_node().get(); !members.contains(running)) {
    count(running);
  }
  return counts;
}

std::optional<at::Tensor> take_earlier_gradient(Node& accumulator) {
  GraphTask& task = current_task();
  const std::scoped_lock lock(task.mutex_);
  if (task.dependencies_.at(&accumulator) > 1) {
    return std::nullopt;
  }
  const auto waiting = task.not_ready_.find(&accumulator);
  return waiting == task.not_ready_.end() ? at::Tensor()
                                          : std::exchange(waiting->second.buffer[0], {});
}

}  // namespace stoker::engine
