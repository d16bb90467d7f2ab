#include "autograd/graph_walk.h"

#include <ATen/ops/isnan.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <queue>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "autograd/compiled_run.h"
#include "capture/recording.h"
#include "support/check.h"

namespace stoker::autograd {
namespace {

using Role = GraphWalk::Role;
using torch::autograd::AnomalyMode;
using torch::autograd::GraphTask;

/// A walk's node counts as current until the engine, re-entered, starts on another one.
struct Evaluating {
  Node* node = nullptr;
  Node* engine_node = nullptr;
};
thread_local Evaluating evaluating;

/// Runs `work` with `node` as the current one. In anomaly mode, a failure shows the node's forward.
template <class Work>
void on_behalf_of(Node& node, const Work& work) {
  // As in the engine, modes that a hook or a custom backward leaves changed end with its node.
  const at::AutoGradMode grad_mode(at::GradMode::is_enabled());
  const c10::impl::ForceDispatchKeyGuard dispatch_keys;
  const Evaluating outer =
      std::exchange(evaluating, {&node, torch::autograd::get_current_node().get()});
  try {
    work();
  } catch (...) {
    evaluating = outer;
    if (AnomalyMode::is_enabled()) {
      node.metadata()->print_stack(node.name());
    }
    throw;
  }
  evaluating = outer;
}

void check_for_nan(const Node& node, const variable_list& outputs) {
  const at::AutoGradMode no_grad(false);
  for (size_t i = 0; i < outputs.size(); ++i) {
    TORCH_CHECK(!outputs[i].defined() || !at::isnan(outputs[i])._is_any_true().item<bool>(),
                "Function '", node.name(), "' returned nan values in its ", i, "th output.");
  }
}

variable_list apply_with_post_hooks(Node& node, variable_list inputs) {
  // AccumulateGrad counts references to decide whether it may keep a gradient. It allows for this
  // copy only if the node has post hooks.
  const variable_list seen_by_hooks = node.post_hooks().empty() ? variable_list() : inputs;
  variable_list outputs = node(std::move(inputs));
  torch::autograd::validate_outputs(node.next_edges(), outputs, [&](const std::string& fault) {
    return concat("Function ", node.name(), " returned an ", fault);
  });
  for (const auto& hook : node.post_hooks()) {
    outputs = (*hook)(outputs, seen_by_hooks);
  }
  return outputs;
}

/// The graph in the order in which it was found.
class Survey {
 public:
  static constexpr uint32_t kSkipped = GraphWalk::kDropped;

  explicit Survey(c10::function_ref<Role(Node&)> role_of) : role_of_(role_of) {}

  /// Counts one more gradient for each edge's node.
  void follow(const edge_list& edges) {
    for (const Edge& edge : edges) {
      const uint32_t index = edge.is_valid() ? index_of(*edge.function) : kSkipped;
      children.push_back(index);
      targets.push_back(index == kSkipped ? GraphWalk::kDropped
                                          : steps[index].first_slot + edge.input_nr);
      if (index != kSkipped) {
        ++awaited[index];
      }
    }
  }

  std::vector<GraphWalk::Step> steps;
  std::vector<uint32_t> awaited;
  /// For each edge followed, the position of its node in `steps`, and its slot.
  std::vector<uint32_t> children;
  std::vector<GraphWalk::Slot> targets;
  GraphWalk::Slot slot_count = 0;

 private:
  uint32_t index_of(Node& node) {
    const auto [known, is_new] = indices_.emplace(&node, kSkipped);
    if (!is_new) {
      return known->second;
    }
    if (const Role role = role_of_(node); role != Role::Skip) {
      known->second = static_cast<uint32_t>(steps.size());
      steps.push_back({&node, role, slot_count, 0});
      awaited.push_back(0);
      slot_count += node.num_inputs();
    }
    return known->second;
  }

