#include "backends/defining_call.h"

#include <algorithm>

#include "runtime/failure.h"
#include "support/check.h"
#include "support/stopwatch.h"

namespace stoker::backends {
namespace {

const ir::Node& only_call(const ir::Graph& graph) {
  return *std::ranges::find(graph.nodes(), ir::Op::Call, &ir::Node::op);
}

std::vector<ir::Type> operand_types(const ir::Graph& graph, const ir::Node& node) {
  std::vector<ir::Type> types;
  for (const ir::Value operand : node.operands) {
    types.push_back(graph.type(operand));
  }
  return types;
}

bool has_value_in(ir::Size size, ir::SymbolValues values) {
  if (size.is_constant()) {
    return true;
  }
  const int symbols = ir::Polynomial::of(size).symbols;
  for (int symbol = 0; symbol < symbols; ++symbol) {
    if ((symbol >= std::ssize(values) || values[symbol] < 2) && ir::mentions(size, symbol)) {
      return false;
    }
  }
  return true;
}

}  // namespace

DefiningCall::DefiningCall(ir::Subgraph segment)
    : segment_(std::move(segment)),
      call_(only_call(*segment_)),
      aten_(call_.get<ir::CallRef>(), operand_types(*segment_, call_)) {
  for (const ir::Value operand : call_.operands) {
    const ir::Node& node = (*segment_)[operand];
    const bool is_view = node.op == ir::Op::View;
    const ir::Node& input = is_view ? (*segment_)[node.operands[0]] : node;
    const ir::Size offset =
        is_view && node.type.numel() != 0 ? node.get<ir::Window>().offset : ir::Size(0);
    operands_.push_back({input.get<ir::Position>().index, offset * byte_size(node.type.dtype)});
  }
}

std::optional<std::string> DefiningCall::run(const Bindings& bindings,
                                             std::span<void* const> inputs,
                                             std::span<std::shared_ptr<void>> outputs) const {
  const Stopwatch stopwatch;
  c10::SmallVector<void*, 4> operands;
  for (const auto& [input, byte_offset] : operands_) {
    operands.push_back(static_cast<std::byte*>(inputs[input]) + byte_offset.at(bindings.symbols));
  }
  c10::SmallVector<std::shared_ptr<void>, 4> results(call_.call().results.size());
  std::optional<std::string> failure = aten_.define(operands, results, bindings.symbols);
  failure = failure ? failure : broken_guard(bindings);
  if (failure) {
    return runtime::failure_at(call_, *failure);
  }
  for (size_t i = 0; const ir::Value output : segment_->outputs()) {
    outputs[i++] = results[(*segment_)[output].get<ir::Position>().index];
  }
  if (const double seconds = stopwatch.seconds(); seconds_ == 0 || seconds < seconds_) {
    seconds_ = seconds;
  }
  return std::nullopt;
}

/// Each guard is tested when the last of its symbols gets a value.
std::optional<std::string> DefiningCall::broken_guard(const Bindings& bindings) const {
  for (const ir::Guards* guards : bindings.guards) {
    for (const ir::Guard& guard : *guards) {
      const auto symbol =
          std::ranges::find_if(symbols(), [&](int each) { return ir::mentions(guard.size, each); });
      if (symbol != symbols().end() && has_value_in(guard.size, bindings.symbols) &&
          !guard.holds(bindings.symbols)) {
        return concat(call_.call().name, " gave the size s", *symbol, " = ",
                      bindings.symbols[*symbol], ", where the program needs ", ir::to_text(guard));
      }
    }
  }
  return std::nullopt;
}

std::string DefiningCall::describe() const {
  std::string text = concat("call ", call_.call().name, ", which gives");
  for (const char* lead = " s"; const int symbol : symbols()) {
    text += concat(std::exchange(lead, ", s"), symbol);
  }
  return runtime::failure_at(call_, text);
}

report::TimedStage DefiningCall::timing() const {
  report::TimedKernel kernel{.name = "call " + call_.call().name};
  if (call_.origin) {
    kernel.origins.push_back(*call_.origin);
  }
  return {.kernels = {std::move(kernel)}, .seconds = seconds_};
}

}  // namespace stoker::backends
