// Reads and edits PyTorch's private autograd graph.

#include "driver/forward/compiled_backward.h"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "capture/logged_call.h"
#include "capture/recording.h"
#include "driver/forward/boundary.h"
#include "driver/forward/handover.h"
#include "ir/symbols.h"
#include "ir/traits.h"
#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::Root;
using From = passes::Partition::Saved::From;
namespace variables = torch::autograd::impl;

at::Tensor with_layout(const at::Tensor& tensor, const ir::Type& symbolic,
                       ir::SymbolValues symbols) {
  const ir::Type type = ir::specialized(symbolic, symbols);
  const bool fits = !capture::unsupported_kind(tensor) && runtime::type_of(tensor) == type;
  // Through the dispatcher, so that a recording which this node is spliced into sees it made.
  return fits
             ? tensor
             : at::empty_strided(type.sizes, type.strides, runtime::options_of(type)).copy_(tensor);
}

bool takes_gradients(const Backward& backward, const variable_list& gradients) {
  for (int i = 0; i < std::ssize(gradients); ++i) {
    if (gradients[i].defined() != backward.program.signature().root_of_argument(i).has_value()) {
      return false;
    }
  }
  return true;
}

bool bind(const Backward& backward, bool has_host_code, const variable_list& gradients,
          RootLookup root_at, BoundTensors& bound, std::string* reason) {
  const Signature& signature = backward.program.signature();
  Tensors arguments;
  for (const at::Tensor& gradient : gradients) {
    const std::optional<int> root = signature.root_of_argument(static_cast<int>(arguments.size()));
    const auto is_same = [&](const at::Tensor& other) { return other.is_same(gradient); };
    const bool needs_alias =
        gradient.defined() && (gradient.requires_grad() || std::ranges::any_of(arguments, is_same));
    arguments.push_back(needs_alias ? gradient.tensor_data() : gradient);
    // PyTorch's own formulas give the same values in any layout.
    if (root && !has_host_code &&
        ir::specialized(signature.roots()[*root].region.type, bound.symbols).is_dense() &&
        !capture::unsupported_kind(gradient)) {
      arguments.back() =
          with_layout(arguments.back(), signature.roots()[*root].region.type, bound.symbols);
    }
  }
  for (const std::optional<int> root : backward.roots) {
    const bool is_wanted =
        signature.root_of_argument(static_cast<int>(arguments.size())).has_value();
    arguments.push_back(is_wanted && root ? root_at(*root) : at::Tensor());
  }
  return signature.bind(arguments, bound, reason);
}

bool suits_the_pass(const Backward& backward) {
  const capture::Modes modes = capture::Modes::current();
  return !c10::GradMode::is_enabled() && backward.modes.autocast == modes.autocast &&
         backward.modes.has_settings_of(modes) &&
         (!backward.watched.holds || backward.watched.holds());
}

/// With one result and a program for its pass, all is known that eager saves.
bool may_be_saved(const Variant& variant, int output) {
  return variant.backwards.empty() || variant.boundary.value().results.size() > 1 ||
         std::ranges::count(variant.backwards.front().kept_outputs, output) > 0;
}

bool is_whole(const std::vector<bool>& wanted) { return std::ranges::count(wanted, false) == 0; }

bool saves_nothing(const Backward& backward) {
  return backward.saved.empty() && backward.kept_roots.empty() && backward.kept_outputs.empty();
}

/// Whether running it may do more than give gradients.
bool has_effects(const Program& program) {
  const auto is_custom = [](const ir::Node& node) {
    return node.op == ir::Op::Call &&
           (node.call().effect == ir::Effect::Ordered || ir::is_custom_op(node.call().name));
  };
  return program.has_assignments() || !program.generators().empty() ||
         std::ranges::any_of(program.signature().memory(), &capture::Wiring::Memory::written) ||
         std::ranges::any_of(program.compiled().graph->nodes(), is_custom);
}

}  // namespace