  c10::function_ref<Role(Node&)> role_of_;
  ska::flat_hash_map<Node*, uint32_t> indices_;
};

/// The youngest ready node goes first. All AccumulateGrad nodes tie, and come out in the engine's
/// order because this is the same heap, given the same pushes and pops.
std::vector<GraphWalk::Step> in_engine_order(Survey& survey, size_t root_count) {
  using Ready = std::pair<uint64_t, uint32_t>;
  const auto older = [](const Ready& a, const Ready& b) { return a.first < b.first; };
  std::priority_queue<Ready, std::vector<Ready>, decltype(older)> ready(older);
  const auto arrive = [&](size_t first_edge, size_t count) {
    for (const uint32_t child : std::span(survey.children).subspan(first_edge, count)) {
      if (child != Survey::kSkipped && --survey.awaited[child] == 0) {
        ready.emplace(survey.steps[child].node->sequence_nr(), child);
      }
    }
  };

  std::vector<GraphWalk::Step> order;
  order.reserve(survey.steps.size());
  arrive(0, root_count);
  while (!ready.empty()) {
    const GraphWalk::Step& step = order.emplace_back(survey.steps[ready.top().second]);
    ready.pop();
    if (step.role == Role::Run) {
      arrive(step.first_target, step.node->num_outputs());
    }
  }
  return order;
}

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

uint64_t sequence_nr_of(const GraphWalk::Step* step) { return step->node->sequence_nr(); }

/// While it lives, the engine's current task counts the walk's nodes among its own. Nodes ask the
/// task which of their outputs to compute, and hooks ask it which nodes will run.
class Enrolment {
 public:
  explicit Enrolment(const GraphWalk& walk)
      // NOLINTBEGIN(cppcoreguidelines-pro-type-const-cast): the task's tables are not const.
      : plan_(const_cast<ExecInfos*>(torch::autograd::get_current_graph_task_exec_info())),
        members_(const_cast<Members*>(torch::autograd::get_current_graph_task_nodes_in_graph())) {
    // NOLINTEND(cppcoreguidelines-pro-type-const-cast)
    if (plan_ == nullptr) {
      return;
    }
    // An empty plan means that every node of the graph runs.
    const bool is_selective = !plan_->empty();
    for (const GraphWalk::Step& step : walk.steps()) {
      if (members_->insert(step.node).second) {
        new_members_.push_back(step.node);
      }
      if (is_selective && !(*plan_)[step.node].should_execute()) {
        (*plan_)[step.node].needed_ = true;
        newly_needed_.push_back(step.node);
      }
    }
  }
  Enrolment(const Enrolment&) = delete;
  Enrolment& operator=(const Enrolment&) = delete;

  ~Enrolment() {
    for (Node* node : new_members_) {
      members_->erase(node);
    }
    for (Node* node : newly_needed_) {
      plan_->erase(node);
    }
  }

  /// Whether the walk serves a node of another walk, and not one of the engine's.
  bool is_nested() const { return is_nested_; }

  /// Whether the task runs a node at the walk's end.
  bool task_runs(Node& receiver) const {
    return plan_for(&receiver).runs && std::ranges::count(newly_needed_, &receiver) == 0;
  }

  /// Whether the task has one gradient for such a node: the walk's.
  bool feeds_alone(Node& receiver) const {
    const auto feeds = [&, walker = torch::autograd::get_current_node().get()](const Node* node) {
      return node != walker && std::ranges::any_of(node->next_edges(), [&](const Edge& edge) {
               return edge.function.get() == &receiver;
             });
    };
    return std::ranges::count_if(*members_, feeds) == std::ranges::count_if(new_members_, feeds);
  }

 private:
  using ExecInfos = std::unordered_map<Node*, GraphTask::ExecInfo>;
  using Members = std::unordered_set<Node*>;

  ExecInfos* plan_;
  Members* members_;
  std::vector<Node*> new_members_;
  std::vector<Node*> newly_needed_;
  bool is_nested_ = current_node() != torch::autograd::get_current_node().get();
};

/// A run of an inner graph, as far as it has come.
struct InnerRun {
  GraphWalk& walk;
  Enrolment enrolment{walk};
  /// The boundary's nodes whose gradients are complete.
  ska::flat_hash_map<Node*, const GraphWalk::Step*> received;
};
thread_local InnerRun* inner_run = nullptr;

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

/// What the engine has for an accumulator so far, which may be undefined. None if it awaits more
/// than the one gradient of the running call.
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

/// Stands for hooks that the current task must not call again. Passes inside that task still do.
template <class Hook, class... Inputs>
struct SpentHooks final : Hook {
  variable_list operator()(const variable_list& gradients, const Inputs&... inputs) override {
    variable_list results = gradients;
    for (size_t i = 0; i < hooks.size() && task != torch::autograd::get_current_graph_task_id();
         ++i) {
      results = (*hooks[i])(results, inputs...);
    }
    return results;
  }

