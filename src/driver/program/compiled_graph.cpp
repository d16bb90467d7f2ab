#include "driver/program/compiled_graph.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/segmented.h"
#include "ir/symbols.h"
#include "passes/inline_groups.h"
#include "passes/split_at_definitions.h"
#include "support/check.h"

namespace stoker::driver {
namespace {

std::vector<int> last_uses_of_slots(const passes::Segments& split) {
  std::vector<int> last(split.slots, -1);
  for (int position = 0; const passes::Segment& segment : split.segments) {
    for (const std::vector<int>* slots : {&segment.inputs, &segment.outputs}) {
      std::ranges::for_each(*slots, [&](int slot) { last[slot] = position; });
    }
    ++position;
  }
  last.resize(split.first_temporary);
  return last;
}

}  // namespace

CompiledGraph::CompiledGraph(std::shared_ptr<Backend> compiler, ir::Graph source,
                             Counters& counters, Splitter split)
    : backend(std::move(compiler)), graph(std::make_shared<const ir::Graph>(std::move(source))) {
  passes::Segments segments = split ? split(*graph) : passes::Segments();
  if (!segments.segments.empty()) {
    last_pieces = last_uses_of_slots(segments);
  } else if (ir::defines_symbols(*graph)) {
    segments = passes::split_at_definitions(*passes::inline_groups(graph));
  }
  if (!segments.segments.empty()) {
    auto parts = std::make_unique<backends::SegmentedExecutable>(
        std::move(segments),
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
                               runtime::Tensors& outputs, AfterPiece after_piece) const {
  const runtime::Addresses inputs = runtime::addresses_of(tensors, memory);
  if (audit) {
    audit(symbols, checks, inputs);
  }
  return run(symbols, checks, inputs, outputs, after_piece);
}

Outcome CompiledGraph::run(std::span<int64_t> symbols, const ir::Guards& checks,
                           std::span<void* const> inputs, runtime::Tensors& outputs,
                           AfterPiece after_piece) const {
  const ir::SizeScope scope(symbols);
  if (parts_ == nullptr) {
    return runtime::execute(*executable, *graph, {}, inputs, outputs);
  }
  outputs.resize(graph->outputs().size());
  const std::array conditions{&checks, &guards};
  return parts_->run({symbols, conditions}, inputs, outputs, after_piece);
}

}  // namespace stoker::driver