CompiledBackward::CompiledBackward(const std::shared_ptr<ProgramCache>& programs,
                                   VariantRef variant, const BoundTensors& bound,
                                   StartingState start)
    : CallBackward({variant, &variant->boundary.value()}),
      programs_(programs),
      variant_(std::move(variant)),
      symbols_(bound.symbols),
      start_(std::move(start)),
      calls_(bound.calls),
      memo_(bound.memo) {
  const auto roots = variant_->program.signature().roots();
  roots_.reserve(roots.size());
  for (size_t i = 0; i < roots.size(); ++i) {
    const at::Tensor& root = bound.roots[i];
    at::Tensor held;
    if (root.defined() && roots[i].source != Root::Source::Grad) {
      held = roots[i].same_as                         ? roots_[*roots[i].same_as].tensor
             : roots[i].source == Root::Source::State ? root
                                                      : stand_in(root);
    }
    // A write to the part of a sparse tensor counts against the whole.
    const bool is_part =
        held.defined() && roots[i].source == Root::Source::Part && !roots[i].same_as;
    const size_t versioned = is_part ? roots[i].index : i;
    if (is_part && !held.is_inference() && !bound.roots[versioned].is_inference()) {
      held = root.tensor_data();
      variables::set_version_counter(held, variables::version_counter(bound.roots[versioned]));
    }
    const Root& original = roots[roots[versioned].same_as.value_or(versioned)];
    roots_.push_back(
        {std::move(held), version_of(bound.roots[versioned]) + original.version_bumps});
  }
  start_->note_draws(*variant_);
}

void CompiledBackward::save(const BoundTensors& bound, std::shared_ptr<HookRecord> hooks) {
  for (int i = 0; i < std::ssize(variant_->captured->outputs()); ++i) {
    const at::Tensor& output = bound.outputs[i];
    outputs_.push_back({variables::version_counter(output), version_of(output)});
    if (!hooks && may_be_saved(*variant_, i)) {
      const capture::ByteRange all{.size = static_cast<int64_t>(output.storage().nbytes())};
      outputs_.back().memory.emplace(output.storage(), all, capture::MemoryWatch::Keeps::Hash);
    }
  }
  hook_record_ = std::move(hooks);
  if (hook_record_ && !hook_record_->is_checkpoint()) {
    hooks_ = at::SavedTensorDefaultHooks::get_tls_state();
  }
  saved_.reserve(variant_->saved.size());
  for (const auto& [from, index] : variant_->saved) {
    // An output may be a result, which is about to own this call.
    const at::Tensor tensor = from == From::Input
                                  ? variant_->program.memory_tensor(bound, index).tensor_data()
                                  : bound.outputs[index].tensor_data();
    if (hooks_) {
      fingerprints_.emplace_back(tensor);
    }
    saved_.emplace_back(tensor, /*is_output=*/false);
  }
  // A checkpoint recomputes only when something is unpacked.
  if (hook_record_ && hook_record_->is_checkpoint() && variant_->backwards.empty()) {
    saved_.emplace_back(runtime::allocate_tensor(ir::Type::contiguous(ir::DType::F32, {})),
                        /*is_output=*/false);
  }
  unpacked_in_.resize(hook_record_ ? saved_.size() : 0, -1);
}

void CompiledBackward::list_edges(edge_list& edges) const {
  CallBackward::list_edges(edges);
  for (const Watched& root : roots_) {
    if (root.tensor.defined() && variables::grad_fn_unsafe(root.tensor) != nullptr) {
      edges.emplace_back(variables::grad_fn_unsafe(root.tensor)->getptr(), 0);
    }
  }
}

void CompiledBackward::note_updates() const {
  // Nobody asked for a call that descent chose, so it pays to keep a rerun possible.
  const std::shared_ptr<ProgramCache> programs = programs_.lock();
  const bool is_chosen = programs && programs->settings().demand() == Demand::Chosen;
  if (start_) {
    start_->note_updates(
        [this](int root) { return version_of(roots_[root].tensor) != roots_[root].version; },
        /*keeps_copying=*/is_chosen);
  }
}

void CompiledBackward::drop_all() {
  note_updates();
  saved_.clear();
  outputs_.clear();
  roots_.clear();
  weak_arguments_ = {};
  start_.reset();
  calls_.clear();
  memo_.reset();
  hooks_.reset();
}

/// Eager has freed its inputs by now, and a result that lives on, such as a metric in a running
/// total, must not keep them. The few passes that eager still allows work while the caller keeps
/// the inputs alive.
void CompiledBackward::weaken_arguments() {
  if (!weak_arguments_.empty()) {
    return;
  }
  start_.value().weaken_watches();
  for (WatchedOutput& output : outputs_) {
    output.memory.reset();
  }
  const auto roots = variant_->program.signature().roots();
  for (size_t i = 0; i < roots.size(); ++i) {
    const bool is_stand_in = roots[i].source == Root::Source::Argument && !roots[i].same_as &&
                             (!roots[i].facts.requires_grad || roots[i].facts.has_grad_fn);
    if (is_stand_in && roots_[i].tensor.defined()) {
      weak_arguments_.add(roots_[i].tensor);
    }
  }
  for (const at::Tensor& alias : start_.value().aliases()) {
    weak_arguments_.add(alias);
  }
}