  std::vector<std::unique_ptr<Hook>> hooks;
  int task = torch::autograd::get_current_graph_task_id();
};

/// Puts that in the place of an accumulator's hooks, until the task ends in whatever way.
template <class... Inputs, class Hook>
void mark_spent(Node& accumulator, std::vector<std::unique_ptr<Hook>>& hooks) {
  using Spent = SpentHooks<Hook, Inputs...>;
  if (hooks.empty()) {
    return;
  }
  auto spent = std::make_unique<Spent>();
  spent->hooks.swap(hooks);
  const std::shared_ptr<Spent> loan(
      spent.get(), [owner = accumulator.getptr(), &hooks](Spent* lent) {
        if (const auto place = std::ranges::find(hooks, lent, &std::unique_ptr<Hook>::get);
            place != hooks.end()) {
          auto originals = std::move(lent->hooks);
          hooks.insert(hooks.erase(place), std::make_move_iterator(originals.begin()),
                       std::make_move_iterator(originals.end()));
        }
      });
  hooks.push_back(std::move(spent));
  torch::autograd::Engine::get_default_engine().queue_callback([loan] {});
}

/// Runs a leaf's accumulator, to which the walk has no more to add, if eager would have by now.
/// Returns false if it cannot tell, since another walk holds the other gradients of the pass.
bool accumulate(GraphWalk& walk, const GraphWalk::Step& step, const Enrolment& enrolment) {
  Node& node = *step.node;
  if (dynamic_cast<torch::autograd::AccumulateGrad*>(&node) == nullptr ||
      !walk[step.first_slot].defined() || !enrolment.task_runs(node)) {
    return true;
  }
  if (enrolment.is_nested()) {
    if (!enrolment.feeds_alone(node)) {
      return false;
    }
  } else if (std::optional<at::Tensor> earlier = take_earlier_gradient(node)) {
    walk.add(step, 0, std::move(*earlier));
  } else {
    return true;
  }
  GraphWalk::Step run = step;
  run.role = Role::Run;
  walk.call_pre_hooks(run);
  variable_list gradients;
  gradients.push_back(std::exchange(walk[step.first_slot], {}));
  apply_with_post_hooks(node, std::move(gradients));
  mark_spent(node, node.tensor_pre_hooks());
  mark_spent(node, node.pre_hooks());
  mark_spent<variable_list>(node, node.post_hooks());
  return true;
}

/// Host code may read a `.grad` at any time. While it is recorded, it says when.
bool has_unwatched_host_code(const GraphWalk& walk) {
  return !capture::is_recording() &&
         std::ranges::any_of(walk.steps(), [](const GraphWalk::Step& step) {
           return step.role == Role::Run &&
                  (GraphWalk::has_pre_hooks(*step.node) || why_host_code(*step.node) != nullptr);
         });
}

}  // namespace

Plan plan_for(Node* node) {
  const auto* members = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (members == nullptr || !members->contains(node)) {
    return {};
  }
  const auto& plans = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = plans.find(node);
  return found == plans.end() ? Plan{.runs = plans.empty()}
                              : Plan{found->second.needed_, found->second.captures_ != nullptr};
}

Node* current_node() {
  Node* engine_node = torch::autograd::get_current_node().get();
  const bool in_walk = evaluating.node != nullptr && evaluating.engine_node == engine_node;
  return in_walk ? evaluating.node : engine_node;
}

GraphWalk::GraphWalk(const edge_list& roots, variable_list gradients, bool keep_graph,
                     c10::function_ref<Role(Node&)> role_of)
    : keep_graph_(keep_graph) {
  STOKER_ASSERT(roots.size() == gradients.size());
  Survey survey(role_of);
  survey.follow(roots);
  for (size_t i = 0; i < survey.steps.size(); ++i) {
    if (survey.steps[i].role == Role::Run) {
      survey.steps[i].first_target = static_cast<uint32_t>(survey.targets.size());
      survey.follow(survey.steps[i].node->next_edges());
    }
  }
  steps_ = in_engine_order(survey, roots.size());
  targets_ = std::move(survey.targets);
  slots_ = torch::autograd::InputBuffer(survey.slot_count);

  for (size_t i = 0; i < roots.size(); ++i) {
    if (targets_[i] != kDropped) {
      send(targets_[i], std::move(gradients[i]), *roots[i].function, *roots[i].function);
    }
  }
}

void GraphWalk::add(const Step& step, uint32_t input, at::Tensor gradient) {
  send(step.first_slot + input, std::move(gradient), *step.node, *step.node);
}

bool GraphWalk::has_pre_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty();
}

void GraphWalk::call_pre_hooks(const Step& step) {
  Node& node = *step.node;
  if (!has_pre_hooks(node)) {
    return;
  }
  on_behalf_of(node, [&] {
    variable_list inputs = take_inputs(step);
    for (const auto& hook : node.tensor_pre_hooks()) {
      inputs = (*hook)(inputs);
    }
    for (const auto& [output, hook] : node.retains_grad_hooks()) {
      inputs = (*hook)(inputs);
    }
    if (step.role == Role::Run) {
      for (const auto& hook : node.pre_hooks()) {
        inputs = (*hook)(inputs);
      }
    }
    TORCH_CHECK(inputs.size() == node.num_inputs(), "A hook of ", node.name(), " returned ",
                inputs.size(), " gradients instead of ", node.num_inputs());
    std::ranges::move(inputs, slots_.buffer.begin() + step.first_slot);
  });
}

