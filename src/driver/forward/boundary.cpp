// Reads PyTorch's private autograd graph.

#include "driver/forward/boundary.h"

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <typeinfo>
#include <unordered_map>
#include <unordered_set>

#include "engine/early_accumulation.h"
#include "ir/traits.h"

namespace stoker::driver {
namespace {

using capture::Result;
namespace variables = torch::autograd::impl;

/// Whether the node is one of PyTorch's derivative formulas, or its node for an in-place op on a
/// view, with no hook on it.
bool is_plain(Node& node) {
  return (engine::is_built_in(node) ||
          engine::exactly<torch::autograd::CopySlices>(node) != nullptr) &&
         !GraphWalk::has_pre_hooks(node) && node.post_hooks().empty();
}

template <class T>
int position_in(std::vector<T>& list, const T& value) {
  const auto position = static_cast<int>(std::ranges::find(list, value) - list.begin());
  if (position == std::ssize(list)) {
    list.push_back(value);
  }
  return position;
}

/// Takes each edge behind `node` once, and continues past those for which `goes_on` is true.
void walk_behind(const Node& node, c10::function_ref<bool(const Edge&)> goes_on) {
  edge_list pending = node.next_edges();
  std::unordered_set<Edge> seen;
  while (!pending.empty()) {
    const Edge edge = std::move(pending.back());
    pending.pop_back();
    if (edge.is_valid() && seen.insert(edge).second && goes_on(edge)) {
      const edge_list& next = edge.function->next_edges();
      pending.insert(pending.end(), next.begin(), next.end());
    }
  }
}

class BoundaryFinder {
 public:
  BoundaryFinder(capture::Trace& trace, std::span<const at::Tensor> results, InnerGraph& inner)
      : trace_(trace), results_(results), inner_(inner) {}

  std::optional<Boundary> find() && {
    for (int i = 0; i < std::ssize(results_); ++i) {
      if (trace_.results[i].history == Result::History::Differentiable) {
        add_result(i);
      }
    }
    if (boundary_.results.empty()) {
      return std::nullopt;
    }
    check_assignments();
    find_root_edges();
    for (int position = 0; position < std::ssize(boundary_.results); ++position) {
      follow(position);
    }
    order_reduced_roots();
    check_collectives();
    if (trace_.refusal) {
      return std::nullopt;
    }
    group_roots();
    order_results();
    for (Node* node : host_nodes_) {
      position_in(boundary_.roots_of_host_code, roots_behind(*node));
    }
    boundary_.size = std::ssize(first_visitors_);
    return std::move(boundary_);
  }

 private:
  void refuse(const char* cause, const char* remedy) {
    trace_.refuse({.cause = cause, .remedy = remedy});
  }

  void add_result(int index) {
    const int position = static_cast<int>(boundary_.results.size());
    const at::Tensor& tensor = results_[index];
    Edge edge = variables::gradient_edge(tensor);
    result_edges_.emplace(edge, position);
    const bool has_hooks = !edge.function->tensor_pre_hooks().empty();
    if (has_hooks && edge.function->num_inputs() > 1) {
      refuse("it returns one of an op's several results, and has put a hook on one of those",
             "Register the hook outside the function.");
    }
    if (trace_.results[index].is_root) {
      boundary_.overwritten.push_back(position);
      // An in-place op on a view goes into the history of the base, which here stands for the view.
      if (tensor.is_view()) {
        edge = variables::gradient_edge(at::Tensor(tensor._base()));
        result_edges_.emplace(edge, position);
      }
    }
    boundary_.results.push_back(index);
    boundary_.paths.push_back({.component = position, .has_hooks = has_hooks});
    inner_.roots.push_back(std::move(edge));
  }

  void check_assignments() {
    for (const capture::Assignment& assignment : trace_.assignments) {
      if (assignment.result &&
          trace_.results[*assignment.result].history == Result::History::Differentiable) {
        refuse("it leaves a `.grad` that has a graph of its own",
               "Use torch.autograd.grad with create_graph=True, and return the gradients.");
      }
    }
  }

  void find_root_edges() {
    std::vector<at::Tensor> roots = lock_roots(trace_);
    for (const capture::Overwrite& overwrite : trace_.overwrites) {
      roots[overwrite.root].reset();
      root_edges_.emplace(overwrite.before, overwrite.root);
      root_edges_.emplace(overwrite.base_before, overwrite.root);
    }
    for (int i = 0; i < std::ssize(roots); ++i) {
      if (roots[i].defined() && roots[i].requires_grad() && !engine::has_lost_history(roots[i])) {
        root_edges_.emplace(variables::gradient_edge(roots[i]), i);
      }
    }
  }

  /// Walks from one result as far as the roots and the other results.
  void follow(int position) {
    Node& node = *inner_.roots[position].function;
    if (!visit(node, position)) {
      return;
    }
    walk_behind(node, [&](const Edge& edge) {
      if (const auto root = root_edges_.find(edge); root != root_edges_.end()) {
        reach_root(root->second, edge, position);
        return false;
      }
      if (const auto result = result_edges_.find(edge); result != result_edges_.end()) {
        position_in(boundary_.paths[position].results, result->second);
        connect(position, result->second);
        return false;
      }
      return visit(*edge.function, position);
    });
  }

