#include "passes/pipeline.h"

#include <stoker/ir/text.h>

#include <array>
#include <optional>
#include <string_view>

#include "ir/shape_env.h"
#include "passes/decompose.h"
#include "passes/simplify.h"
#include "support/check.h"
#include "support/log.h"
#include "support/stack.h"

namespace stoker::passes {
namespace {

struct Pass {
  std::string_view name;
  ir::Graph (*run)(const ir::Graph&);
};

constexpr std::array kPasses{
    // First, because a call is opaque to every other pass.
    Pass{"decompose", decompose},
    // Lowerings are written for clarity, and leave redundant copies, factors of one and common
    // subexpressions to this pass.
    Pass{"simplify", simplify},
    // Last, since the others leave behind what they replace, and backends count uses.
    Pass{"remove_dead_code", remove_dead_code},
};

/// The builder verifies each node as a pass adds it, so a broken rule surfaces here.
ir::Graph run(const Pass& pass, const ir::Graph& graph) {
  try {
    ir::Graph result = with_sufficient_stack([&] { return pass.run(graph); });
    if (log_enabled()) {
      log_line(concat("after ", pass.name, ", the graph, ", result.size(), " nodes\n",
                      ir::to_text(result)));
    }
    return result;
  } catch (const ir::NeedsConstant&) {
    throw;
  } catch (const InternalError& error) {
    throw InternalError(concat("in the pass ", pass.name, ": ", error.what()));
  }
}

}  // namespace

ir::Graph optimize(const ir::Graph& captured) {
  std::optional<ir::Graph> graph;
  for (const Pass& pass : kPasses) {
    graph = run(pass, graph ? *graph : captured);
  }
  return *std::move(graph);
}

}  // namespace stoker::passes
