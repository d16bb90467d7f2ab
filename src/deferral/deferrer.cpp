#include "deferral/deferrer.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>

#include "capture/roots.h"
#include "capture/schema.h"
#include "deferral/exposure.h"
#include "deferral/runner.h"
#include "deferral/segment_call.h"
#include "driver/variants/program_cache.h"
#include "engine/graph_walk.h"
#include "runtime/devices.h"

namespace stoker::deferral {
namespace {

thread_local Deferrer* current_deferrer = nullptr;

/// The step that stands for the graph of a backward pass. It takes the gradients that the pass
/// starts from, and those that the leaves have.
const Operation& backward_marker() {
  using enum Operation::Parameter::Access;
  static const Operation& marker = *new Operation{.name = "a backward pass",
                                                  .parameters = {{Reads}, {Writes}},
                                                  .routine = [](Stack& /*stack*/) {}};
  return marker;
}

/// Enough for batches that are padded to a few dozen lengths.
constexpr int kMostShortcuts = 32;

/// The segment is at the start of the pass.
bool is_worth_a_shortcut(const Segment& segment, const BackwardGraph& graph) {
  int count = 0;
  int at_these_sizes = 0;
  for (const Shortcut* one = segment.position().first_shortcut.get(); one != nullptr;
       one = one->next) {
    ++count;
    at_these_sizes += one->has_sizes_of(segment, graph) ? 1 : 0;
  }
  return count < kMostShortcuts && !driver::DeferralPolicy::keeps_changing(at_these_sizes);
}

std::optional<std::string> foreign_kind_among(c10::ArrayRef<c10::IValue> arguments) {
  for (const at::Tensor& tensor : capture::operands_among(arguments)) {
    // These have no contents, and come from autograd's formulas.
    if (auto kind = tensor.is_meta() || tensor._is_zerotensor() ? std::nullopt
                                                                : capture::foreign_kind(tensor)) {
      return kind;
    }
  }
  return std::nullopt;
}

}  // namespace

Deferrer::Deferrer(std::shared_ptr<OpTree> tree, driver::Function& function,
                   const capture::Location& where)
    : function_(function),
      where_(where),
      segment_(std::move(tree), claim_),
      was_multithreading_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  history_.restart();
  watched_.emplace(static_cast<Pending&>(*this));
  diversion_.emplace(static_cast<capture::OpSink*>(this));
  current_deferrer = this;
  // If the function calls `exit`, its ops must run before what they need is destroyed.
  thread_local const struct AtExit {
    ~AtExit() {
      if (current_deferrer != nullptr) {
        current_deferrer->stop_for_exit();
      }
    }
  } at_exit;
}

void Deferrer::stop_for_exit() noexcept {
  try {
    abandon();
  } catch (const std::exception& error) {
    TORCH_WARN(error.what());
  }
  diversion_.reset();
  watched_.reset();
  current_deferrer = nullptr;
}

Deferrer::~Deferrer() {
  current_deferrer = nullptr;
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreading_);
}

Deferrer* Deferrer::of_this_thread() { return current_deferrer; }
Deferrer* Deferrer::active() { return capture::Diversion::is_on() ? current_deferrer : nullptr; }

void Deferrer::take(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  const Operation& operation = Operation::of(op);
  const auto arguments = torch::jit::last(stack, operation.parameters.size());
  const auto run = [&] {
    const Undeferred undeferred;
    op.redispatchBoxed(keys, &stack);
  };
  switch (const Handling handling = operation.handling_for(arguments)) {
    case Handling::InParts:
      return op.redispatchBoxed(keys, &stack);
    case Handling::Immediate:
      take_view(operation, arguments, run);
      if (operation.host_may_fill) {
        latest_empty_ = storage_in(stack.back().toTensor());
      }
      return;
    case Handling::Opaque:
      cut(operation.name);
      history_.restart();
      ++tally_.eager_ops;
      return run();
    case Handling::Alone:
    case Handling::Deferred:
      key_.describe(operation, arguments);
      if (fills_literal()) {
        return run();
      }
      key_.can_wait = key_.can_wait && handling == Handling::Deferred;
      take_described(stack, run);
  }
}

