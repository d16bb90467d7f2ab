// Reads and edits PyTorch's private autograd graph, and reads the plan of the engine's task.

#include "driver/forward/call_node.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "capture/call_log.h"
#include "driver/forward/handover.h"
#include "engine/graph_task.h"
#include "runtime/aten_types.h"

namespace stoker::driver {
namespace {

using torch::autograd::FunctionPreHook;
using PreHooks = std::vector<std::unique_ptr<FunctionPreHook>>;
namespace variables = torch::autograd::impl;

/// Whether the engine's current task was given `inputs`.
bool is_selective() {
  const auto* infos = torch::autograd::get_current_graph_task_exec_info();
  return infos != nullptr && !infos->empty();
}

std::vector<bool> wanted_outputs(const Node& node) {
  std::vector<bool> wanted;
  for (size_t i = 0, count = is_selective() ? node.num_outputs() : 0; i < count; ++i) {
    wanted.push_back(node.task_should_compute_output(i));
  }
  return wanted;
}

/// For each of the boundary's roots, whether a result with a gradient leads to it.
std::vector<bool> reached_roots(const Boundary& boundary, const variable_list& gradients) {
  std::vector<bool> results(gradients.size());
  std::vector<bool> roots(boundary.roots.size());
  for (const int result : std::views::reverse(boundary.order)) {
    if (!results[result] && !gradients[result].defined()) {
      continue;
    }
    for (const int source : boundary.paths[result].results) {
      results[source] = true;
    }
    for (const int group : boundary.paths[result].root_groups) {
      for (const int root : boundary.root_groups[group]) {
        roots[root] = true;
      }
    }
  }
  return roots;
}

/// Gives a tensor that an in-place op wrote its new history.
void rebase(const at::Tensor& tensor, const Edge& edge) {
  if (!tensor.is_view()) {
    variables::rebase_history(tensor, edge);
    return;
  }
  // For the base, it is as if the new contents had been copied into the view.
  const auto copy = make_node<torch::autograd::CopyBackwards>();
  copy->set_next_edges({variables::gradient_edge(tensor), edge});
  copy->src_options = tensor.options();
  copy->add_input_metadata(tensor);
  variables::rebase_history(tensor, {copy, 0});
  if (tensor.retains_grad()) {
    edge.function->add_retains_grad_hook(tensor.grad_fn()->pop_retains_grad_hook(0), 0);
  }
  variables::set_gradient_edge(tensor, edge);
}

/// A hook that was made for a node with one input, on one input of another node.
class HookOnInput final : public FunctionPreHook {
 public:
  HookOnInput(std::unique_ptr<FunctionPreHook> hook, uint32_t input)
      : hook_(std::move(hook)), input_(input) {}

  variable_list operator()(const variable_list& gradients) override {
    variable_list results = gradients;
    results[input_] = (*hook_)({gradients[input_]}).at(0);
    return results;
  }

 private:
  std::unique_ptr<FunctionPreHook> hook_;
  uint32_t input_;
};

std::unique_ptr<FunctionPreHook> hook_for(const Edge& edge, std::unique_ptr<FunctionPreHook> hook) {
  return edge.function->num_inputs() == 1
             ? std::move(hook)
             : std::make_unique<HookOnInput>(std::move(hook), edge.input_nr);
}

void move_post_hooks(Node& from, Node& to) {
  for (auto& hook : std::exchange(from.post_hooks(), {})) {
    to.add_post_hook(std::move(hook));
  }
}

}  // namespace

/// Stands for the hooks that the function itself put on a result. They are part of the backward
/// pass until the result is observed. Then they must come first, so they are called from here.
class CallNode::InnerHooks final : public FunctionPreHook {
 public:
  explicit InnerHooks(CallNode& owner) : node(&owner) {}

