#include "capture/runtime_scalars.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>

#include "capture/interception.h"
#include "capture/overlap.h"
#include "capture/recorder.h"
#include "capture/recording.h"
#include "capture/scalar_rules.h"
#include "capture/schema.h"
#include "engine/graph_task.h"
#include "engine/graph_walk.h"

namespace stoker::capture {
namespace {

thread_local ScalarScope* innermost_scope = nullptr;
thread_local ScalarCall* innermost_call = nullptr;

/// The same memory, as a wrapped number or as a plain tensor.
at::Tensor alias_of(const at::Tensor& scalar, bool is_wrapped) {
  at::Tensor alias = scalar.tensor_data();
  alias.unsafeGetTensorImpl()->set_wrapped_number(is_wrapped);
  return alias;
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
  const c10::Scalar number = value.toTensor().item();
  return number.isBoolean() || number.isComplex() ? std::nullopt : std::optional(number);
}

/// Whether `held` is `number`, or the double that a float parameter makes of it.
bool is_same_number(const c10::Scalar& held, const c10::Scalar& number) {
  if (!held.isFloatingPoint()) {
    return !number.isFloatingPoint() && held.toLong() == number.toLong();
  }
  return held.toDouble() == number.toDouble() ||
         (std::isnan(held.toDouble()) && std::isnan(number.toDouble()));
}

/// Unlike a size, an axis or a mode.
bool is_arithmetic(const c10::Type& type) {
  using enum c10::TypeKind;
  if (type.kind() == OptionalType || type.kind() == ListType) {
    return is_arithmetic(*type.containedType(0));
  }
  return type.kind() == NumberType || type.kind() == FloatType || type.kind() == TensorType;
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

c10::Scalar number_passed(const PendingUse& pending) {
  const ScalarFunction& function = pending.use.function;
  return function ? function.on_host(pending.number.toDouble()) : pending.number;
}

at::Tensor tensor_passed(const PendingUse& pending) {
  const ScalarFunction& function = pending.use.function;
  return function ? function.in_program(pending.tensor.to(at::kDouble)) : pending.tensor;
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
    hand_on();

    const uint64_t first_node = at::sequence_number::peek();
    is_running_ = true;
    run_op();
    is_running_ = false;
    if (std::ranges::any_of(saved_, &at::Tensor::defined, &PendingUse::tensor)) {
      // An op that writes to a view has two nodes, one inside the other.
      for (uint64_t node = first_node; node < at::sequence_number::peek(); ++node) {
        recorder_.saved_scalars()[{at::RecordFunction::currentThreadId(), node}] = saved_;
      }
    }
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

  /// The calls that ATen's code will make with the number.
  std::vector<PendingUse> uses_of(const Number& number, bool in_derivative) const {
    std::vector<PendingUse> uses;
    if (number.rule != nullptr && !number.is_wrapped && (needs_gradient_ || !in_derivative)) {
      for (ScalarUse use : in_derivative ? number.rule->derivative : number.rule->parts) {
        use.argument = use.argument.empty() ? parameter(number.position).name() : use.argument;
        uses.push_back({use, number.value, number.tensor});
      }
    }
    return uses;
  }

  /// Whether each use will happen, and can be told from the others by its op and its value.
  bool can_follow(const Number& number, bool in_derivative) const {
    for (const PendingUse& own : uses_of(number, in_derivative)) {
      const auto looks_alike = [&](const PendingUse& other) {
        return other.use.op == own.use.op && other.use.argument == own.use.argument &&
               is_same_number(number_passed(other).toDouble(), number_passed(own));
      };
      ptrdiff_t alike = 0;
      for (const Number& other : numbers_) {
        alike +=
            other.item < 0 ? std::ranges::count_if(uses_of(other, in_derivative), looks_alike) : 0;
      }
      if (alike > 1 || (own.use.skips_one && number.value.toDouble() == 1) ||
          (!own.use.function.is_exact && at::globalContext().deterministicAlgorithms())) {
        return false;
      }
    }
    return true;
  }

  c10::SmallVector<ScalarFunction, 2> domains_of(const ScalarRule& rule) const {
    c10::SmallVector<ScalarFunction, 2> domains;
    if (rule.domain) {
      domains.push_back(rule.domain);
    }
    if (rule.derivative_domain && needs_gradient_) {
      domains.push_back(rule.derivative_domain);
    }
    return domains;
  }

  bool admits(const Number& number) const {
    const auto holds = [&](const ScalarFunction& domain) {
      return domain.on_host(number.value.toDouble()) != 0;
    };
    return is_plain_ && number.rule != nullptr &&
           std::ranges::all_of(domains_of(*number.rule), holds) &&
           can_follow(number, /*in_derivative=*/false) &&
           can_follow(number, /*in_derivative=*/true);
  }

  void bind(Number& number, const at::Tensor& scalar) const {
    number.tensor = scalar.to(number.value.type());
    for (const ScalarFunction& domain : domains_of(*number.rule)) {
      check_contents(domain.in_program(number.tensor));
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
          std::ranges::all_of(uses_of(number, /*in_derivative=*/true), is_followed)) {
        // A copy, since a backward pass may read it after the host has refilled its own tensor.
        bind(number, scalar.take().to(c10::Device(at::kCPU), scalar.number.type(),
                                      /*non_blocking=*/false, /*copy=*/true));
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
               is_same_number(candidate.value, number_passed(pending));
      });
      if (number == numbers_.end() || number->is_wrapped) {
        continue;
      }
      if (caller_ != nullptr) {
        caller_->note_arrival(pending.tensor);
      }
      if (is_certain && admits(*number)) {
        bind(*number, tensor_passed(pending));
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

  void hand_on() {
    for (Number& number : numbers_) {
      if (!number.tensor.defined()) {
        continue;
      }
      std::ranges::move(uses_of(number, /*in_derivative=*/false), std::back_inserter(parts_));
      std::ranges::move(uses_of(number, /*in_derivative=*/true), std::back_inserter(saved_));
      if (number.is_wrapped) {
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
  /// What a composite will do with its run-time scalars, and what the op's autograd node will.
  std::vector<PendingUse> parts_;
  std::vector<PendingUse> saved_;
};

bool takes_runtime_scalars(std::string_view op) { return has_scalar_rule(rule_name(op)); }

ScalarScope::ScalarScope(std::string op, std::vector<RuntimeScalar> scalars)
    : op_(std::move(op)),
      scalars_(std::move(scalars)),
      outer_(std::exchange(innermost_scope, this)),
      caller_(innermost_call) {}

ScalarScope::~ScalarScope() { innermost_scope = outer_; }

void call_with_scalars(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack, c10::function_ref<void()> run) {
  Recorder* const recorder = Interception::recorder();
  // Autocast calls its op a second time.
  if (recorder == nullptr || (innermost_call != nullptr && innermost_call->is_running(op))) {
    return run();
  }
  const bool may_have_scalars =
      innermost_scope != nullptr || innermost_call != nullptr || engine::current_node() != nullptr;
  may_have_scalars&& has_trait(op, Trait::Aten) ? ScalarCall(op, stack, *recorder).run(keys, run)
                                                : run();
}

std::vector<c10::IValue> with_scalars_wrapped(const c10::OperatorHandle& op,
                                              c10::ArrayRef<c10::IValue> arguments) {
  return innermost_call != nullptr && innermost_call->is_running(op)
             ? innermost_call->wrap_scalars(arguments)
             : std::vector<c10::IValue>();
}

}  // namespace stoker::capture
