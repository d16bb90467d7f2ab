// Reads PyTorch's private view metadata.

#include "capture/results.h"

#include <algorithm>
#include <unordered_map>

namespace stoker::capture {
namespace {

class ResultTable {
 public:
  ResultTable(Trace& trace, MemoryMap& memory, RootTracker& roots, const BackwardWatch& backward,
              std::vector<at::Tensor>& tensors)
      : trace_(trace), memory_(memory), roots_(roots), backward_(backward), tensors_(tensors) {}

  void build() {
    auto assignments = roots_.finish();
    while (trace_.results.size() < tensors_.size()) {
      describe_next();
    }
    // In creation order, which unlike the order of roots is the same in every recording.
    std::ranges::stable_sort(assignments, {},
                             [&](const auto& assignment) { return buffer_of(assignment.second); });
    for (auto& [assignment, tensor] : assignments) {
      add_assignment(assignment, tensor);
    }
    for (size_t i = 0; i < trace_.host_results; ++i) {
      if (trace_.results[i].history == Result::History::Leaf && tensors_[i].grad().defined()) {
        add_assignment({.field = Assignment::Field::ResultGrad, .target = static_cast<int>(i)},
                       tensors_[i].grad());
      }
    }
    for (const Overwrite& overwrite : trace_.overwrites) {
      const int result = add(lock(trace_.roots[overwrite.root].tensor));
      trace_.results[result].history = Result::History::Differentiable;
    }
    add_parts();
    link_views();
  }

 private:
  /// For a sparse tensor, that of its values. -1 if it has none.
  int buffer_of(at::Tensor tensor) {
    if (tensor.defined() && runtime::is_plain_sparse(tensor)) {
      tensor = runtime::parts_of(tensor).back();
    }
    return tensor.defined() && !unsupported_kind(tensor) ? memory_.region_of(tensor).buffer : -1;
  }

  void add_parts() {
    for (size_t i = 0; i < trace_.results.size(); ++i) {
      if (!trace_.results[i].sparse) {
        continue;
      }
      if (trace_.results[i].history == Result::History::Differentiable) {
        trace_.refuse({.cause = "it returns a sparse tensor that needs gradients",
                       .remedy = "Return its indices and its values."});
      }
      for (const at::Tensor& part : runtime::parts_of(tensors_[i])) {
        if (roots_.find(part)) {
          roots_.note_use(part);
        }
        const int added = add(part);
        trace_.results[i].parts.push_back(added);
      }
    }
  }

  void add_assignment(Assignment assignment, at::Tensor tensor) {
    if (tensor.defined()) {
      assignment.result = add(std::move(tensor));
    }
    trace_.assignments.push_back(assignment);
  }

  int add(at::Tensor tensor) {
    tensors_.push_back(std::move(tensor));
    describe_next();
    return static_cast<int>(tensors_.size()) - 1;
  }

  void describe_next() {
    const int index = static_cast<int>(trace_.results.size());
    const at::Tensor& tensor = tensors_[index];
    Result& result = trace_.results.emplace_back();
    if (!tensor.defined()) {
      return;
    }
    const bool is_sparse = runtime::is_plain_sparse(tensor);
    if (const auto kind = is_sparse ? std::nullopt : unsupported_kind(tensor)) {
      trace_.refuse(unsupported_tensor_refusal(*kind));
      return;
    }
    const auto [first, is_new] = positions_.emplace(tensor.unsafeGetTensorImpl(), index);
    if (const std::optional<int> root = guarded_root(tensor)) {
      result.is_root = root;
    } else if (!is_new) {
      result.is_result = first->second;
    } else {
      result.region = memory_.region_of(tensor);
      if (is_sparse) {
        result.region.buffer = -1;
        result.sparse = runtime::form_of(*tensor.unsafeGetTensorImpl());
      }
      result.version = tensor.is_inference() ? 0 : tensor._version();
      result.history = history_of(tensor);
      if (tensor.retains_grad()) {
        trace_.refuse({.cause = "it returns a tensor on which it called retain_grad",
                       .remedy = "Call retain_grad on the result, outside the function."});
      }
    }
  }

