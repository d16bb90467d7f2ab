// Uses PyTorch's private autograd graph.

#include "driver/forward/inner_graph.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <utility>

#include "capture/recording.h"
#include "driver/forward/host_code.h"
#include "engine/early_accumulation.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using Role = GraphWalk::Role;
using Roles = ska::flat_hash_map<Node*, Role>;

/// Wanted boundary nodes receive, and so do the nodes of `receivers`. Those that lead to one run.
Roles assign_roles(const InnerGraph& graph, const edge_list& receivers = {}) {
  Roles roles;
  for (size_t i = 0; i < graph.boundary.size(); ++i) {
    if (Node* node = graph.boundary[i].function.get()) {
      Role& role = roles.emplace(node, Role::Skip).first->second;
      if (graph.wanted.empty() || graph.wanted[i]) {
        role = Role::Receive;
      }
    }
  }

  std::vector<Node*> inner;
  const auto discover = [&](const edge_list& edges) {
    for (const Edge& edge : edges) {
      if (edge.is_valid() && roles.emplace(edge.function.get(), Role::Skip).second) {
        inner.push_back(edge.function.get());
      }
    }
  };
  discover(graph.roots);
  for (size_t done = 0; done < inner.size();) {
    discover(inner[done++]->next_edges());
  }

  for (const Edge& edge : receivers) {
    if (edge.is_valid()) {
      roles.at(edge.function.get()) = Role::Receive;
    }
  }

  std::ranges::sort(inner, {}, &Node::topological_nr);
  for (Node* node : inner) {
    const bool leads_on = std::ranges::any_of(node->next_edges(), [&](const Edge& edge) {
      return edge.is_valid() && roles.at(edge.function.get()) != Role::Skip;
    });
    if (leads_on) {
      roles.at(node) = Role::Run;
    }
  }
  return roles;
}

edge_list roots_given(edge_list roots, const variable_list& gradients) {
  if (std::ranges::any_of(gradients, &at::Tensor::defined)) {
    for (size_t i = 0; i < roots.size(); ++i) {
      if (!gradients[i].defined()) {
        roots[i] = Edge();
      }
    }
  }
  return roots;
}

GraphWalk walk_with(const Roles& roles, const edge_list& roots, variable_list gradients,
                    bool keep_graph) {
  return {roots, std::move(gradients), keep_graph, [&](Node& node) { return roles.at(&node); }};
}

uint64_t sequence_nr_of(const GraphWalk::Visit* visit) { return visit->node->sequence_nr(); }

/// A run of an inner graph, as far as it has come.
struct InnerRun {
  GraphWalk& walk;
  engine::TaskMembership membership{walk};
  /// The boundary's nodes whose gradients are complete.
  ska::flat_hash_map<Node*, const GraphWalk::Visit*> received;
};
thread_local InnerRun* inner_run = nullptr;

/// Host code may read a `.grad` at any time. In a recording the host reports each read, through
/// `accumulate_early`.
bool has_unwatched_host_code(const GraphWalk& walk) {
  return !capture::is_recording() &&
         std::ranges::any_of(walk.visits(), [](const GraphWalk::Visit& visit) {
           return visit.role == Role::Run &&
                  (GraphWalk::has_pre_hooks(*visit.node) || why_host_code(*visit.node) != nullptr);
         });
}

}  // namespace

