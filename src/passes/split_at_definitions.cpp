// A defining call runs after the earliest part that it can, and every other node in the latest, so
// that most of the graph stays together for the backend to fuse and plan.

#include "passes/split_at_definitions.h"

#include <algorithm>

#include "ir/symbols.h"

namespace stoker::passes {
namespace {

using ir::Op;
using ir::Value;

/// Bounds the work that a part repeats for one value, and the recursion that copies it.
constexpr int kLongestRecomputation = 8;

bool is_definition(const ir::Node& node) {
  return node.op == Op::Call && !node.call().defines.empty();
}

bool is_ordered(const ir::Node& node) {
  return node.op == Op::Call && node.call().effect == ir::Effect::Ordered;
}

/// The user's code may have tested a call's operands, where the op does not. `nonzero` takes any.
bool may_rely_on_tests(const ir::Node& node) {
  return node.op == Op::Call && node.call().name != "aten::nonzero" && !tests_values(node);
}

/// Cheaper to compute than to store and load.
bool is_cheap(Op op) {
  const bool is_function =
      (op >= Op::Sqrt && op <= Op::Sigmoid) || op == Op::Pow || op == Op::Atan2;
  return op == Op::View || (ir::is_pointwise(op) && !is_function);
}

class DefinitionSplitter final : Segmenter {
 public:
  explicit DefinitionSplitter(const ir::Graph& graph)
      : Segmenter(graph), earliest_(graph.size()), depths_(graph.size()) {}

  Segments run() && {
    find_earliest_parts();
    find_cheap_values();
    number_turns(latest_parts());
    place_nodes();
    return finish();
  }

 private:
  bool is_defined_result(Value value) const {
    return graph()[value].op == Op::Result && is_definition(graph()[graph()[value].operands[0]]);
  }

  /// A definition counts as the end of the part that it follows.
  void find_earliest_parts() {
    std::unordered_map<int, int> known_from;
    int after_effects = 0;
    for (Value value = 0; value < graph().size(); ++value) {
      const ir::Node& node = graph()[value];
      int& part = earliest_[value];
      part = is_ordered(node) ? after_effects : 0;
      for (const Value operand : node.operands) {
        part = std::max(part, earliest_[operand] + (is_defined_result(value) ? 1 : 0));
      }
      for (const int symbol : known_from.empty() ? std::vector<int>() : ir::symbols_in(node)) {
        const auto known = known_from.find(symbol);
        part = std::max(part, known != known_from.end() ? known->second : 0);
      }
      if (is_definition(node)) {
        for (const int symbol : node.call().defines) {
          known_from[symbol] = part + 1;
        }
        last_part_ = std::max(last_part_, part + 1);
      }
      if (ir::has_effect(node)) {
        after_effects = std::max(after_effects, part + (is_definition(node) ? 1 : 0));
      }
    }
  }

  /// The depth of a value counts the operations between it and memory that every part can read.
  void find_cheap_values() {
    for (Value value = 0; value < graph().size(); ++value) {
      const ir::Node& node = graph()[value];
      if (node.operands.empty() || is_defined_result(value)) {
        continue;
      }
      int depth = is_cheap(node.op) ? 0 : kLongestRecomputation;
      for (const Value operand : node.operands) {
        depth = std::max(depth, depths_[operand]);
      }
      depths_[value] = depth + (node.op == Op::View ? 0 : 1);
    }
  }

  std::vector<int> latest_parts() const {
    std::vector<int> parts(graph().size(), last_part_);
    int first_ordered = last_part_;
    int first_relying = last_part_;
    for (Value value = graph().size(); value-- > 0;) {
      const ir::Node& node = graph()[value];
      int& part = parts[value];
      if (is_definition(node)) {
        part = earliest_[value];
      } else if (ir::has_effect(node)) {
        const bool is_relied_on = tests_values(node) && earliest_[value] <= first_relying;
        part = std::min({part, first_ordered, is_relied_on ? first_relying : part});
      }
      first_ordered = is_ordered(node) ? std::min(first_ordered, part) : first_ordered;
      first_relying = may_rely_on_tests(node) ? std::min(first_relying, part) : first_relying;
      for (const Value operand : node.operands) {
        parts[operand] = std::min(parts[operand], part);
      }
    }
    return parts;
  }

  /// Each part has a turn, and then each definition that follows it.
  void number_turns(const std::vector<int>& parts) {
    std::vector<std::vector<Value>> definitions(last_part_ + 1);
    for (Value value = 0; value < graph().size(); ++value) {
      if (is_definition(graph()[value])) {
        definitions[parts[value]].push_back(value);
      }
    }
    std::vector<int> turns_of_parts;
    for (const std::vector<Value>& calls : definitions) {
      turns_of_parts.push_back(static_cast<int>(is_part_.size()));
      is_part_.push_back(true);
      for (const Value call : calls) {
        turn_of(call) = static_cast<int>(is_part_.size());
        is_part_.push_back(false);
      }
    }
    for (Value value = 0; value < graph().size(); ++value) {
      const ir::Node& node = graph()[value];
      if (!is_definition(node)) {
        turn_of(value) =
            node.op == Op::Result ? turn_of(node.operands[0]) : turns_of_parts[parts[value]];
      }
    }
  }

  void place_nodes() {
    const int last_turn = static_cast<int>(is_part_.size()) - 1;
    const int first_output = static_cast<int>(graph().inputs().size());
    std::unordered_map<Value, int> slots;
    for (int slot = first_output; const Value output : graph().outputs()) {
      slots.try_emplace(output, slot++);
    }
    std::vector<bool> is_delivered(graph().outputs().size());
    for (Value value = 0; value < graph().size(); ++value) {
      const ir::Node& node = graph()[value];
      if (node.op == Op::Input || node.op == Op::View || is_source(node)) {
        continue;
      }
      copy(value, turn_of(value));
      // Later parts read an output where it is, which saves a copy.
      if (const auto slot = slots.find(value); slot != slots.end() && is_part_[turn_of(value)]) {
        deliver(value, turn_of(value), slot->second);
        is_delivered[slot->second - first_output] = true;
      }
    }
    for (size_t i = 0; i < is_delivered.size(); ++i) {
      if (!is_delivered[i]) {
        deliver(graph().outputs()[i], last_turn, first_output + static_cast<int>(i));
      }
    }
    std::ranges::for_each(graph().writes(), [&](ir::Write each) { write(each, last_turn); });
  }

  bool is_recomputed(Value value, int turn) const override {
    const ir::Node& node = graph()[value];
    // Bits are an eighth of what they unpack to.
    return is_part_[turn] && (is_source(node) || node.op == Op::Unpack ||
                              (is_cheap(node.op) && depths_[value] <= kLongestRecomputation));
  }

  /// By value.
  std::vector<int> earliest_;
  std::vector<int> depths_;
  int last_part_ = 0;
  /// By turn.
  std::vector<bool> is_part_;
};

}  // namespace

Segments split_at_definitions(const ir::Graph& graph) { return DefinitionSplitter(graph).run(); }

}  // namespace stoker::passes
