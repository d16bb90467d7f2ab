// Implements PyTorch's private interface for symbolic numbers.

#include "capture/sym_nodes.h"

#include <ATen/record_function.h>
#include <c10/core/SymNodeImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <mutex>

#include "capture/dispatch.h"
#include "capture/size_tracker.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

using c10::SymNode;
using ir::Size;

/// Keeps the callback of Note [Nodes that outlive their recording] registered.
class BackwardCallback {
 public:
  BackwardCallback() { add_users(1); }
  BackwardCallback(const BackwardCallback&) = delete;
  BackwardCallback& operator=(const BackwardCallback&) = delete;
  ~BackwardCallback() { add_users(-1); }

 private:
  struct SwitchedOn : at::ObserverContext {};

  static void add_users(int more) {
    static auto* const mutex = new std::mutex;  // A node may be freed as the process exits.
    static int64_t users = 0;
    static at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
    const std::scoped_lock lock(*mutex);
    users += more;
    if (users == 0) {
      at::removeCallback(handle);
    } else if (users == more) {
      handle = at::addGlobalCallback(at::RecordFunctionCallback(before_node, after_node)
                                         .scopes({at::RecordScope::BACKWARD_FUNCTION}));
    }
  }

  static std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*node*/) {
    if (c10::impl::tls_is_dispatch_key_included(kRecordingKey)) {
      return nullptr;
    }
    c10::impl::tls_set_dispatch_key_included(kRecordingKey, true);
    return std::make_unique<SwitchedOn>();
  }

  /// The engine goes on to sum the node's gradients to their saved shapes, and then puts the
  /// thread's keys back itself.
  static void after_node(const at::RecordFunction& /*node*/, at::ObserverContext* switched_on) {
    if (switched_on != nullptr && torch::autograd::get_current_graph_task_id() == -1) {
      c10::impl::tls_set_dispatch_key_included(kRecordingKey, false);
    }
  }
};

class NumberNode : public c10::SymNodeImpl {
 public:
  explicit NumberNode(uint64_t recording) : recording_(recording) {}

  bool is_int() override { return false; }
  bool is_float() override { return false; }
  bool is_bool() override { return false; }
  bool has_hint() override { return true; }
  SymNode clone() override { return SymNode::reclaim_copy(this); }
  SymNode wrap_int(int64_t number) override;
  SymNode wrap_float(double number) override;
  SymNode wrap_bool(bool flag) override;

  uint64_t recording() const { return recording_; }

 protected:
  /// Null unless this thread is in the node's own recording.
  SizeTracker* tracker() const {
    SizeTracker* const active = SizeTracker::active();
    return active != nullptr && active->id() == recording_ ? active : nullptr;
  }

 private:
  uint64_t recording_;
  BackwardCallback callback_;
};

/// It leaves its guards only if it is asked, since ATen builds conditions that it may never test.
class BoolNode final : public NumberNode {
 public:
  BoolNode(uint64_t recording, std::function<bool()> decide)
      : NumberNode(recording), decide_(std::move(decide)) {}

  bool is_bool() override { return true; }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return decide_(); }
  bool bool_() override { return decide_(); }
  std::string str() override { return decide_() ? "True" : "False"; }

  SymNode sym_not() override {
    return derived([self = clone()] { return !self->bool_(); });
  }
  SymNode sym_and(const SymNode& other) override {
    return derived([self = clone(), other] { return self->bool_() && other->bool_(); });
  }
  SymNode sym_or(const SymNode& other) override {
    return derived([self = clone(), other] { return self->bool_() || other->bool_(); });
  }
  SymNode sym_ite(const SymNode& if_true, const SymNode& if_false) override {
    return decide_() ? if_true : if_false;
  }

 private:
  SymNode derived(std::function<bool()> decide) const {
    return c10::make_intrusive<BoolNode>(recording(), std::move(decide));
  }

  std::function<bool()> decide_;
};

/// The comparisons of a kind of number, from its `is_equal` and `is_less`.
template <class Kind>
class OrderedNode : public NumberNode {
 public:
  SymNode eq(const SymNode& other) override { return compare(other, &Kind::is_equal); }
  SymNode lt(const SymNode& other) override { return compare(other, &Kind::is_less); }
  SymNode gt(const SymNode& other) override { return other->lt(clone()); }
  SymNode ne(const SymNode& other) override { return eq(other)->sym_not(); }
  SymNode ge(const SymNode& other) override { return lt(other)->sym_not(); }
  SymNode le(const SymNode& other) override { return gt(other)->sym_not(); }
  SymNode sym_min(const SymNode& other) override { return gt(other)->sym_ite(other, clone()); }
  SymNode sym_max(const SymNode& other) override { return lt(other)->sym_ite(other, clone()); }

