#include "capture/runtime_scalars.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>

#include "capture/interception.h"
#include "capture/overlap.h"
#include "capture/pending_use.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/schema.h"
#include "engine/graph_task.h"
#include "engine/graph_walk.h"

namespace stoker::capture {
namespace {

thread_local ScalarScope* innermost_scope = nullptr;
thread_local ScalarCall* innermost_call = nullptr;

/// The same memory, as a wrapped number or as a plain tensor. A Python mode must not see this, or
/// the reading of a number below, since it would be given the number in place of its tensor.
at::Tensor alias_of(const at::Tensor& scalar, bool is_wrapped) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  at::Tensor alias = scalar.tensor_data();
  alias.unsafeGetTensorImpl()->set_wrapped_number(is_wrapped);
  return alias;
}

/// The recorder knows a run-time scalar by its memory, which the call must have made. The host may
/// also refill its tensor before a backward pass reads the scalar.
at::Tensor own_copy(const at::Tensor& scalar) {
  return scalar.is_cpu() ? scalar.clone() : scalar.cpu();
}

bool is_wrapped(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && !is_operand(value);
}

/// The double or the int64 that an argument holds.
std::optional<c10::Scalar> number_in(const c10::IValue& value) {
  if (value.isDouble() || value.isInt()) {
    return value.toScalar();
  }
  if (!is_wrapped(value)) {
    return std::nullopt;
  }
  const NoInterception no_interception;
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const c10::Scalar number = value.toTensor().item();
  return number.isBoolean() || number.isComplex() ? std::nullopt : std::optional(number);
}

/// Whether ATen's kernels and reverse-mode formulas are all that will see the call's numbers.
bool is_plain_call(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kTransforms({Python, FuncTorchDynamicLayerFrontMode, Batched,
                                             FuncTorchBatched, Functionalize, ZeroTensor});
  return !keys.has_any(kTransforms) &&
         std::ranges::none_of(operands_among(arguments), [](const at::Tensor& operand) {
           return operand._fw_grad(/*level=*/0).defined();
         });
}

/// Whether an op that runs on behalf of `node` may come from a hook, or from a checkpoint's
/// recomputation, and so have an equal number by chance.
bool may_run_host_code(torch::autograd::Node& node) {
  return engine::GraphWalk::has_pre_hooks(node) || !node.post_hooks().empty() ||
         (c10::GradMode::is_enabled() && has_saved_tensor_hooks());
}

/// Makes a scalar a constant from here on, for all its uses.
void check_value(at::Tensor scalar, std::span<PendingUse> uses) {
  check_contents(scalar);
  for (PendingUse& pending : uses) {
    pending.tensor = pending.tensor.is_same(scalar) ? at::Tensor() : pending.tensor;
  }
}

}  // namespace

/// One call of an op, while it runs.
class ScalarCall {
 public:
  ScalarCall(const c10::OperatorHandle& op, torch::jit::Stack& stack, Recorder& recorder)
      : op_(op),
        name_(rule_name(op.operator_name().name)),
        stack_(stack),
        recorder_(recorder),
        caller_(std::exchange(innermost_call, this)) {}
  ScalarCall(const ScalarCall&) = delete;
  ScalarCall& operator=(const ScalarCall&) = delete;
  ~ScalarCall() { innermost_call = caller_; }

  void run(c10::DispatchKeySet keys, c10::function_ref<void()> run_op) {
    is_plain_ = is_plain_call(keys, arguments());
    needs_gradient_ = needs_gradient(arguments());
    find_numbers();
    if (!take_from_host()) {
      take_from_aten();
    }
    replace_wrapped_numbers();
    parts_ = uses_of(numbers_, /*in_derivative=*/false);
    const std::vector<PendingUse> saved = uses_of(numbers_, /*in_derivative=*/true);

    const uint64_t first_node = at::sequence_number::peek();
    is_running_ = true;
    run_op();
    is_running_ = false;
    if (std::ranges::any_of(saved, &at::Tensor::defined, &PendingUse::tensor)) {
      // An op that writes to a view has two nodes, one inside the other.
      for (uint64_t node = first_node; node < at::sequence_number::peek(); ++node) {
        recorder_.saved_scalars()[{at::RecordFunction::currentThreadId(), node}] = saved;
      }
    }
    // Such a scalar has gone a way that its rule does not know.
    for (const Number& number : numbers_) {
      if (number.tensor.defined() && !number.has_arrived && !number.rule->may_ignore) {
        check_contents(number.tensor);
      }
    }
  }

  bool is_running(const c10::OperatorHandle& op) const { return is_running_ && op_ == op; }

  std::vector<c10::IValue> wrap_scalars(c10::ArrayRef<c10::IValue> arguments) {
    std::vector<c10::IValue> wrapped;
    for (Number& number : numbers_) {
      if (!number.tensor.defined() || std::exchange(number.has_arrived, true)) {
        continue;
      }
      if (wrapped.empty()) {
        std::ranges::transform(arguments, std::back_inserter(wrapped), with_own_list);
      }
      const at::Tensor scalar = alias_of(number.tensor, /*is_wrapped=*/true);
      if (number.item < 0) {
        wrapped[number.position] = scalar;
      } else {
        wrapped[number.position].toList().set(number.item, scalar);
      }
    }
    return wrapped;
  }

