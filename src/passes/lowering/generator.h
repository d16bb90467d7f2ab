#pragma once

#include "passes/lowering/expr.h"

namespace stoker::passes::lowering {

/// The state of a random generator as a value of the graph, which each draw replaces. See
/// Note [Draws].
class Generator {
 public:
  explicit Generator(Expr state) : state_(state) {}

  Expr state() const { return state_; }

  /// i32[count]
  Expr words(Size count);
  /// bool[count], each true with probability `p`.
  Expr coins(Size count, Number p);

 private:
  Expr draw(std::string_view op, std::vector<ir::Argument> arguments, ir::Type result,
            std::vector<ir::Value> operands = {});

  Expr state_;
};

}  // namespace stoker::passes::lowering
