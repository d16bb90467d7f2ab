#include "driver/variants/outline.h"

#include <algorithm>

#include "ir/hash.h"
#include "ir/traits.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

using capture::Event;

Outline::Op outline_of(const Event& event) {
  Outline::Op op{.call = event.what.index(), .origin = event.origin};
  for (const capture::Region& operand : event.operands) {
    op.call = hash_of(op.call, operand.type.dtype, operand.type.sizes);
  }
  if (const auto* dispatch = std::get_if<Event::Dispatch>(&event.what)) {
    const ir::CallSpec& spec = dispatch->spec;
    op.call ^= ir::digest(ir::CallSpec{spec.name, spec.overload, spec.arguments}).low;
    op.outcome = ir::digest(ir::CallSpec{.returns = spec.returns, .results = spec.results}).low;
  } else if (const auto* literal = std::get_if<Event::Literal>(&event.what)) {
    // `check_contents` compares a tensor with a literal of the values that it had.
    const bool is_checked = ir::has_trait(event.origin->op, ir::Trait::ComparesContents);
    (is_checked ? op.outcome : op.call) ^= hash_of(literal->bytes);
  }
  return op;
}

/// The numbers that ATen makes tensors of are moved to the front of a trace, with no origin.
bool is_out_of_order(const Event& event) {
  return std::holds_alternative<Event::Literal>(event.what) && event.origin->op.empty() &&
         event.origin->file.empty();
}

std::string name_of(const Outline::Op& op) {
  return op.origin->op.empty() ? "a tensor literal" : op.origin->op;
}

capture::Refusal departure_at(const Outline::Op& op, std::string cause) {
  return {.where = {op.origin->file, op.origin->line}, .cause = std::move(cause)};
}

}  // namespace

Outline::Outline(const capture::Trace& trace, std::vector<HostEffect> effects)
    : effects(std::move(effects)) {
  for (const Event& event : trace.events) {
    if (!is_out_of_order(event)) {
      ops.push_back(outline_of(event));
    }
    for (const auto* regions : {&event.operands, &event.fresh}) {
      for (const capture::Region& region : *regions) {
        bytes += region.type.bytes().at(trace.symbols.env.hints());
      }
    }
  }
}

Comparison compare_ops(const Outline& program, const Outline& recording, bool was_refused) {
  const auto [before, now] = std::ranges::mismatch(
      program.ops, recording.ops, [](const Outline::Op& a, const Outline::Op& b) {
        return a.call == b.call && a.outcome == b.outcome;
      });
  if (now == recording.ops.end()) {
    if (was_refused || before == program.ops.end()) {
      return {.is_complete = !was_refused};
    }
    return {departure_at(*before, "it no longer runs " + name_of(*before))};
  }
  if (before == program.ops.end()) {
    return {departure_at(*now, "it now also runs " + name_of(*now))};
  }
  if (before->call == now->call) {
    return {.is_complete = false};
  }
  return {departure_at(
      *now, name_of(*now) == name_of(*before)
                ? concat("it now gives ", name_of(*now), " other values")
                : concat("it now runs ", name_of(*now), " in place of ", name_of(*before)))};
}

std::optional<capture::Refusal> compare_effects(const Outline& program, const Outline& recording) {
  const auto first_missing = [](const Outline& from, const Outline& other) {
    return std::ranges::find_if(from.effects, [&](const HostEffect& effect) {
      return std::ranges::none_of(other.effects, [&](const HostEffect& candidate) {
        return candidate.action == effect.action && candidate.value == effect.value;
      });
    });
  };
  if (const auto added = first_missing(recording, program); added != recording.effects.end()) {
    return {{added->where, concat("it now ", added->action, " as its program does not")}};
  }
  if (const auto gone = first_missing(program, recording); gone != program.effects.end()) {
    return {{gone->where, concat("it no longer ", gone->action)}};
  }
  return std::nullopt;
}

}  // namespace stoker::driver