variable_list run_inner_graph(const InnerGraph& graph, variable_list gradients, bool keep_graph,
                              bool create_graph) {
  STOKER_ASSERT(graph.wanted.empty() || graph.wanted.size() == graph.boundary.size());
  const at::AutoGradMode grad_mode(create_graph);
  torch::autograd::validate_outputs(graph.roots, gradients,
                                    [](const std::string& fault) { return fault; });

  const edge_list roots = roots_given(graph.roots, gradients);
  GraphWalk walk = walk_with(assign_roles(graph), roots, std::move(gradients), keep_graph);
  InnerRun run{.walk = walk};
  const bool accumulates = has_unwatched_host_code(walk);
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(inner_run, &run)] { inner_run = outer; });
  for (const GraphWalk::Visit& visit : walk.visits()) {
    if (visit.role == Role::Receive) {
      run.received.emplace(visit.node, &visit);
      if (accumulates) {
        engine::accumulate_leaf(walk, visit, run.membership);
      }
    } else {
      walk.call_pre_hooks(visit);
      walk.evaluate(visit);
    }
  }

  variable_list arrived(graph.boundary.size());
  for (size_t i = 0; i < arrived.size(); ++i) {
    const Edge& edge = graph.boundary[i];
    const auto found = run.received.find(edge.function.get());
    if (found != run.received.end() && (graph.wanted.empty() || graph.wanted[i])) {
      arrived[i] = std::move(walk[found->second->first_slot + edge.input_nr]);
    }
  }
  return arrived;
}

void accumulate_early(const at::Tensor& leaf) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (inner_run == nullptr || inner_run->received.count(accumulator.get()) == 0) {
    return;
  }
  TORCH_CHECK(engine::accumulate_leaf(inner_run->walk, *inner_run->received.at(accumulator.get()),
                                      inner_run->membership),
              "stoker: under compiled autograd, the backward pass of a compiled forward reads the "
              "`.grad` of a tensor that is also used outside that function. Read it after the "
              "backward pass, or do not compile the function.");
}

void release_inner_graph(const InnerGraph& graph) {
  GraphWalk walk = walk_with(assign_roles(graph), graph.roots, variable_list(graph.roots.size()),
                             /*keep_graph=*/false);
  for (const GraphWalk::Visit& visit : walk.visits()) {
    if (visit.role == Role::Run) {
      walk.retire(visit);
    }
  }
}

StagedWalk::StagedWalk(InnerGraph graph, bool keep_graph)
    : graph_(std::move(graph)),
      walk_(walk_with(assign_roles(graph_, graph_.roots), graph_.roots,
                      variable_list(graph_.roots.size()), keep_graph)) {
  const auto await = [&](const edge_list& edges) {
    for (const Edge& edge : edges) {
      ++progress_[edge.function.get()].awaited;
    }
  };
  await(graph_.roots);
  for (const GraphWalk::Visit& visit : walk_.visits()) {
    progress_[visit.node].visit = &visit;
    if (visit.role == Role::Run) {
      await(visit.node->next_edges());
    }
  }
}

void StagedWalk::arrive(const Edge& edge) {
  auto& [visit, awaited] = progress_.at(edge.function.get());
  if (--awaited == 0 && visit != nullptr && visit->role == Role::Run) {
    ready_.push_back(visit);
    std::ranges::push_heap(ready_, {}, sequence_nr_of);
  }
}

void StagedWalk::complete(size_t root, at::Tensor gradient) {
  const Edge& edge = graph_.roots[root];
  walk_.add(*progress_.at(edge.function.get()).visit, edge.input_nr, std::move(gradient));
  arrive(edge);
}

void StagedWalk::advance() {
  const engine::TaskMembership membership(walk_);
  const bool accumulates = has_unwatched_host_code(walk_);
  while (!ready_.empty()) {
    std::ranges::pop_heap(ready_, {}, sequence_nr_of);
    const GraphWalk::Visit& visit = *ready_.back();
    ready_.pop_back();
    walk_.call_pre_hooks(visit);
    walk_.evaluate(visit);
    for (const Edge& edge : visit.node->next_edges()) {
      arrive(edge);
      if (const auto& [next, awaited] = progress_.at(edge.function.get());
          accumulates && awaited == 0 && next != nullptr) {
        engine::accumulate_leaf(walk_, *next, membership);
      }
    }
  }
}

at::Tensor StagedWalk::take(const Edge& edge) {
  const auto found = progress_.find(edge.function.get());
  if (found == progress_.end() || found->second.visit == nullptr) {
    return {};
  }
  return std::move(walk_[found->second.visit->first_slot + edge.input_nr]);
}

}  // namespace stoker::driver