void Deferrer::take_view(const Operation& operation, c10::ArrayRef<c10::IValue> arguments,
                         c10::function_ref<void()> run) {
  const bool is_foreign = !arguments.empty() && capture::is_operand(arguments[0]) &&
                          !is_plain(*arguments[0].toTensor().unsafeGetTensorImpl());
  if (is_foreign || history_.has_new_node()) {
    key_.describe(operation, arguments);
    // A view of a sparse tensor may well compute.
    if (is_foreign) {
      return run_alone(arguments, run);
    }
    history_.note_view(key_);
  }
  run();
}

/// `torch::tensor({1, 2})` asks for an empty tensor, and sets each element with an op. That is the
/// host's work, as if it had used a pointer.
bool Deferrer::fills_literal() const {
  return key_.tensors.size() == 1 && key_.tensors[0].storage == latest_empty_ &&
         key_.tensors[0].tensor->dim() == 0 && key_.operation->name == "aten::fill_" &&
         segment_.slots().find(*latest_empty_) < 0 && !Claim::on(*key_.tensors[0].storage) &&
         !history_.has_new_node();
}

void Deferrer::take_routine(const Operation& routine, Stack& stack, std::function<void()> undo) {
  key_.describe(routine, stack);
  const auto run = [&] {
    const Undeferred undeferred;
    const runtime::PlainDispatch plain;
    call_routine(routine, stack);
  };
  try {
    if (!take_described(stack, run)) {
      return;
    }
  } catch (...) {
    undo();
    throw;
  }
  const std::scoped_lock lock(claim_.mutex);
  segment_.on_failure(std::move(undo));
}

bool Deferrer::take_described(Stack& stack, c10::function_ref<void()> run) {
  const Operation& operation = *key_.operation;
  const auto arguments = torch::jit::last(stack, operation.parameters.size());
  wait_for_rivals();
  if (!key_.can_wait || will_fail(arguments)) {
    run_alone(arguments, run);
    return false;
  }
  const auto stream =
      key_.device.is_cpu() ? std::nullopt : std::optional(runtime::current_stream(key_.device));
  if (!segment_.suits(key_.settings, stream)) {
    const std::optional<c10::Stream> before = segment_.stream();
    cut("a change of settings or of the stream");
    // The host may have made the new stream wait for an event that came before these ops.
    if (before && stream && before != stream) {
      before->synchronize();
    }
  }
  if (operation.draws && !segment_.draws()) {
    watch_generators_like(runtime::default_generator(key_.device));
  }
  const bool runs_at_once = std::ranges::any_of(key_.tensors, [](const OpKey::Tensor& tensor) {
    return (tensor.is_written || !tensor.tensor->is_cpu()) && is_exposed(*tensor.storage);
  });

  std::unique_lock lock(claim_.mutex);
  segment_.adopt(key_.settings, stream);
  const Segment::Fate fate = segment_.take(key_, stack, !runs_at_once, run, lock);
  lock.unlock();
  if (fate == Segment::Fate::Declined) {
    run_alone(arguments, run);
  } else if (fate == Segment::Fate::RanAlone) {
    follow_pending_ops();
  }
  if (fate != Segment::Fate::Accepted) {
    return false;
  }
  history_.note_step(segment_.position(), key_);
  if (const engine::Node* node = walked_ ? engine::current_node() : nullptr) {
    walked_->emplace_back(&segment_.position(), node->sequence_nr());
  } else {
    walked_.reset();
  }
  if (runs_at_once) {
    cut("a use of memory whose address the host has had");
  } else if (driver::DeferralPolicy::is_too_long(segment_.position().depth) ||
             (!segment_.position().is_in_backward && segment_.slots().holds_too_much())) {
    cut("the length of the call, or the memory that its ops keep alive");
  }
  return !segment_.is_empty();
}