  /// Returns whether the call made the node, so that the walk goes on behind it.
  bool visit(Node& node, int position) {
    if (const auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(&node)) {
      const auto is_leaf = [&](const at::Tensor& result) {
        return result.is_same(accumulator->variable);
      };
      if (std::ranges::any_of(results_, is_leaf)) {
        refuse("it returns a new leaf along with a result that depends on it",
               "Call requires_grad_ outside the function, and pass the leaf in.");
      }
    } else if (!trace_.own_nodes.contains(node)) {
      refuse("a result depends on an earlier graph by way of no input",
             "Pass the tensor that it depends on as an argument.");
    } else {
      if (!is_plain(node)) {
        boundary_.has_host_code = true;
        position_in(host_nodes_, &node);
      }
      connect(position, first_visitors_.emplace(&node, position).first->second);
      return true;
    }
    return false;
  }

  void reach_root(int root, const Edge& edge, int position) {
    const int index = position_in(boundary_.roots, root);
    if (index == std::ssize(reached_from_)) {
      inner_.boundary.push_back(edge);
      reached_from_.emplace_back();
    }
    position_in(reached_from_[index], position);
  }

  /// The roots that `node` leads to, as sorted positions among the boundary's.
  std::vector<int> roots_behind(const Node& node) {
    std::vector<int> roots;
    walk_behind(node, [&](const Edge& edge) {
      const auto root = root_edges_.find(edge);
      if (root != root_edges_.end()) {
        roots.push_back(position_in(boundary_.roots, root->second));
      }
      return root == root_edges_.end();
    });
    std::ranges::sort(roots);
    return roots;
  }

  /// Puts two results in one component.
  void connect(int first, int second) {
    const int kept = boundary_.paths[first].component;
    const int merged = boundary_.paths[second].component;
    for (size_t i = 0; kept != merged && i < boundary_.paths.size(); ++i) {
      int& component = boundary_.paths[i].component;
      component = component == merged ? kept : component;
    }
  }

  void group_roots() {
    std::map<std::vector<int>, std::vector<int>> groups;
    for (int root = 0; root < std::ssize(reached_from_); ++root) {
      groups[reached_from_[root]].push_back(root);
    }
    for (auto& [results, roots] : groups) {
      for (const int result : results) {
        boundary_.paths[result].root_groups.push_back(
            static_cast<int>(boundary_.root_groups.size()));
      }
      boundary_.root_groups.push_back(std::move(roots));
    }
  }

  void order_results() {
    boundary_.order.resize(boundary_.results.size());
    std::iota(boundary_.order.begin(), boundary_.order.end(), 0);
    std::ranges::stable_sort(boundary_.order, {}, [&](int position) {
      return inner_.roots[position].function->topological_nr();
    });
  }

  /// The engine runs younger nodes first, so a gradient is complete after its root's oldest user.
  void order_reduced_roots() {
    for (int root = 0; root < std::ssize(inner_.boundary); ++root) {
      if (engine::reduced_leaf(inner_.boundary[root]) != nullptr) {
        boundary_.reduced.push_back(root);
      }
    }
    if (boundary_.reduced.empty() || trace_.refusal) {
      return;
    }
    std::unordered_map<Edge, uint64_t> oldest_users;
    for (const auto& [node, visitor] : first_visitors_) {
      for (const Edge& edge : node->next_edges()) {
        uint64_t& oldest = oldest_users.try_emplace(edge, node->sequence_nr()).first->second;
        oldest = std::min(oldest, node->sequence_nr());
      }
    }
    std::ranges::stable_sort(boundary_.reduced, std::greater(),
                             [&](int root) { return oldest_users.at(inner_.boundary[root]); });
  }

  /// The backward of such a forward has collectives too. An eager pass starts the reducer's between
  /// them and a compiled one could not, so ranks that are served differently would disagree.
  void check_collectives() {
    const auto is_collective = [](const capture::Event& event) {
      const auto* op = std::get_if<capture::Event::Dispatch>(&event.what);
      return op != nullptr && ir::has_trait(op->spec.name, ir::Trait::Collective);
    };
    if (!boundary_.reduced.empty() && std::ranges::any_of(trace_.events, is_collective)) {
      refuse("it calls a collective, and DistributedDataParallel reduces its gradients",
             "Compile the modules on either side of the collective, or use stoker.enable().");
    }
  }

  capture::Trace& trace_;
  std::span<const at::Tensor> results_;
  InnerGraph& inner_;
  Boundary boundary_;
  /// To a position in the boundary's results, and to a root of the trace.
  std::unordered_map<Edge, int> result_edges_;
  std::unordered_map<Edge, int> root_edges_;
  /// For each of the boundary's roots, the results that reach it.
  std::vector<std::vector<int>> reached_from_;
  /// For each node of the graph, the result from which it was first reached.
  std::unordered_map<Node*, int> first_visitors_;
  std::vector<Node*> host_nodes_;
};

}  // namespace

std::vector<at::Tensor> lock_roots(const capture::Trace& trace) {
  std::vector<at::Tensor> roots;
  roots.reserve(trace.roots.size());
  for (const capture::Root& root : trace.roots) {
    const bool is_own = root.guarded && !root.same_as && root.source != capture::Root::Source::Grad;
    roots.push_back(is_own ? capture::lock(root.tensor) : at::Tensor());
  }
  return roots;
}

std::optional<Boundary> find_boundary(capture::Trace& trace, std::span<const at::Tensor> results,
                                      InnerGraph& inner) {
  return BoundaryFinder(trace, results, inner).find();
}

}  // namespace stoker::driver
