#include "deferral/operation.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "capture/runtime_scalars.h"
#include "capture/schema.h"
#include "capture/shape_rules.h"
#include "deferral/index_checks.h"

namespace stoker::deferral {
namespace {

using capture::has_trait;
using capture::Trait;
using Access = Operation::Parameter::Access;

bool holds_tensors(const c10::Type& type) {
  return type.kind() == c10::TypeKind::TensorType ||
         (type.containedTypeSize() == 1 && holds_tensors(*type.containedType(0)));
}

/// Its tag is for masks, which are seen among its arguments.
bool is_indexing(const c10::OperatorHandle& op) { return op.operator_name().name == "aten::index"; }

bool has_mask(c10::ArrayRef<c10::IValue> indices) {
  return std::ranges::any_of(indices, [](const c10::IValue& index) {
    return capture::is_operand(index) && (index.toTensor().scalar_type() == at::kBool ||
                                          index.toTensor().scalar_type() == at::kByte);
  });
}

Handling handling_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is = [&](Trait trait) { return has_trait(op, trait); };
  if (is(Trait::Bookkeeping) || (is(Trait::HostMayFill) && !schema.is_mutable())) {
    return Handling::Immediate;
  }
  if (!is(Trait::Aten) || is(Trait::SideEffect)) {
    return Handling::Opaque;
  }
  if (is(Trait::Resizes) || is(Trait::ActsOnAllocation)) {
    return Handling::Alone;
  }
  if (is(Trait::View)) {
    return Handling::Immediate;
  }
  if (is(Trait::RecordedInParts)) {
    return Handling::InParts;
  }
  const bool gives_tensors = schema.returns().empty()
                                 ? schema.is_mutable()
                                 : std::ranges::all_of(schema.returns(), [](const auto& result) {
                                     return holds_tensors(*result.type());
                                   });
  const bool is_alone = !gives_tensors || (is(Trait::SizesFromValues) && !is_indexing(op)) ||
                        is(Trait::CopiesLazily) || is(Trait::BypassesDispatcher) ||
                        is(Trait::HidesDropoutState);
  return is_alone ? Handling::Alone : Handling::Deferred;
}

Access access_of(const c10::OperatorHandle& op, const c10::Argument& argument) {
  // A lazy copy changes who owns its source's memory.
  if ((argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
      has_trait(op, Trait::CopiesLazily)) {
    return Access::Writes;
  }
  return capture::may_mutate_unmarked(argument) ? Access::DependsOnArguments : Access::Reads;
}

bool holds_sym_ints(const c10::Type& type) {
  return type.kind() == c10::TypeKind::SymIntType ||
         (type.containedTypeSize() == 1 && holds_sym_ints(*type.containedType(0)));
}

Operation describe(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  Operation operation{.name = name, .handling = handling_of(op)};
  if (has_trait(op, Trait::Aten)) {
    operation.op = op;
    operation.may_be_composite =
        op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    operation.draws = has_trait(op, Trait::Random);
    operation.ignores_contents = has_trait(op, Trait::IgnoresContents);
    operation.host_may_fill = has_trait(op, Trait::HostMayFill);
    operation.takes_masks = is_indexing(op);
    operation.will_fail = index_check_for(op.schema());
    for (const c10::Argument& argument : op.schema().arguments()) {
      operation.parameters.push_back(
          {.access = access_of(op, argument),
           .rule = capture::is_arithmetic(*argument.type())
                       ? capture::find_scalar_rule(capture::rule_name(name), argument.name())
                       : nullptr,
           .takes_sizes =
               holds_sym_ints(*argument.real_type()) ||
               (capture::is_scalar(argument) && capture::takes_symbolic_scalar(op, argument)),
           .demands_haste = argument.name() == "pin_memory" || argument.name() == "non_blocking"});
    }
  }
  return operation;
}

const Operation& intern(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::pair<std::string, std::string>, Operation>;
  const std::scoped_lock lock(mutex);
  const std::pair key(op.operator_name().name, op.operator_name().overload_name);
  const auto found = all.find(key);
  return (found != all.end() ? found : all.emplace(key, describe(op)).first)->second;
}

}  // namespace

const Operation& Operation::of(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<const void*, const Operation*> known;
  const Operation*& operation = known[&op.operator_name()];
  // Any op but ATen's may have been unloaded, and another put in its place.
  if (operation == nullptr || (!operation->op && operation->name != op.operator_name().name)) {
    operation = &intern(op);
  }
  return *operation;
}

Handling Operation::handling_for(c10::ArrayRef<c10::IValue> arguments) const {
  if (may_be_composite && capture::is_composite(*op, capture::device_of(arguments))) {
    return Handling::InParts;
  }
  if (takes_masks && has_mask(arguments[1].toListRef())) {
    return Handling::Alone;
  }
  return handling;
}

bool Operation::writes(size_t position, c10::ArrayRef<c10::IValue> arguments) const {
  const Access access = parameters[position].access;
  return access == Access::Writes || (access == Access::DependsOnArguments &&
                                      capture::mutates_argument(*op, arguments, position));
}

}  // namespace stoker::deferral