/// Keeps only what a pass that eager would still allow may need.
void CompiledBackward::release(const std::vector<bool>& results, const Wanted& wanted) {
  // Eager lets a graph that saved nothing be run again.
  if (!start_ ||
      (!variant_->backwards.empty() && std::ranges::all_of(variant_->backwards, saves_nothing))) {
    return;
  }
  if (std::ranges::count(results, false) == 0 && is_whole(wanted)) {
    drop_all();
    return;
  }
  releases_.push_back({results, wanted});
  bool may_rerun = false;
  bool may_replay = false;
  for (size_t result = 0; result < results.size(); ++result) {
    const auto went_through = [&](const Release& release) {
      return release.results[result] && is_whole(release.wanted);
    };
    if (is_alive(result) && std::ranges::none_of(releases_, went_through)) {
      may_rerun = true;
      may_replay = may_replay || !may_meet_freed_nodes(result);
    }
  }
  // The log of custom ops holds what they returned.
  const bool is_freed = !may_replay && is_whole(wanted);
  if (!may_rerun || (is_freed && !calls_.empty())) {
    drop_all();
  } else if (!may_replay) {
    saved_.clear();
    if (is_freed) {
      weaken_arguments();
    }
  }
}

bool CompiledBackward::has_saved() const {
  return start_ && weak_arguments_.empty() && saved_.size() == variant_->saved.size();
}

std::optional<std::string> CompiledBackward::modification(const Backward& backward) const {
  const auto message = [this](const ir::Type& symbolic, int64_t version, int64_t expected) {
    const ir::Type type = ir::specialized(symbolic, symbols_);
    return concat(
        "one of the variables needed for gradient computation has been modified by an inplace "
        "operation: [",
        runtime::borrow_tensor(nullptr, type).toString(), " ", c10::IntArrayRef(type.sizes),
        "] is at version ", version, "; expected version ", expected, " instead.");
  };
  // What saved-tensor hooks have packed is safe from later changes, in eager too.
  if (hook_record_) {
    return std::nullopt;
  }
  for (const int root : backward.kept_roots) {
    if (const auto& [tensor, version] = roots_[root];
        tensor.defined() && version_of(tensor) != version) {
      return message(runtime::type_of(tensor), version_of(tensor), version);
    }
  }
  const ir::Graph& forward = *variant_->captured;
  for (const int output : backward.kept_outputs) {
    if (const WatchedOutput& kept = outputs_[output]; kept.is_modified()) {
      return message(forward.type(forward.outputs()[output]), kept.counter.current_version(),
                     kept.version);
    }
  }
  return std::nullopt;
}

bool CompiledBackward::sees_changed_data(const Backward& backward) const {
  // A checkpoint computes everything again from the new values, and so does the program under it.
  if (hook_record_ && hook_record_->is_checkpoint()) {
    return false;
  }
  const ir::SizeScope sizes(symbols_);
  return start_.value().has_changed(backward.kept_roots,
                                    [this](int root) { return roots_[root].tensor; }) ||
         std::ranges::any_of(backward.kept_outputs,
                             [this](int output) { return outputs_[output].has_changed(); });
}

uint64_t CompiledBackward::inline_key() const {
  // Which of the backwards can run takes the low bits.
  uint64_t usable = 0;
  for (const Backward& backward : variant_->backwards) {
    const bool runs = has_saved() && suits_the_pass(backward);
    if (runs && (!backward.program.generators().empty() || backward.program.has_assignments() ||
                 backward.program.compiled().has_pieces() || backward.watched.warn ||
                 modification(backward) || sees_changed_data(backward))) {
      return 0;
    }
    usable = 2 * usable + (runs ? 1 : 0);
  }
  return usable == 0 || hooks_ ? 0 : (variant_->id << 16U) | usable;
}

std::vector<at::Tensor> CompiledBackward::roots_read() const {
  const auto gradients = static_cast<int>(boundary().results.size());
  std::vector<at::Tensor> tensors;
  for (const Backward& backward : variant_->backwards) {
    const Signature& signature = backward.program.signature();
    for (const capture::Wiring::Memory& memory : signature.memory()) {
      for (const auto& [index, distance] : memory.roots) {
        const Root& root = signature.roots()[index];
        if (root.source != Root::Source::Argument || root.index < gradients) {
          continue;
        }
        if (const std::optional<int> forward_root = backward.roots[root.index - gradients]) {
          tensors.push_back(roots_[*forward_root].tensor);
        }
      }
    }
  }
  return tensors;
}

