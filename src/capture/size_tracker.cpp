#include "capture/size_tracker.h"

#include <algorithm>
#include <atomic>
#include <ranges>
#include <utility>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/sizes.h"
#include "capture/sym_nodes.h"
#include "capture/symbolic_tensor.h"
#include "engine/nodes.h"
#include "ir/layout.h"
#include "ir/symbols.h"

namespace stoker::capture {
namespace {

using ir::Size;
using ir::Sizes;
using SiteKind = SizeSite::Kind;

thread_local bool reads_plain_sizes = false;

uint64_t next_recording_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

Layout real_layout(const c10::TensorImpl& tensor) {
  return {ir::Dims(tensor.sizes_default()), ir::Dims(tensor.strides_default()),
          tensor.storage_offset_default()};
}

void map_layout(Layout& layout, ir::SizeMap map) {
  ir::map_sizes(layout.sizes, map);
  ir::map_sizes(layout.strides, map);
  layout.offset = layout.offset.is_constant() ? layout.offset : map(layout.offset);
}

void map_region(Region& region, ir::SizeMap map) {
  ir::map_sizes(region.type, map);
  region.offset = region.offset.is_constant() ? region.offset : map(region.offset);
}

/// Autograd makes a view of such a tensor again by calling ops with the sizes that it had, at a
/// time when nothing would make them plain.
bool replays_its_views(const at::Tensor& tensor) {
  return tensor.is_complex() || tensor.is_neg() ||
         c10::AutogradState::get_tls_state().get_view_replay_enabled();
}

c10::SymDimVector& shape_in(const torch::autograd::Edge& edge) {
  return edge.function->mutable_input_metadata(edge.input_nr).mutable_shape_as_dim_vector();
}

bool can_follow(const at::Tensor& tensor) {
  return tensor.is_cpu() && (runtime::is_plain_sparse(tensor) || !unsupported_kind(tensor)) &&
         !replays_its_views(tensor) && can_be_symbolic(*tensor.unsafeGetTensorImpl());
}

}  // namespace

PlainSizes::PlainSizes() : was_plain_(std::exchange(reads_plain_sizes, true)) {}
PlainSizes::~PlainSizes() { reads_plain_sizes = was_plain_; }
SymbolicSizes::SymbolicSizes() : was_plain_(std::exchange(reads_plain_sizes, false)) {}
SymbolicSizes::~SymbolicSizes() { reads_plain_sizes = was_plain_; }

SizeTracker::SizeTracker(Trace& trace, const std::function<Location()>& locator)
    : trace_(trace),
      symbols_(trace.symbols),
      locator_(locator),
      absorbed_(symbols_.env.guards()),
      is_backward_(trace.id != 0) {
  trace.id = trace.id != 0 ? trace.id : next_recording_id();
  for (auto& [weak, layout] : std::exchange(trace.symbolic_tensors, {})) {
    const at::Tensor tensor = lock(weak);
    if (tensor.defined() && at_hints(layout) == real_layout(*tensor.unsafeGetTensorImpl())) {
      track(*tensor.unsafeGetTensorImpl(), std::move(layout));
    }
  }
}

SizeTracker* SizeTracker::active() {
  Recorder* const recorder = reads_plain_sizes ? nullptr : Interception::recorder();
  return recorder != nullptr && recorder->sizes().has_symbols() ? &recorder->sizes() : nullptr;
}

void SizeTracker::stop() {
  if (std::exchange(is_stopped_, true)) {
    return;
  }
  for (auto& [address, metadata] : tensors_) {
    metadata.conversion.reset();
  }
  for (auto& [edge, sizes] : std::views::reverse(nodes_)) {
    shape_in(edge) = std::move(sizes);
  }
  nodes_.clear();
}

void SizeTracker::generalize(Varies varies) {
  varies_ = std::move(varies);
  symbols_.varying = varies_ ? std::optional(std::set<SizeSite>()) : std::nullopt;
}

bool SizeTracker::varies(const SizeSite& site, int64_t value) {
  if (!generalizes() || !varies_(site, value)) {
    return false;
  }
  symbols_.varying.value().insert(site);
  return true;
}

Size SizeTracker::add_symbol(const SizeSite& site, int64_t value) {
  symbols_.sites.push_back(site);
  return symbols_.replacements.emplace_back(env().add_symbol(value));
}

Size SizeTracker::size_at(const SizeSite& site, int64_t value) {
  return varies(site, value) && value >= 2 ? add_symbol(site, value) : Size(value);
}

SizeSite SizeTracker::next_count(const ir::Origin& origin) {
  const uint64_t line = hash_of(origin.file, origin.line);
  return {SiteKind::Count, line, counts_[line]};
}

Size SizeTracker::count_at(const ir::Origin& origin, int64_t value) {
  const SizeSite site = next_count(origin);
  ++counts_[site.owner];
  return size_at(site, value);
}

bool SizeTracker::count_varies(const ir::Origin& origin, int64_t value) {
  const SizeSite site = next_count(origin);
  const bool is_varying = varies(site, value);
  counts_[site.owner] += is_varying ? 0 : 1;
  return is_varying;
}

/// A count can be put in terms of what is known before it, and the rest in terms of each other.
bool SizeTracker::may_replace(int symbol, Size replacement) const {
  const auto is_count = [&](int other) { return !symbols_.is_known_early(Size::symbol(other)); };
  return std::cmp_greater_equal(symbol, symbols_.inherited) &&
         std::ranges::none_of(ir::symbols_in(replacement), [&](int other) {
           return other == symbol || (is_count(other) && (!is_count(symbol) || other > symbol));
         });
}

/// Solves `zero == 0` for the latest symbol that it can.
void SizeTracker::eliminate_with(Size zero) {
  const std::vector<ir::Monomial> terms = ir::monomials_of(zero);
  for (const ir::Monomial& term : std::views::reverse(terms)) {
    const int symbol = term.factors.size() == 1 ? term.factors[0].symbol : -1;
    const std::optional<Size> solution =
        symbol >= 0
            ? ir::exact_quotient((term.coefficient * Size::symbol(symbol)) - zero, term.coefficient)
            : std::nullopt;
    if (!solution || !may_replace(symbol, *solution)) {
      continue;
    }
    Sizes trial = symbols_.replacements;
    trial[symbol] = *solution;
    ir::map_sizes(symbols_.replacements, [&](Size size) { return ir::substitute(size, trial); });
    ++replaced_;
    return;
  }
}

void SizeTracker::note_pin(Size size) {
  const torch::autograd::Node* node = engine::current_node();
  const auto line =
      node != nullptr ? trace_.node_lines.find(node->sequence_nr()) : trace_.node_lines.end();
  symbols_.pins.push_back(
      {.where = line != trace_.node_lines.end() ? line->second : locator_(),
       .op = blamed_op_.empty() && node != nullptr ? node->name() : std::string(blamed_op_),
       .size = size,
       .value = size.at(env().hints())});
}

/// The front end and the compiler's own helpers leave guards too, so they are looked for.
void SizeTracker::absorb_equalities() {
  // A new guard always comes last.
  if (env().guards().empty() ||
      std::exchange(last_guard_, env().guards().back()) == env().guards().back()) {
    return;
  }
  for (const ir::Guard& guard : env().guards()) {
    if (guard.kind != ir::Guard::Kind::Zero || std::ranges::count(absorbed_, guard) > 0) {
      continue;
    }
    absorbed_.push_back(guard);
    const Size zero = ir::substitute(guard.size, symbols_.replacements);
    eliminate_with(zero);
    const std::vector<ir::Monomial> terms = ir::monomials_of(zero);
    if (terms.size() == 2 && terms[1].factors.empty()) {
      note_pin(zero - terms[1].coefficient);
    }
  }
}

Size SizeTracker::resolve(Size size) {
  if (size.is_constant()) {
    return size;
  }
  absorb_equalities();
  return replaced_ == 0 && symbols_.inherited == 0 ? size
                                                   : ir::substitute(size, symbols_.replacements);
}

c10::SymInt SizeTracker::to_sym_int(Size size) {
  return make_sym_int(resolve(size), size.at(env().hints()), id());
}

int64_t SizeTracker::pin(Size size) {
  const int64_t value = env().pin(resolve(size));
  absorb_equalities();
  return value;
}

void SizeTracker::unify(Size& a, Size& b) {
  if (a == b) {
    return;
  }
  env().assume({ir::Guard::Kind::Zero, resolve(a) - resolve(b)});
  a = resolve(a);
  b = resolve(b);
  // Where no symbol could be eliminated, the guard alone lets one stand for the other.
  if (b.is_constant()) {
    a = b;
  } else {
    b = a;
  }
}

SizeTracker::Blame::Blame(SizeTracker& tracker, std::string_view op)
    : tracker_(tracker), outer_(tracker.blamed_op_) {
  tracker.absorb_equalities();
  tracker.blamed_op_ = outer_.empty() ? op : outer_;
}

SizeTracker::Blame::~Blame() { tracker_.blamed_op_ = outer_; }

Sizes SizeTracker::strides_like(const at::Tensor& tensor, const Sizes& sizes,
                                c10::function_ref<Size(int64_t)> otherwise) {
  const auto [real_sizes, real_strides, offset] = real_layout(*tensor.unsafeGetTensorImpl());
  Sizes strides(sizes.size());
  Sizes products{1};
  const auto explain = [&](int64_t axis) {
    const auto found = std::find_if(products.rbegin(), products.rend(), [&](Size product) {
      return product.at(env().hints()) == real_strides[axis];
    });
    strides[axis] = found != products.rend() ? *found : otherwise(axis);
  };
  for (const int64_t axis : ir::inner_to_outer(real_sizes, real_strides)) {
    explain(axis);
    products.push_back(strides[axis] * sizes[axis]);
  }
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    if (real_sizes[axis] <= 1) {
      explain(axis);
    }
  }
  return strides;
}

