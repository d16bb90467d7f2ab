#include "capture/custom_ops.h"

#include <ATen/ThreadLocalState.h>

#include <algorithm>

#include "capture/bytes.h"
#include "capture/memory_watch.h"
#include "capture/roots.h"
#include "ir/traits.h"
#include "runtime/devices.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

bool is_custom_call(const ir::Node& node) {
  return node.op == ir::Op::Call && ir::is_custom_op(node.call().name);
}

bool is_among(const std::vector<int>& positions, int position) {
  return std::ranges::find(positions, position) != positions.end();
}

bool surely_overlap(const at::Tensor& a, const at::Tensor& b) {
  const auto begin = [](const at::Tensor& t) {
    return static_cast<const char*>(t.const_data_ptr());
  };
  const bool are_dense = a.is_non_overlapping_and_dense() && b.is_non_overlapping_and_dense();
  return a.device() == b.device() && a.numel() > 0 && b.numel() > 0 &&
         (begin(a) == begin(b) ||
          (are_dense && begin(a) < begin(b) + b.nbytes() && begin(b) < begin(a) + a.nbytes()));
}

/// A replay gives each written operand memory of its own.
bool writes_overlapping_operand(std::span<const at::Tensor> operands, const ir::CallSpec& spec) {
  return std::ranges::any_of(spec.mutated, [&](int written) {
    return std::ranges::any_of(operands, [&](const at::Tensor& other) {
      return &other != &operands[written] && surely_overlap(other, operands[written]);
    });
  });
}

std::string name_of_buffer(const Trace& trace, int buffer) {
  const auto root = std::ranges::find(
      trace.roots, buffer, [](const Root& r) { return r.guarded ? r.region.buffer : -1; });
  return root == trace.roots.end()
             ? "a tensor"
             : label(trace.roots, static_cast<int>(root - trace.roots.begin()));
}

}  // namespace

Conflicts::Conflicts(const Trace& trace)
    : buffers_(trace.buffers.size()), warnings_(trace.custom_warnings) {
  for (const Event& event : trace.events) {
    note_event(event);
  }
  for (int buffer = 0; buffer < std::ssize(buffers_); ++buffer) {
    if (trace.buffers[buffer].made) {
      note_write(buffer, 0);
    }
  }
  // The trace does not say when `.data` or `.grad` was assigned to.
  for (const Assignment& assignment : trace.assignments) {
    if (assignment.field == Assignment::Field::RootData) {
      note_write(trace.roots[assignment.target].region.buffer, 0);
    } else if (assignment.field == Assignment::Field::RootGrad) {
      if (const std::optional<int> grad = trace.roots[assignment.target].grad) {
        note_write(trace.roots[*grad].region.buffer, 0);
      }
    }
  }
}

bool Conflicts::expects(const runtime::Warnings& warnings, int call) const {
  return std::ranges::equal(warnings, warnings_.at(call), {}, &c10::Warning::msg,
                            &c10::Warning::msg);
}

void Conflicts::note_event(const Event& event) {
  for (const Region& operand : event.operands) {
    buffers_[operand.buffer].is_used = true;
  }
  if (const auto* dispatch = std::get_if<Event::Dispatch>(&event.what)) {
    calls_ += ir::is_custom_op(dispatch->spec.name) ? 1 : 0;
    for (const int operand : dispatch->spec.mutated) {
      note_write(event.operands[operand].buffer, calls_);
    }
  } else if (const auto* splice = std::get_if<Event::Splice>(&event.what)) {
    for (const ir::Write& write : splice->graph->writes()) {
      note_write(event.operands[write.input].buffer, calls_);
    }
    calls_ += static_cast<int>(std::ranges::count_if(splice->graph->nodes(), is_custom_call));
  }
}

void Conflicts::note_write(int buffer, int call) {
  buffers_[buffer] = {.is_used = true, .stale_from = std::min(buffers_[buffer].stale_from, call)};
}

