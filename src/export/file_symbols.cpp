#include "export/file_symbols.h"

#include <algorithm>

#include "ir/layout.h"
#include "ir/symbols.h"

namespace stoker::exporting {
namespace {

using capture::SizeSite;

/// The stride that leaves the recorded gap after the axes inside it, at every size. So the rows of
/// `tokens[:, :-1]` stay one element longer than the view.
ir::Size stride_with_same_gap(const ir::Type& type, int64_t axis) {
  const int64_t stride = type.strides[axis].hint();
  ir::Size inner = 0;
  for (int64_t other = 0; other < type.rank(); ++other) {
    const ir::Size extent = type.sizes[other] * type.strides[other];
    if (type.strides[other].hint() < stride && extent.hint() <= stride) {
      inner = std::ranges::max(inner, extent, {}, &ir::Size::hint);
    }
  }
  return inner + (stride - inner.hint());
}

}  // namespace

ir::Sizes symbols_in_file(const driver::Signature& signature) {
  const capture::Symbols& symbols = signature.symbols();
  ir::Sizes result = symbols.replacements;
  const auto resolve = [&](ir::Size size) { return ir::substitute(size, result); };
  for (int symbol = 0; std::cmp_less(symbol, symbols.size()); ++symbol) {
    const SizeSite& site = symbols.sites[symbol];
    if (site.kind != SizeSite::Kind::Stride || ir::as_symbol(result[symbol]) != symbol) {
      continue;
    }
    const int root = signature.root_of_argument(static_cast<int>(site.owner)).value();
    ir::Type type = signature.roots()[root].region.type;
    ir::map_sizes(type, resolve);
    const ir::Size stride = stride_with_same_gap(type, site.index);
    ir::Sizes chosen = result;
    chosen[symbol] = ir::mentions(stride, symbol) ? ir::Size(stride.hint()) : stride;
    ir::map_sizes(result, [&](ir::Size size) { return ir::substitute(size, chosen); });
  }
  return result;
}

void define_symbol(ir::Builder& builder, int symbol, ir::Value number) {
  ir::CallSpec read{.name = "aten::_local_scalar_dense",
                    .arguments = {{ir::Argument::Operand{0}}},
                    .returns = {{ir::Return::Kind::Expected, {ir::Size::symbol(symbol)}}},
                    .defines = {symbol}};
  builder.call(std::make_shared<const ir::CallSpec>(std::move(read)), std::array{number});
}

}  // namespace stoker::exporting