void SizeTracker::add_argument(const at::Tensor& tensor, int position, std::optional<int> part) {
  if (!generalizes() || is_backward_ || !can_follow(tensor) ||
      metadata_of(*tensor.unsafeGetTensorImpl()) != nullptr) {
    return;
  }
  const size_t before = symbols_.size();
  const auto site = [&](SiteKind kind, int64_t axis) {
    return SizeSite{kind, static_cast<uint64_t>(position), axis, part};
  };
  Layout layout = real_layout(*tensor.unsafeGetTensorImpl());
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    layout.sizes[axis] = size_at(site(SiteKind::Size, axis), layout.sizes[axis]);
  }
  layout.strides = strides_like(tensor, layout.sizes, [&](int64_t axis) {
    return size_at(site(SiteKind::Stride, axis), layout.strides[axis]);
  });
  if (symbols_.size() > before) {
    set_layout(tensor, std::move(layout));
  }
}

void SizeTracker::set_sizes(const at::Tensor& tensor, const Sizes& sizes) {
  if (!sizes.is_constant() && has_symbols() && can_follow(tensor)) {
    Layout layout = real_layout(*tensor.unsafeGetTensorImpl());
    if (sizes.at(env().hints()) == layout.sizes) {
      const Sizes strides =
          strides_like(tensor, sizes, [&](int64_t axis) { return layout.strides[axis]; });
      set_layout(tensor, {sizes, strides, layout.offset});
    }
  }
}