  variable_list operator()(const variable_list& gradients) override {
    if (node != nullptr && hooks.empty() && node->is_observed()) {
      const std::scoped_lock lock(node->call_->mutex_);
      node->call_->prepare_eager_graph();
      hooks.swap(node->call_->eager_graph().roots[node->position_].function->tensor_pre_hooks());
    }
    variable_list results = gradients;
    for (const auto& hook : hooks) {
      results = (*hook)(results);
    }
    return results;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

  /// Null once this has moved to another node.
  CallNode* node;
  PreHooks hooks;
};

/// One backward pass, on its way through the nodes of a call that has several.
struct CallBackward::Pass {
  /// By result: whether the pass arrives at it, and whether its node has run.
  std::vector<bool> reached;
  std::vector<bool> applied;
  Wanted wanted;
  /// How many nodes are yet to run.
  int results_due = 0;
  int groups_due = 0;

  /// For the results, until the whole pass is run or split.
  variable_list gradients;
  std::optional<variable_list> root_gradients;
  std::optional<StagedWalk> walk;
};

CallBackward::CallBackward(std::shared_ptr<const Boundary> boundary)
    : boundary_(std::move(boundary)) {}

CallBackward::~CallBackward() = default;

InnerGraph& CallBackward::eager_graph() { return eager_.value(); }

bool CallBackward::keeps_graph() const {
  return is_shared_ || torch::autograd::get_current_graph_task_keep_graph();
}

bool CallBackward::may_meet_freed_nodes(size_t result) const {
  return std::ranges::count(freed_, boundary_->paths[result].component) > 0;
}

bool CallBackward::may_meet_freed_nodes(const variable_list& gradients) const {
  for (size_t result = 0; result < gradients.size(); ++result) {
    if (gradients[result].defined() && may_meet_freed_nodes(result)) {
      return true;
    }
  }
  return false;
}

bool CallBackward::skips_host_code(const variable_list& gradients, const Wanted& wanted) const {
  if (wanted.empty() || boundary_->roots_of_host_code.empty()) {
    return false;
  }
  const std::vector<bool> reached = reached_roots(*boundary_, gradients);
  return std::ranges::any_of(boundary_->roots_of_host_code, [&](const std::vector<int>& roots) {
    return !roots.empty() &&
           std::ranges::all_of(roots, [&](int root) { return reached[root] && !wanted[root]; });
  });
}

void CallBackward::list_edges(edge_list& edges) const {
  if (eager_) {
    edges.insert(edges.end(), eager_->boundary.begin(), eager_->boundary.end());
  }
}

edge_list CallBackward::make_nodes(std::span<const at::Tensor> results, edge_list roots) {
  const auto make = [&](CallNode::Kind kind, int position, edge_list edges) {
    return make_node<CallNode>(shared_from_this(), kind, position, std::move(edges));
  };
  edge_list nodes(boundary_->results.size());
  const auto make_result = [&](CallNode::Kind kind, int position, edge_list edges) {
    const auto node = make(kind, position, std::move(edges));
    nodes[position] = Edge(node, node->add_input_metadata(results[boundary_->results[position]]));
  };
  if (nodes.size() == 1) {
    make_result(CallNode::Kind::OnlyResult, 0, std::move(roots));
    return nodes;
  }

  // The groups' nodes are made first, so that the engine runs them last.
  // Their input says on which device's thread and stream it runs them.
  ir::Device device;
  for (const int result : boundary_->results) {
    device = device.is_cpu() ? ir::Device(results[result].device()) : device;
  }
  const at::Tensor token =
      runtime::borrow_tensor(nullptr, ir::Type::contiguous(ir::DType::F32, {}, device));
  edge_list groups;
  for (const std::vector<int>& group : boundary_->root_groups) {
    edge_list edges;
    edges.reserve(group.size());
    for (const int root : group) {
      edges.push_back(std::move(roots[root]));
    }
    const auto node =
        make(CallNode::Kind::RootGroup, static_cast<int>(groups.size()), std::move(edges));
    groups.emplace_back(node, node->add_input_metadata(token));
    groups_.emplace_back(groups.back().function);
  }
  for (const int position : boundary_->order) {
    edge_list edges;
    for (const int result : boundary_->paths[position].results) {
      edges.push_back(nodes[result]);
    }
    for (const int group : boundary_->paths[position].root_groups) {
      edges.push_back(groups[group]);
    }
    make_result(CallNode::Kind::Result, position, std::move(edges));
  }
  return nodes;
}

void CallBackward::attach(std::span<const at::Tensor> results, edge_list roots) {
  const edge_list nodes = make_nodes(results, std::move(roots));
  for (size_t position = 0; position < nodes.size(); ++position) {
    const auto node = static_node_cast<CallNode>(nodes[position].function);
    const at::Tensor& result = results[boundary_->results[position]];
    if (boundary_->paths[position].has_hooks) {
      node->add_inner_hooks();
    }
    if (std::ranges::count(boundary_->overwritten, position) > 0) {
      rebase(result, nodes[position]);
    } else {
      variables::set_gradient_edge(result, nodes[position]);
    }
    results_.push_back({WeakNodePtr(nodes[position].function), capture::weaken(result)});
  }
}

variable_list CallBackward::apply(CallNode& node, at::Tensor gradient) {
  const std::scoped_lock lock(mutex_);
  if (c10::GradMode::is_enabled()) {
    note_create_graph();
  }
  // A post hook is given the gradients that leave the node, so it belongs on eager's.
  if (node.kind_ != CallNode::Kind::RootGroup && !node.post_hooks().empty()) {
    prepare_eager_graph();
    move_post_hooks(node, *eager_graph().roots[node.position_].function);
  }
  if (node.kind_ == CallNode::Kind::OnlyResult) {
    variable_list gradients;
    gradients.push_back(std::move(gradient));
    return run_whole(node, std::move(gradients), wanted_outputs(node));
  }

  const int task = torch::autograd::get_current_graph_task_id();
  if (!passes_.contains(task)) {
    passes_.emplace(task, begin_pass(node));
  }
  Pass& pass = *passes_.at(task);
  variable_list outputs = node.kind_ == CallNode::Kind::Result
                              ? apply_result(pass, node, std::move(gradient))
                              : apply_group(pass, node);
  if (pass.results_due + pass.groups_due == 0) {
    if (pass.root_gradients && !keeps_graph()) {
      note_freed(pass.applied, pass.wanted);
    }
    passes_.erase(task);
  }
  return outputs;
}

edge_list CallBackward::root_edges(const CallNode& node) const {
  if (node.kind_ == CallNode::Kind::OnlyResult) {
    return node.next_edges();
  }
  edge_list edges(boundary_->roots.size());
  for (size_t group = 0; group < groups_.size(); ++group) {
    // One that the task runs is kept alive by the task.
    Node* owner = address_of(groups_[group]);
    const std::vector<int>& roots = boundary_->root_groups[group];
    for (size_t i = 0, count = engine::role_in_task(owner).runs ? roots.size() : 0; i < count;
         ++i) {
      edges[roots[i]] = owner->next_edge(i);
    }
  }
  return edges;
}

variable_list CallBackward::run_whole(const CallNode& node, variable_list gradients,
                                      const Wanted& wanted) {
  // PyTorch's compiled autograd applies a node outside any walk, and accumulates by itself.
  if (boundary_->reduced.empty() || engine::current_node() != &node || !Handover::is_possible()) {
    return compute(std::move(gradients), wanted, nullptr);
  }
  Handover handover(root_edges(node), boundary_->reduced);
  variable_list results = compute(std::move(gradients), wanted, &handover);
  handover.offer(results);
  return results;
}

variable_list CallBackward::compute(variable_list gradients, const Wanted& wanted,
                                    Handover* handover) {
  const capture::RetryScope retries;
  if (std::optional<variable_list> results = run_compiled(gradients, wanted, handover)) {
    return std::move(*results);
  }
  if (!eager_) {
    prepare_eager_graph();
  }
  InnerGraph graph = eager_graph();
  // A program may have failed in one of its later pieces.
  graph.wanted = handover != nullptr ? handover->still_wanted(wanted) : wanted;
  return run_inner_graph(graph, std::move(gradients), keeps_graph(), c10::GradMode::is_enabled());
}

std::unique_ptr<CallBackward::Pass> CallBackward::begin_pass(const CallNode& first) const {
  auto pass = std::make_unique<Pass>();
  for (const Output& result : results_) {
    // A task does not count the node that it starts from among its own.
    Node* node = address_of(result.node);
    const engine::TaskRole role =
        node == &first ? engine::TaskRole{.runs = true} : engine::role_in_task(node);
    pass->reached.push_back(role.is_reached());
    pass->results_due += role.runs ? 1 : 0;
  }
  pass->applied.resize(results_.size());
  pass->gradients.resize(results_.size());
  pass->wanted.resize(is_selective() ? boundary_->roots.size() : 0);
  for (size_t group = 0; group < groups_.size(); ++group) {
    Node* node = address_of(groups_[group]);
    const bool runs = engine::role_in_task(node).runs;
    pass->groups_due += runs ? 1 : 0;
    const std::vector<int>& roots = boundary_->root_groups[group];
    for (size_t i = 0; is_selective() && i < roots.size(); ++i) {
      pass->wanted[roots[i]] = runs && node->task_should_compute_output(i);
    }
  }
  return pass;
}

variable_list CallBackward::apply_result(Pass& pass, const CallNode& node, at::Tensor gradient) {
  const std::vector<int>& sources = boundary_->paths[node.position_].results;
  for (size_t i = 0; i < sources.size() && !pass.walk; ++i) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): `make_nodes` made the edge.
    auto& source = static_cast<CallNode&>(*node.next_edge(i).function);
    if (pass.reached[sources[i]] && source.is_observed()) {
      split(pass);
    }
  }
  --pass.results_due;
  pass.applied[node.position_] = true;
  variable_list outputs(node.num_outputs());
  if (!pass.walk) {
    pass.gradients[node.position_] = std::move(gradient);
    return outputs;
  }
  pass.walk->complete(node.position_, std::move(gradient));
  pass.walk->advance();
  for (size_t i = 0; i < sources.size(); ++i) {
    outputs[i] = pass.walk->take(eager_graph().roots[sources[i]]);
  }
  return outputs;
}

