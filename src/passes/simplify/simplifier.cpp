#include "passes/simplify/simplifier.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "ir/polynomial.h"
#include "ir/rules.h"
#include "ir/traits.h"

namespace stoker::passes::simplification {
namespace {

/// A value of up to a page costs too little to matter when kept from the forward pass to the
/// backward.
constexpr int64_t kSmallBytes = 4096;
/// Rules follow nested updates, such as the gradient of a slice of a slice, one level at a time.
/// Without a bound, a long chain of those would take quadratic time and overflow the stack.
constexpr int kDeepestRules = 16;

const Rules& all_rules() {
  static const Rules rules = [] {
    Rules table;
    add_folding_rules(table);
    add_arithmetic_rules(table);
    add_memory_rules(table);
    return table;
  }();
  return rules;
}

bool may_be_merged(const Node& node) {
  return node.op == Op::Call ? node.call().effect != ir::Effect::Ordered
                             : node.op != Op::Group || !ir::has_effect(node);
}

/// A backward pass repeats the forward's work on purpose, above all under checkpointing. Merging
/// the two would keep the value alive all the way between them. An LSTM's is the exception: it
/// repeats the work to find the values that eager keeps in a workspace.
bool is_repeated_to_save_memory(const Node& a, const Node& b) {
  const auto in_backward = [](const Node& node) {
    return node.origin && !node.origin->autograd_node.empty() &&
           !ir::has_trait(node.origin->op, ir::Trait::RebuildsWorkspace);
  };
  if (in_backward(a) == in_backward(b) || a.operands.empty() || a.op == Op::View ||
      a.op == Op::Result) {
    return false;
  }
  return a.op == Op::Call ||
         (ir::has_value(a.op) && !ir::always_at_most(a.type.bytes(), kSmallBytes));
}

}  // namespace

void Rules::add(std::initializer_list<std::pair<Op, Rule>> rows) {
  for (const auto& [op, rule] : rows) {
    rules_[static_cast<size_t>(op)].push_back(rule);
  }
}

void Rules::add_for_pointwise(Rule rule) {
  for (size_t op = 0; op < rules_.size(); ++op) {
    if (ir::is_pointwise(static_cast<Op>(op))) {
      rules_[op].push_back(rule);
    }
  }
}

bool Simplifier::can_merge(const Node& a, const Node& b) {
  return ir::equivalent(a, b) && !is_repeated_to_save_memory(a, b);
}

Simplifier::Simplifier(ir::Builder& builder)
    : builder_(builder), distinct_(0, Key{builder}, Key{builder}) {}

std::optional<Number> Simplifier::number(Value value) const {
  const Node& node = builder_[value];
  return node.op == Op::Constant ? std::optional(node.get<Number>()) : std::nullopt;
}

Facts Simplifier::facts(Value value) {
  while (facts_.size() <= value) {
    facts_.push_back(facts_of(builder_[facts_.size()], builder_.nodes(), facts_));
  }
  return facts_[value];
}

Value Simplifier::shared(Value value) {
  answers_.resize(builder_.size());
  Value& first = answers_[value].first;
  if (first == kUnknown) {
    first = may_be_merged(builder_[value]) ? *distinct_.insert(value).first : value;
  }
  return first;
}

Value Simplifier::simplest(Value value) {
  value = shared(value);
  if (answers_[value].simplest != kUnknown) {
    return answers_[value].simplest;
  }
  answers_[value].simplest = value;
  const Node node = builder_[value];
  if (ir::has_value(node.op) && node.type.numel() == 0 && node.op != Op::Input) {
    const Value nothing = shared(builder_.empty(node.type));
    return answers_[value].simplest = nothing;
  }
  const Value result = apply_rules(node).value_or(value);
  return answers_[value].simplest = result;
}

Rewritten Simplifier::apply_rules(const Node& node) {
  if (depth_ == kDeepestRules) {
    return std::nullopt;
  }
  ++depth_;
  const auto leave = c10::make_scope_exit([&] { --depth_; });
  for (const Rule rule : all_rules()[node.op]) {
    if (const Rewritten result = rule(*this, node)) {
      return result;
    }
  }
  return std::nullopt;
}

Value Simplifier::add(Node node) {
  // A repeated effect must not even be appended, since it would never count as dead.
  if (ir::has_effect(node)) {
    if (const auto found = distinct_.find(node); found != distinct_.end()) {
      return *found;
    }
  }
  return simplest(builder_.add(std::move(node)));
}

Value Simplifier::constant(Type like, Number number) {
  std::ranges::fill(like.strides, 0);
  return shared(builder_.constant(std::move(like), number));
}

Value Simplifier::pointwise(Op op, Type type, std::initializer_list<Value> operands) {
  return add({.op = op, .type = std::move(type), .operands = operands});
}

Value Simplifier::view(Value base, Type type, Size offset) {
  return simplest(builder_.view(base, std::move(type), offset));
}

Value Simplifier::update(const Type& type, Value base, Value value, ir::Window window) {
  return simplest(builder_.update(laid_out(base, type), value, std::move(window)));
}

}  // namespace stoker::passes::simplification
