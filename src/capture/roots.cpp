// Reads PyTorch's private autograd metadata and version counters.

#include "capture/roots.h"

#include <algorithm>

#include "capture/bytes.h"
#include "capture/sizes.h"
#include "engine/nodes.h"
#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

uint32_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

const at::Tensor& grad_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->grad(); }

torch::autograd::Edge history_of(const at::TensorBase& tensor) {
  return tensor.requires_grad() && !engine::has_lost_history(tensor)
             ? torch::autograd::Edge(tensor.grad_fn(), tensor.output_nr())
             : torch::autograd::Edge();
}

torch::autograd::Edge history_of_base(const at::Tensor& tensor) {
  return tensor.is_view() ? history_of(tensor._base()) : torch::autograd::Edge();
}

}  // namespace

void unguard_unused_grads(Trace& trace) {
  std::vector<bool> holds_grad(trace.buffers.size());
  for (const Root& root : trace.roots) {
    if (root.source == Root::Source::Grad ||
        (root.source == Root::Source::Part &&
         trace.roots[root.index].source == Root::Source::Grad)) {
      holds_grad[root.region.buffer] = true;
    }
  }
  const auto is_grad = [&](const Region& region) {
    return region.buffer >= 0 && holds_grad[region.buffer];
  };
  trace.guards_grads =
      std::ranges::any_of(
          trace.assignments,
          [](const Assignment& s) { return s.field == Assignment::Field::RootGrad; }) ||
      std::ranges::any_of(trace.roots,
                          [&](const Root& r) { return !r.has_owner() && is_grad(r.region); }) ||
      std::ranges::any_of(trace.results,
                          [&](const Result& r) {
                            return is_grad(r.is_root ? trace.roots[*r.is_root].region : r.region);
                          }) ||
      std::ranges::any_of(trace.events,
                          [&](const Event& e) { return std::ranges::any_of(e.operands, is_grad); });
  for (Root& root : trace.roots) {
    root.guarded = root.guarded && (trace.guards_grads || root.source != Root::Source::Grad);
  }
}

const Root& origin_of(std::span<const Root> roots, int index) {
  while (roots[index].has_owner()) {
    index = roots[index].index;
  }
  return roots[index];
}

void guard_root(std::span<Root> roots, int index) {
  for (; roots[index].has_owner(); index = roots[index].index) {
    roots[index].guarded = true;
  }
  roots[index].guarded = true;
}

std::string label(std::span<const Root> roots, int index) {
  const Root& root = roots[index];
  if (root.source == Root::Source::Part) {
    const c10::Layout layout = roots[root.index].facts.sparse.value().layout;
    return concat("the ", runtime::name_of_part(layout, root.part), " of ",
                  label(roots, root.index));
  }
  if (root.source == Root::Source::Grad) {
    return "the gradient of " + label(roots, root.index);
  }
  if (root.source == Root::Source::Argument) {
    return concat("tensor argument ", root.index);
  }
  return root.name.empty() ? concat("a captured tensor of sizes ", root.facts.sizes_text())
                           : concat('`', root.name, '`');
}

Refusal unsupported_tensor_refusal(const std::string& kind) {
  return {
      .cause = "it uses " + kind,
      .remedy = kind.starts_with("a tensor on cuda")
                    ? "To compile for a GPU, pass backend=\"cuda\"."
                    : "Only dense tensors, on devices that have a backend, are compiled: move that "
                      "work out of the function."};
}

Refusal new_state_refusal() {
  return {.cause = "it uses a captured tensor that no earlier call did",
          .remedy = "Pass tensors that change as arguments."};
}

std::optional<int> RootTracker::find(const at::Tensor& tensor) const {
  const auto found = roots_.find(tensor.unsafeGetTensorImpl());
  return found == roots_.end() ? std::nullopt : std::optional(found->second);
}

