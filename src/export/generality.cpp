#include "export/generality.h"

#include <algorithm>
#include <set>

#include "ir/arguments.h"
#include "ir/symbols.h"

namespace stoker::exporting {
namespace {

using ir::Argument;

int free_symbols(const driver::Variant& variant) {
  const ir::Sizes& replacements = variant.program.signature().symbols().replacements;
  int count = 0;
  for (int symbol = 0; symbol < std::ssize(replacements); ++symbol) {
    count += ir::as_symbol(replacements[symbol]) == symbol ? 1 : 0;
  }
  return count;
}

std::set<const c10::TensorImpl*> state_of(const driver::Variant& variant) {
  std::set<const c10::TensorImpl*> state;
  for (const capture::Root& root : variant.program.signature().roots()) {
    if (root.source == capture::Root::Source::State && root.guarded) {
      state.insert(root.tensor._unsafe_get_target());
    }
  }
  return state;
}

/// Leaves out the calls that only symbols bring about: those that turn a mask into positions, and
/// arithmetic on run-time scalars.
std::vector<const ir::Node*> calls_of(const ir::Graph& graph) {
  std::vector<const ir::Node*> calls;
  for (const ir::Node& node : graph.nodes()) {
    if (node.op != ir::Op::Call || node.call().name == "aten::nonzero") {
      continue;
    }
    const auto is_number = [](const ir::Type& type) {
      return type.rank() == 0 && (type.dtype == ir::DType::F64 || type.dtype == ir::DType::I64);
    };
    if (node.call().results.empty() || !std::ranges::all_of(node.call().results, is_number)) {
      calls.push_back(&node);
    }
  }
  return calls;
}

bool names_a_tensor(const Argument& argument) {
  return std::holds_alternative<Argument::Operand>(argument.value);
}

bool stands_for(const Argument& general, const Argument& special) {
  const auto* list = std::get_if<Argument::List>(&general.value);
  const auto* other = std::get_if<Argument::List>(&special.value);
  if (list != nullptr && other != nullptr) {
    return ir::any_leaf(*list, names_a_tensor) || std::ranges::equal(*list, *other, stands_for);
  }
  return general == special || std::holds_alternative<ir::Size>(general.value) ||
         ir::is_runtime_scalar(general) || (names_a_tensor(general) && names_a_tensor(special));
}

bool is_same_call(const ir::Node* general, const ir::Node* special) {
  const auto line_of = [](const ir::Node* node) { return node->origin ? node->origin->line : 0; };
  return general->call().name == special->call().name && line_of(general) == line_of(special) &&
         std::ranges::equal(general->call().arguments, special->call().arguments, stands_for);
}

}  // namespace

bool generalizes(const driver::Variant& general, const driver::Variant& special) {
  return free_symbols(general) > free_symbols(special) &&
         general.boundary.has_value() == special.boundary.has_value() &&
         *general.summary.updated == *special.summary.updated &&
         state_of(general) == state_of(special) &&
         std::ranges::equal(calls_of(*general.captured), calls_of(*special.captured), is_same_call);
}

}  // namespace stoker::exporting