std::optional<variable_list> CompiledBackward::run_compiled(variable_list& gradients,
                                                            const Wanted& wanted,
                                                            Handover* handover) {
  if (has_eager_graph()) {
    return std::nullopt;
  }
  TORCH_CHECK(start_, torch::autograd::ERR_BACKWARD_TWICE);
  if (std::ranges::none_of(gradients, &at::Tensor::defined) && !boundary().has_host_code) {
    return variable_list(boundary().roots.size());
  }
  if (!releases_.empty() && may_meet_freed_nodes(gradients)) {
    // Only a rerun could show that the freed nodes had saved nothing, which is rare.
    TORCH_CHECK(weak_arguments_.restore() && !changed_input() && !has_outlived_update_,
                torch::autograd::ERR_BACKWARD_TWICE);
    return std::nullopt;
  }
  if (has_saved() && std::ranges::any_of(variant_->backwards, [this](const Backward& backward) {
        return !modification(backward) && sees_changed_data(backward);
      })) {
    return std::nullopt;
  }
  if (std::optional<variable_list> results = replay(gradients, wanted, handover)) {
    return results;
  }
  if (handover != nullptr && handover->has_begun()) {
    return std::nullopt;
  }
  const std::shared_ptr<ProgramCache> programs = programs_.lock();
  const bool records = programs && !c10::GradMode::is_enabled() &&
                       programs->holds(variant_.get()) && variant_->policy.may_be_replaced() &&
                       !(hook_record_ && hook_record_->is_lossy()) &&
                       !skips_host_code(gradients, wanted);
  return records ? record_again(*programs, gradients, wanted) : std::nullopt;
}

std::optional<variable_list> CompiledBackward::replay(const variable_list& gradients,
                                                      const Wanted& wanted, Handover* handover) {
  std::string reason;
  BoundTensors bound{.symbols = symbols_};
  const auto root_at = [this](int root) { return roots_[root].tensor; };
  if (const Backward* backward =
          has_saved() ? find_backward(*variant_, gradients, root_at, bound, &reason) : nullptr) {
    return skips_host_code(gradients, wanted) && has_effects(backward->program)
               ? std::nullopt
               : run_program(*backward, bound, handover);
  }
  if (const auto programs = programs_.lock(); programs && !reason.empty()) {
    programs->note("a backward pass ran eagerly: " + reason);
  }
  return std::nullopt;
}

std::optional<variable_list> CompiledBackward::run_program(const Backward& backward,
                                                           BoundTensors& bound,
                                                           Handover* handover) {
  const std::optional<std::string> error = modification(backward);
  TORCH_CHECK(!error, *error);
  const Program& program = backward.program;
  const ir::Graph& graph = *program.compiled().graph;
  for (const int saved : backward.saved) {
    const at::Tensor tensor = saved_[saved].unpack();
    if (hook_record_) {
      unpacked_in_[saved] = torch::autograd::get_current_graph_task_id();
    }
    if (hooks_ && !fingerprints_[saved].matches(tensor)) {
      hook_record_->note(/*passed=*/false);
      return std::nullopt;
    }
    // An unpack hook may return any layout.
    bound.leading.push_back(
        with_layout(tensor, graph.type(graph.inputs()[bound.leading.size()]), symbols_));
  }
  bound.watched = backward.watched.holds ? &backward.watched : nullptr;
  const std::shared_ptr<ProgramCache> programs = programs_.lock();
  const auto hand_over = [&](int piece) {
    handover->offer({bound.results.data(), boundary().roots.size()}, [&](const at::Tensor& leaf) {
      return program.reads_after(piece, leaf, bound);
    });
  };
  const Program::Callbacks callbacks{
      .after_piece = handover != nullptr ? CompiledGraph::AfterPiece(hand_over) : nullptr};
  if (program.replay(bound, programs ? &programs->counters() : nullptr, callbacks).failure) {
    return std::nullopt;
  }
  if (backward.watched.warn) {
    backward.watched.warn();
  }
  const auto first = std::make_move_iterator(bound.results.begin());
  return variable_list(first, first + std::ssize(boundary().roots));
}

const Backward* find_backward(const Variant& variant, const variable_list& gradients,
                              RootLookup root_at, BoundTensors& bound, std::string* reason) {
  for (const Backward& backward : variant.backwards) {
    if (takes_gradients(backward, gradients) && suits_the_pass(backward) &&
        bind(backward, variant.boundary.value().has_host_code, gradients, root_at, bound, reason)) {
      return &backward;
    }
    bound.roots.clear();
  }
  return nullptr;
}

}  // namespace stoker::driver