/// torch asks whether a tensor is contiguous, dense or channels-last without reading a size. The
/// answers follow from the order of the strides, and from which of them leave a gap.
void SizeTracker::settle(const Layout& layout) {
  const auto& [sizes, strides, offset] = layout;
  const ir::Dims axes = ir::inner_to_outer(sizes, strides);
  Size dense = 1;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (strides[axes[i]] == 0) {
      continue;
    }
    ir::guard_equal(strides[axes[i]], dense);
    dense = strides[axes[i]] * sizes[axes[i]];
    // Kernels order axes of one stride, as those of `unfold` are, by their sizes.
    for (size_t j = i; j > 0 && ir::guard_equal(strides[axes[j - 1]], strides[axes[i]]); --j) {
      (void)(sizes[axes[j - 1]] < sizes[axes[i]] || sizes[axes[j - 1]] > sizes[axes[i]]);
    }
  }
}

bool SizeTracker::set_layout(const at::Tensor& tensor, Layout layout) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (at_hints(layout) != real_layout(impl) || (!layout.is_constant() && !can_follow(tensor))) {
    return false;
  }
  const ir::SizeScope scope(env(), ir::SizeScope::Pins::Allowed);
  for (Size& size : layout.sizes) {
    size = resolve(size) < 2 ? Size(pin(size)) : size;
  }
  map_layout(layout, [&](Size size) { return resolve(size); });
  settle(layout);
  track(impl, std::move(layout));
  return true;
}