 private:
  friend Kind;

  explicit OrderedNode(uint64_t recording) : NumberNode(recording) {}

  static Kind& as_kind(const SymNode& node) { return dynamic_cast<Kind&>(*node); }

  SymNode compare(const SymNode& other, bool (Kind::*holds)(Kind&)) {
    return c10::make_intrusive<BoolNode>(recording(), [self = clone(), other, holds] {
      return (as_kind(self).*holds)(as_kind(other));
    });
  }
};

class IntNode final : public OrderedNode<IntNode> {
 public:
  IntNode(uint64_t recording, Size size, int64_t hint)
      : OrderedNode(recording), size_(size), hint_(hint) {}

  Size size() const { return tracker() != nullptr ? tracker()->resolve(size_) : Size(hint_); }
  int64_t hint() const { return hint_; }
  bool is_equal(IntNode& other) { return ir::guard_equal(size(), other.size()); }
  bool is_less(IntNode& other) { return size() < other.size(); }

  bool is_int() override { return true; }
  std::string str() override { return std::to_string(int_()); }
  std::optional<int64_t> constant_int() override {
    return size().is_constant() ? std::optional(hint_) : std::nullopt;
  }
  int64_t int_() override { return tracker() != nullptr ? tracker()->pin(size_) : hint_; }
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }

  SymNode add(const SymNode& other) override { return apply(std::plus(), other); }
  SymNode sub(const SymNode& other) override { return apply(std::minus(), other); }
  SymNode mul(const SymNode& other) override { return apply(std::multiplies(), other); }
  // On plain integers, the operators that call these are those of C++.
  SymNode floordiv(const SymNode& other) override { return apply(std::divides(), other); }
  SymNode mod(const SymNode& other) override { return apply(std::modulus(), other); }
  SymNode neg() override { return mul(wrap_int(-1)); }
  SymNode sym_float() override;

 private:
  template <class Op>
  SymNode apply(Op op, const SymNode& other) {
    const IntNode& right = as_kind(other);
    // An end of the range stands for "no limit", and would overflow as a coefficient.
    const auto is_vast = [](int64_t number) { return number < -kVast || number > kVast; };
    const Size result = is_vast(hint_) || is_vast(right.hint_)
                            ? op(Size(int_()), Size(other->int_()))
                            : op(size(), right.size());
    return c10::make_intrusive<IntNode>(recording(), result, op(Size(hint_), Size(right.hint_)));
  }

  static constexpr int64_t kVast = int64_t{1} << 56;

  Size size_;
  int64_t hint_;
};

/// An integer as a float, a constant, or an op on two others. Formulas such as that of a variance
/// make these.
class FloatNode final : public OrderedNode<FloatNode> {
 public:
  FloatNode(uint64_t recording, double hint, SymNode whole = {})
      : OrderedNode(recording), hint_(hint), whole_(std::move(whole)) {}

  double hint() const { return hint_; }
  bool is_equal(FloatNode& other) {
    return whole_ && other.whole_ ? whole_->eq(other.whole_)->bool_() : pin() == other.pin();
  }
  bool is_less(FloatNode& other) {
    return whole_ && other.whole_ ? whole_->lt(other.whole_)->bool_() : pin() < other.pin();
  }

  double pin() {
    if (whole_) {
      whole_->int_();
    } else if (left_) {
      as_kind(left_).pin();
      as_kind(right_).pin();
    }
    return hint_;
  }

  ir::Value build(ir::Builder& b) const {
    if (whole_) {
      return b.convert(b.extent(dynamic_cast<IntNode&>(*whole_).size()), ir::DType::F64);
    }
    return left_ ? b.pointwise(op_, {as_kind(left_).build(b), as_kind(right_).build(b)})
                 : b.real(ir::DType::F64, {}, hint_);
  }

