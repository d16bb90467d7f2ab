#include "passes/split_segments.h"

#include <algorithm>

#include "ir/rules.h"

namespace stoker::passes {
namespace {

/// A dense type that covers the memory of a value.
ir::Type memory_of(const ir::Type& type) {
  return type.is_dense() ? type : ir::Type::contiguous(type.dtype, {type.span()}, type.device);
}

}  // namespace

bool tests_values(const ir::Node& node) {
  return node.op == ir::Op::Check ||
         (node.op == ir::Op::Call &&
          std::ranges::count(node.call().returns, ir::Return::Kind::Expected, &ir::Return::kind) >
              0);
}

Segmenter::Segmenter(const ir::Graph& graph) : graph_(graph), turns_(graph.size()) {
  for (int i = 0; const ir::Value input : graph.inputs()) {
    slots_[input] = i++;
  }
  split_.first_temporary = static_cast<int>(graph.inputs().size() + graph.outputs().size());
  split_.slots = split_.first_temporary;
}

bool Segmenter::is_source(const ir::Node& node) {
  return node.operands.empty() && ir::has_value(node.op) && node.op != ir::Op::Input;
}

ir::Value Segmenter::copy(ir::Value value, int turn) {
  ir::Node node = graph_[value];
  for (ir::Value& operand : node.operands) {
    operand = fetch(operand, turn);
  }
  Draft& draft = drafts_[turn];
  return draft.values[value] = draft.builder.add(std::move(node));
}

ir::Value Segmenter::fetch(ir::Value value, int turn) {
  Draft& draft = drafts_[turn];
  if (const auto known = draft.values.find(value); known != draft.values.end()) {
    return known->second;
  }
  const ir::Node& node = graph_[value];
  if (node.op == ir::Op::View || is_recomputed(value, turn)) {
    return copy(value, turn);
  }
  if (!has_slot(value)) {
    deliver(value, turns_[value], split_.slots++);
  }
  last_reads_[value] = std::max(last_reads_[value], turn);
  draft.segment.inputs.push_back(slots_.at(value));
  return draft.values[value] =
             draft.builder.view(draft.builder.input(memory_of(node.type)), node.type);
}

void Segmenter::deliver(ir::Value value, int turn, int slot) {
  Draft& draft = drafts_[turn];
  draft.outputs.push_back(draft.builder.view(fetch(value, turn), memory_of(graph_.type(value))));
  draft.segment.outputs.push_back(slot);
  slots_.try_emplace(value, slot);
}

void Segmenter::write(ir::Write write, int turn) {
  Draft& draft = drafts_[turn];
  const ir::Value target = fetch(graph_.inputs()[write.input], turn);
  const int64_t index = draft.builder[target].get<ir::Position>().index;
  draft.writes.push_back({index, fetch(write.value, turn)});
}

Segments Segmenter::finish(c10::function_ref<void(Segment&, int)> label) {
  for (auto& [turn, draft] : drafts_) {
    if (draft.builder.size() == 0) {
      continue;
    }
    draft.segment.graph = std::make_shared<const ir::Graph>(
        std::move(draft.builder).finish(std::move(draft.outputs), std::move(draft.writes)));
    if (label) {
      label(draft.segment, turn);
    }
    split_.segments.push_back(std::move(draft.segment));
  }
  return std::move(split_);
}

}  // namespace stoker::passes