Layout SizeTracker::at_hints(Layout layout) {
  map_layout(layout, [&](Size size) { return size.at(env().hints()); });
  return layout;
}

void SizeTracker::track(c10::TensorImpl& tensor, Layout layout) {
  if (layout.is_constant() && !tensors_.contains(&tensor)) {
    return;
  }
  Metadata& metadata = tensors_[&tensor];
  metadata.tensor = WeakTensor(WeakTensor::Strong::reclaim_copy(&tensor));
  if (layout.is_constant()) {
    metadata.conversion.reset();
  } else {
    if (!metadata.conversion) {
      metadata.conversion.emplace(metadata.tensor);
    }
  }
  if (const c10::Storage& storage = tensor.unsafe_storage(); storage && !layout.is_constant()) {
    std::vector<Layout>& seen =
        views_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl())
            .first->second.layouts;
    if (std::ranges::count(seen, layout) == 0) {
      seen.push_back(layout);
    }
  }
  metadata.layout = std::move(layout);
  metadata.replaced = -1;
}

void SizeTracker::show_sizes_in_node(const at::Tensor& tensor) {
  namespace variables = torch::autograd::impl;
  if (!tensor.requires_grad() || !is_symbolic(tensor) || engine::has_lost_history(tensor)) {
    return;
  }
  const torch::autograd::Edge edge =
      tensor.grad_fn() ? variables::gradient_edge(tensor)
                       : torch::autograd::Edge(variables::try_get_grad_accumulator(tensor), 0);
  const std::vector<c10::SymInt>& sizes = metadata_of(*tensor.unsafeGetTensorImpl())->sizes;
  if (edge.is_valid()) {
    nodes_.emplace_back(edge, std::exchange(shape_in(edge), {sizes.begin(), sizes.end()}));
  }
}

void SizeTracker::release(const at::Tensor& tensor) {
  if (const auto found = tensors_.find(tensor.unsafeGetTensorImpl()); found != tensors_.end()) {
    found->second.conversion.reset();
  }
}

const SizeTracker::Metadata* SizeTracker::metadata_of(const c10::TensorImpl& tensor) {
  const auto found = is_stopped_ ? tensors_.end() : tensors_.find(&tensor);
  if (found == tensors_.end() || found->second.tensor._unsafe_get_target() != &tensor) {
    return nullptr;
  }
  Metadata& metadata = found->second;
  absorb_equalities();
  if (std::exchange(metadata.replaced, replaced_) != replaced_) {
    map_layout(metadata.layout, [&](Size size) { return resolve(size); });
    const auto refresh = [&](std::vector<c10::SymInt>& shown, const Sizes& sizes) {
      shown.resize(sizes.size());
      std::ranges::transform(sizes, shown.begin(), [&](Size size) { return to_sym_int(size); });
    };
    refresh(metadata.sizes, metadata.layout.sizes);
    refresh(metadata.strides, metadata.layout.strides);
  }
  return &metadata;
}

