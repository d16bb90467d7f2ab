#pragma once

// No rule leaves a guard: where symbolic sizes matter, it applies only if it does for all of them.

#include <stoker/ir/builder.h>

#include <array>
#include <optional>
#include <unordered_set>
#include <vector>

#include "ir/hash.h"
#include "passes/simplify/facts.h"

namespace stoker::passes::simplification {

using ir::Node;
using ir::Number;
using ir::Op;
using ir::Size;
using ir::Type;
using ir::Value;

class Simplifier;

/// A value with the elements of the node, in any layout, or nothing if the rule does not apply. The
/// operands of the node are already as simple as they can be.
using Rewritten = std::optional<Value>;
using Rule = Rewritten (*)(Simplifier& s, const Node& node);

/// The rules for each op, in the order that they are tried.
class Rules {
 public:
  void add(std::initializer_list<std::pair<Op, Rule>> rows);
  void add_for_pointwise(Rule rule);
  const std::vector<Rule>& operator[](Op op) const { return rules_[static_cast<size_t>(op)]; }

 private:
  std::array<std::vector<Rule>, static_cast<size_t>(Op::Result) + 1> rules_;
};

void add_folding_rules(Rules& rules);
void add_arithmetic_rules(Rules& rules);
void add_memory_rules(Rules& rules);

/// Whether a Check cannot fail.
bool always_holds(const Simplifier& s, const Node& check);

/// A builder that returns the simplest known equivalent of each node that is added. Rules build
/// their results through it too, so one sweep reaches a fixed point.
class Simplifier {
 public:
  explicit Simplifier(ir::Builder& builder);
  Simplifier(const Simplifier&) = delete;
  Simplifier& operator=(const Simplifier&) = delete;

  /// References last until the next node is added.
  const Node& operator[](Value value) const { return builder_[value]; }
  const Type& type(Value value) const { return builder_.type(value); }
  /// Empty unless the value is a constant.
  std::optional<Number> number(Value value) const;
  Facts facts(Value value);

  /// These return a value with the right elements in any layout.
  Value add(Node node);
  Value constant(Type like, Number number);
  Value pointwise(Op op, Type type, std::initializer_list<Value> operands);
  Value view(Value base, Type type, Size offset);
  /// `base` may have any layout; it is first given that of `type`.
  Value update(const Type& type, Value base, Value value, ir::Window window);

  /// The first node that equals this one, with no rule applied.
  Value shared(Value value);
  Value laid_out(Value value, const Type& type) { return shared(builder_.with_type(value, type)); }

 private:
  /// Both sides of a lookup: a node in the builder, or one that is not there yet.
  struct Key {
    const ir::Builder& nodes;
    using is_transparent = void;

    const Node& node(Value value) const { return nodes[value]; }
    static const Node& node(const Node& candidate) { return candidate; }
    size_t operator()(const auto& key) const { return ir::hash(node(key)); }
    bool operator()(const auto& a, const auto& b) const { return can_merge(node(a), node(b)); }
  };
  static bool can_merge(const Node& a, const Node& b);

  static constexpr Value kUnknown = ~Value{0};
  /// The memoised results of `shared` and of `simplest`.
  struct Answers {
    Value first = kUnknown;
    Value simplest = kUnknown;
  };

  Value simplest(Value value);
  Rewritten apply_rules(const Node& node);

  ir::Builder& builder_;
  std::unordered_set<Value, Key, Key> distinct_;
  std::vector<Answers> answers_;
  std::vector<Facts> facts_;
  /// How many rules are under way, each building its result through the next.
  int depth_ = 0;
};

}  // namespace stoker::passes::simplification
