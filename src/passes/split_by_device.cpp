// The backends take turns, and each node runs in the earliest turn that it can.

#include "passes/split_by_device.h"

#include <algorithm>

#include "ir/rules.h"

namespace stoker::passes {
namespace {

using ir::Op;
using ir::Value;

bool is_passive(const ir::Node& node) { return node.op == Op::Input || node.op == Op::View; }

/// Who runs a segment.
struct Runner {
  ir::Device device;
  bool is_fallback = false;
  bool operator==(const Runner&) const = default;
};

class DeviceSplitter final : Segmenter {
 public:
  /// `owner_of` says who copies and writes the values on a device. The CPU's goes first.
  DeviceSplitter(const ir::Graph& graph, std::function<Runner(Value)> runner_of,
                 std::function<Runner(ir::Device)> owner_of)
      : Segmenter(graph), runner_of_(std::move(runner_of)), owner_of_(std::move(owner_of)) {
    for (Value value = 0; value < graph.size(); ++value) {
      if (const Runner runner = runner_of_(value); std::ranges::count(runners_, runner) == 0) {
        runners_.push_back(runner);
      }
    }
  }

  Segments run() && {
    for (Value value = 0; value < graph().size(); ++value) {
      place(value);
    }
    place_outputs();
    place_writes();
    return finish([this](Segment& segment, int turn) {
      segment.device = runner_in(turn).device;
      segment.is_fallback = runner_in(turn).is_fallback;
    });
  }

 private:
  Runner runner_in(int turn) const { return runners_[turn % runners_.size()]; }
  Runner owner_of(Value value) const { return owner_of_(graph().type(value).device); }

  int next_turn(Runner runner, int earliest) const {
    while (runner_in(earliest) != runner) {
      ++earliest;
    }
    return earliest;
  }

  void place(Value value) {
    const ir::Node& node = graph()[value];
    int& turn = turn_of(value);
    for (const Value operand : node.operands) {
      turn = std::max(turn, turn_of(operand));
    }
    if (is_passive(node)) {
      return;
    }
    // A check may run early, but a call may rely on the checks before it.
    if (ir::has_effect(node)) {
      turn = std::max(turn, node.op == Op::Check ? last_ordered_ : last_effect_);
    }
    turn = next_turn(runner_of_(value), turn);
    if (ir::has_effect(node)) {
      last_effect_ = std::max(last_effect_, turn);
      const bool only_checks =
          node.op == Op::Check || (node.op == Op::Call && node.call().effect == ir::Effect::Check);
      last_ordered_ = only_checks ? last_ordered_ : turn;
    }
    if (!is_source(node)) {
      copy(value, turn);
    }
  }

  bool is_recomputed(Value value, int turn) const override {
    return is_source(graph()[value]) && runner_of_(value) == runner_in(turn);
  }

  void place_outputs() {
    for (int slot = static_cast<int>(graph().inputs().size());
         const Value output : graph().outputs()) {
      // A copy is work for the value's own device.
      const bool is_copy = has_slot(output) || graph()[output].op == Op::View;
      const int turn = turn_of(output);
      deliver(output, is_copy ? next_turn(owner_of(output), turn) : turn, slot++);
    }
  }

  /// All of a device's writes are in one segment, since one may store what another replaces.
  void place_writes() {
    std::vector<int> turns(runners_.size(), last_effect_);
    const auto writing_turn = [&](Value input) -> int& {
      return turns[std::ranges::find(runners_, owner_of(input)) - runners_.begin()];
    };
    for (const auto [position, value] : graph().writes()) {
      const Value input = graph().inputs()[position];
      int& turn = writing_turn(input);
      turn = next_turn(owner_of(input), std::max({turn, turn_of(value), last_read(input)}));
    }
    for (const ir::Write each : graph().writes()) {
      write(each, writing_turn(graph().inputs()[each.input]));
    }
  }

  std::function<Runner(Value)> runner_of_;
  std::function<Runner(ir::Device)> owner_of_;
  std::vector<Runner> runners_{owner_of_(ir::Device::Cpu)};
  int last_effect_ = 0;
  int last_ordered_ = 0;
};

}  // namespace

bool is_on_cpu(const ir::Graph& graph) {
  return std::ranges::all_of(graph.nodes(), [](const ir::Node& node) {
    return node.type.device.is_cpu() &&
           (node.op != Op::Call || ir::device_of(node.call(), {}).is_cpu());
  });
}

Segments split_by_device(const ir::Graph& graph) {
  const auto runner_of = [&](Value value) { return Runner{ir::device_of(graph, value)}; };
  return DeviceSplitter(graph, runner_of, [](ir::Device device) { return Runner{device}; }).run();
}

Segments split_by_support(const ir::Graph& graph, const Supports& supports) {
  // Values on other devices are only read and delivered, so any work shows which is its own.
  ir::Device device;
  for (Value value = 0; value < graph.size(); ++value) {
    if (device.is_cpu() || !is_passive(graph[value])) {
      const ir::Device found = ir::device_of(graph, value);
      device = found.is_cpu() ? device : found;
    }
  }
  const auto runner_of = [&](Value value) {
    value = graph[value].op == Op::Result ? graph[value].operands[0] : value;
    return Runner{device, !is_passive(graph[value]) && !supports(graph, value)};
  };
  return DeviceSplitter(graph, runner_of, [&](ir::Device) { return Runner{device}; }).run();
}

}  // namespace stoker::passes
