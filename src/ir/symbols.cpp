#include "ir/symbols.h"

#include <stoker/ir/builder.h>

#include <algorithm>
#include <set>

namespace stoker::ir {
namespace {

void map_size(Size& size, SizeMap map) { size = size.is_constant() ? size : map(size); }

}  // namespace

void map_sizes(Sizes& sizes, SizeMap map) {
  for (Size& size : sizes) {
    map_size(size, map);
  }
}

void map_sizes(Type& type, SizeMap map) {
  map_sizes(type.sizes, map);
  map_sizes(type.strides, map);
}

void map_sizes(Argument& argument, SizeMap map) {
  if (const auto* size = std::get_if<Size>(&argument.value)) {
    argument = argument_of(map(*size));
  } else if (auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (Argument& item : *list) {
      map_sizes(item, map);
    }
  }
}

void map_sizes(CallSpec& call, SizeMap map) {
  for (Argument& argument : call.arguments) {
    map_sizes(argument, map);
  }
  for (Return& leaf : call.returns) {
    map_sizes(leaf.expected, map);
  }
  for (Type& result : call.results) {
    map_sizes(result, map);
  }
  std::erase_if(call.defines,
                [&](int symbol) { return as_symbol(map(Size::symbol(symbol))) != symbol; });
}

void map_sizes(Node& node, SizeMap map) {
  map_sizes(node.type, map);
  if (auto* size = std::get_if<Size>(&node.attribute)) {
    map_size(*size, map);
  } else if (auto* window = std::get_if<Window>(&node.attribute)) {
    map_size(window->offset, map);
    map_sizes(window->strides, map);
  } else if (auto* call = std::get_if<CallRef>(&node.attribute)) {
    CallSpec mapped = **call;
    map_sizes(mapped, map);
    *call = mapped == **call ? *call : std::make_shared<const CallSpec>(std::move(mapped));
  } else if (auto* body = std::get_if<Subgraph>(&node.attribute); body && has_symbols(**body)) {
    *body = std::make_shared<const Graph>(with_sizes(**body, map));
  }
}

Graph with_sizes(const Graph& graph, SizeMap map) {
  Builder builder;
  std::vector<Value> values;
  for (Node node : graph.nodes()) {
    map_sizes(node, map);
    for (Value& operand : node.operands) {
      operand = values[operand];
    }
    values.push_back(builder.add(std::move(node)));
  }
  std::vector<Value> outputs;
  for (const Value output : graph.outputs()) {
    outputs.push_back(values[output]);
  }
  std::vector<Write> writes;
  for (const auto [input, value] : graph.writes()) {
    writes.push_back({input, values[value]});
  }
  return std::move(builder).finish(std::move(outputs), std::move(writes));
}

std::vector<int> symbols_in(const Node& node) {
  std::set<int> symbols;
  Node copy = node;
  map_sizes(copy, [&](Size size) {
    std::ranges::copy(symbols_in(size), std::inserter(symbols, symbols.end()));
    return size;
  });
  return {symbols.begin(), symbols.end()};
}

bool has_symbols(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [](const Node& node) { return !symbols_in(node).empty(); });
}

bool defines_symbols(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    return node.op == Op::Call && !node.call().defines.empty();
  });
}

Type specialized(Type type, SymbolValues values) {
  map_sizes(type, [&](Size size) { return size.at(values); });
  return type;
}

Graph specialized(const Graph& graph, SymbolValues values) {
  return with_sizes(graph, [&](Size size) { return size.at(values); });
}

Argument argument_of(Size size) {
  return size.is_constant() ? Argument{size.at({})} : Argument{size};
}

std::optional<Size> size_in(const Argument& argument) {
  if (const auto* size = std::get_if<Size>(&argument.value)) {
    return *size;
  }
  const auto* integer = std::get_if<int64_t>(&argument.value);
  return integer != nullptr ? std::optional<Size>(*integer) : std::nullopt;
}

}  // namespace stoker::ir
