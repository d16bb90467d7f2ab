#include "capture/collectives.h"

#include <array>
#include <memory>
#include <string_view>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace stoker::capture {
namespace {

bool is_instance(const c10::IValue& value, std::string_view class_name) {
  if (!value.isObject()) {
    return false;
  }
  const auto& name = value.toObjectRef().type()->name();
  return name && name->prefix() == "__torch__.torch.classes.c10d" && name->name() == class_name;
}

ir::Argument opaque(const c10::IValue& value, const void* identity) {
  return {ir::Argument::Opaque{std::make_shared<const c10::IValue>(value), identity}};
}

}  // namespace

std::optional<ir::Argument> collective_argument(const c10::IValue& value) {
  if (is_instance(value, "ProcessGroup")) {
    return opaque(value, value.toObjectRef().getSlot(0).toCapsule().get());
  }
  if (is_instance(value, "ReduceOp")) {
    // Each call makes its own object, so equal reductions are given one identity.
    static const std::array<char, c10d::ReduceOp::UNUSED + 1> kIdentities{};
    const auto reduction = value.toCustomClass<c10d::ReduceOp>();
    if (reduction->supplement_ == nullptr) {
      return opaque(value, &kIdentities.at(reduction->op_));
    }
  }
  return std::nullopt;
}

bool is_collective_work(const c10::IValue& value) { return is_instance(value, "Work"); }

}  // namespace stoker::capture