bool Deferrer::will_fail(c10::ArrayRef<c10::IValue> arguments) {
  // The indices of a backward pass have been through its forward.
  if (key_.operation->will_fail == nullptr || torch::autograd::get_current_graph_task_id() != -1) {
    return false;
  }
  const Undeferred undeferred;
  const runtime::PlainDispatch plain;
  return key_.operation->will_fail(arguments, [&](const at::Tensor& indices) {
    const std::scoped_lock lock(claim_.mutex);
    return segment_.foresee(indices);
  });
}

void Deferrer::run_alone(c10::ArrayRef<c10::IValue> arguments, c10::function_ref<void()> run) {
  if (!key_.can_wait && !tally_.foreign_kind) {
    const Unwatched unwatched;
    tally_.foreign_kind = foreign_kind_among(arguments);
    if (tally_.foreign_kind) {
      capture::Refusal refusal = capture::unsupported_tensor_refusal(*tally_.foreign_kind);
      refusal.where = where_;
      driver::throw_if_required(function_.programs().settings(), refusal);
    }
  }
  follow_pending_ops();
  run();
}

/// Cuts the segment if the op of `key_`, which is no step of it, depends on one that is.
void Deferrer::follow_pending_ops() {
  const Operation& operation = *key_.operation;
  const auto conflicts = [&](const OpKey::Tensor& tensor) {
    return (tensor.is_written || !operation.ignores_contents) &&
           segment_.slots().conflict(*tensor.storage, tensor.is_written);
  };
  if (key_.has_hidden_operands || (operation.draws && segment_.draws()) ||
      std::ranges::any_of(key_.tensors, conflicts)) {
    cut(operation.name);
  }
  // What it writes may have been saved, and the path does not show that.
  if (history_.has_new_node() || std::ranges::any_of(key_.tensors, &OpKey::Tensor::is_written)) {
    history_.restart();
  }
  walked_.reset();
  ++tally_.eager_ops;
}

void Deferrer::wait_for_rivals() const {
  if (!Claim::has_rivals()) {
    return;
  }
  for (const OpKey::Tensor& tensor : key_.tensors) {
    if (Claim* rival = Claim::on(*tensor.storage); rival != nullptr && rival != &claim_) {
      rival->settle(*tensor.storage, tensor.is_written);
    }
  }
}

void Deferrer::settle(const c10::StorageImpl& storage) {
  if (segment_.slots().conflict(storage, /*writes=*/true)) {
    cut("the host's access to a tensor's memory");
  }
}

void Deferrer::settle(const c10::GeneratorImpl& generator) {
  if (segment_.draws()) {
    const GeneratorLoan loan(generator);
    cut("the host's access to a generator");
  }
}

/// A node may have saved the tensor.
void Deferrer::note_set_data() {
  history_.restart();
  walked_.reset();
}