 private:
  /// A number among the arguments.
  struct Number {
    size_t position;
    int item;
    c10::Scalar value;
    bool is_wrapped;
    /// Null if it can only be a constant.
    const ScalarRule* rule;
    /// Defined if it is a run-time scalar.
    at::Tensor tensor;
    /// Whether the recorder, or a part of a composite, has had it.
    bool has_arrived = false;
  };

  static c10::IValue with_own_list(const c10::IValue& value) {
    if (!value.isList()) {
      return value;
    }
    c10::impl::GenericList list(c10::AnyType::get());
    std::ranges::copy(value.toListRef(), std::back_inserter(list));
    return list;
  }

  c10::ArrayRef<c10::IValue> arguments() const { return arguments_of(op_, stack_); }
  const c10::Argument& parameter(size_t position) const {
    return op_.schema().arguments()[position];
  }

  void find_numbers() {
    const auto note = [&](const c10::IValue& value, size_t position, int item) {
      if (is_wrapped(value) && recorder_.is_runtime_scalar(value.toTensor())) {
        if (!is_plain_) {
          check_contents(alias_of(value.toTensor(), /*is_wrapped=*/false));
        }
      } else if (const std::optional<c10::Scalar> number = number_in(value)) {
        numbers_.push_back({position, item, *number, is_wrapped(value),
                            find_scalar_rule(name_, parameter(position).name())});
      }
    };
    for (size_t position = 0; position < arguments().size(); ++position) {
      const c10::IValue& value = arguments()[position];
      if (!is_arithmetic(*parameter(position).type())) {
        continue;
      }
      note(value, position, -1);
      for (int item = 0; value.isList() && item < std::ssize(value.toListRef()); ++item) {
        note(value.toListRef()[item], position, item);
      }
    }
  }

  /// The calls that a composite will make with a number, or else those of the op's node.
  std::vector<PendingUse> uses_of(std::span<const Number> numbers, bool in_derivative) const {
    std::vector<PendingUse> uses;
    for (const Number& number : numbers) {
      if (number.rule != nullptr && !number.is_wrapped && (needs_gradient_ || !in_derivative)) {
        std::ranges::move(
            pending_uses(in_derivative ? number.rule->derivative : number.rule->parts,
                         parameter(number.position).name(), number.value, number.tensor),
            std::back_inserter(uses));
      }
    }
    return uses;
  }

  std::array<ScalarFunction, 2> domains_of(const ScalarRule& rule) const {
    return {rule.domain, needs_gradient_ ? rule.derivative_domain : ScalarFunction()};
  }

  bool admits(const Number& number) const {
    const auto holds = [&](const ScalarFunction& domain) { return domain.holds_at(number.value); };
    const auto follows = [&](bool in_derivative) {
      const std::vector<PendingUse> own = uses_of({&number, 1}, in_derivative);
      return own.empty() || can_follow(own, uses_of(numbers_, in_derivative));
    };
    return is_plain_ && number.rule != nullptr &&
           std::ranges::all_of(domains_of(*number.rule), holds) && follows(false) && follows(true);
  }

  void bind(Number& number, const at::Tensor& scalar) const {
    number.tensor = scalar.to(number.value.type());
    for (const ScalarFunction& domain : domains_of(*number.rule)) {
      if (domain) {
        check_contents(domain.in_program(number.tensor));
      }
    }
  }

  /// Null unless the schema has a number there, which is the scalar's.
  Number* find(const RuntimeScalar& scalar) {
    const auto found = std::ranges::find_if(numbers_, [&](const Number& number) {
      const c10::Argument& declared = parameter(number.position);
      return number.item == scalar.item &&
             (scalar.position < 0
                  ? declared.name() == scalar.keyword
                  : std::cmp_equal(number.position, scalar.position) && !declared.kwarg_only());
    });
    return found != numbers_.end() && is_same_number(found->value, scalar.number) ? &*found
                                                                                  : nullptr;
  }

  /// Returns whether this is the call that the host has announced.
  bool take_from_host() {
    ScalarScope* const scope = innermost_scope;
    if (scope == nullptr || scope->caller_ != caller_ || scope->op_ != op_.operator_name().name) {
      return false;
    }
    scope->op_.clear();
    // Python's deprecated signatures have their arguments in another order.
    if (!std::ranges::all_of(scope->scalars_, [&](const auto& s) { return find(s) != nullptr; }) ||
        items_overlap(op_, arguments())) {
      return true;
    }
    const auto is_followed = [](const PendingUse& pending) { return pending.use.op != kAnyUse.op; };
    for (const RuntimeScalar& scalar : scope->scalars_) {
      Number& number = *find(scalar);
      if (admits(number) &&
          std::ranges::all_of(uses_of({&number, 1}, /*in_derivative=*/true), is_followed)) {
        bind(number, own_copy(scalar.take()));
      }
    }
    return true;
  }