void RootTracker::follow_sizes(const at::Tensor& tensor, const Root& root) {
  if (root.source == Root::Source::Argument) {
    sizes_.add_argument(tensor, root.index);
  } else if (root.source == Root::Source::Grad) {
    sizes_.set_sizes(tensor, trace_.roots[root.index].facts.sizes);
  } else if (root.source == Root::Source::Part &&
             trace_.roots[root.index].source == Root::Source::Argument) {
    sizes_.add_argument(tensor, trace_.roots[root.index].index, root.part);
  }
}

std::optional<int> RootTracker::add(const at::Tensor& tensor, Root root, Discovery discovery) {
  const bool is_sparse = runtime::is_plain_sparse(tensor);
  if (const auto kind = is_sparse ? std::nullopt : unsupported_kind(tensor)) {
    // State that no op touches does no harm, and an op that does touch it refuses.
    if (root.source != Root::Source::State) {
      trace_.refuse(unsupported_tensor_refusal(*kind));
    }
    return std::nullopt;
  }
  const int index = static_cast<int>(trace_.roots.size());
  const PlainSizes plain;
  if (!find(tensor)) {
    follow_sizes(tensor, root);
  }
  sizes_.show_sizes_in_node(tensor);
  root.tensor = weaken(tensor);
  root.region = memory_.region_of(tensor);
  root.facts = TensorFacts::of(tensor);
  root.facts.sizes = root.region.type.sizes;
  root.facts.strides = root.region.type.strides;
  root.version = version_of(tensor);
  root.same_as = find(tensor);
  root.guarded = discovery != Discovery::Candidate;
  const bool has_parts = is_sparse && !root.same_as;
  const bool follows_grad = !root.same_as && root.source != Root::Source::Grad;
  roots_.emplace(tensor.unsafeGetTensorImpl(), index);
  trace_.roots.push_back(std::move(root));
  discoveries_.push_back(discovery);
  histories_.push_back({index, history_of(tensor), history_of_base(tensor)});

  for (int part = 0;
       const at::Tensor& each : has_parts ? runtime::parts_of(tensor) : runtime::SparseParts()) {
    add(each, {.source = Root::Source::Part, .index = index, .part = part++}, Discovery::Candidate);
  }
  if (const at::Tensor& grad = grad_of(tensor); follows_grad && grad.defined()) {
    const auto grad_root = add(grad, {.source = Root::Source::Grad, .index = index}, discovery);
    trace_.roots[index].grad = grad_root;
  }
  return index;
}

void RootTracker::add_argument(const at::Tensor& tensor) {
  if (tensor.defined()) {
    add(tensor, {.source = Root::Source::Argument, .index = trace_.arguments}, Discovery::Declared);
  }
  ++trace_.arguments;
}

void RootTracker::add_state(const at::Tensor& tensor, std::string name) {
  const std::optional<int> known = find(tensor);
  if (known && trace_.roots[*known].source == Root::Source::Part) {
    guard_root(trace_.roots, *known);
  }
  if (!known || trace_.roots[*known].source == Root::Source::Argument ||
      trace_.roots[*known].source == Root::Source::Part) {
    add(tensor, {.name = std::move(name)}, Discovery::Declared);
  }
}

void RootTracker::add_candidate(const at::Tensor& tensor) {
  if (!find(tensor)) {
    add(tensor, {}, Discovery::Candidate);
  }
}

void RootTracker::before_first_op() {
  for (Root& root : trace_.roots) {
    const at::Tensor tensor = root.grad ? lock(root.tensor) : at::Tensor();
    root.drops_grad_first = tensor.defined() && !grad_of(tensor).defined();
  }
}

void RootTracker::note_use(const at::Tensor& tensor) {
  if (const std::optional<int> known = find(tensor)) {
    guard_root(trace_.roots, *known);
  } else if (!trace_.derived.contains(tensor.unsafeGetTensorImpl())) {
    const std::optional<int> index = add(tensor, {}, Discovery::Touched);
    if (index && tensor.dim() == 0 && tensor.has_storage()) {
      scalars_[*index] = copy_to_host(ByteSpan::of(tensor));
    }
  }
}

