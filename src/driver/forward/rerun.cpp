// The part of a replayed forward's backward that runs the forward again. It edits PyTorch's private
// autograd graph.

#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include <c10/core/DeviceGuard.h>
#include <deque>
#include "capture/logged_call.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "driver/forward/boundary.h"
#include "driver/forward/compiled_backward.h"
#include "driver/forward/recorded_backward.h"
#include "driver/program/aliases.h"
#include "runtime/aten_types.h"
#include "runtime/plain_dispatch.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::Root;
namespace variables = torch::autograd::impl;

thread_local bool rerunning = false;

/// Gives leaves the `requires_grad` that they had at a call. The destructor restores that and their
/// `.grad`.
class BorrowedLeaves {
 public:
  void borrow(const at::Tensor& tensor, bool requires_grad) {
    if (tensor.defined() && tensor.is_leaf() && (requires_grad || tensor.requires_grad())) {
      leaves_.push_back({tensor, tensor.grad(), tensor.requires_grad()});
      tensor.set_requires_grad(requires_grad);
    }
  }
  BorrowedLeaves() = default;
  BorrowedLeaves(const BorrowedLeaves&) = delete;
  BorrowedLeaves& operator=(const BorrowedLeaves&) = delete;
  ~BorrowedLeaves() {
    for (auto& [tensor, grad, requires_grad] : std::views::reverse(leaves_)) {
      tensor.mutable_grad() = std::move(grad);
      tensor.set_requires_grad(requires_grad);
    }
  }

 private:
  struct Leaf {
    at::Tensor tensor;
    at::Tensor grad;
    bool requires_grad;
  };
  std::vector<Leaf> leaves_;
};

}  // namespace

struct CompiledBackward::Rerun {
  /// By root of the variant.
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> results;
  /// Set if it was recorded.
  std::optional<capture::Trace> trace;
  std::optional<Boundary> boundary;
};

at::Tensor stand_in(const at::Tensor& argument) {
  if ((argument.requires_grad() && argument.is_leaf()) || engine::has_lost_history(argument)) {
    return argument;
  }
  at::Tensor alias = argument.tensor_data();
  if (argument.requires_grad()) {
    variables::set_gradient_edge(alias, variables::gradient_edge(argument));
  }
  return alias;
}

void CompiledBackward::unpack_the_rest() {
  const int task = torch::autograd::get_current_graph_task_id();
  for (size_t i = 0; hook_record_ && i < saved_.size(); ++i) {
    if (std::exchange(unpacked_in_[i], task) != task) {
      saved_[i].unpack();
    }
  }
}

std::optional<int> CompiledBackward::changed_input() {
  const ir::SizeScope sizes(symbols_);
  const Signature& signature = variant_->program.signature();
  for (size_t stretch = 0; stretch < signature.memory().size(); ++stretch) {
    const capture::Wiring::Memory& memory = signature.memory()[stretch];
    if (memory.written || start_.value().covers(stretch)) {
      continue;
    }
    for (const auto& [root, distance] : memory.roots) {
      const auto& [tensor, version] = roots_[root];
      if (tensor.defined() && version_of(tensor) != version) {
        if (!start_.value().cover_update(stretch, tensor, version)) {
          return root;
        }
        has_outlived_update_ = true;
      }
    }
  }
  return start_.value().cover_changes([this](int root) { return roots_[root].tensor; });
}

std::string CompiledBackward::function_name() const {
  const std::shared_ptr<ProgramCache> programs = programs_.lock();
  return programs ? programs->settings().name : "the compiled forward";
}

void CompiledBackward::charge_rerun() const {
  if (const auto programs = programs_.lock(); variant_->policy.note_loss() && programs) {
    programs->note(
        "calls run eagerly for a while, since most of their backward passes need a rerun");
  }
}

void CompiledBackward::prepare_eager_graph() {
  if (has_eager_graph()) {
    return;
  }
  TORCH_CHECK(start_, torch::autograd::ERR_BACKWARD_TWICE);
  charge_rerun();
  rerun(/*records=*/false);
}

