// Whatever parses must print, parse back to the same graph, and get through the simplifier.

#include <stoker/ir/text.h>

#include <array>
#include <cstdlib>
#include <stdexcept>

#include "ir/hash.h"
#include "ir/shape_env.h"
#include "passes/simplify.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace ir = stoker::ir;
  ir::ShapeEnv env(std::array<int64_t, 6>{2, 3, 8, 8, 17, 1000});
  const ir::SizeScope scope(env);
  ir::Graph graph;
  try {
    graph = ir::parse({reinterpret_cast<const char*>(data), size});
  } catch (const std::invalid_argument&) {
    return 0;
  }
  ir::verify(graph);
  if (ir::digest(ir::parse(ir::to_text(graph))) != ir::digest(graph)) {
    std::abort();
  }
  ir::verify(stoker::passes::remove_dead_code(stoker::passes::simplify(graph)));
  return 0;
}
