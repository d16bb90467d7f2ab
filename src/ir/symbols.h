#pragma once

// The sizes in types, calls and graphs. See Note [Sizes].

#include <c10/util/FunctionRef.h>
#include <stoker/ir/graph.h>

#include "ir/shape_env.h"

namespace stoker::ir {

using SizeMap = c10::function_ref<Size(Size)>;

/// Each replaces every symbolic size, stride and offset by what `map` gives for it.
void map_sizes(Sizes& sizes, SizeMap map);
void map_sizes(Type& type, SizeMap map);
void map_sizes(Argument& argument, SizeMap map);
/// A call defines only those of its symbols that stay symbols.
void map_sizes(CallSpec& call, SizeMap map);
void map_sizes(Node& node, SizeMap map);
/// The nodes are verified anew, in the current scope, and may get other numbers.
Graph with_sizes(const Graph& graph, SizeMap map);

/// Those that a node's type or attribute mentions, ascending.
std::vector<int> symbols_in(const Node& node);
bool has_symbols(const Graph& graph);
/// Whether a call in it gives a symbol its value.
bool defines_symbols(const Graph& graph);

/// With constants for these values of the symbols.
Type specialized(Type type, SymbolValues values);
Graph specialized(const Graph& graph, SymbolValues values);
/// The same for the values of the current scope. In a recording or a compilation they are hints.
inline Type evaluated(Type type) { return specialized(std::move(type), SizeScope::values()); }

/// An `int64_t` if it is a constant.
Argument argument_of(Size size);
/// Empty unless it is an integer or a size.
std::optional<Size> size_in(const Argument& argument);

}  // namespace stoker::ir