CompiledBackward::Rerun CompiledBackward::rerun(bool records) {
  const ir::SizeScope sizes(symbols_);
  TORCH_CHECK(weak_arguments_.restore(), torch::autograd::ERR_BACKWARD_TWICE);
  const std::optional<int> changed = changed_input();
  TORCH_CHECK(!changed, "stoker: this backward pass needs ", function_name(),
              " to run again eagerly, but ",
              capture::label(variant_->program.signature().roots(), *changed),
              " has been modified by an inplace operation since. Change it after the backward "
              "pass, pass the function a clone, or keep it out with @stoker.disable.");
  if (const auto programs = programs_.lock(); has_outlived_update_ && programs) {
    // Later calls would have no copy. A recording would run nodes that the update has spoilt.
    programs->note_refusal(update_refusal(), Severity::Lasting);
    programs->withdraw(variant_.get());
    records = false;
  }
  capture::refuse({.cause = "it runs a backward pass that a compiled forward has no program for",
                   .remedy = "This passes once that backward is compiled."},
                  /*is_transient=*/true);
  const capture::Interception unrecorded(nullptr);
  if (const std::shared_ptr<ProgramCache> programs = programs_.lock()) {
    programs->counters().add(records ? &Stats::recordings : &Stats::eager_calls);
  }

  unpack_the_rest();

  using enum DrawRewind::Generators;
  const bool prefers_shared = records || boundary().has_host_code || !calls_.empty();
  std::optional<Rerun> rerun = try_rerun(records, prefers_shared ? Shared : Private);
  if (!rerun) {
    rerun = try_rerun(/*records=*/false, prefers_shared ? Private : Shared);
  }
  TORCH_CHECK(rerun,
              "stoker: this backward pass ran its compiled forward again, which drew other random "
              "numbers than before. If another thread draws meanwhile, give it a torch.Generator "
              "of its own.");
  apply_releases(*rerun);
  drop_all();
  return std::move(*rerun);
}

std::optional<CompiledBackward::Rerun> CompiledBackward::try_rerun(
    bool records, DrawRewind::Generators generators) {
  Rerun rerun;
  const Rewind rewind(start_.value());
  const DrawRewind draws(*start_, generators);
  BorrowedLeaves leaves;
  const auto roots = variant_->program.signature().roots();
  for (size_t i = 0; i < roots.size(); ++i) {
    leaves.borrow(roots_[i].tensor, roots[i].facts.requires_grad);
    rerun.roots.push_back(roots_[i].tensor);
  }
  // The function gives these a new history, and a rerun that throws may be tried again.
  for (const int position : boundary().overwritten) {
    const int root = variant_->program.results()[boundary().results[position]].is_root.value();
    rerun.roots[root] = stand_in(rerun.roots[root]);
  }
  edge_list edges;
  for (const int root : boundary().roots) {
    edges.push_back(variables::gradient_edge(rerun.roots[root]));
  }
  const at::ThreadLocalStateGuard restore{at::ThreadLocalState()};
  const auto restore_settings =
      c10::make_scope_exit([now = capture::Modes::current()] { now.install_settings(); });
  variant_->modes.install();
  variant_->modes.install_settings();
  // On autograd's thread, the current device is the node's.
  const auto current = variant_->program.signature().current_devices();
  const std::deque<c10::DeviceGuard> devices(current.begin(), current.end());
  const runtime::WarningLog given_by_the_replay(runtime::WarningLog::kMute);
  const capture::Isolation isolation;
  if (records) {
    capture::Recorder recorder([] { return capture::Location{}; });
    recorder.sizes().generalize(variant_->program.signature().symbols().as_model());
    call_again(rerun, &recorder);
    rerun.trace = std::move(recorder).finish(rerun.results);
  } else {
    if (hooks_) {
      at::SavedTensorDefaultHooks::set_tls_state(*hooks_);
    }
    call_again(rerun, nullptr);
  }
  // The replay's `BorrowedGenerators` does not account for what custom ops drew.
  const auto drew = [](const auto& call) { return !call->draws.empty(); };
  if (std::ranges::none_of(calls_, drew) && !draws.matches_replay()) {
    return std::nullopt;
  }
  set_eager_graph(graph_of(rerun, std::move(edges)));
  return rerun;
}

void CompiledBackward::call_again(Rerun& rerun, capture::Recorder* recorder) const {
  const Signature& signature = variant_->program.signature();
  Tensors arguments;
  for (int i = 0; i < signature.arguments(); ++i) {
    const std::optional<int> root = signature.root_of_argument(i);
    arguments.push_back(root ? rerun.roots[*root] : at::Tensor());
    if (recorder != nullptr) {
      recorder->roots().add_argument(arguments.back());
    }
  }
  for (size_t i = 0; recorder != nullptr && i < rerun.roots.size(); ++i) {
    if (const Root& root = signature.roots()[i];
        root.source == Root::Source::State && root.guarded) {
      recorder->roots().add_state(rerun.roots[i], root.name);
    }
  }
  const capture::RetryScope logged_calls(calls_);
  const capture::Interception interception(recorder);
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(rerunning, true)] { rerunning = outer; });
  const Tensors results = variant_->guard->rerun(arguments, memo_.get());
  rerun.results.assign(results.begin(), results.end());
}

