#include <stoker/ir/text.h>

#include <map>

#include "export/package.h"
#include "export/size_range.h"
#include "ir/spelling.h"
#include "support/check.h"

namespace stoker::exporting {
namespace {

std::string shape_of(const ir::Type& type) {
  return ir::to_text(ir::Type::contiguous(type.dtype, type.sizes));
}

std::string list_shapes(const ir::Graph& graph, std::span<const ir::Value> values) {
  std::string text;
  for (const ir::Value value : values) {
    text += concat(text.empty() ? "" : ", ", shape_of(graph.type(value)));
  }
  return text.empty() ? "none" : text;
}

/// A name comes from a file and goes to a terminal, so its control characters stay escaped.
std::string printable(const std::string& name) {
  const std::string quoted = ir::quote(name);
  return quoted.substr(1, quoted.size() - 2);
}

std::string list_calls(const ir::Graph& graph) {
  std::map<std::string, int> counts;
  for (const ir::Node& node : graph.nodes()) {
    if (node.op == ir::Op::Call) {
      ++counts[node.call().name];
    }
  }
  std::string text;
  for (const auto& [name, count] : counts) {
    text += concat(text.empty() ? "" : ", ", name, " x", count);
  }
  return text.empty() ? "none" : text;
}

/// Nothing for a static graph.
std::string list_symbols(const Package& package) {
  std::string text;
  for (const SizeSource& source : size_sources(package)) {
    text += concat("  s", source.symbol, ": ", to_text(source), "\n");
  }
  for (const ir::Node& node : package.graph->nodes()) {
    for (const int symbol : node.op == ir::Op::Call ? node.call().defines : std::vector<int>()) {
      text += concat("  s", symbol, ": from ", node.call().name, "\n");
    }
  }
  for (const ir::Guard& guard : package.guards) {
    text += concat("  needs ", ir::to_text(guard), "\n");
  }
  return text.empty() ? "" : "sizes that vary, each at least 2:\n" + text;
}

}  // namespace

std::string describe(const Package& package) {
  const ir::Graph& graph = *package.graph;
  size_t bytes = 0;
  for (const Block& block : package.blocks) {
    bytes += block.bytes.size();
  }
  std::string tensors;
  std::string hyperparameters;
  for (const StateEntry& entry : package.entries) {
    if (entry.is_hyperparameter) {
      hyperparameters +=
          concat("  ", printable(entry.name), " = ", hyperparameter_value(package, entry), "\n");
    } else {
      tensors += concat("  ", printable(entry.name), ": ", shape_of(entry.type), "\n");
    }
  }
  return concat("arguments: ", list_shapes(graph, graph.inputs().first(package.arguments)),
                "\nresults: ", list_shapes(graph, graph.outputs()), "\n", list_symbols(package),
                "graph: ", graph.size(), " nodes", "\ncalls: ", list_calls(graph),
                "\nrandom generators: ", package.streams.size(), "\nhyperparameters:\n",
                hyperparameters, "state, ", bytes, " bytes:\n", tensors);
}

}  // namespace stoker::exporting