bool RootTracker::is_made(const at::Tensor& tensor) {
  return memory_.is_made(memory_.region_of(tensor));
}

void RootTracker::note_sparse_use(const at::Tensor& tensor) {
  const at::Tensor values = runtime::parts_of(tensor).back();
  if (find(tensor) ||
      !(find(values) || is_made(values) || trace_.derived.contains(values.unsafeGetTensorImpl()))) {
    note_use(tensor);
  } else if (const std::optional<int> part = find(values);
             part && trace_.roots[*part].source == Root::Source::Part) {
    // A copy that autograd has made has the form and the sizes of the root.
    guard_root(trace_.roots, trace_.roots[*part].index);
  }
}

void RootTracker::derive(const at::Tensor& tensor) {
  trace_.derived.emplace(tensor.unsafeGetTensorImpl(), weaken(tensor));
}

void RootTracker::add_late_state(const at::Tensor& tensor, std::string name) {
  const std::optional<int> known = find(tensor);
  if (!known) {
    const bool is_new = runtime::is_plain_sparse(tensor)
                            ? is_made(runtime::parts_of(tensor).back())
                            : unsupported_kind(tensor) || is_made(tensor);
    if (!is_new) {
      add(tensor, {.name = std::move(name)}, Discovery::Declared);
      trace_.complete = false;
    }
    return;
  }
  Root& root = trace_.roots[*known];
  trace_.complete = trace_.complete && discoveries_[*known] != Discovery::Touched;
  discoveries_[*known] = Discovery::Declared;
  root.guarded = true;
  if (root.source == Root::Source::Part) {
    guard_root(trace_.roots, *known);
  }
  if (root.name.empty()) {
    root.name = std::move(name);
  }
}

/// The dispatcher does not see `.data` or the unpacking of a saved tensor make its alias, so a
/// `Touched` tensor may be one that the call made. Then it lies within another root, or has been
/// freed.
void RootTracker::resolve_touched(int index) {
  Root& root = trace_.roots[index];
  const auto holds_it = [&](int other) {
    const Root& holder = trace_.roots[other];
    const bool lasts = discoveries_[other] != Discovery::Touched || !holder.tensor.expired();
    const bool outranks =
        discoveries_[other] != Discovery::Touched || other < index || root.tensor.expired();
    return other != index && lasts && outranks && holder.region.contains(root.region);
  };
  // An alias with a gradient of its own is a tensor in its own right.
  const bool has_identity =
      (root.facts.sparse || (root.facts.requires_grad && !root.facts.has_grad_fn)) &&
      !root.tensor.expired();
  for (int other = 0; other < std::ssize(trace_.roots) && !has_identity; ++other) {
    if (holds_it(other)) {
      trace_.roots[other].guarded = true;
      root.guarded = false;
      return;
    }
  }
  if (!root.tensor.expired()) {
    trace_.complete = false;
    return;
  }
  root.guarded = false;
  Buffer& buffer = trace_.buffers[root.region.buffer];
  if (const auto scalar = scalars_.find(index);
      scalar != scalars_.end() && buffer.storage.expired()) {
    // ATen turns numbers into tensors without the dispatcher.
    buffer.made = true;
    trace_.events.insert(trace_.events.begin(), {.what = Event::Literal{scalar->second},
                                                 .fresh = {root.region},
                                                 .origin = std::make_shared<const ir::Origin>()});
  }
}

bool RootTracker::note_overwrite(int index, const at::Tensor& tensor) {
  Root& root = trace_.roots[index];
  const auto shares_memory = [&](const Root& other) {
    return &other != &root && other.guarded && other.region.buffer == root.region.buffer;
  };
  // A view also gets a new node whenever its memory is written, with or without a history.
  const bool is_in_place_op =
      root.version_bumps != 0 && history_of(tensor).is_valid() &&
      (!tensor.is_view() || history_of_base(tensor) != histories_[index].base_before);
  if (!is_in_place_op || root.source != Root::Source::Argument || trace_.ran_backward ||
      !c10::GradMode::is_enabled() || std::ranges::any_of(trace_.roots, shares_memory)) {
    return false;
  }
  root.flips_requires_grad = false;
  trace_.overwrites.push_back(histories_[index]);
  return true;
}

