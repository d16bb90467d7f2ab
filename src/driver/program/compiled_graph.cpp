#include "driver/program/compiled_graph.h"

#include <array>
#include <utility>

#include "backends/segmented.h"
#include "ir/symbols.h"
#include "passes/inline_groups.h"
#include "passes/split_at_definitions.h"
#include "support/check.h"

namespace stoker::driver {

CompiledGraph::CompiledGraph(std::shared_ptr<Backend> compiler, ir::Graph source,
                             Counters& counters)
    : backend(std::move(compiler)), graph(std::make_shared<const ir::Graph>(std::move(source))) {
  if (ir::defines_symbols(*graph)) {
    auto parts = std::make_unique<backends::SegmentedExecutable>(
        passes::split_at_definitions(*passes::inline_groups(graph)),
        [this](const passes::Segment& /*part*/) -> Backend& { return *backend; });
    parts_ = parts.get();
    executable = std::move(parts);
  } else {
    executable = backend->compile(graph);
  }
  STOKER_ASSERT(executable != nullptr, "the backend returned nothing");
  counters.add(&Stats::kernels_built, executable->kernels_built());
  counters.add(&Stats::kernels_loaded, executable->kernels_loaded());
  if (const ir::ShapeEnv* env = ir::SizeScope::env()) {
    guards = env->guards();
  }
}

Outcome CompiledGraph::execute(std::span<int64_t> symbols, const ir::Guards& checks,
                               std::span<const at::Tensor> tensors, std::span<void* const> memory,
                               runtime::Tensors& outputs) const {
  const runtime::Addresses inputs = runtime::addresses_of(tensors, memory);
  if (audit) {
    audit(symbols, checks, inputs);
  }
  return run(symbols, checks, inputs, outputs);
}

Outcome CompiledGraph::run(std::span<int64_t> symbols, const ir::Guards& checks,
                           std::span<void* const> inputs, runtime::Tensors& outputs) const {
  const ir::SizeScope scope(symbols);
  if (parts_ == nullptr) {
    return runtime::execute(*executable, *graph, {}, inputs, outputs);
  }
  outputs.resize(graph->outputs().size());
  const std::array conditions{&checks, &guards};
  return parts_->run({symbols, conditions}, inputs, outputs);
}

}  // namespace stoker::driver
