#include "passes/lowering/variants.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>

#include "ir/arguments.h"
#include "ir/symbols.h"
#include "passes/lowering/exact.h"
#include "passes/lowering/rule.h"
#include "support/check.h"

namespace stoker::passes::lowering {
namespace {

using ir::Argument;
using ir::Return;

/// An op's name, taken apart.
struct Variant {
  std::string_view rule;
  bool in_place = false;
  bool foreach = false;
};

bool remove_prefix(std::string_view& name, std::string_view prefix) {
  const bool found = name.starts_with(prefix);
  name.remove_prefix(found ? prefix.size() : 0);
  return found;
}

Variant variant_of(std::string_view name) {
  remove_prefix(name, "aten::");
  const bool foreach = remove_prefix(name, "_foreach_");
  // Python's operators, such as `__lshift__` and `__ilshift__`, each have a rule of their own.
  if (name.ends_with("__")) {
    return {.rule = name, .in_place = name.starts_with("__i")};
  }
  const bool in_place = name.ends_with('_');
  name.remove_suffix(in_place ? 1 : 0);
  return {.rule = name, .in_place = in_place, .foreach = foreach};
}

/// Makes the run fail unless the host would have read `expected` again.
void check_host_value(Expr value, const Argument& expected) {
  const char* message = "a value that the host read has changed";
  if (const auto* real = std::get_if<double>(&expected.value)) {
    value = value.to(DType::F64);
    check(std::isnan(*real) ? is_nan(value) : eq(bits_of(value), std::bit_cast<int64_t>(*real)),
          message);
  } else if (const auto* flag = std::get_if<bool>(&expected.value)) {
    check(*flag ? value : ~value, message);
  } else {
    check(eq(value, ir::size_in(expected).value()), message);
  }
}

ir::Value deliver(Expr value, const ir::Type& type) {
  if (type.numel() == 0) {
    return value.builder().add({.op = ir::Op::Empty, .type = type});
  }
  value = value.to(type.dtype);
  value = value.numel() == type.numel() ? value.reshape(type.sizes) : value.expand(type.sizes);
  return value.builder().transfer(value.value(), type.device);
}

class CallLowering {
 public:
  CallLowering(ir::Builder& builder, const ir::CallSpec& spec, std::span<const ir::Value> operands,
               ir::Device device)
      : builder_(builder),
        spec_(spec),
        operands_(operands.begin(), operands.end()),
        device_(device),
        variant_(variant_of(spec.name)),
        rules_(Rules::all().named(variant_.rule)),
        values_(spec.results.size()) {}

  std::optional<Lowered> run() && {
    if (rules_.empty() || has_opaque_dtype() || (draws() && !can_draw()) ||
        (spec_.exact && !keeps_bits(variant_.rule, spec_, device_))) {
      return std::nullopt;
    }
    // A rule sees one device. ATen lets numbers and indices on the CPU meet tensors elsewhere.
    for (ir::Value& operand : operands_) {
      operand = builder_.transfer(operand, device_);
    }
    builder_.set_device(device_);
    const auto reset = c10::make_scope_exit([&] { builder_.set_device(ir::Device::Cpu); });
    if (!(variant_.foreach ? lower_each() : lower_single())) {
      return std::nullopt;
    }
    return std::move(values_);
  }

 private:
  /// Where each of a rule's values goes: a position among the call's results, or nowhere.
  using Targets = c10::SmallVector<std::optional<size_t>, 4>;

  bool has_opaque_dtype() const {
    return std::ranges::any_of(spec_.results, ir::is_opaque, &ir::Type::dtype) ||
           std::ranges::any_of(operands_,
                               [&](ir::Value x) { return is_opaque(builder_.type(x).dtype); });
  }

  bool draws() const { return spec_.randomness == ir::Randomness::State; }

  /// The order in which ATen fills a tensor with gaps does not show in the type of its new
  /// contents. Only the CPU's generator is known.
  bool can_draw() const {
    return device_.is_cpu() && !variant_.foreach && spec_.results.front().numel() != 0 &&
           std::ranges::all_of(spec_.mutated, [&](int operand) {
             return builder_.type(operands_[operand]).is_dense();
           });
  }

  /// Without the generator's state.
  size_t tensor_count() const { return spec_.results.size() - (draws() ? 1 : 0); }
  size_t fresh_count() const { return tensor_count() - spec_.mutated.size(); }

  /// The result that holds the new contents of `argument`, if the call mutates it.
  std::optional<size_t> new_contents(const Argument& argument) const {
    const auto* operand = std::get_if<Argument::Operand>(&argument.value);
    const auto found = std::ranges::find(spec_.mutated, operand != nullptr ? operand->index : -1);
    if (found == spec_.mutated.end()) {
      return std::nullopt;
    }
    return fresh_count() + static_cast<size_t>(found - spec_.mutated.begin());
  }

