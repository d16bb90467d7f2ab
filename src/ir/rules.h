#pragma once

// The rules of the IR, node by node. `Builder` applies them to each node that it is given, so a
// pass that breaks one is stopped at the line that does it.

#include <stoker/ir/graph.h>

#include <optional>
#include <span>
#include <string>

namespace stoker::ir {

/// How deep groups, and lists in arguments, may nest.
constexpr int kMaxDepth = 16;

/// A broken rule in words, or null.
using Fault = const char*;

/// Once a type has passed, no arithmetic on its sizes and strides overflows.
Fault fault_in(const Type& type);
Fault fault_in_offset(Size offset);

/// `earlier` holds the nodes that stand before `node`, which have passed. The message shows types.
std::optional<std::string> fault_in(const Node& node, std::span<const Node> earlier);
/// Looks at the outputs and the writes alone.
std::optional<std::string> fault_in_results(const Graph& graph);

/// False for Check, Call and Group.
constexpr bool has_value(Op op) { return op != Op::Check && op != Op::Call && op != Op::Group; }

/// Whether the op's result is on the device of its operands.
constexpr bool stays_on_device(Op op) {
  return has_value(op) && op != Op::Transfer && op != Op::Result;
}

/// Where a call runs: the first device but the CPU among its results and then its operands.
Device device_of(const CallSpec& call, std::span<const Type> operands);
/// The same for any node. A result counts as a part of its call.
Device device_of(const Graph& graph, Value value);

/// The number of results of a Call or a Group, and the type of one.
int64_t result_count(const Node& node);
const Type& result_type(const Node& node, int64_t index);

/// The type that `node` gets when none is given. Empty for an op that must be told its type, or
/// if the operands make no sense.
std::optional<Type> inferred_type(const Node& node, std::span<const Node> earlier);

}  // namespace stoker::ir
