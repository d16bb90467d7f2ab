#include "driver/program.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "driver/aliases.h"
#include "driver/custom_calls.h"
#include "driver/generator_loan.h"
#include "runtime/aten_types.h"

namespace stoker::driver {
namespace {

using capture::Result;
using capture::Store;
namespace variables = torch::autograd::impl;

void mark_spent(const at::Tensor& tensor) {
  auto node = c10::make_intrusive<torch::autograd::Error>(torch::autograd::ERR_BACKWARD_TWICE);
  const uint32_t input = node->add_input_metadata(tensor);
  variables::set_gradient_edge(tensor, {std::move(node), input});
}

/// Whether nothing but the frame and its parameter can reach the gradient's memory.
bool is_private(const at::Tensor& grad, int64_t bytes) {
  const c10::Storage& storage = grad.storage();
  return variables::is_tensor_stealable(grad, 2) && storage.use_count() == 1 &&
         storage.resizable() && static_cast<int64_t>(storage.nbytes()) == bytes &&
         storage.data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
}

}  // namespace

Program::Program(const capture::Trace& trace, capture::Wiring wiring,
                 std::shared_ptr<const CompiledGraph> compiled)
    : signature_(trace, std::move(wiring.memory)),
      compiled_(std::move(compiled)),
      generators_(std::move(wiring.generators)),
      sources_(std::move(wiring.sources)),
      results_(trace.results),
      stores_(trace.stores),
      host_results_(trace.host_results),
      owners_(wiring.outputs),
      conflicts_(trace),
      warnings_(trace.warnings),
      writes_(std::ranges::any_of(signature_.memory(), &capture::Wiring::Memory::written)) {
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
  find_heirs();
  // Compiled autograd's programs are parts of a pass that they did not start. It takes its own
  // locks.
  if (trace.ran_backward) {
    find_accumulating_leaves();
  }
}

std::vector<bool> Program::needed_roots() const {
  std::vector<bool> is_needed(signature_.roots().size());
  for (const capture::Wiring::Memory& memory : signature_.memory()) {
    for (const auto& [root, distance] : memory.roots) {
      is_needed[root] = true;
    }
  }
  return is_needed;
}

void Program::find_accumulating_leaves() {
  const auto roots = signature_.roots();
  const std::vector<bool> is_needed = needed_roots();
  std::vector<bool> gets_grad(roots.size());
  for (const Store& store : stores_) {
    if (store.field == Store::Field::RootGrad && store.result) {
      gets_grad[store.target] = true;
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

bool Program::lock_gradients(Frame& frame) const {
  frame.gradient_locks.lock(frame.roots, accumulating_leaves_);
  return std::ranges::all_of(accumulating_leaves_, [&](int leaf) {
    const at::Tensor& grad = frame.roots[leaf].unsafeGetTensorImpl()->grad();
    const std::optional<int> bound = signature_.roots()[leaf].grad;
    return bound ? grad.is_same(frame.roots[*bound]) : !grad.defined();
  });
}

/// A step that starts with `zero_grad` would free each gradient and then fault in a new one. The
/// old one is dead whichever way the call goes, so even a run that fails may write over it.
void Program::find_heirs() {
  const auto roots = signature_.roots();
  const std::vector<bool> is_needed = needed_roots();
  for (const Store& store : stores_) {
    if (store.field != Store::Field::RootGrad || !store.result) {
      continue;
    }
    const capture::Root& owner = roots[store.target];
    const std::optional<int> output = sources_[*store.result].output;
    if (owner.drops_grad_first && owner.grad && output && !is_needed[*owner.grad]) {
      heirs_.push_back({.output = *output, .grad_root = *owner.grad});
    }
  }
}

void Program::allocate_outputs(Frame& frame) const {
  const ir::Graph& graph = *compiled_->graph;
  frame.outputs.resize(graph.outputs().size());
  for (const Heir& heir : capture::is_recording() ? std::span<const Heir>() : heirs_) {
    const ir::Type& type = graph.type(graph.outputs()[heir.output]);
    if (const at::Tensor& old = frame.roots[heir.grad_root]; is_private(old, type.bytes())) {
      frame.outputs[heir.output] = tensor_on(old.storage(), type, 0);
    }
  }
  for (size_t i = 0; i < frame.outputs.size(); ++i) {
    if (!frame.outputs[i].defined()) {
      frame.outputs[i] = runtime::allocate_tensor(graph.type(graph.outputs()[i]));
    }
  }
}

Outcome Program::execute(Frame& frame, bool commits_draws) const {
  const capture::Unseen unseen;
  c10::SmallVector<void*, 16> inputs;
  c10::SmallVector<void*, 16> outputs;
  for (const at::Tensor& tensor : frame.leading) {
    inputs.push_back(const_cast<void*>(tensor.const_data_ptr()));
  }
  inputs.append(frame.memory);
  for (const at::Tensor& output : frame.outputs) {
    outputs.push_back(output.mutable_data_ptr());
  }
  std::optional<MemoryLock> lock;
  if (writes_) {
    lock.emplace(signature_.memory(), frame.memory);
  }
  std::optional<CustomCalls> custom_calls;
  if (conflicts_.calls() > 0) {
    custom_calls.emplace(signature_, conflicts_, frame);
  }
  if (generators_.empty()) {
    return compiled_->executable->run(inputs, outputs);
  }
  GeneratorLoan loan(generators_);
  inputs.append(loan.inputs().begin(), loan.inputs().end());
  Outcome outcome = compiled_->executable->run(inputs, outputs);
  if (!outcome.failure && commits_draws) {
    loan.commit();
  }
  return outcome;
}

Outcome Program::run(Frame& frame) const {
  // A custom op has called this function.
  if (capture::FootprintWatch::is_on()) {
    for (const capture::Wiring::Memory& memory : signature_.memory()) {
      capture::FootprintWatch::note_tensor(frame.roots[memory.roots.front().first], memory.written);
    }
  }
  allocate_outputs(frame);
  Outcome outcome =
      lock_gradients(frame) ? execute(frame) : Outcome{.failure = "another thread set a gradient"};
  if (outcome.failure) {
    frame.gradient_locks.unlock();
    capture::RetryScope::expect(frame.calls);
  } else if (capture::Recorder* recorder = capture::Interception::recorder()) {
    splice(*recorder, frame);
  }
  return outcome;
}

Outcome Program::rehearse(Frame& frame) const {
  std::vector<std::vector<std::byte>> copies;
  for (size_t i = 0; i < frame.memory.size(); ++i) {
    if (const capture::Wiring::Memory& memory = signature_.memory()[i]; memory.written) {
      const auto* start = static_cast<const std::byte*>(frame.memory[i]);
      frame.memory[i] = copies.emplace_back(start, start + memory.bytes).data();
    }
  }
  const ir::Graph& graph = *compiled_->graph;
  for (const ir::Value output : graph.outputs()) {
    frame.outputs.push_back(runtime::allocate_tensor(graph.type(output)));
  }
  const auto unbind = c10::make_scope_exit([&frame] { frame.memory.clear(); });
  return execute(frame, /*commits_draws=*/false);
}

void Program::splice(capture::Recorder& recorder, const Frame& frame) const {
  if (!generators_.empty()) {
    recorder.refuse({.cause = "it runs a compiled backward pass that draws new random numbers",
                     .remedy = "Draw them in the forward pass."});
    return;
  }
  std::vector<capture::Recorder::ProgramInput> inputs;
  for (const at::Tensor& tensor : frame.leading) {
    inputs.push_back({.tensor = tensor});
  }
  for (const capture::Wiring::Memory& memory : signature_.memory()) {
    const auto& [root, distance] = memory.roots.front();
    inputs.push_back({.tensor = frame.roots[root], .byte_offset = -distance});
  }
  recorder.record_program(compiled_->graph, inputs, frame.outputs, frame.calls);
}

at::Tensor Program::memory_tensor(const Frame& frame, size_t stretch) const {
  const auto& [root, distance] = signature_.memory()[stretch].roots.front();
  const ir::Graph& graph = *compiled_->graph;
  const ir::Type& type = graph.type(graph.inputs()[frame.leading.size() + stretch]);
  const bool is_root = distance == 0 && signature_.roots()[root].region.type == type;
  return is_root ? frame.roots[root] : alias_of(frame.roots[root], type, -distance);
}

at::Tensor Program::make_result(Frame& frame, size_t index) const {
  const Result& result = results_[index];
  const capture::Wiring::Source& source = sources_[index];
  if (result.is_root) {
    return frame.roots[*result.is_root];
  }
  if (source.memory) {
    const auto& [root, distance] = signature_.memory()[*source.memory].roots.front();
    return alias_of(frame.roots[root], result.region.type, source.byte_offset - distance);
  }
  if (!source.output) {
    return result.region.buffer < 0 ? at::Tensor() : runtime::allocate_tensor(result.region.type);
  }
  const at::Tensor& output = frame.outputs[*source.output];
  if (result.version != 0) {
    set_version(output, result.version);
  }
  return owners_[*source.output] == index
             ? output
             : alias_of(output, result.region.type, source.byte_offset);
}

void Program::make_results(Frame& frame) const {
  // Roots may share a counter, so all are read before any is set.
  c10::SmallVector<int64_t, 64> versions;
  for (const int root : altered_roots_) {
    versions.push_back(frame.roots[root].is_inference() ? 0 : frame.roots[root]._version());
  }
  for (size_t i = 0; i < altered_roots_.size(); ++i) {
    const capture::Root& root = signature_.roots()[altered_roots_[i]];
    const at::Tensor& tensor = frame.roots[altered_roots_[i]];
    set_version(tensor, versions[i] + root.version_bumps);
    if (root.flips_requires_grad) {
      tensor.set_requires_grad(!root.facts.requires_grad);
    }
  }

  for (size_t i = 0; i < results_.size(); ++i) {
    frame.results.push_back(make_result(frame, i));
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    const Result& result = results_[i];
    at::Tensor& tensor = frame.results[i];
    if (result.is_result) {
      tensor = frame.results[*result.is_result];
    } else if (result.view_of_root) {
      tensor = as_view_of(tensor, frame.roots[*result.view_of_root], result.creation);
    } else if (result.view_of_result) {
      tensor = as_view_of(tensor, frame.results[*result.view_of_result], result.creation);
    }
    if (result.history == Result::History::Leaf && !tensor.requires_grad()) {
      tensor.set_requires_grad(true);
    } else if (result.history == Result::History::Spent) {
      mark_spent(tensor);
    }
  }
}

void Program::store(Frame& frame) const {
  for (const Store& store : stores_) {
    const at::Tensor& target = store.field == Store::Field::ResultGrad ? frame.results[store.target]
                                                                       : frame.roots[store.target];
    const at::Tensor value = store.result ? frame.results[*store.result] : at::Tensor();
    if (store.field == Store::Field::RootData) {
      target.set_data(value);
    } else {
      target.mutable_grad() = value;
    }
  }
  frame.gradient_locks.unlock();
  runtime::give(warnings_);
}

}  // namespace stoker::driver
