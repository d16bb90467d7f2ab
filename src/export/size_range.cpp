#include "export/size_range.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include "ir/rules.h"
#include "ir/symbols.h"
#include "support/check.h"

namespace stoker::exporting {
namespace {

/// What the IR's rules allow a type, which leaves room to count bytes.
constexpr double kLargestSize = 0x1p56;

/// Bounds the size and each term on the way to it, while no symbol is above `scale` times its hint.
double magnitude(ir::Size size, ir::SymbolValues hints, double scale) {
  double sum = 0;
  for (const ir::Monomial& monomial : ir::monomials_of(size)) {
    double product = std::abs(static_cast<double>(monomial.coefficient));
    for (const ir::Factor& factor : monomial.factors) {
      product *= factor.symbol >= 0 ? scale * static_cast<double>(hints[factor.symbol])
                                    : std::max(magnitude(factor.dividend, hints, scale),
                                               magnitude(factor.divisor, hints, scale));
    }
    sum += product;
  }
  return sum;
}

using SizeSet = std::set<ir::Size, decltype(&ir::precedes)>;

SizeSet symbolic_sizes(const ir::Graph& graph, const ir::Guards& guards) {
  SizeSet sizes(&ir::precedes);
  const auto add = [&](ir::Size size) {
    sizes.insert(size);
    return size;
  };
  const auto add_extent = [&](const ir::Type& type) {
    add(type.numel());
    add(type.span());
  };
  for (ir::Node node : graph.nodes()) {
    ir::map_sizes(node, add);
    add_extent(node.type);
    if (node.op == ir::Op::Call) {
      std::ranges::for_each(node.call().results, add_extent);
    }
  }
  std::ranges::for_each(guards, add, &ir::Guard::size);
  std::erase_if(sizes, [](ir::Size size) { return size.is_constant(); });
  return sizes;
}

}  // namespace

std::string to_text(const SizeSource& source) {
  return concat("size ", source.axis, " of argument ", source.argument);
}

std::vector<SizeSource> size_sources(const Package& package) {
  std::vector<SizeSource> sources;
  for (int64_t argument = 0; argument < package.arguments; ++argument) {
    const ir::Type& type = package.input_type(argument);
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      const std::optional<int> symbol = ir::as_symbol(type.sizes[axis]);
      if (symbol && std::ranges::count(sources, *symbol, &SizeSource::symbol) == 0) {
        sources.push_back({*symbol, argument, axis});
      }
    }
  }
  return sources;
}

void check_symbols(const Package& package) {
  std::vector<bool> is_given(package.hints.size());
  for (const SizeSource& source : size_sources(package)) {
    is_given[source.symbol] = true;
  }
  const auto require_all = [](const std::vector<int>& symbols, const std::vector<bool>& has_value) {
    for (const int symbol : symbols) {
      if (!has_value[symbol]) {
        throw std::invalid_argument(concat("no argument or earlier call gives s", symbol));
      }
    }
  };
  std::vector<bool> is_known = is_given;
  for (const ir::Node& node : package.graph->nodes()) {
    for (const int symbol : node.op == ir::Op::Call ? node.call().defines : std::vector<int>()) {
      if (is_known[symbol]) {
        throw std::invalid_argument(concat("both an argument and a call give s", symbol));
      }
      is_known[symbol] = true;
    }
    require_all(ir::symbols_in(node), node.op == ir::Op::Input ? is_given : is_known);
  }
  for (const ir::Guard& guard : package.guards) {
    require_all(ir::symbols_in(guard.size), is_known);
  }
}

ir::Guards overflow_limits(const ir::Graph& graph, const ir::Guards& guards,
                           ir::SymbolValues hints) {
  SizeSet sizes = symbolic_sizes(graph, guards);
  for (int symbol = 0; symbol < std::ssize(hints); ++symbol) {
    sizes.insert(ir::Size::symbol(symbol));
  }
  double scale = kLargestSize;
  for (const ir::Size size : sizes) {
    while (scale >= 1 && magnitude(size, hints, scale) > kLargestSize) {
      scale /= 2;
    }
    if (scale < 1) {
      throw std::invalid_argument(concat("the size ", size, " is too large"));
    }
  }
  ir::Guards limits;
  for (int symbol = 0; symbol < std::ssize(hints); ++symbol) {
    const int64_t limit = static_cast<int64_t>(scale) * hints[symbol];
    limits.push_back({ir::Guard::Kind::NonNegative, limit - ir::Size::symbol(symbol)});
  }
  return limits;
}

}  // namespace stoker::exporting
