#include "capture/host_work.h"

#include <algorithm>

#include "capture/recorder.h"
#include "support/hash.h"

namespace stoker::capture {
namespace {

bool is_harmless(const Event::Dispatch& dispatch) {
  const ir::CallSpec& spec = dispatch.spec;
  const auto op = c10::Dispatcher::singleton().findSchema({spec.name, spec.overload});
  const auto is_float = [](const ir::Type& type) { return ir::is_float(type.dtype); };
  return !dispatch.draw && spec.mutated.empty() && op && !spec.results.empty() &&
         (spec.name == "aten::_to_copy" || spec.name == "aten::clone" ||
          (op->hasTag(at::Tag::pointwise) && std::ranges::all_of(spec.results, is_float)));
}

}  // namespace

void add_argument(const at::Tensor& tensor) {
  if (Recorder* recorder = Interception::recorder()) {
    recorder->roots().add_argument(tensor);
  }
}

void record_graph(const ir::Subgraph& graph, std::span<const at::Tensor> inputs,
                  const at::Tensor& output) {
  if (Recorder* recorder = Interception::recorder(); recorder != nullptr && !recorder->refusal()) {
    std::vector<Recorder::ProgramInput> whole;
    for (const at::Tensor& input : inputs) {
      whole.push_back({.tensor = input});
    }
    recorder->record_program(graph, whole, {&output, 1}, {});
  }
}

size_t count_events() {
  const Recorder* recorder = Interception::recorder();
  return recorder == nullptr ? 0 : recorder->trace().events.size();
}

size_t count_writes(const at::Tensor& tensor) {
  const Recorder* recorder = Interception::recorder();
  if (recorder == nullptr || !tensor.has_storage()) {
    return 0;
  }
  const Trace& trace = recorder->trace();
  return std::ranges::count_if(trace.events, [&](const Event& event) {
    const auto is_its = [&](int64_t operand) {
      return trace.buffers[event.operands[operand].buffer].storage._unsafe_get_target() ==
             tensor.storage().unsafeGetStorageImpl();
    };
    if (const auto* splice = std::get_if<Event::Splice>(&event.what)) {
      return std::ranges::any_of(splice->graph->writes(), is_its, &ir::Write::input);
    }
    const auto* dispatch = std::get_if<Event::Dispatch>(&event.what);
    return dispatch != nullptr && std::ranges::any_of(dispatch->spec.mutated, is_its);
  });
}

uint64_t hash_assignments() {
  const Recorder* recorder = Interception::recorder();
  const auto roots = recorder == nullptr ? std::span<const Root>() : recorder->trace().roots;
  uint64_t hash = 0;
  for (const Root& root : roots) {
    const at::Tensor tensor = lock(root.tensor);
    if (!tensor.defined() || root.same_as || root.source == Root::Source::Grad) {
      continue;
    }
    const at::Tensor& grad = tensor.unsafeGetTensorImpl()->grad();
    const c10::TensorImpl* now = grad.defined() ? grad.unsafeGetTensorImpl() : nullptr;
    if (now != (root.grad ? roots[*root.grad].tensor._unsafe_get_target() : nullptr) ||
        tensor.requires_grad() != root.facts.requires_grad) {
      hash = hash_of(hash, &root - roots.data(), now, tensor.requires_grad());
    }
  }
  return hash;
}

bool keeps_to_itself(size_t first) {
  const Recorder* recorder = Interception::recorder();
  if (recorder == nullptr) {
    return true;
  }
  const Trace& trace = recorder->trace();
  const auto is_made = [&](const Region& region) { return trace.buffers[region.buffer].made; };
  return std::ranges::all_of(std::span(trace.events).subspan(first), [&](const Event& event) {
    const auto* dispatch = std::get_if<Event::Dispatch>(&event.what);
    return std::ranges::all_of(event.operands, is_made) &&
           (dispatch == nullptr ||
            (!dispatch->draw && dispatch->spec.effect != ir::Effect::Ordered));
  });
}

bool ops_commute_with_host() {
  const Recorder* recorder = Interception::recorder();
  return recorder == nullptr ||
         std::ranges::all_of(recorder->trace().events, [](const Event& event) {
           const auto* dispatch = std::get_if<Event::Dispatch>(&event.what);
           return std::holds_alternative<Event::Literal>(event.what) ||
                  (dispatch != nullptr && is_harmless(*dispatch));
         });
}

bool has_initial_modes() {
  const Recorder* recorder = Interception::recorder();
  return recorder == nullptr || recorder->trace().modes == Modes::current();
}

HostWork::~HostWork() {
  if (recorder_ != nullptr) {
    recorder_->draws().restart_unused_streams();
  }
}

}  // namespace stoker::capture