  std::optional<int> guarded_root(const at::Tensor& tensor) const {
    const std::optional<int> root = roots_.find(tensor);
    return root && trace_.roots[*root].guarded ? root : std::nullopt;
  }

  Result::History history_of(const at::Tensor& tensor) const {
    if (!tensor.requires_grad()) {
      return Result::History::None;
    }
    if (!tensor.grad_fn()) {
      return Result::History::Leaf;
    }
    return backward_.is_freed(tensor) ? Result::History::Freed : Result::History::Differentiable;
  }

  /// An in-place op on a view rewrites the history of its base and of the base's other views. That
  /// can be seen only if the caller holds one of them, so a lone view of a temporary goes unlinked.
  void link_views() {
    const auto base_of = [&](size_t i) {
      const Result& result = trace_.results[i];
      const bool is_new_view = result.region.buffer >= 0 && tensors_[i].is_view();
      return is_new_view ? at::Tensor(tensors_[i]._base()) : at::Tensor();
    };
    const size_t count = trace_.results.size();
    std::unordered_map<const c10::TensorImpl*, int> views;
    for (size_t i = 0; i < count; ++i) {
      ++views[base_of(i).unsafeGetTensorImpl()];
    }
    for (size_t i = 0; i < count; ++i) {
      const at::Tensor base = base_of(i);
      if (!base.defined() || base.dtype() != tensors_[i].dtype()) {
        continue;
      }
      trace_.results[i].creation =
          torch::autograd::impl::get_view_autograd_meta(tensors_[i])->get_creation_meta();
      const auto known = positions_.find(base.unsafeGetTensorImpl());
      if (!memory_.is_made(trace_.results[i].region)) {
        trace_.results[i].view_of_root = root_viewing(base);
      } else if (known != positions_.end()) {
        trace_.results[i].view_of_result = known->second;
      } else if (views[base.unsafeGetTensorImpl()] > 1) {
        const int added = add(base);
        trace_.results[i].view_of_result = added;
      }
    }
  }

  /// A root that is `base` or a view of it.
  std::optional<int> root_viewing(const at::Tensor& base) const {
    if (const std::optional<int> root = guarded_root(base)) {
      return root;
    }
    for (int i = 0; i < std::ssize(trace_.roots); ++i) {
      const at::Tensor root = trace_.roots[i].guarded ? lock(trace_.roots[i].tensor) : at::Tensor();
      if (root.defined() && root.is_view() && root._base().is_same(base)) {
        return i;
      }
    }
    return std::nullopt;
  }

  Trace& trace_;
  MemoryMap& memory_;
  RootTracker& roots_;
  const BackwardWatch& backward_;
  std::vector<at::Tensor>& tensors_;
  std::unordered_map<const c10::TensorImpl*, int> positions_;
};

}  // namespace

void refuse_escapes(Trace& trace) {
  std::vector<bool> is_result(trace.buffers.size());
  for (const Result& result : trace.results) {
    // An autograd graph may keep anything.
    if (result.history == Result::History::Freed ||
        result.history == Result::History::Differentiable) {
      return;
    }
    if (result.region.buffer >= 0) {
      is_result[result.region.buffer] = true;
    }
  }
  // No node is left to use them.
  trace.saved_scalars.clear();
  for (const Event& event : trace.events) {
    for (const Region& region : event.fresh) {
      if (!is_result[region.buffer] && !trace.buffers[region.buffer].storage.expired()) {
        trace.refuse(
            {.cause = "it keeps the result of " + event.origin->op + " in a variable outside it",
             .remedy = "Return that tensor, or copy_ it into one that already exists."},
            /*is_transient=*/true);
        return;
      }
    }
  }
}

void describe_results(Trace& trace, MemoryMap& memory, RootTracker& roots,
                      const BackwardWatch& backward, std::vector<at::Tensor>& tensors) {
  ResultTable(trace, memory, roots, backward, tensors).build();
}

}  // namespace stoker::capture
