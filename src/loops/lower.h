#pragma once

#include <stoker/ir/graph.h>

#include "loops/step.h"

namespace stoker::loops {

/// The backend's code for the steps that are neither loops nor products. A routine may refer to its
/// node.
class RoutineFactory {
 public:
  virtual ~RoutineFactory() = default;
  /// Takes the operand and the result.
  virtual Routine scan(const ir::Type& from, const ir::Type& to, const ir::Along& along) = 0;
  /// Takes one bool, and fails unless it is true.
  virtual Routine check(const ir::Node& check) = 0;
  /// Takes the operands and then the results.
  virtual Routine call(const ir::Node& call, const std::vector<ir::Type>& operand_types) = 0;
};

/// One step for each value that is stored and each effect, in the order of the graph, which has no
/// groups and outlives the result. Outputs are computed into their own memory, and an update, a
/// scatter or a mutating call works in the memory of its operand if nothing reads that later.
/// For `recomputes`, see recompute.h.
LoweredGraph lower(const ir::Graph& graph, bool recomputes, RoutineFactory& routines);

}  // namespace stoker::loops
