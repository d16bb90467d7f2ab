#include "engine/early_accumulation.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <utility>

#include "runtime/devices.h"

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

/// The same for a leaf's post-accumulate hook, which an accumulator calls even with no gradient.
struct CalledLeafHook final : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& leaf) override {
    if (task != torch::autograd::get_current_graph_task_id()) {
      (*hook)(leaf);
    }
  }

  std::unique_ptr<PostAccumulateGradHook> hook;
  int task = torch::autograd::get_current_graph_task_id();
};

void mark_leaf_hook_called(Node& accumulator) {
  auto& hook = accumulator.tensor_post_acc_grad_hooks();
  if (hook == nullptr) {
    return;
  }
  auto called = std::make_unique<CalledLeafHook>();
  called->hook.swap(hook);
  const std::shared_ptr<CalledLeafHook> restorer(
      called.get(), [owner = accumulator.getptr(), &hook](CalledLeafHook* held) {
        if (hook.get() == held) {
          hook = std::exchange(held->hook, nullptr);
        }
      });
  hook = std::move(called);
  torch::autograd::Engine::get_default_engine().queue_callback([restorer] {});
}

void run_accumulator(GraphWalk& walk, const GraphWalk::Visit& visit) {
  Node& node = *visit.node;
  GraphWalk::Visit run = visit;
  run.role = GraphWalk::Role::Run;
  walk.call_pre_hooks(run);
  variable_list gradients;
  gradients.push_back(std::exchange(walk[visit.first_slot], {}));
  apply_with_post_hooks(node, std::move(gradients));
  mark_called(node, node.tensor_pre_hooks());
  mark_called(node, node.pre_hooks());
  mark_called<variable_list>(node, node.post_hooks());
  mark_leaf_hook_called(node);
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
  run_accumulator(walk, visit);
  return true;
}

const at::Tensor* reduced_leaf(const Edge& edge) {
  const auto is_native = [](const auto& hook) {
    return dynamic_cast<const torch::autograd::utils::LambdaPostHook*>(hook.get()) != nullptr;
  };
  auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
  return accumulator != nullptr && std::ranges::any_of(accumulator->post_hooks(), is_native)
             ? &accumulator->variable
             : nullptr;
}

bool EarlyAccumulation::run(const Edge& edge, at::Tensor& gradient) {
  Node& node = *edge.function;
  const std::optional<c10::Stream> stream = node.stream();
  if (const TaskRole role = role_in_task(&node);
      !role.runs || role.is_captured ||
      (stream && *stream != runtime::current_stream(stream->device()))) {
    return false;
  }
  std::optional<at::Tensor> earlier;
  if (edge_counts_.empty()) {
    earlier = take_earlier_gradient(node);
  } else if (edge_counts_[&node] == 1) {
    earlier.emplace();
  }
  if (!earlier) {
    return false;
  }
  variable_list gradients;
  gradients.push_back(std::move(*earlier));
  GraphWalk walk({edge}, std::move(gradients), /*keep_graph=*/true,
                 [](Node& /*node*/) { return GraphWalk::Role::Receive; });
  walk.add(walk.visits().front(), 0, std::exchange(gradient, {}));
  run_accumulator(walk, walk.visits().front());
  return true;
}

}  // namespace stoker::engine
