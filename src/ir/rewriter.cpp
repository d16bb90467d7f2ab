#include "ir/rewriter.h"

#include <stoker/ir/text.h>

#include <utility>

#include "ir/layout.h"
#include "ir/rules.h"
#include "support/check.h"

namespace stoker::ir {

Rewriter::Rewriter(const Graph& source) : source_(source), values_(source.size(), kPending) {}

Value Rewriter::operator()(Value old) const {
  STOKER_ASSERT(values_[old] < kDropped, "%", old, " is not in the new graph");
  return values_[old];
}

Value Rewriter::exact(Value old) {
  const Node& node = source_[old];
  const Value value = (*this)(old);
  if (builder_.type(value) == node.type) {
    return value;
  }
  if (const auto found = exact_values_.find(old); found != exact_values_.end()) {
    return found->second;
  }
  const Op op = builder_[value].op;
  Value restored = 0;
  if (op == Op::Constant || op == Op::Empty || same_layout(builder_.type(value), node.type)) {
    restored = builder_.view(value, node.type);
  } else if (node.op == Op::View && !node.type.is_dense()) {
    restored = builder_.view(exact(node.operands[0]), node.type, node.get<Window>().offset);
  } else {
    restored = builder_.with_type(value, node.type);
  }
  return exact_values_[old] = restored;
}

void Rewriter::replace(Value old, Value replacement) {
  if (has_value(source_[old].op)) {
    const Type& before = source_.type(old);
    const Type& after = builder_.type(replacement);
    STOKER_ASSERT(
        before.dtype == after.dtype && before.sizes == after.sizes && before.device == after.device,
        to_text(before), " cannot be replaced by ", to_text(after));
  }
  values_[old] = replacement;
}

void Rewriter::replace_results(Value old, std::vector<Value> results) {
  STOKER_ASSERT(std::ssize(results) == result_count(source_[old]), results.size(), " results");
  results_[old] = std::move(results);
  drop(old);
}

Node Rewriter::translate_view(const Node& view) {
  const Value old_base = view.operands[0];
  const Type& before = source_.type(old_base);
  const Type& after = builder_.type((*this)(old_base));
  Node node = view;
  node.operands[0] = (*this)(old_base);
  if (same_layout(before, after)) {
    return node;
  }
  if (view.type.dtype == before.dtype && view.type.numel() != 0) {
    const Window window{view.get<Window>().offset, view.type.strides};
    if (std::optional<Window> moved = relocated(view.type.sizes, window, before, after)) {
      node.type.strides = std::move(moved->strides);
      node.attribute = Window{.offset = moved->offset};
      return node;
    }
  }
  node.operands[0] = exact(old_base);
  return node;
}

Node Rewriter::translate(Value old) {
  if (source_[old].op == Op::View) {
    return translate_view(source_[old]);
  }
  Node node = source_[old];
  const bool sees_layouts = node.op == Op::Call || node.op == Op::Group || node.op == Op::Unpack ||
                            node.op == Op::Transfer;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    Value& operand = node.operands[i];
    operand = sees_layouts || (node.op == Op::Update && i == 0) ? exact(operand) : (*this)(operand);
  }
  return node;
}

void Rewriter::copy(Value old) {
  const Node& node = source_[old];
  if (node.op == Op::Result) {
    if (const auto found = results_.find(node.operands[0]); found != results_.end()) {
      replace(old, found->second[node.get<Position>().index]);
      return;
    }
  }
  values_[old] = builder_.add(translate(old));
}

Graph Rewriter::finish() && {
  std::vector<Value> outputs;
  outputs.reserve(source_.outputs().size());
  for (const Value output : source_.outputs()) {
    builder_.set_origin(source_[output].origin);
    outputs.push_back(exact(output));
  }
  std::vector<Write> writes;
  writes.reserve(source_.writes().size());
  for (const auto [input, value] : source_.writes()) {
    // An input that ends as it began need not be written.
    if ((*this)(value) != (*this)(source_.inputs()[input])) {
      writes.push_back({input, (*this)(value)});
    }
  }
  return std::move(builder_).finish(std::move(outputs), std::move(writes));
}

Graph rewrite(const Graph& graph, c10::function_ref<void(Rewriter&, Value)> visit) {
  Rewriter rewriter(graph);
  for (Value old = 0; old < graph.size(); ++old) {
    rewriter.builder().set_origin(graph[old].origin);
    if (!rewriter.is_done(old)) {
      visit(rewriter, old);
    }
    if (!rewriter.is_done(old)) {
      rewriter.copy(old);
    }
  }
  return std::move(rewriter).finish();
}

}  // namespace stoker::ir