void Deferrer::settle_for_rival(const c10::StorageImpl& storage, bool writes) {
  if (segment_.defers() && segment_.slots().conflict(storage, writes)) {
    try {
      segment_.catch_up();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }
}

void Deferrer::cut(std::string_view cause, bool may_compile) {
  const std::scoped_lock lock(claim_.mutex);
  const int ops = segment_.position().depth;
  const auto start_anew = c10::make_scope_exit([&] {
    // The deleter of an input's memory may be the user's.
    const Undeferred undeferred;
    cause.empty() ? history_.restart() : history_.note_cut(segment_);
    segment_.reset();
    walked_.reset();
    passes_in_segment_ = 0;
  });
  if (ops > 0 && segment_.defers() && may_compile) {
    ++tally_.served_segments;
    (serve(segment_, function_, where_, cause) ? tally_.compiled_ops : tally_.eager_ops) += ops;
  } else if (ops > 0) {
    tally_.eager_ops += ops;
    segment_.catch_up();
  }
  if (failure_) {
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void Deferrer::finish(c10::function_ref<void()> look) {
  {
    const std::scoped_lock lock(claim_.mutex);
    const Undeferred undeferred;
    look();
  }
  cut("");
}

void Deferrer::abandon() { cut("", /*may_compile=*/false); }

engine::variable_list Deferrer::take_backward(const BackwardRequest& request) {
  tally_.ran_backward = true;
  if (driver::DeferralPolicy::is_a_loop(segment_.position().depth, passes_in_segment_)) {
    cut("the next turns of a loop");
  }
  ++passes_in_segment_;
  walked_.reset();
  const capture::Modes modes = capture::Modes::current();
  const bool is_watched = began_under_hooks_ || capture::has_saved_tensor_hooks() ||
                          request.forbids_sums ||
                          modes.refusal(/*function_modes_are_guarded=*/false);
  const auto graph = is_watched ? std::nullopt : BackwardGraph::of(request, history_);
  const Step* start = nullptr;
  std::vector<bool> had_gradient;
  if (graph) {
    // Another thread may be adding to the same gradients.
    auto leaves = graph->leaves;
    std::ranges::sort(leaves);
    c10::SmallVector<std::unique_lock<std::mutex>, 32> locks;
    for (torch::autograd::AccumulateGrad* leaf : leaves) {
      locks.emplace_back(engine::mutex_of(*leaf));
    }
    start = mark_backward(request, *graph, modes);
    if (start != nullptr && !request.keep_graph) {
      history_.note_freed(graph->nodes);
    }
    if (start != nullptr && skip_backward(*start, *graph)) {
      if (!request.keep_graph) {
        std::ranges::for_each(graph->nodes, &engine::Node::release_variables);
      }
      return {};
    }
    for (const torch::autograd::AccumulateGrad* leaf : graph->leaves) {
      had_gradient.push_back(leaf->variable.grad().defined());
    }
  }
  if (start != nullptr) {
    return walk_backward(request, *start, *graph, had_gradient);
  }
  // The path does not show what this pass frees.
  const auto forget = c10::make_scope_exit([this] { history_.restart(); });
  return engine::run_on_real_engine(request);
}

/// Null if the graph did not become a step.
const Step* Deferrer::mark_backward(const BackwardRequest& request, const BackwardGraph& graph,
                                    const capture::Modes& modes) {
  c10::List<at::Tensor> sums;
  sums.reserve(graph.leaves.size());
  for (const torch::autograd::AccumulateGrad* leaf : graph.leaves) {
    sums.push_back(leaf->variable.unsafeGetTensorImpl()->grad());
  }
  Stack stack{c10::List<at::Tensor>(request.gradients), std::move(sums)};
  key_.describe(backward_marker(), stack);
  key_.words.append(graph.words);
  key_.words.append({modes.switches, modes.included_keys, modes.excluded_keys});
  const int depth = segment_.position().depth;
  const bool is_step = key_.can_wait && take_described(stack, [&] { stack.clear(); });
  return is_step && segment_.position().depth == depth + 1 ? &segment_.position() : nullptr;
}

bool Deferrer::skip_backward(const Step& start, const BackwardGraph& graph) {
  const std::scoped_lock lock(claim_.mutex);
  for (const Shortcut* one = start.first_shortcut.get(); one != nullptr; one = one->next) {
    if (segment_.defers() && one->take(segment_, history_, graph)) {
      return true;
    }
  }
  return false;
}

engine::variable_list Deferrer::walk_backward(const BackwardRequest& request, const Step& start,
                                              const BackwardGraph& graph,
                                              const std::vector<bool>& had_gradient) {
  if (is_worth_a_shortcut(segment_, graph)) {
    walked_.emplace();
  }
  const auto stop = c10::make_scope_exit([this] { walked_.reset(); });
  engine::variable_list results = engine::run_on_real_engine(request);
  if (walked_ && !walked_->empty()) {
    if (auto shortcut = Shortcut::learn(segment_, *walked_, history_, graph, had_gradient)) {
      segment_.tree()->add(start, std::move(shortcut));
    }
  }
  return results;
}

}  // namespace stoker::deferral