variable_list CallBackward::apply_group(Pass& pass, const CallNode& node) {
  // A graph that several threads built may keep one of the results waiting.
  if (pass.results_due > 0 && !pass.walk) {
    split(pass);
    pass.walk->advance();
  }
  if (!pass.walk && !pass.root_gradients) {
    pass.root_gradients = run_whole(node, std::move(pass.gradients), pass.wanted);
  }
  --pass.groups_due;
  variable_list outputs;
  outputs.reserve(node.num_outputs());
  for (const int root : boundary_->root_groups[node.position_]) {
    outputs.push_back(pass.walk ? pass.walk->take(eager_graph().boundary[root])
                                : std::move(pass.root_gradients.value()[root]));
  }
  return outputs;
}

void CallBackward::split(Pass& pass) {
  prepare_eager_graph();
  InnerGraph graph = eager_graph();
  graph.wanted = pass.wanted;
  for (size_t result = 0; result < graph.roots.size(); ++result) {
    if (!pass.reached[result]) {
      graph.roots[result] = Edge();
    }
  }
  pass.walk.emplace(std::move(graph), keeps_graph());
  for (size_t result = 0; result < pass.applied.size(); ++result) {
    if (pass.applied[result]) {
      pass.walk->complete(result, std::move(pass.gradients[result]));
    }
  }
}