  bool lower_single() {
    std::span<const Argument> arguments = spec_.arguments;
    Targets targets;
    if (variant_.in_place) {
      const auto* list = std::get_if<Argument::List>(&arguments.front().value);
      for (const Argument& target : list != nullptr ? std::span(*list) : arguments.first(1)) {
        targets.push_back(new_contents(target));
      }
    } else if (fresh_count() == 0 && !spec_.mutated.empty()) {
      // The `out=` arguments come last, one for each return.
      const size_t outs = std::min(spec_.returns.size(), arguments.size());
      for (const Argument& out : arguments.last(outs)) {
        targets.push_back(new_contents(out));
      }
      arguments = arguments.first(arguments.size() - outs);
    } else {
      size_t fresh = 0;
      for (const Return& leaf : spec_.returns) {
        targets.push_back(leaf.kind == Return::Kind::Fresh ? std::optional(fresh++) : std::nullopt);
      }
    }
    for (const Argument& argument : arguments) {
      const auto target = new_contents(argument);
      if (target && std::ranges::find(targets, target) == targets.end()) {
        targets.push_back(target);
      }
    }
    const auto served = std::ranges::count_if(targets, [](auto t) { return t.has_value(); });
    return std::cmp_equal(served, tensor_count()) && lower(arguments, targets);
  }

  /// Item i of a `_foreach_` call is the op on item i of each list.
  bool lower_each() {
    const size_t count = spec_.results.size();
    for (size_t i = 0; i < count; ++i) {
      std::vector<Argument> arguments;
      for (const Argument& argument : spec_.arguments) {
        const auto* list = std::get_if<Argument::List>(&argument.value);
        if (list != nullptr && list->size() != count) {
          return false;
        }
        arguments.push_back(list != nullptr ? (*list)[i] : argument);
      }
      const auto target = variant_.in_place ? new_contents(arguments.front()) : i;
      if (!target || variant_.in_place == spec_.mutated.empty() || !lower(arguments, {target})) {
        return false;
      }
    }
    return count > 0;
  }

  /// Whether there is nothing to compute, and no index, mask, divisor or scalar to check.
  bool is_vacuous(const Targets& targets) const {
    const auto is_empty = [&](auto target) {
      return target && spec_.results[*target].numel() == 0;
    };
    const auto may_fail = [&](ir::Value x) {
      return !is_float(builder_.type(x).dtype) && builder_.type(x).numel() != 0;
    };
    return !targets.empty() && std::ranges::all_of(targets, is_empty) &&
           std::ranges::none_of(operands_, may_fail) &&
           !ir::any_leaf(spec_.arguments, ir::is_runtime_scalar);
  }

  std::optional<Results> apply_first_rule(std::span<const Argument> arguments,
                                          const Targets& targets) {
    if (is_vacuous(targets)) {
      return Results(targets.size(), Expr(builder_, builder_.iota(0)));
    }
    c10::SmallVector<const ir::Type*, 4> types;
    for (const auto& target : targets) {
      types.push_back(target ? &spec_.results[*target] : nullptr);
    }
    for (const Rule& rule : rules_) {
      std::optional<Generator> generator;
      if (draws()) {
        generator.emplace(Expr(builder_, operands_.back()));
      }
      auto results = rule.apply(
          Call(builder_, operands_, arguments, types, generator ? &*generator : nullptr));
      if (!results) {
        continue;
      }
      if (generator) {
        values_.back() = generator->state().value();
      }
      return results;
    }
    return std::nullopt;
  }

  bool lower(std::span<const Argument> arguments, const Targets& targets) {
    const std::optional<Results> results = apply_first_rule(arguments, targets);
    if (!results) {
      return false;
    }
    STOKER_ASSERT(results->size() >= targets.size(), "too few results for ", spec_.name);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (const auto target = targets[i]; target && (*results)[i].defined()) {
        values_[*target] = deliver((*results)[i], spec_.results[*target]);
      } else if (i < spec_.returns.size() && spec_.returns[i].kind == Return::Kind::Expected) {
        check_host_value((*results)[i], spec_.returns[i].expected);
      }
    }
    return true;
  }

  ir::Builder& builder_;
  const ir::CallSpec& spec_;
  c10::SmallVector<ir::Value, 8> operands_;
  ir::Device device_;
  Variant variant_;
  std::span<const Rule> rules_;
  Lowered values_;
};

bool is_static(const ir::Builder& builder, const ir::CallSpec& spec,
               std::span<const ir::Value> operands) {
  return std::ranges::all_of(spec.results, &ir::Type::is_static) &&
         std::ranges::all_of(operands, [&](ir::Value x) { return builder.type(x).is_static(); }) &&
         !ir::any_leaf(spec.arguments, [](const Argument& argument) {
           return std::holds_alternative<Size>(argument.value);
         });
}

}  // namespace

std::optional<Lowered> lower_call(ir::Builder& builder, const ir::CallSpec& spec,
                                  std::span<const ir::Value> operands, ir::Device device) {
  try {
    return CallLowering(builder, spec, operands, device).run();
  } catch (const InternalError&) {
    // The rule needed a constant, or the builder refused two sizes that only the guards of the
    // recording make equal.
    if (is_static(builder, spec, operands)) {
      throw;
    }
    return std::nullopt;
  }
}

}  // namespace stoker::passes::lowering
