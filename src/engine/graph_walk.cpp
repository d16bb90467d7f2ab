#include "engine/graph_walk.h"

#include <ATen/ops/isnan.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <queue>
#include <string>
#include <utility>

#include <torch/csrc/autograd/input_buffer.h>
#include "runtime/devices.h"
#include "support/check.h"

namespace stoker::engine {
namespace {

using Role = GraphWalk::Role;
using torch::autograd::AnomalyMode;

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

/// The graph in the order in which it was found.
class NodeSearch {
 public:
  static constexpr uint32_t kSkipped = GraphWalk::kDropped;

  explicit NodeSearch(c10::function_ref<Role(Node&)> role_of) : role_of_(role_of) {}

  /// Counts one more gradient for each edge's node.
  void follow(const edge_list& edges) {
    for (const Edge& edge : edges) {
      const uint32_t index = edge.is_valid() ? index_of(*edge.function) : kSkipped;
      children.push_back(index);
      targets.push_back(index == kSkipped ? GraphWalk::kDropped
                                          : visits[index].first_slot + edge.input_nr);
      if (index != kSkipped) {
        ++awaited[index];
      }
    }
  }

  std::vector<GraphWalk::Visit> visits;
  std::vector<uint32_t> awaited;
  /// For each edge followed, the position of its node in `visits`, and its slot.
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
      known->second = static_cast<uint32_t>(visits.size());
      visits.push_back({&node, role, slot_count, 0});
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
std::vector<GraphWalk::Visit> in_engine_order(NodeSearch& search, size_t root_count) {
  using Ready = std::pair<uint64_t, uint32_t>;
  const auto older = [](const Ready& a, const Ready& b) { return a.first < b.first; };
  std::priority_queue<Ready, std::vector<Ready>, decltype(older)> ready(older);
  const auto arrive = [&](size_t first_edge, size_t count) {
    for (const uint32_t child : std::span(search.children).subspan(first_edge, count)) {
      if (child != NodeSearch::kSkipped && --search.awaited[child] == 0) {
        ready.emplace(search.visits[child].node->sequence_nr(), child);
      }
    }
  };

  std::vector<GraphWalk::Visit> order;
  order.reserve(search.visits.size());
  arrive(0, root_count);
  while (!ready.empty()) {
    const GraphWalk::Visit& visit = order.emplace_back(search.visits[ready.top().second]);
    ready.pop();
    if (visit.role == Role::Run) {
      arrive(visit.first_target, visit.node->num_outputs());
    }
  }
  return order;
}

variable_list apply_or_mend(Node& node, variable_list inputs, c10::function_ref<void()> mend) {
  try {
    return apply_with_post_hooks(node, inputs);
  } catch (const c10::Error&) {
    mend();
  }
  return apply_with_post_hooks(node, std::move(inputs));
}

}  // namespace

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

Node* current_node() {
  Node* engine_node = torch::autograd::get_current_node().get();
  const bool in_walk = evaluating.node != nullptr && evaluating.engine_node == engine_node;
  return in_walk ? evaluating.node : engine_node;
}

GraphWalk::GraphWalk(const edge_list& roots, variable_list gradients, bool keep_graph,
                     c10::function_ref<Role(Node&)> role_of)
    : keep_graph_(keep_graph) {
  STOKER_ASSERT(roots.size() == gradients.size());
  NodeSearch search(role_of);
  search.follow(roots);
  for (size_t i = 0; i < search.visits.size(); ++i) {
    if (search.visits[i].role == Role::Run) {
      search.visits[i].first_target = static_cast<uint32_t>(search.targets.size());
      search.follow(search.visits[i].node->next_edges());
    }
  }
  visits_ = in_engine_order(search, roots.size());
  targets_ = std::move(search.targets);
  slots_.resize(search.slot_count);

  for (size_t i = 0; i < roots.size(); ++i) {
    if (targets_[i] != kDropped) {
      send(targets_[i], std::move(gradients[i]), *roots[i].function);
    }
  }
}

void GraphWalk::add(const Visit& visit, uint32_t input, at::Tensor gradient) {
  send(visit.first_slot + input, std::move(gradient), *visit.node);
}

bool GraphWalk::has_pre_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty();
}

void GraphWalk::call_pre_hooks(const Visit& visit) {
  Node& node = *visit.node;
  if (!has_pre_hooks(node)) {
    return;
  }
  on_behalf_of(node, [&] {
    variable_list inputs = take_inputs(visit);
    for (const auto& hook : node.tensor_pre_hooks()) {
      inputs = (*hook)(inputs);
    }
    for (const auto& [output, hook] : node.retains_grad_hooks()) {
      inputs = (*hook)(inputs);
    }
    if (visit.role == Role::Run) {
      for (const auto& hook : node.pre_hooks()) {
        inputs = (*hook)(inputs);
      }
    }
    TORCH_CHECK(inputs.size() == node.num_inputs(), "A hook of ", node.name(), " returned ",
                inputs.size(), " gradients instead of ", node.num_inputs());
    std::ranges::move(inputs, slots_.begin() + visit.first_slot);
  });
}

void GraphWalk::evaluate(const Visit& visit, c10::function_ref<void()> mend) {
  Node& node = *visit.node;
  on_behalf_of(node, [&] {
    if (!keep_graph_) {
      node.will_release_variables();
    }
    variable_list outputs = mend ? apply_or_mend(node, take_inputs(visit), mend)
                                 : apply_with_post_hooks(node, take_inputs(visit));
    retire(visit);
    if (AnomalyMode::is_enabled() && AnomalyMode::should_check_nan()) {
      check_for_nan(node, outputs);
    }
    const std::span<const Slot> slots = targets(visit);
    for (size_t i = 0; i < std::min(outputs.size(), slots.size()); ++i) {
      if (slots[i] != kDropped) {
        send(slots[i], std::move(outputs[i]), *node.next_edge(i).function);
      }
    }
  });
}

void GraphWalk::retire(const Visit& visit) {
  for (uint32_t i = 0; i < visit.node->num_inputs(); ++i) {
    slots_[visit.first_slot + i].reset();
  }
  if (!keep_graph_) {
    visit.node->release_variables();
  }
}

variable_list GraphWalk::take_inputs(const Visit& visit) {
  const auto first = std::make_move_iterator(slots_.begin() + visit.first_slot);
  return {first, first + visit.node->num_inputs()};
}

void GraphWalk::send(Slot slot, at::Tensor gradient, Node& to) {
  if (!gradient.defined()) {
    return;
  }
  if (!slots_[slot].defined()) {
    slots_[slot] = std::move(gradient);
    return;
  }
  // The engine's buffer chooses whether to add in place. It remembers the streams of each input, so
  // one that lasted could not be emptied and filled again.
  torch::autograd::InputBuffer sum(1);
  const std::optional<c10::Stream> stream =
      gradient.is_cpu() ? std::nullopt : std::optional(runtime::current_stream(gradient.device()));
  sum.add(0, std::move(slots_[slot]), stream, stream, &to);
  sum.add(0, std::move(gradient), stream, stream, &to);
  slots_[slot] = std::move(sum.buffer[0]);
}

}  // namespace stoker::engine
