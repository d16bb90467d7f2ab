// Uses PyTorch's private autograd graph.

#include "driver/forward/forward_replay.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

namespace stoker::driver {

bool may_overwrite(const Variant& variant, const BoundTensors& bound) {
  const Boundary& boundary = variant.boundary.value();
  return std::ranges::all_of(boundary.overwritten, [&](int position) {
    const at::Tensor& tensor =
        bound.roots[variant.program.results()[boundary.results[position]].is_root.value()];
    return !tensor.is_view() ||
           (torch::autograd::impl::get_view_autograd_meta(tensor)->get_creation_meta() ==
                torch::autograd::CreationMeta::DEFAULT &&
            !(tensor._base().requires_grad() && tensor._base().is_leaf()));
  });
}

void ForwardReplay::before_results(const std::shared_ptr<ProgramCache>& programs) {
  start_.watch_inputs(bound_, /*keeps_copies=*/!hooks_ || !hooks_->is_checkpoint());
  backward_ = std::make_shared<CompiledBackward>(programs, variant_, bound_, std::move(start_));
  // The roots' edges are taken now: a view gets another once its version has gone up.
  const std::vector<int>& roots = variant_->boundary.value().roots;
  roots_.reserve(roots.size());
  for (const int root : roots) {
    roots_.push_back(torch::autograd::impl::gradient_edge(bound_.roots[root]));
  }
}

void ForwardReplay::after_results() {
  backward_->save(bound_, std::move(hooks_));
  backward_->attach(bound_.results, std::move(roots_));
}

}  // namespace stoker::driver