Layout SizeTracker::layout_of(const at::Tensor& tensor) {
  const Metadata* known = metadata_of(*tensor.unsafeGetTensorImpl());
  return known != nullptr ? known->layout
                          : Layout{ir::Dims(tensor.sizes()), ir::Dims(tensor.strides()),
                                   tensor.storage_offset()};
}

bool SizeTracker::is_symbolic(const at::Tensor& tensor) {
  const Metadata* known = metadata_of(*tensor.unsafeGetTensorImpl());
  return known != nullptr && !known->layout.is_constant();
}

void SizeTracker::copy_layout(const c10::TensorImpl& from, c10::TensorImpl& to) {
  if (const Metadata* known = metadata_of(from); known != nullptr && can_be_symbolic(to)) {
    track(to, known->layout);
  } else if (metadata_of(to) != nullptr) {
    track(to, real_layout(to));
  }
}

void SizeTracker::pin(const at::Tensor& tensor) {
  if (const Metadata* known = metadata_of(*tensor.unsafeGetTensorImpl())) {
    Layout layout = known->layout;
    map_layout(layout, [&](Size size) { return pin(size); });
    track(*tensor.unsafeGetTensorImpl(), std::move(layout));
  }
}

void SizeTracker::note_stranger(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const auto views = views_.find(tensor.storage().unsafeGetStorageImpl());
  if (views == views_.end() || is_stopped_ || metadata_of(impl) != nullptr) {
    return;
  }
  for (Layout layout : views->second.layouts) {
    if (at_hints(layout) == real_layout(impl)) {
      map_layout(layout, [&](Size size) { return pin(size); });
    }
  }
}

void SizeTracker::resolve_trace() {
  if (symbols_.empty()) {
    return;
  }
  absorb_equalities();
  const auto map = [&](Size size) { return ir::substitute(size, symbols_.replacements); };
  // An argument goes on giving a replaced symbol its value, so that equality has to be tested.
  ir::ShapeEnv resolved(env().hints());
  for (int index = 0; std::cmp_less(index, symbols_.size()); ++index) {
    const Size symbol = Size::symbol(index);
    resolved.assume({ir::Guard::Kind::NonNegative, map(symbol) - 2});
    if (symbols_.sites[index].kind != SiteKind::Count) {
      resolved.assume({ir::Guard::Kind::Zero, symbol - map(symbol)});
    }
  }
  for (const ir::Guard& guard : env().guards()) {
    resolved.assume({guard.kind, map(guard.size)});
  }
  env() = std::move(resolved);
  absorbed_ = env().guards();

  for (Root& root : trace_.roots) {
    map_region(root.region, map);
  }
  for (Event& event : trace_.events) {
    for (auto* regions : {&event.operands, &event.fresh}) {
      std::ranges::for_each(*regions, [&](Region& region) { map_region(region, map); });
    }
    if (auto* dispatch = std::get_if<Event::Dispatch>(&event.what)) {
      ir::map_sizes(dispatch->spec, map);
    } else if (auto* splice = std::get_if<Event::Splice>(&event.what);
               splice != nullptr && ir::has_symbols(*splice->graph)) {
      splice->graph = std::make_shared<const ir::Graph>(ir::with_sizes(*splice->graph, map));
    }
  }
}

void SizeTracker::finish() {
  for (const auto& [address, metadata] : tensors_) {
    if (!is_stopped_ && !metadata.tensor.expired()) {
      trace_.symbolic_tensors.emplace_back(metadata.tensor, metadata.layout);
    }
  }
  stop();
}

}  // namespace stoker::capture
