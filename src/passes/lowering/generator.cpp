#include "passes/lowering/generator.h"

#include "ir/bits.h"
#include "ir/symbols.h"
#include "runtime/draws.h"

namespace stoker::passes::lowering {

Expr Generator::words(Size count) {
  return draw(runtime::kDrawWords, {ir::argument_of(count), {}},
              ir::Type::contiguous(DType::I32, {count}));
}

Expr Generator::coins(Size count, Number p) {
  const ir::Type packed = ir::Type::contiguous(DType::U8, {ir::packed_bytes(count)});
  const ir::Argument scalar{ir::Argument::Operand{.index = 0, .is_number = true}};
  const Expr bits =
      p.is_constant()
          ? draw(runtime::kDrawCoins, {ir::argument_of(count), {p.constant().real()}, {}}, packed)
          : draw(runtime::kDrawCoins, {ir::argument_of(count), scalar, {}}, packed,
                 {p.scalar().to(DType::F64).value()});
  return bits.sibling(bits.builder().unpack(bits.value(), count));
}

Expr Generator::draw(std::string_view op, std::vector<ir::Argument> arguments, ir::Type result,
                     std::vector<ir::Value> operands) {
  operands.push_back(state_.value());
  const std::vector<ir::Value> results =
      state_.builder().call(std::make_shared<const ir::CallSpec>(
                                ir::CallSpec{.name = std::string(op),
                                             .arguments = std::move(arguments),
                                             .returns = {{}},
                                             .results = {std::move(result), state_.type()},
                                             .effect = ir::Effect::None,
                                             .randomness = ir::Randomness::State}),
                            operands);
  state_ = state_.sibling(results[1]);
  return state_.sibling(results[0]);
}

}  // namespace stoker::passes::lowering