bool RootTracker::has_new_parts(int index, const at::Tensor& tensor) const {
  const Root& root = trace_.roots[index];
  const runtime::SparseParts parts = runtime::parts_of(tensor);
  return runtime::form_of(*tensor.unsafeGetTensorImpl()) != root.facts.sparse ||
         std::ranges::any_of(trace_.roots, [&](const Root& part) {
           return part.source == Root::Source::Part && part.index == index &&
                  part.tensor._unsafe_get_target() != parts[part.part].unsafeGetTensorImpl();
         });
}

void RootTracker::compare(int index, const at::Tensor& tensor,
                          std::vector<std::pair<Assignment, at::Tensor>>& assignments) {
  Root& root = trace_.roots[index];
  root.version_bumps = version_of(tensor) - root.version;
  root.flips_requires_grad = tensor.requires_grad() != root.facts.requires_grad;
  const auto refuse = [&](const std::string& what, const char* remedy) {
    trace_.refuse({.cause = concat("it changes ", what, " of ", label(trace_.roots, index)),
                   .remedy = remedy},
                  /*is_transient=*/true);
  };
  if (!engine::has_lost_history(tensor) && history_of(tensor) != histories_[index].before &&
      !note_overwrite(index, tensor)) {
    refuse("the autograd history", "Work on a clone, or use the out-of-place form of the op.");
  }
  if (count_gradient_hooks(tensor) > root.facts.hooks) {
    refuse("the gradient hooks", "Register hooks outside the compiled function.");
  }
  const Region now = memory_.region_of(tensor);
  if (now.type != root.region.type) {
    refuse("the sizes, strides or dtype", "Use the out-of-place form of the op.");
  } else if (root.facts.sparse ? has_new_parts(index, tensor) : now != root.region) {
    assignments.emplace_back(Assignment{.field = Assignment::Field::RootData, .target = index},
                             tensor.tensor_data());
  }
  if (root.source != Root::Source::Grad) {
    const at::Tensor& grad = grad_of(tensor);
    const c10::TensorImpl* before =
        root.grad ? trace_.roots[*root.grad].tensor._unsafe_get_target() : nullptr;
    if ((grad.defined() ? grad.unsafeGetTensorImpl() : nullptr) != before) {
      assignments.emplace_back(Assignment{.field = Assignment::Field::RootGrad, .target = index},
                               grad);
    }
  }
}

std::vector<std::pair<Assignment, at::Tensor>> RootTracker::finish() {
  std::vector<std::pair<Assignment, at::Tensor>> assignments;
  for (int i = 0; i < std::ssize(trace_.roots); ++i) {
    const bool touched = discoveries_[i] == Discovery::Touched;
    if (touched && trace_.roots[i].source == Root::Source::State) {
      resolve_touched(i);
    }
    Root& root = trace_.roots[i];
    if (root.source == Root::Source::Grad && !trace_.roots[root.index].guarded) {
      root.guarded = false;
      continue;
    }
    const at::Tensor tensor = lock(root.tensor);
    if (root.same_as || !tensor.defined() || (touched && !root.guarded)) {
      continue;
    }
    const size_t before = assignments.size();
    compare(i, tensor, assignments);
    if (assignments.size() > before || root.flips_requires_grad) {
      guard_root(trace_.roots, i);
    }
  }
  for (Root& root : trace_.roots) {
    if (root.source == Root::Source::Grad) {
      root.guarded = trace_.roots[root.index].guarded;
    } else if (root.source == Root::Source::Part) {
      root.guarded = trace_.roots[root.index].guarded &&
                     (root.same_as ? trace_.roots[*root.same_as].guarded : root.guarded);
    }
  }
  return assignments;
}

}  // namespace stoker::capture