  /// From the composite or the autograd node that makes this call.
  void take_from_aten() {
    torch::autograd::Node* const node = engine::current_node();
    if (caller_ != nullptr) {
      take_from(caller_->parts_, /*is_certain=*/true);
    } else if (node != nullptr) {
      const auto saved = recorder_.saved_scalars().find({node->thread_id(), node->sequence_nr()});
      if (saved != recorder_.saved_scalars().end()) {
        take_from(saved->second, !may_run_host_code(*node));
      }
    }
  }

  void take_from(std::span<PendingUse> uses, bool is_certain) {
    for (const PendingUse& pending : uses) {
      if (pending.tensor.defined() && pending.use.op == kAnyUse.op) {
        check_value(pending.tensor, uses);
      }
      if (!pending.tensor.defined() || pending.use.op != name_) {
        continue;
      }
      const auto number = std::ranges::find_if(numbers_, [&](const Number& candidate) {
        return parameter(candidate.position).name() == pending.use.argument &&
               is_same_number(candidate.value, pending.number_passed());
      });
      if (number == numbers_.end() || number->is_wrapped) {
        continue;
      }
      if (caller_ != nullptr) {
        caller_->note_arrival(pending.tensor);
      }
      if (is_certain && admits(*number)) {
        bind(*number, pending.tensor_passed());
      } else {
        check_value(pending.tensor, uses);
      }
    }
  }

  void note_arrival(const at::Tensor& scalar) {
    for (Number& number : numbers_) {
      number.has_arrived = number.has_arrived || number.tensor.is_same(scalar);
    }
  }

  /// Puts the recording's own wrapped numbers in place of the host's, for autograd to save.
  void replace_wrapped_numbers() {
    for (Number& number : numbers_) {
      if (number.is_wrapped && number.tensor.defined()) {
        torch::jit::peek(stack_, number.position, arguments().size()) =
            alias_of(number.tensor, /*is_wrapped=*/true);
        number.has_arrived = true;
      }
    }
  }

  const c10::OperatorHandle& op_;
  std::string_view name_;
  torch::jit::Stack& stack_;
  Recorder& recorder_;
  ScalarCall* caller_;
  bool is_plain_ = false;
  bool needs_gradient_ = false;
  bool is_running_ = false;
  std::vector<Number> numbers_;
  /// What a composite will do with its run-time scalars.
  std::vector<PendingUse> parts_;
};

bool is_arithmetic(const c10::Type& type) {
  using enum c10::TypeKind;
  if (type.kind() == OptionalType || type.kind() == ListType) {
    return is_arithmetic(*type.containedType(0));
  }
  return type.kind() == NumberType || type.kind() == FloatType || type.kind() == TensorType;
}

bool takes_runtime_scalars(std::string_view op) { return has_scalar_rule(rule_name(op)); }

ScalarScope::ScalarScope(std::string op, std::vector<RuntimeScalar> scalars)
    : op_(std::move(op)),
      scalars_(std::move(scalars)),
      outer_(std::exchange(innermost_scope, this)),
      caller_(innermost_call) {}

ScalarScope::~ScalarScope() { innermost_scope = outer_; }

bool SavedScalar::can_vary() const {
  const ScalarRule* rule = find_scalar_rule(op, argument);
  if (rule == nullptr || may_run_host_code(*node)) {
    return false;
  }
  const std::vector<PendingUse> uses = pending_uses(rule->derivative, argument, number, {});
  return rule->domain.holds_at(number) && rule->derivative_domain.holds_at(number) &&
         can_follow(uses, uses);
}

void SavedScalar::follow(const at::Tensor& scalar) const {
  if (Recorder* recorder = Interception::recorder()) {
    std::ranges::move(
        pending_uses(find_scalar_rule(op, argument)->derivative, argument, number,
                     own_copy(scalar)),
        std::back_inserter(recorder->saved_scalars()[{node->thread_id(), node->sequence_nr()}]));
  }
}

void call_with_scalars(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack, c10::function_ref<void()> run) {
  Recorder* const recorder = Interception::recorder();
  // Autocast calls its op a second time.
  if (recorder == nullptr || (innermost_call != nullptr && innermost_call->is_running(op))) {
    return run();
  }
  const bool may_have_scalars =
      innermost_scope != nullptr || innermost_call != nullptr || engine::current_node() != nullptr;
  if (may_have_scalars && has_trait(op, Trait::Aten)) {
    ScalarCall(op, stack, *recorder).run(keys, run);
  } else {
    run();
  }
}

std::vector<c10::IValue> with_scalars_wrapped(const c10::OperatorHandle& op,
                                              c10::ArrayRef<c10::IValue> arguments) {
  return innermost_call != nullptr && innermost_call->is_running(op)
             ? innermost_call->wrap_scalars(arguments)
             : std::vector<c10::IValue>();
}

}  // namespace stoker::capture