/// Also finds the boundary of a recorded rerun, if that is the variant's own.
InnerGraph CompiledBackward::graph_of(Rerun& rerun, edge_list roots) const {
  InnerGraph graph{.boundary = std::move(roots)};
  if (InnerGraph found; rerun.trace && !rerun.trace->refusal) {
    rerun.boundary = find_boundary(*rerun.trace, rerun.results, found);
    if (rerun.boundary &&
        (found.boundary != graph.boundary || rerun.boundary->results != boundary().results)) {
      rerun.boundary.reset();
    }
  }
  // The host knows nothing of the results that stand for overwritten roots and for bases.
  const auto described = variant_->program.results();
  std::vector<at::Tensor>& results = rerun.results;
  results.resize(std::max(results.size(), described.size()));
  for (size_t i = 0; i < described.size(); ++i) {
    if (const std::optional<int> root = described[i].is_root; root && !results[i].defined()) {
      results[i] = rerun.roots[*root];
    }
    if (const std::optional<int> base = described[i].view_of_result;
        base && !results[*base].defined() && results[i].defined()) {
      results[*base] = results[i]._base();
    }
  }
  for (const int result : boundary().results) {
    TORCH_CHECK(results[result].defined() && results[result].requires_grad(),
                "stoker: this backward pass ran its compiled forward again, which gave other "
                "results than before. Change what it reads only after the backward pass.");
    graph.roots.push_back(variables::gradient_edge(results[result]));
  }
  return graph;
}

/// Does to a rerun what has been done to the call since, so that it gives eager's errors.
void CompiledBackward::apply_releases(const Rerun& rerun) {
  const auto sources = variant_->program.sources();
  for (size_t i = 0; i < sources.size() && !hook_record_; ++i) {
    const std::optional<int> output = sources[i].output;
    const at::Tensor& result = rerun.results[i];
    if (!output || !result.defined()) {
      continue;
    }
    if (const WatchedOutput& given = outputs_[*output]; given.is_modified()) {
      variables::bump_version(result);
    } else if (given.has_changed() && capture::TensorCopy::can_take(result)) {
      const runtime::PlainDispatch plain;
      result.copy_(tensor_on(given.memory.value().storage(),
                             variant_->program.results()[i].region.type, sources[i].byte_offset));
    }
  }
  for (const auto& [results, wanted] : releases_) {
    InnerGraph used = eager_graph();
    used.wanted = wanted;
    for (size_t i = 0; i < results.size(); ++i) {
      used.roots[i] = results[i] ? used.roots[i] : Edge();
    }
    release_inner_graph(used);
  }
}

std::optional<variable_list> CompiledBackward::record_again(ProgramCache& programs,
                                                            variable_list& gradients,
                                                            const Wanted& wanted) {
  Rerun again = rerun(/*records=*/true);
  if (!again.trace) {
    charge_rerun();
    return std::nullopt;
  }
  const capture::Interception unrecorded(nullptr);
  capture::Trace& trace = again.trace.value();
  trace.guards_grads = variant_->program.signature().guards_grads();
  if (!trace.guards_grads) {
    capture::unguard_unused_grads(trace);
  }
  std::optional<Capture> forward;
  // The new variant takes over the guard, which is valid for one graph only.
  if (!again.boundary || !trace.complete ||
      !trace.symbols.is_like(variant_->program.signature().symbols()) ||
      !programs.try_compile(variant_->program.signature().symbols(),
                            [&] { forward.emplace(std::move(trace), variant_->guard, 0); }) ||
      ir::digest(*forward->graph) != ir::digest(*variant_->captured)) {
    charge_rerun();
    return std::nullopt;
  }
  forward->boundary = std::move(again.boundary);
  forward->boundary->has_host_code |= boundary().has_host_code;
  forward->key = variant_->key;
  forward->outline = variant_->outline;

  const std::vector<at::Tensor> roots = lock_roots(forward->trace);
  Predecessor predecessor{.variant = variant_};
  for (const at::Tensor& root : again.roots) {
    const auto found =
        std::ranges::find_if(roots, [&](const at::Tensor& other) { return other.is_same(root); });
    predecessor.roots.push_back(root.defined() && found != roots.end()
                                    ? std::optional<int>(found - roots.begin())
                                    : std::nullopt);
  }
  // More than one layout may turn up, so record one that any gradient can be copied to.
  for (at::Tensor& gradient : gradients) {
    if (!variant_->backwards.empty() && !boundary().has_host_code && gradient.defined() &&
        !gradient.is_non_overlapping_and_dense()) {
      gradient = gradient.contiguous();
    }
  }
  InnerGraph inner = eager_graph();
  inner.wanted = wanted;
  RecordedPass pass = record_backward(programs, *forward, std::move(inner), roots,
                                      std::move(gradients), keeps_graph(), predecessor);
  if (!pass.variant) {
    charge_rerun();
  }
  return std::move(pass.gradients);
}

bool is_rerunning() { return rerunning; }

}  // namespace stoker::driver
