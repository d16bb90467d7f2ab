#pragma once

#include <stoker/ir/graph.h>

namespace stoker::passes {

/// Replaces each call that has a lowering with primitives, including a Check for every way in which
/// the op could throw on its operands' values. Layouts are kept wherever they are observable. Other
/// calls stay, and those known never to fail lose their effect. The rules are in `lowering/`.
ir::Graph decompose(const ir::Graph& graph);

}  // namespace stoker::passes