void CallBackward::note_freed(const std::vector<bool>& results, const Wanted& wanted) {
  for (size_t result = 0; result < results.size(); ++result) {
    if (results[result] && !may_meet_freed_nodes(result)) {
      freed_.push_back(boundary_->paths[result].component);
    }
  }
  release(results, wanted);
}

/// The graph that `create_graph` makes leads into the eager graph and bypasses the call's nodes, so
/// their hooks would miss a part of the next pass.
void CallBackward::note_create_graph() {
  if (std::exchange(is_shared_, true)) {
    return;
  }
  torch::autograd::Engine::get_default_engine().queue_callback([call = shared_from_this()] {
    // An enclosing pass has counted its dependencies from the present edges.
    if (torch::autograd::get_current_node() == nullptr) {
      call->graft();
    }
  });
}

/// Makes the eager graph the call's own, as if the call had never been compiled.
void CallBackward::graft() {
  const std::scoped_lock lock(mutex_);
  if (!eager_ || !passes_.empty()) {
    return;
  }
  std::vector<NodePtr<CallNode>> nodes;
  for (size_t i = 0; i < results_.size(); ++i) {
    const auto& node = nodes.emplace_back(static_node_cast<CallNode>(results_[i].node.lock()));
    if (node && node->topological_nr() <= eager_->roots[i].function->topological_nr()) {
      return;
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i]) {
      nodes[i]->graft(eager_->roots[i], capture::lock(results_[i].tensor));
    }
  }
}

