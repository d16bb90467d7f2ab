#include "runtime/interpreter.h"

#include <unordered_map>
#include <utility>
#include <vector>

#include "ir/rules.h"
#include "runtime/aten_call.h"
#include "runtime/aten_types.h"
#include "runtime/execute.h"
#include "runtime/failure.h"
#include "runtime/plain_dispatch.h"
#include "runtime/primitives.h"
#include "support/check.h"

namespace stoker::runtime {
namespace {

using ir::Op;
using ir::Value;
using Pointers = std::span<void* const>;

/// What a run holds for one node.
struct Slot {
  at::Tensor value;
  /// The owner of a view, or the results of a call or a group.
  std::vector<at::Tensor> held;
};

class Interpreter final : public Executable {
 public:
  explicit Interpreter(std::shared_ptr<const ir::Graph> graph)
      : graph_(std::move(graph)), last_use_(graph_->size()) {
    for (Value value = 0; value < graph_->size(); ++value) {
      const ir::Node& node = (*graph_)[value];
      std::vector<ir::Type> types;
      for (const Value operand : node.operands) {
        last_use_[operand] = value;
        types.push_back(graph_->type(operand));
      }
      if (node.op == Op::Call) {
        calls_.try_emplace(value, node.get<ir::CallRef>(), std::move(types));
      } else if (node.op == Op::Group) {
        groups_.emplace(value, std::make_unique<Interpreter>(node.get<ir::Subgraph>()));
      }
    }
    for (const Value output : graph_->outputs()) {
      last_use_[output] = graph_->size();
    }
    for (const ir::Write& write : graph_->writes()) {
      last_use_[write.value] = graph_->size();
    }
  }

  Outcome run(Pointers inputs, Pointers outputs) override {
    STOKER_ASSERT(inputs.size() == graph_->inputs().size() &&
                  outputs.size() == graph_->outputs().size());
    const PlainDispatch plain;
    Outcome outcome;
    std::vector<Slot> slots(graph_->size());
    for (Value value = 0; value < graph_->size(); ++value) {
      slots[value] = step(value, slots, inputs, outcome);
      if (outcome.failure) {
        return outcome;
      }
      for (const Value operand : (*graph_)[value].operands) {
        if (last_use_[operand] == value) {
          slots[operand] = {};
        }
      }
    }
    deliver(slots, inputs, outputs);
    return outcome;
  }

  std::string describe() const override {
    return concat(graph_->size(), " nodes, each interpreted with ATen");
  }

 private:
  Slot step(Value value, const std::vector<Slot>& slots, Pointers inputs, Outcome& outcome) {
    const ir::Node& node = (*graph_)[value];
    std::vector<at::Tensor> operands;
    for (const Value operand : node.operands) {
      operands.push_back(slots[operand].value);
    }
    switch (node.op) {
      case Op::Input:
        return {borrow_tensor(inputs[node.get<ir::Position>().index], node.type)};
      case Op::View: {
        const int64_t offset = node.type.numel() == 0 ? ir::Size(0) : node.get<ir::Window>().offset;
        auto* const owner = static_cast<std::byte*>(operands[0].data_ptr());
        return {borrow_tensor(owner + offset * byte_size(node.type.dtype), node.type), operands};
      }
      case Op::Result:
        return {slots[node.operands[0]].held[node.get<ir::Position>().index]};
      case Op::Check:
        if (!operands[0].all().item<bool>()) {
          outcome.failure = failure_at(node, node.get<ir::Message>().text);
        }
        return {};
      case Op::Call:
      case Op::Group:
        return {.held = invoke(value, addresses_of(operands), outcome)};
      default:
        return {compute_primitive(node, operands)};
    }
  }

  std::vector<at::Tensor> invoke(Value value, Pointers operands, Outcome& outcome) {
    const ir::Node& node = (*graph_)[value];
    std::vector<at::Tensor> results;
    for (int64_t i = 0; i < ir::result_count(node); ++i) {
      results.push_back(allocate_tensor(ir::result_type(node, i)));
    }
    if (node.op == Op::Group) {
      Outcome inner = groups_.at(value)->run(operands, addresses_of(results));
      outcome.aten_calls += inner.aten_calls;
      outcome.failure = std::move(inner.failure);
      return results;
    }
    ++outcome.aten_calls;
    if (const auto failure = calls_.at(value).run(operands, addresses_of(results))) {
      outcome.failure = failure_at(node, *failure);
    }
    return results;
  }

  void deliver(const std::vector<Slot>& slots, Pointers inputs, Pointers outputs) const {
    for (size_t i = 0; const Value output : graph_->outputs()) {
      borrow_tensor(outputs[i++], graph_->type(output)).copy_(slots[output].value);
    }
    // A written value may lie in another written input, so all are read before any is stored.
    std::vector<at::Tensor> written;
    for (const ir::Write& write : graph_->writes()) {
      written.push_back(slots[write.value].value.clone());
    }
    for (size_t i = 0; const ir::Write& write : graph_->writes()) {
      const ir::Type& type = graph_->type(graph_->inputs()[write.input]);
      borrow_tensor(inputs[write.input], type).copy_(written[i++]);
    }
  }

  std::shared_ptr<const ir::Graph> graph_;
  std::vector<Value> last_use_;
  std::unordered_map<Value, AtenCall> calls_;
  std::unordered_map<Value, std::unique_ptr<Interpreter>> groups_;
};

}  // namespace

std::unique_ptr<Executable> make_interpreter(std::shared_ptr<const ir::Graph> graph) {
  return std::make_unique<Interpreter>(std::move(graph));
}

}  // namespace stoker::runtime
