#include "engine/early_accumulation.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <utility>

namespace stoker::engine {
namespace {

/// Wraps hooks that the current task must not call again. Passes inside that task still do.
template <class Hook, class... Inputs>
struct CalledHooks final : Hook {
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

/// Replaces an accumulator's hooks with a `CalledHooks`, until the task ends in whatever way.
template <class... Inputs, class Hook>
void mark_called(Node& accumulator, std::vector<std::unique_ptr<Hook>>& hooks) {
  using Called = CalledHooks<Hook, Inputs...>;
  if (hooks.empty()) {
    return;
  }
  auto called = std::make_unique<Called>();
  called->hooks.swap(hooks);
  const std::shared_ptr<Called> restorer(
      called.get(), [owner = accumulator.getptr(), &hooks](Called* held) {
        if (const auto place = std::ranges::find(hooks, held, &std::unique_ptr<Hook>::get);
            place != hooks.end()) {
          auto originals = std::move(held->hooks);
          hooks.insert(hooks.erase(place), std::make_move_iterator(originals.begin()),
                       std::make_move_iterator(originals.end()));
        }
      });
  hooks.push_back(std::move(called));
  torch::autograd::Engine::get_default_engine().queue_callback([restorer] {});
}

}  // namespace

bool accumulate_leaf(GraphWalk& walk, const GraphWalk::Visit& visit,
                     const TaskMembership& membership) {
  Node& node = *visit.node;
  if (dynamic_cast<torch::autograd::AccumulateGrad*>(&node) == nullptr ||
      !walk[visit.first_slot].defined() || !membership.task_runs(node)) {
    return true;
  }
  if (membership.is_nested()) {
    if (!membership.feeds_alone(node)) {
      return false;
    }
  } else if (std::optional<at::Tensor> earlier = take_earlier_gradient(node)) {
    walk.add(visit, 0, std::move(*earlier));
  } else {
    return true;
  }
  GraphWalk::Visit run = visit;
  run.role = GraphWalk::Role::Run;
  walk.call_pre_hooks(run);
  variable_list gradients;
  gradients.push_back(std::exchange(walk[visit.first_slot], {}));
  apply_with_post_hooks(node, std::move(gradients));
  mark_called(node, node.tensor_pre_hooks());
  mark_called(node, node.pre_hooks());
  mark_called<variable_list>(node, node.post_hooks());
  return true;
}

}  // namespace stoker::engine
