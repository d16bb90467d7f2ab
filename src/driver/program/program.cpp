// Uses the version counters and gradient edges of PyTorch's private autograd interface.

#include "driver/program/program.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/work_meter.h"
#include "driver/program/aliases.h"
#include "driver/program/borrowed_generators.h"
#include "driver/program/custom_calls.h"
#include "driver/program/donation.h"
#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "runtime/devices.h"
#include "support/torch_version.h"

namespace stoker::driver {
namespace {

using capture::Assignment;
using capture::Result;
namespace variables = torch::autograd::impl;

void mark_freed(const at::Tensor& tensor) {
  auto node = make_node<torch::autograd::Error>(torch::autograd::ERR_BACKWARD_TWICE);
  const uint32_t input = node->add_input_metadata(tensor);
  variables::set_gradient_edge(tensor, {std::move(node), input});
}

/// Its parts have been made.
at::Tensor make_sparse_result(std::span<const Result> results, size_t index,
                              const BoundTensors& bound) {
  const Result& result = results[index];
  runtime::SparseParts parts;
  for (const int part : result.parts) {
    parts.push_back(bound.results[results[part].is_result.value_or(part)]);
  }
  const runtime::SparseForm form = result.sparse.value();
  const at::Tensor sparse = runtime::make_sparse(
      form.layout, result.region.type.sizes.at(bound.symbols), parts, form.is_coalesced);
  set_version(sparse, result.version);
  return sparse;
}

}  // namespace

Program::Program(const capture::Trace& trace, capture::Wiring wiring,
                 std::shared_ptr<const CompiledGraph> compiled, const ir::Guards& guards)
    : signature_(trace, std::move(wiring.memory), guards),
      compiled_(std::move(compiled)),
      generators_(std::move(wiring.generators)),
      sources_(std::move(wiring.sources)),
      results_(trace.results),
      assignments_(trace.assignments),
      host_results_(trace.host_results),
      owners_(wiring.outputs),
      conflicts_(trace),
      warnings_(trace.warnings),
      writes_(std::ranges::any_of(signature_.memory(), &capture::Wiring::Memory::written)),
      synchronizes_(trace.synchronizes),
      ops_(trace.progress.work.ops),
      cost_(tensor_cost(trace.progress.work)) {
  const ir::Graph& graph = *compiled_->graph;
  for (size_t i = 0; i < results_.size(); ++i) {
    const std::optional<int> output = sources_[i].output;
    if (output && !owners_[*output] && !results_[i].view_of_result &&
        sources_[i].byte_offset == 0 &&
        results_[i].region.type == graph.type(graph.outputs()[*output])) {
      owners_[*output] = i;
    }
  }
  for (int i = 0; i < std::ssize(trace.roots); ++i) {
    const capture::Root& root = trace.roots[i];
    if (root.guarded && (root.version_bumps != 0 || root.flips_requires_grad)) {
      altered_roots_.push_back(i);
    }
  }
  find_donations();
  if (compiled_->has_pieces()) {
    find_pieces_of_results();
  }
  // Compiled autograd's programs are parts of a pass that they did not start. It takes its own
  // locks.
  if (trace.ran_backward) {
    find_accumulating_leaves();
  }
}

Program::Program(std::shared_ptr<const CompiledGraph> compiled)
    : Program(capture::Trace{}, capture::Wiring{}, std::move(compiled)) {}

std::vector<bool> Program::needed_roots() const {
  std::vector<bool> is_needed(signature_.roots().size());
  for (const capture::Wiring::Memory& memory : signature_.memory()) {
    for (const auto& [root, distance] : memory.roots) {
      is_needed[root] = true;
      if (const capture::Root& part = signature_.roots()[root];
          part.source == capture::Root::Source::Part) {
        is_needed[part.index] = true;
      }
    }
  }
  return is_needed;
}

/// Results that share an output are made together, since one may be made from another.
void Program::find_pieces_of_results() {
  const std::vector<int>& all = compiled_->last_pieces;
  std::vector<int> of_outputs(all.begin() + std::ssize(compiled_->graph->inputs()), all.end());
  last_piece_ = std::ranges::max(all);
  const auto output_of = [this](int result) {
    return sources_[results_[result].is_result.value_or(result)].output;
  };
  for (const Result& result : results_) {
    for (const int part : result.parts) {
      if (const std::optional<int> output = output_of(part)) {
        of_outputs[*output] = last_piece_;
      }
    }
  }
  for (int i = 0; i < std::ssize(results_); ++i) {
    const std::optional<int> output = output_of(i);
    pieces_.push_back(output && !results_[i].sparse ? of_outputs[*output] : last_piece_);
  }
}

void Program::find_accumulating_leaves() {
  const auto roots = signature_.roots();
  const std::vector<bool> is_needed = needed_roots();
  std::vector<bool> gets_grad(roots.size());
  for (const Assignment& assignment : assignments_) {
    if (assignment.field == Assignment::Field::RootGrad && assignment.result) {
      gets_grad[assignment.target] = true;
    }
  }
  for (int i = 0; i < std::ssize(roots); ++i) {
    const capture::Root& root = roots[i];
    const bool is_leaf = root.facts.requires_grad && !root.facts.has_grad_fn;
    if (is_leaf && root.guarded && !root.same_as &&
        (root.grad ? is_needed[*root.grad] : gets_grad[i])) {
      accumulating_leaves_.push_back(i);
    }
  }
}

bool Program::lock_gradients(BoundTensors& bound) const {
  bound.gradient_locks.lock(bound.roots, accumulating_leaves_);
  return std::ranges::all_of(accumulating_leaves_, [&](int leaf) {
    const at::Tensor& grad = bound.roots[leaf].unsafeGetTensorImpl()->grad();
    const std::optional<int> root = signature_.roots()[leaf].grad;
    return root ? grad.is_same(bound.roots[*root]) : !grad.defined();
  });
}

/// A step that starts with `zero_grad` would free each gradient and then fault in a new one. The
/// old one is dead whichever way the call goes, so even a run that fails may write over it.
void Program::find_donations() {
  const ir::Graph& graph = *compiled_->graph;
  const auto roots = signature_.roots();
  const std::vector<bool> is_needed = needed_roots();
  for (const Assignment& assignment : assignments_) {
    if (assignment.field != Assignment::Field::RootGrad || !assignment.result) {
      continue;
    }
    const capture::Root& owner = roots[assignment.target];
    const std::optional<int> output = sources_[*assignment.result].output;
    if (owner.drops_grad_first && owner.grad && output && !is_needed[*owner.grad] &&
        !roots[*owner.grad].facts.sparse &&
        signature_.symbols().is_known_early(graph.type(graph.outputs()[*output]).bytes())) {
      donations_.push_back({.output = *output, .grad_root = *owner.grad});
    }
  }
  if (!donations_.empty() && !signature_.devices().empty()) {
    watch_other_streams();
  }
}

void Program::donate_gradients(BoundTensors& bound) const {
  const ir::Graph& graph = *compiled_->graph;
  bound.outputs.resize(graph.outputs().size());
  for (const Donation& donation :
       capture::is_recording() ? std::span<const Donation>() : donations_) {
    const ir::Type& type = graph.type(graph.outputs()[donation.output]);
    if (const at::Tensor& old = bound.roots[donation.grad_root];
        claim_gradient(old, type.bytes())) {
      bound.outputs[donation.output] = tensor_on(old.storage(), type, 0);
    }
  }
}

Outcome Program::execute(BoundTensors& bound, bool commits_draws,
                         CompiledGraph::AfterPiece after_piece) const {
  const capture::NoInterception no_interception;
  std::optional<MemoryLock> lock;
  if (writes_) {
    lock.emplace(signature_.memory(), bound.memory, bound.symbols);
  }
  std::optional<CustomCalls> custom_calls;
  if (conflicts_.calls() > 0) {
    custom_calls.emplace(signature_, conflicts_, generators_, bound);
  }
  const auto execute_on = [&](std::span<void* const> memory) {
    Outcome outcome = compiled_->execute(bound.symbols, signature_.checks(), bound.leading, memory,
                                         bound.outputs, after_piece);
    signature_.symbols().complete(bound.symbols);
    return outcome;
  };
  if (generators_.empty()) {
    return execute_on(bound.memory);
  }
  BorrowedGenerators borrowed(generators_);
  auto memory = bound.memory;
  memory.append(borrowed.inputs().begin(), borrowed.inputs().end());
  Outcome outcome = execute_on(memory);
  if (!outcome.failure && commits_draws) {
    borrowed.commit();
  }
  return outcome;
}

/// The call may have waited so as to read what another stream writes, or to let one read its
/// results.
void Program::synchronize() const {
  if (synchronizes_) {
    std::ranges::for_each(signature_.devices(), runtime::synchronize);
  }
}

Outcome Program::run(BoundTensors& bound, CompiledGraph::AfterPiece after_piece) const {
  // A custom op has called this function.
  if (capture::FootprintWatch::is_on()) {
    for (const capture::Wiring::Memory& memory : signature_.memory()) {
      capture::FootprintWatch::note_tensor(bound.roots[memory.roots.front().first], memory.written);
    }
  }
  synchronize();
  donate_gradients(bound);
  Outcome outcome = lock_gradients(bound) ? execute(bound, /*commits_draws=*/true, after_piece)
                                          : Outcome{.failure = "another thread set a gradient"};
  synchronize();
  if (outcome.failure) {
    bound.gradient_locks.unlock();
    capture::RetryScope::expect(bound.calls);
  } else if (capture::Recorder* recorder = capture::Interception::recorder()) {
    splice(*recorder, bound);
  }
  return outcome;
}

Outcome Program::replay(BoundTensors& bound, Counters* counters, const Callbacks& callbacks) const {
  Outcome outcome;
  const ir::SizeScope sizes(bound.symbols);
  const capture::WorkMeter::Replay replaying(ops_);
  const bool is_in_pieces = callbacks.after_piece && compiled_->has_pieces();
  const auto after_piece = [&](int piece) {
    hand_out_results(bound, piece);
    callbacks.after_piece(piece);
  };
  const auto run_graph = [&] { outcome = is_in_pieces ? run(bound, after_piece) : run(bound, {}); };
  bound.call != nullptr ? bound.call->unlocked(run_graph) : run_graph();
  if (counters != nullptr) {
    counters->add(&Stats::aten_calls, outcome.aten_calls);
  }
  if (outcome.failure) {
    return outcome;
  }
  if (counters != nullptr) {
    counters->add_replay(cost_);
  }
  if (callbacks.before_results) {
    callbacks.before_results();
  }
  alter_roots(bound);
  make_results(bound, is_in_pieces ? std::optional(last_piece_) : std::nullopt);
  if (callbacks.after_results) {
    callbacks.after_results();
  }
  assign(bound);
  runtime::emit(warnings_);
  return outcome;
}

Outcome Program::dry_run(BoundTensors& bound) const {
  const ir::SizeScope sizes(bound.symbols);
  std::vector<at::Tensor> copies;
  for (size_t i = 0; i < bound.memory.size(); ++i) {
    if (const capture::Wiring::Memory& memory = signature_.memory()[i]; memory.written) {
      const ir::Type bytes =
          ir::Type::contiguous(ir::DType::U8, {memory.bytes.hint()}, memory.device);
      bound.memory[i] =
          copies.emplace_back(runtime::copy_of(bound.memory[i], bytes)).mutable_data_ptr();
    }
  }
  const auto unbind = c10::make_scope_exit([&bound] { bound.memory.clear(); });
  return execute(bound, /*commits_draws=*/false);
}

void Program::splice(capture::Recorder& recorder, const BoundTensors& bound) const {
  if (!generators_.empty()) {
    recorder.refuse({.cause = "it runs a compiled backward pass that draws new random numbers",
                     .remedy = "Draw them in the forward pass."});
    return;
  }
  std::vector<capture::Recorder::ProgramInput> inputs;
  for (const at::Tensor& tensor : bound.leading) {
    inputs.push_back({.tensor = tensor});
  }
  for (const capture::Wiring::Memory& memory : signature_.memory()) {
    const auto& [root, distance] = memory.roots.front();
    inputs.push_back({.tensor = bound.roots[root], .byte_offset = -distance});
  }
  // The recording has symbols of its own.
  const ir::Subgraph graph =
      bound.symbols.empty()
          ? compiled_->graph
          : std::make_shared<const ir::Graph>(ir::specialized(*compiled_->graph, bound.symbols));
  const ir::SizeScope sizes(recorder.sizes().env(), ir::SizeScope::Pins::Allowed);
  recorder.record_program(graph, inputs, bound.outputs, bound.calls);
}

at::Tensor Program::memory_tensor(const BoundTensors& bound, size_t stretch) const {
  const ir::SizeScope sizes(bound.symbols);
  const auto& [root, distance] = signature_.memory()[stretch].roots.front();
  const ir::Graph& graph = *compiled_->graph;
  const ir::Type& type = graph.type(graph.inputs()[bound.leading.size() + stretch]);
  const bool is_root = distance == 0 && signature_.roots()[root].region.type == type;
  return is_root ? bound.roots[root] : alias_of(bound.roots[root], type, -distance);
}

bool Program::reads_after(int piece, const at::Tensor& tensor, const BoundTensors& bound) const {
  const size_t leading = bound.leading.size();
  for (size_t i = 0; i < leading + signature_.memory().size(); ++i) {
    const at::Tensor& input =
        i < leading ? bound.leading[i]
                    : bound.roots[signature_.memory()[i - leading].roots.front().first];
    if (compiled_->last_pieces[i] > piece && tensor.has_storage() &&
        input.storage().is_alias_of(tensor.storage())) {
      return true;
    }
  }
  return false;
}

at::Tensor Program::make_result(BoundTensors& bound, size_t index) const {
  const Result& result = results_[index];
  const capture::Wiring::Source& source = sources_[index];
  if (result.is_root) {
    return bound.roots[*result.is_root];
  }
  if (source.memory) {
    const auto& [root, distance] = signature_.memory()[*source.memory].roots.front();
    return alias_of(bound.roots[root], result.region.type, source.byte_offset - distance);
  }
  if (!source.output) {
    return result.region.buffer < 0 ? at::Tensor() : runtime::allocate_tensor(result.region.type);
  }
  const at::Tensor& output = bound.outputs[*source.output];
  if (result.version != 0) {
    set_version(output, result.version);
  }
  return owners_[*source.output] == index
             ? output
             : alias_of(output, result.region.type, source.byte_offset);
}

void Program::alter_roots(BoundTensors& bound) const {
  // Roots may share a counter, so all are read before any is set.
  c10::SmallVector<int64_t, 64> versions;
  for (const int root : altered_roots_) {
    versions.push_back(bound.roots[root].is_inference() ? 0 : bound.roots[root]._version());
  }
  for (size_t i = 0; i < altered_roots_.size(); ++i) {
    const capture::Root& root = signature_.roots()[altered_roots_[i]];
    const at::Tensor& tensor = bound.roots[altered_roots_[i]];
    set_version(tensor, versions[i] + root.version_bumps);
    if (root.flips_requires_grad) {
      tensor.set_requires_grad(!root.facts.requires_grad);
    }
  }
}

void Program::make_results(BoundTensors& bound, std::optional<int> piece) const {
  const auto is_due = [&](size_t i) { return !piece || pieces_[i] == *piece; };
  bound.results.resize(results_.size());
  for (size_t i = 0; i < results_.size(); ++i) {
    if (is_due(i)) {
      bound.results[i] = make_result(bound, i);
    }
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    if (results_[i].sparse && is_due(i)) {
      bound.results[i] = make_sparse_result(results_, i, bound);
    }
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    if (!is_due(i)) {
      continue;
    }
    const Result& result = results_[i];
    at::Tensor& tensor = bound.results[i];
    if (result.is_result) {
      tensor = bound.results[*result.is_result];
    } else if (result.view_of_root) {
      tensor = as_view_of(tensor, bound.roots[*result.view_of_root], result.creation);
    } else if (result.view_of_result) {
      tensor = as_view_of(tensor, bound.results[*result.view_of_result], result.creation);
    }
    if (result.history == Result::History::Leaf && !tensor.requires_grad()) {
      tensor.set_requires_grad(true);
    } else if (result.history == Result::History::Freed) {
      mark_freed(tensor);
    }
  }
}

/// An accumulator copies a gradient that anything else refers to.
void Program::hand_out_results(BoundTensors& bound, int piece) const {
  make_results(bound, piece);
  for (size_t i = 0; i < results_.size(); ++i) {
    if (const std::optional<int> output = sources_[i].output; output && pieces_[i] == piece) {
      bound.outputs[*output].reset();
    }
  }
}

void Program::assign(BoundTensors& bound) const {
  for (const Assignment& assignment : assignments_) {
    const at::Tensor& target = assignment.field == Assignment::Field::ResultGrad
                                   ? bound.results[assignment.target]
                                   : bound.roots[assignment.target];
    const at::Tensor value = assignment.result ? bound.results[*assignment.result] : at::Tensor();
    if (assignment.field == Assignment::Field::RootData && runtime::is_plain_sparse(value)) {
      runtime::replace_parts(target, runtime::parts_of(value),
                             runtime::form_of(*value.unsafeGetTensorImpl()).is_coalesced);
    } else if (assignment.field == Assignment::Field::RootData) {
      target.set_data(value);
    } else {
      target.mutable_grad() = value;
    }
  }
  bound.gradient_locks.unlock();
}

}  // namespace stoker::driver
