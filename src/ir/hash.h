#pragma once

#include <stoker/ir/graph.h>

#include "ir/polynomial.h"
#include "support/hash.h"

namespace stoker::ir {

/// Covers everything about a graph but its origins, and is the same in every process unless the
/// graph holds an opaque argument.
Digest digest(const Graph& graph);
Digest digest(const CallSpec& call);

void hash_append(Hasher& hasher, const Type& type);

/// Whether two nodes have the same op, type, operands and attribute.
bool equivalent(const Node& a, const Node& b);
/// Equal for equivalent nodes.
uint64_t hash(const Node& node);

}  // namespace stoker::ir
