#include <stoker/ir/graph.h>

#include <algorithm>
#include <bit>

namespace stoker::ir {
namespace {

bool same_bits(double a, double b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}

}  // namespace

bool Number::operator==(const Number& other) const {
  return same_bits(real, other.real) && integer == other.integer;
}

bool Argument::operator==(const Argument& other) const {
  if (value.index() != other.value.index()) {
    return false;
  }
  if (const auto* real = std::get_if<double>(&value)) {
    return same_bits(*real, std::get<double>(other.value));
  }
  if (const auto* mine = std::get_if<std::complex<double>>(&value)) {
    const auto theirs = std::get<std::complex<double>>(other.value);
    return same_bits(mine->real(), theirs.real()) && same_bits(mine->imag(), theirs.imag());
  }
  return value == other.value;
}

bool has_effect(const Node& node) {
  switch (node.op) {
    case Op::Check:
      return true;
    case Op::Call:
      return node.call().effect != Effect::None || !node.call().defines.empty();
    case Op::Group:
      return std::ranges::any_of(node.get<Subgraph>()->nodes(), has_effect);
    default:
      return false;
  }
}

}  // namespace stoker::ir
