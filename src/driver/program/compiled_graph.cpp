#include "driver/program/compiled_graph.h"

#include <utility>

#include "support/check.h"

namespace stoker::driver {

CompiledGraph::CompiledGraph(std::shared_ptr<Backend> compiler, ir::Graph source,
                             Counters& counters)
    : backend(std::move(compiler)),
      graph(std::make_shared<const ir::Graph>(std::move(source))),
      executable(backend->compile(graph)) {
  STOKER_ASSERT(executable != nullptr, "the backend returned nothing");
  counters.add(&Stats::kernels_built, executable->kernels_built());
  counters.add(&Stats::kernels_loaded, executable->kernels_loaded());
  if (const ir::ShapeEnv* env = ir::SizeScope::env()) {
    guards = env->guards();
  }
}

Outcome CompiledGraph::execute(std::span<int64_t> symbols, const ir::Guards& /*checks*/,
                               std::span<const at::Tensor> tensors, std::span<void* const> memory,
                               runtime::Tensors& outputs) const {
  const ir::SizeScope scope(symbols);
  return runtime::execute(*executable, *graph, tensors, memory, outputs);
}

}  // namespace stoker::driver