std::optional<Refusal> CustomOpTracker::record(std::span<const at::Tensor> operands,
                                               ir::CallSpec& spec, const ir::OriginRef& origin,
                                               c10::function_ref<void()> run) {
  spec.arguments.push_back(runtime::CallContext::current(operands).to_argument());
  std::vector<std::pair<int, TensorCopy>> copies;
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (!is_among(spec.mutated, i) && TensorCopy::can_take(operands[i])) {
      copies.emplace_back(i, operands[i]);
    }
  }
  const runtime::WarningLog log(runtime::WarningLog::kPassOn);
  Footprint footprint = watch(run);
  for (const auto& [operand, before] : copies) {
    if (!before.matches(operands[operand])) {
      spec.mutated.push_back(operand);
    }
  }
  for (const at::Tensor& operand : operands) {
    footprint.storages.erase(operand.storage().unsafeGetStorageImpl());
  }
  add(std::move(footprint), log.warnings(), origin, spec.name);

  if (const std::optional<std::string> change = changed_mode()) {
    return Refusal{.cause = concat("it calls ", spec.name, " after ", *change),
                   .remedy = "Change that setting outside the function."};
  }
  if (writes_overlapping_operand(operands, spec)) {
    return Refusal{.cause = concat(spec.name, " writes to an argument that overlaps another"),
                   .remedy = "Pass it a clone."};
  }
  return std::nullopt;
}

/// What has changed since the recording began that a `CallContext` does not hold.
std::optional<std::string> CustomOpTracker::changed_mode() const {
  const at::ThreadLocalStateGuard restore{at::ThreadLocalState()};
  const runtime::CallContextGuard as_at_first(first_context_);
  trace_.modes.install();
  const Modes now = Modes::current();
  if (now.switches == trace_.modes.switches && now.default_dtype == trace_.modes.default_dtype) {
    return std::nullopt;
  }
  return trace_.modes.difference(now);
}

Footprint CustomOpTracker::watch(c10::function_ref<void()> run) const {
  std::vector<std::pair<at::Tensor, Checksum>> shared;
  for (const Root& root : trace_.roots) {
    if (at::Tensor tensor = lock(root.tensor);
        tensor.has_storage() && is_shared_with_host(tensor.storage())) {
      shared.emplace_back(tensor, Checksum(ByteSpan::of(tensor)));
    }
  }
  Footprint footprint;
  {
    const FootprintWatch watch(footprint);
    run();
  }
  for (const auto& [tensor, before] : shared) {
    footprint.add(tensor.storage(), /*writes=*/Checksum(ByteSpan::of(tensor)) != before);
  }
  return footprint;
}

void CustomOpTracker::add(Footprint footprint, runtime::Warnings warnings,
                          const ir::OriginRef& origin, std::string op) {
  trace_.custom_warnings.push_back(std::move(warnings));
  calls_.push_back({.footprint = std::move(footprint),
                    .op = std::move(op),
                    .where = {origin->file, origin->line},
                    .buffers = static_cast<int>(trace_.buffers.size())});
}

std::optional<std::string> CustomOpTracker::conflict_of(
    const Call& call, int index, const Conflicts& conflicts,
    const std::unordered_map<const void*, int>& buffers) const {
  for (const auto& [storage, use] : call.footprint.storages) {
    const auto known = buffers.find(storage);
    if (known == buffers.end()) {
      continue;
    }
    const int buffer = known->second;
    if (buffer >= call.buffers && trace_.buffers[buffer].made) {
      continue;
    }
    if (conflicts.is_stale(buffer, index)) {
      return concat("reaches ", name_of_buffer(trace_, buffer),
                    " after the function has written it, and not as an argument");
    }
    if (use.writes && conflicts.is_used(buffer)) {
      return concat("writes to ", name_of_buffer(trace_, buffer),
                    ", which the function uses, and not as an argument");
    }
  }
  for (const at::Generator& generator : call.footprint.generators) {
    if (generator != runtime::default_generator(generator.device()) &&
        std::ranges::count(trace_.streams, generator, &Stream::generator) > 0) {
      return "draws from a generator that the function uses";
    }
  }
  return std::nullopt;
}

void CustomOpTracker::finish() {
  if (calls_.empty()) {
    return;
  }
  const Conflicts conflicts(trace_);
  std::unordered_map<const void*, int> buffers;
  for (const Buffer& buffer : trace_.buffers) {
    buffers.emplace(buffer.storage._unsafe_get_target(), buffers.size());
  }
  for (int index = 0; const Call& call : calls_) {
    if (const auto conflict = conflict_of(call, index++, conflicts, buffers)) {
      trace_.refuse(
          {.where = call.where,
           .cause = concat(call.op, " ", *conflict),
           .remedy = "Pass the op the tensors that it uses, or call it outside the function."},
          /*is_transient=*/true);
    }
  }
}

}  // namespace stoker::capture
