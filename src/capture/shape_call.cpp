#include "capture/shape_call.h"

#include "capture/sizes.h"
#include "ir/arguments.h"
#include "ir/symbols.h"
#include "support/check.h"

namespace stoker::capture {
namespace {

using ir::Argument;

/// The operands in an argument, but for run-time scalars.
std::vector<int> tensors_in(const Argument& argument) {
  std::vector<int> found;
  ir::any_leaf({argument}, [&](const Argument& leaf) {
    if (const auto* operand = std::get_if<Argument::Operand>(&leaf.value);
        operand != nullptr && !operand->is_number) {
      found.push_back(operand->index);
    }
    return false;
  });
  return found;
}

}  // namespace

const Argument* ShapeCall::find(std::string_view name) const {
  const std::optional<int> position = schema_.argumentIndexWithName(name);
  return position ? &arguments_[*position] : nullptr;
}

const Argument& ShapeCall::get(std::string_view name) const {
  const Argument* argument = find(name);
  STOKER_ASSERT(argument != nullptr, schema_.name(), " has no argument ", name);
  return *argument;
}

bool ShapeCall::has(std::string_view name) const {
  const Argument* argument = find(name);
  return argument != nullptr && !std::holds_alternative<std::monostate>(argument->value);
}

Region& ShapeCall::region(std::string_view name) {
  return operands_[std::get<Argument::Operand>(get(name).value).index];
}

std::vector<ir::Sizes*> ShapeCall::sizes_in(std::string_view name) {
  std::vector<ir::Sizes*> found;
  for (const int operand : tensors_in(get(name))) {
    found.push_back(&operands_[operand].type.sizes);
  }
  return found;
}

std::vector<ir::Sizes*> ShapeCall::sizes_of_inputs() {
  std::vector<ir::Sizes*> found;
  for (const c10::Argument& parameter : schema_.arguments()) {
    if (!parameter.is_out()) {
      std::ranges::copy(sizes_in(parameter.name()), std::back_inserter(found));
    }
  }
  return found;
}

std::vector<Region*> ShapeCall::items(std::string_view name) {
  std::vector<Region*> found;
  for (const Argument& item : std::get<Argument::List>(get(name).value)) {
    const auto* operand = std::get_if<Argument::Operand>(&item.value);
    found.push_back(operand != nullptr ? &operands_[operand->index] : nullptr);
  }
  return found;
}

bool ShapeCall::has_integers(std::string_view name) const {
  return !ir::any_leaf({get(name)}, [](const Argument& leaf) { return !ir::size_in(leaf); });
}

std::optional<ir::Size> ShapeCall::integral(std::string_view name) const {
  const auto* operand = std::get_if<Argument::Operand>(&get(name).value);
  if (operand == nullptr) {
    return ir::size_in(get(name));
  }
  const auto found = std::ranges::find(scalars, operand->index, &std::pair<int, ir::Size>::first);
  return found != scalars.end() ? std::optional(found->second) : std::nullopt;
}

ir::Sizes ShapeCall::list(std::string_view name, std::optional<size_t> count) const {
  ir::Sizes items;
  ir::any_leaf({get(name)}, [&](const Argument& leaf) {
    items.push_back(ir::size_in(leaf).value());
    return false;
  });
  return count && items.size() == 1 ? ir::Sizes(*count, items[0]) : items;
}

bool ShapeCall::flag(std::string_view name) const { return std::get<bool>(get(name).value); }

int64_t ShapeCall::axis(std::string_view name, int64_t rank) const {
  return c10::maybe_wrap_dim(static_cast<int64_t>(size(name)), rank);
}

bool ShapeCall::gives(size_t position) const {
  return position < returns.size() &&
         (returns[position].kind == ir::Return::Kind::Fresh || schema_.arguments().back().is_out());
}

bool ShapeCall::unify(ir::Sizes& a, ir::Sizes& b) {
  if (a.hints() != b.hints()) {
    return false;
  }
  for (size_t axis = 0; axis < a.size(); ++axis) {
    unify(a[axis], b[axis]);
  }
  return true;
}

ir::Size ShapeCall::count(int64_t value) {
  const ir::Size size = tracker_.count_at(origin_, value);
  if (const std::optional<int> symbol = ir::as_symbol(size)) {
    defined_.push_back(*symbol);
  }
  return size;
}

ir::Size ShapeCall::to_size(const c10::SymInt& size) const {
  return size.is_heap_allocated() ? size_of(*size.toSymNodeImplUnowned()).value()
                                  : ir::Size(size.as_int_unchecked());
}

}  // namespace stoker::capture
