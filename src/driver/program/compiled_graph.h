#pragma once

#include <c10/util/FunctionRef.h>
#include <stoker/backend.h>

#include <functional>
#include <memory>
#include <vector>

#include "driver/program/counters.h"
#include "ir/shape_env.h"
#include "runtime/execute.h"

namespace stoker::backends {
class SegmentedExecutable;
}

namespace stoker::passes {
struct Segments;
}

namespace stoker::driver {

/// A graph with what a backend made of it.
struct CompiledGraph {
  /// Cuts a graph into pieces, or gives none.
  using Splitter = c10::function_ref<passes::Segments(const ir::Graph&)>;
  /// Called between two pieces, with the position of the one that has run.
  using AfterPiece = c10::function_ref<void(int)>;

  /// Counts the kernels in `counters`. Throws whatever the backend throws. A graph with symbols is
  /// compiled in the caller's `ir::SizeScope`.
  CompiledGraph(std::shared_ptr<Backend> compiler, ir::Graph source, Counters& counters,
                Splitter split = {});

  /// Runs it on `tensors` and then `memory`, and allocates each output that `outputs` does not hold
  /// yet. It fills in the `symbols` that the graph defines, and fails as soon as they break one of
  /// `checks`. All other guards are the caller's to test.
  Outcome execute(std::span<int64_t> symbols, const ir::Guards& checks,
                  std::span<const at::Tensor> tensors, std::span<void* const> memory,
                  runtime::Tensors& outputs, AfterPiece after_piece = {}) const;
  /// The same, without the audit.
  Outcome run(std::span<int64_t> symbols, const ir::Guards& checks, std::span<void* const> inputs,
              runtime::Tensors& outputs, AfterPiece after_piece = {}) const;

  bool has_pieces() const { return !last_pieces.empty(); }

  /// Declared first, as it must outlive the executable.
  std::shared_ptr<Backend> backend;
  ir::Subgraph graph;
  /// For describing it. It runs through `execute`.
  std::unique_ptr<Executable> executable;
  /// If it was cut into pieces: the last that uses each input, and then each output, or -1.
  std::vector<int> last_pieces;
  /// All that the scope had assumed by the end of compiling.
  ir::Guards guards;
  /// If there is one, it is called before each run. See variants/audit.h.
  std::function<void(ir::SymbolValues, const ir::Guards& checks, std::span<void* const> inputs)>
      audit;

 private:
  /// The executable, if the graph is cut into pieces, or at calls that define symbols.
  backends::SegmentedExecutable* parts_ = nullptr;
};

}  // namespace stoker::driver
