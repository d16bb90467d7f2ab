// Uses PyTorch's private autograd graph.

#include "driver/forward/handover.h"

#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>
#include <utility>

#include "capture/recording.h"

namespace stoker::driver {

Handover::Handover(engine::edge_list roots, std::span<const int> order) : roots_(std::move(roots)) {
  std::ranges::copy_if(order, std::back_inserter(waiting_),
                       [this](int root) { return engine::reduced_leaf(roots_[root]) != nullptr; });
}

/// Anomaly mode has to see the gradients among the node's outputs.
bool Handover::is_possible() {
  return !c10::GradMode::is_enabled() && !capture::is_recording() &&
         !torch::autograd::AnomalyMode::is_enabled();
}

void Handover::offer(std::span<at::Tensor> gradients,
                     c10::function_ref<bool(const at::Tensor&)> is_in_use) {
  const c10::impl::ForceDispatchKeyGuard as_in_the_pass(dispatch_keys_);
  std::vector<int> left;
  for (const int root : waiting_) {
    const at::Tensor* leaf =
        gradients[root].defined() ? engine::reduced_leaf(roots_[root]) : nullptr;
    const bool is_taken = leaf != nullptr && !(is_in_use && is_in_use(*leaf)) &&
                          accumulation_.run(roots_[root], gradients[root]);
    (is_taken ? taken_ : left).push_back(root);
  }
  waiting_ = std::move(left);
}

std::vector<bool> Handover::still_wanted(std::vector<bool> wanted) const {
  for (const int root : taken_) {
    wanted.resize(roots_.size(), true);
    wanted[root] = false;
  }
  return wanted;
}

}  // namespace stoker::driver