CallNode::CallNode(std::shared_ptr<CallBackward> call, Kind kind, int position, edge_list edges)
    : engine::OpaqueNode(std::move(edges)),
      call_(std::move(call)),
      kind_(kind),
      position_(position) {
  // The engine relies on these numbers falling along each edge, so leave room for a graft.
  topological_nr_ += call_->boundary().size;
}

std::string CallNode::name() const {
  if (!call_) {
    return "StokerAliasBackward";
  }
  return kind_ == Kind::RootGroup ? "StokerInputsBackward" : call_->name();
}

void CallNode::release_resources() {
  // A node frees a long chain without recursion, provided that its edges hold the last references.
  if (call_.use_count() == 1) {
    call_->list_edges(next_edges_);
  }
  call_.reset();
  OpaqueNode::release_resources();
}

variable_list CallNode::apply(variable_list&& gradients) {
  return call_ ? call_->apply(*this, std::move(gradients[0])) : std::move(gradients);
}

/// A graph of PyTorch's compiled autograd cannot add undefined gradients. Zeros change nothing on
/// an edge to one of the call's own nodes, since the pass goes through what lies behind it anyway.
variable_list CallNode::apply_in_graph(variable_list gradients) {
  auto hooks = std::exchange(post_hooks_, {});
  const auto restore = c10::make_scope_exit([&] { post_hooks_ = std::move(hooks); });
  const bool has_gradient = gradients[0].defined();
  variable_list outputs = (*this)(std::move(gradients));
  for (size_t i = 0; kind_ == Kind::Result && has_gradient && i < outputs.size(); ++i) {
    if (!outputs[i].defined()) {
      outputs[i] = next_edge(i).function->input_metadata(0).zeros_like();
    }
  }
  return outputs;
}

void CallNode::release_saved() {
  if (call_ && kind_ == Kind::OnlyResult) {
    const std::scoped_lock lock(call_->mutex_);
    call_->note_freed({true}, wanted_outputs(*this));
  }
}

void CallNode::add_inner_hooks() {
  auto hooks = std::make_unique<InnerHooks>(*this);
  inner_hooks_ = hooks.get();
  add_tensor_pre_hook(std::move(hooks));
}

bool CallNode::is_observed() {
  const size_t unseen = inner_hooks_ != nullptr && inner_hooks_->hooks.empty() ? 1 : 0;
  return tensor_pre_hooks_.size() > unseen || !retains_grad_hooks_.empty() || !pre_hooks_.empty() ||
         !post_hooks_.empty() || engine::role_in_task(this).is_captured;
}

/// The result and its hooks move to eager's node. This one stays for the ops that have used it.
void CallNode::graft(const Edge& inner, const at::Tensor& result) {
  Node& node = *inner.function;
  if (inner_hooks_ != nullptr) {
    std::exchange(inner_hooks_, nullptr)->node = nullptr;
  }
  for (auto& hook : std::exchange(tensor_pre_hooks_, {})) {
    node.add_tensor_pre_hook(hook_for(inner, std::move(hook)));
  }
  for (auto& hook : std::exchange(pre_hooks_, {})) {
    node.add_pre_hook(hook_for(inner, std::move(hook)));
  }
  for (auto& [input, hook] : std::exchange(retains_grad_hooks_, {})) {
    node.add_retains_grad_hook(hook_for(inner, std::move(hook)), inner.input_nr);
  }
  move_post_hooks(*this, node);
  if (result.defined() && variables::grad_fn_unsafe(result) == this &&
      !engine::is_stale_view(result)) {
    variables::set_gradient_edge(result, inner);
  }
  next_edges_ = {inner};
  call_.reset();
}

}  // namespace stoker::driver