  bool is_float() override { return true; }
  std::string str() override { return concat(pin()); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override { return pin(); }
  SymNode sym_float() override { return clone(); }

  SymNode add(const SymNode& other) override {
    return apply(ir::Op::Add, other, hint_ + as_kind(other).hint_, &SymNodeImpl::add);
  }
  SymNode sub(const SymNode& other) override {
    return apply(ir::Op::Sub, other, hint_ - as_kind(other).hint_, &SymNodeImpl::sub);
  }
  SymNode mul(const SymNode& other) override {
    return apply(ir::Op::Mul, other, hint_ * as_kind(other).hint_);
  }
  SymNode truediv(const SymNode& other) override {
    return apply(ir::Op::Div, other, hint_ / as_kind(other).hint_);
  }
  SymNode pow(const SymNode& other) override {
    return apply(ir::Op::Pow, other, std::pow(hint_, as_kind(other).hint_));
  }
  SymNode neg() override { return mul(wrap_float(-1)); }

 private:
  /// `on_wholes` is the same op on integers, which keeps comparisons from pinning.
  SymNode apply(ir::Op op, const SymNode& other, double hint,
                SymNode (SymNodeImpl::*on_wholes)(const SymNode&) = nullptr) {
    auto result = c10::make_intrusive<FloatNode>(recording(), hint);
    if (const SymNode& right = as_kind(other).whole_; on_wholes != nullptr && whole_ && right) {
      result->whole_ = (*whole_.*on_wholes)(right);
    } else {
      result->op_ = op;
      result->left_ = clone();
      result->right_ = other;
    }
    return result;
  }

  double hint_;
  /// Set if it equals this integer.
  SymNode whole_;
  ir::Op op_ = ir::Op::Add;
  SymNode left_;
  SymNode right_;
};

SymNode NumberNode::wrap_int(int64_t number) {
  return c10::make_intrusive<IntNode>(recording_, number, number);
}

SymNode NumberNode::wrap_float(double number) {
  const bool is_whole = std::abs(number) < 0x1p52 && number == std::trunc(number) &&
                        !(number == 0 && std::signbit(number));
  return c10::make_intrusive<FloatNode>(
      recording_, number, is_whole ? wrap_int(static_cast<int64_t>(number)) : SymNode());
}

SymNode NumberNode::wrap_bool(bool flag) {
  return c10::make_intrusive<BoolNode>(recording_, [flag] { return flag; });
}

SymNode IntNode::sym_float() {
  return c10::make_intrusive<FloatNode>(recording(), static_cast<double>(hint_), clone());
}

/// Null unless it is one of ours.
NumberNode* node_in(const c10::IValue& value) {
  const c10::SymNode node = value.isSymInt()     ? value.toSymInt().toSymNode()
                            : value.isSymFloat() ? value.toSymFloat().toSymNodeImpl()
                            : value.isSymBool()  ? value.toSymBool().toSymNodeImpl()
                                                 : SymNode();
  return dynamic_cast<NumberNode*>(node.get());
}

c10::IValue hint_of(const c10::IValue& value) {
  NumberNode* const node = node_in(value);
  if (node == nullptr) {
    return value;
  }
  if (node->is_bool()) {
    return node->bool_();
  }
  return node->is_int() ? c10::IValue(static_cast<IntNode*>(node)->hint())
                        : c10::IValue(static_cast<FloatNode*>(node)->hint());
}

}  // namespace

c10::SymInt make_sym_int(Size size, int64_t hint, uint64_t recording) {
  return size.is_constant()
             ? c10::SymInt(hint)
             : c10::SymInt(SymNode(c10::make_intrusive<IntNode>(recording, size, hint)));
}

std::optional<Size> size_in(c10::SymNodeImpl& node, uint64_t recording) {
  const auto* integer = dynamic_cast<IntNode*>(&node);
  return integer != nullptr && integer->recording() == recording ? std::optional(integer->size())
                                                                 : std::nullopt;
}

bool is_symbolic_number(const c10::IValue& value) {
  if (!value.isList()) {
    return node_in(value) != nullptr;
  }
  // Boxing has already turned the items of a finished recording into integers.
  const auto items = value.toListRef();
  return std::ranges::any_of(items, node_in) ||
         (value.isSymIntList() && std::ranges::all_of(items, &c10::IValue::isInt));
}

ir::Value build_number(ir::Builder& builder, const c10::IValue& number) {
  NumberNode* const node = node_in(number);
  if (node->is_bool()) {
    return builder.integer(ir::DType::I64, {}, node->bool_() ? 1 : 0);
  }
  return node->is_int() ? builder.extent(static_cast<IntNode*>(node)->size())
                        : static_cast<FloatNode*>(node)->build(builder);
}

void pin_numbers(const c10::IValue& value) {
  if (value.isList()) {
    std::ranges::for_each(value.toListRef(), pin_numbers);
  } else if (NumberNode* const node = node_in(value); node != nullptr && !node->is_bool()) {
    node->is_int() ? void(node->int_()) : void(node->guard_float(__FILE__, __LINE__));
  }
}

void take_hints(std::span<c10::IValue> values) {
  for (c10::IValue& value : values) {
    if (!is_symbolic_number(value)) {
      continue;
    }
    if (!value.isList()) {
      value = hint_of(value);
      continue;
    }
    c10::impl::GenericList plain(value.isSymIntList() ? c10::TypePtr(c10::IntType::get())
                                                      : value.toList().elementType());
    std::ranges::transform(value.toListRef(), std::back_inserter(plain), hint_of);
    value = plain;
  }
}

}  // namespace stoker::capture
