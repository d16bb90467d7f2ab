// Uses PyTorch's private interfaces: the members of its generated nodes.

#include "compiled_autograd/saved_scalars.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <optional>
#include <typeinfo>
#include <utility>

namespace stoker::compiled_autograd {
namespace {

using torch::autograd::Node;
using torch::dynamo::autograd::CompiledNodeArgs;

/// A member of a node, and the argument of the forward op that it holds.
struct Member {
  std::string_view op;
  std::string_view argument;
  std::optional<c10::Scalar> (*collect)(const Node&, CompiledNodeArgs&);
};

template <class Kind, class Held>
Kind owner_of(Held Kind::*);

template <auto kMember>
std::pair<const std::type_info*, Member> member(std::string_view op, std::string_view argument) {
  using Kind = decltype(owner_of(kMember));
  const auto collect = [](const Node& node, CompiledNodeArgs& collected) {
    const auto& held = static_cast<const Kind&>(node).*kMember;
    collected.collect(held);
    return std::optional<c10::Scalar>(held);
  };
  return {&typeid(Kind), {op, argument, collect}};
}

using Members = ska::flat_hash_map<const std::type_info*, std::vector<Member>>;

Members make_members() {
  using namespace torch::autograd::generated;
  Members members;
  for (const auto& [kind, row] : {
           member<&AddBackward0::alpha>("add", "alpha"),
           member<&SubBackward0::alpha>("sub", "alpha"),
           member<&RsubBackward0::alpha>("rsub", "alpha"),
           member<&RsubBackward1::alpha>("rsub", "alpha"),
           member<&MulBackward1::other>("mul", "other"),
           member<&DivBackward1::other>("div", "other"),
           member<&PowBackward0::exponent>("pow", "exponent"),
           member<&LerpBackward0::weight>("lerp", "weight"),
           member<&ClampBackward1::max>("clamp", "max"),
           member<&ClampBackward1::min>("clamp", "min"),
           member<&ClampMinBackward0::min>("clamp_min", "min"),
           member<&ClampMaxBackward0::max>("clamp_max", "max"),
           member<&HardtanhBackward0::max_val>("hardtanh", "max_val"),
           member<&HardtanhBackward0::min_val>("hardtanh", "min_val"),
           member<&LeakyReluBackward0::negative_slope>("leaky_relu", "negative_slope"),
           member<&LeakyReluBackward1::negative_slope>("leaky_relu", "negative_slope"),
           member<&HuberLossBackward0::delta>("huber_loss", "delta"),
           member<&SmoothL1LossBackward0::beta>("smooth_l1_loss", "beta"),
           member<&NativeDropoutBackward0::p>("native_dropout", "p"),
       }) {
    members[kind].push_back(row);
  }
  return members;
}

}  // namespace

SavedScalars collect_scalars(Node& node, CompiledNodeArgs& collected) {
  static const Members& members = *new Members(make_members());  // Passes may outlive `main`.
  SavedScalars scalars;
  if (const auto found = members.find(&typeid(node)); found != members.end()) {
    for (const Member& row : found->second) {
      if (const std::optional<c10::Scalar> number = row.collect(node, collected)) {
        scalars.push_back({&node, row.op, row.argument, *number});
      }
    }
  }
  return scalars;
}

}  // namespace stoker::compiled_autograd