void GraphWalk::evaluate(const Step& step) {
  Node& node = *step.node;
  on_behalf_of(node, [&] {
    if (!keep_graph_) {
      node.will_release_variables();
    }
    variable_list outputs = apply_with_post_hooks(node, take_inputs(step));
    retire(step);
    if (AnomalyMode::is_enabled() && AnomalyMode::should_check_nan()) {
      check_for_nan(node, outputs);
    }
    const std::span<const Slot> slots = targets(step);
    for (size_t i = 0; i < std::min(outputs.size(), slots.size()); ++i) {
      if (slots[i] != kDropped) {
        send(slots[i], std::move(outputs[i]), node, *node.next_edge(i).function);
      }
    }
  });
}

void GraphWalk::retire(const Step& step) {
  for (uint32_t i = 0; i < step.node->num_inputs(); ++i) {
    slots_.buffer[step.first_slot + i].reset();
  }
  if (!keep_graph_) {
    step.node->release_variables();
  }
}

variable_list GraphWalk::take_inputs(const Step& step) {
  const auto first = std::make_move_iterator(slots_.buffer.begin() + step.first_slot);
  return {first, first + step.node->num_inputs()};
}

void GraphWalk::send(Slot slot, at::Tensor gradient, Node& from, Node& to) {
  if (!gradient.defined()) {
    return;
  }
  if (gradient.is_cpu()) {
    slots_.add(slot, std::move(gradient), std::nullopt, std::nullopt, &to);
  } else {
    slots_.add(slot, std::move(gradient), from.stream(), to.stream(), &to);
  }
}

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
  for (const GraphWalk::Step& step : walk.steps()) {
    if (step.role == Role::Receive) {
      run.received.emplace(step.node, &step);
      if (accumulates) {
        accumulate(walk, step, run.enrolment);
      }
    } else {
      walk.call_pre_hooks(step);
      walk.evaluate(step);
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
  TORCH_CHECK(
      accumulate(inner_run->walk, *inner_run->received.at(accumulator.get()), inner_run->enrolment),
      "stoker: under compiled autograd, the backward pass of a compiled forward reads the "
      "`.grad` of a tensor that is also used outside that function. Read it after the "
      "backward pass, or do not compile the function.");
}

void release_inner_graph(const InnerGraph& graph) {
  GraphWalk walk = walk_with(assign_roles(graph), graph.roots, variable_list(graph.roots.size()),
                             /*keep_graph=*/false);
  for (const GraphWalk::Step& step : walk.steps()) {
    if (step.role == Role::Run) {
      walk.retire(step);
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
  for (const GraphWalk::Step& step : walk_.steps()) {
    progress_[step.node].step = &step;
    if (step.role == Role::Run) {
      await(step.node->next_edges());
    }
  }
}

void StagedWalk::arrive(const Edge& edge) {
  auto& [step, awaited] = progress_.at(edge.function.get());
  if (--awaited == 0 && step != nullptr && step->role == Role::Run) {
    ready_.push_back(step);
    std::ranges::push_heap(ready_, {}, sequence_nr_of);
  }
}

void StagedWalk::complete(size_t root, at::Tensor gradient) {
  const Edge& edge = graph_.roots[root];
  walk_.add(*progress_.at(edge.function.get()).step, edge.input_nr, std::move(gradient));
  arrive(edge);
}

void StagedWalk::advance() {
  const Enrolment enrolment(walk_);
  const bool accumulates = has_unwatched_host_code(walk_);
  while (!ready_.empty()) {
    std::ranges::pop_heap(ready_, {}, sequence_nr_of);
    const GraphWalk::Step& step = *ready_.back();
    ready_.pop_back();
    walk_.call_pre_hooks(step);
    walk_.evaluate(step);
    for (const Edge& edge : step.node->next_edges()) {
      arrive(edge);
      if (const auto& [next, awaited] = progress_.at(edge.function.get());
          accumulates && awaited == 0 && next != nullptr) {
        accumulate(walk_, *next, enrolment);
      }
    }
  }
}

at::Tensor StagedWalk::take(const Edge& edge) {
  const auto found = progress_.find(edge.function.get());
  if (found == progress_.end() || found->second.step == nullptr) {
    return {};
  }
  return std::move(walk_[found->second.step->first_slot + edge.input_nr]);
}

}  // namespace stoker::autograd
