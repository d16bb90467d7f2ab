#pragma once

// From a trace, in which ops mutate shared memory, to a functional graph.

#include <stoker/ir/builder.h>

#include <optional>
#include <vector>

#include "capture/trace.h"

namespace stoker::capture {

/// Thrown for a trace that no graph can represent.
struct Inexpressible {
  Refusal refusal;
};

/// How a trace's tensors map to its graph's inputs and outputs. The graph's inputs are `memory` and
/// then `generators`.
struct Wiring {
  /// A stretch of memory that roots cover. Roots that overlap share one, and are views of it.
  struct Memory {
    /// Each root with the distance in bytes from the stretch's start to its first element.
    std::vector<std::pair<int, int64_t>> roots;
    ir::Size bytes = 0;
    ir::Device device;
    bool written = false;
    /// Set if an op reached outside the roots, as `as_strided` can. The stretch then starts where
    /// the storage does.
    bool pinned = false;
  };

  /// Where the storage of a result comes from. Neither is set for a result that needs none.
  struct Source {
    std::optional<int> output;
    std::optional<int> memory;
    /// From the start of that output or stretch.
    ir::Size byte_offset = 0;
  };

  std::vector<Memory> memory;
  /// The graph takes the state of each, and writes it.
  std::vector<at::Generator> generators;
  /// One for each result of the trace.
  std::vector<Source> sources;
  int outputs = 0;
};

/// Takes one trace, or a forward trace and then its backward, which together give a joint graph.
/// It leaves its guards in the caller's `ir::SizeScope`.
class Functionalizer {
 public:
  /// The trace's inputs and outputs follow those of the one before it.
  Wiring add(const Trace& trace);

  ir::Value size() const { return builder_.size(); }
  /// After a second trace: which of the first one's inputs it read, and which of its outputs.
  std::vector<bool> inputs_read_later() const;
  std::vector<bool> outputs_read_later() const;

  ir::Graph finish() &&;

 private:
  /// A stretch of a buffer, and the value that it holds now.
  struct Cell {
    ir::Size begin = 0;
    ir::Size end = 0;
    std::optional<ir::Value> value;
    /// Its positions in the graph and in the wiring, unless the recorded code made it.
    std::optional<int> input;
    int memory = 0;
    /// The trace that brought it in.
    int pass = 0;
    bool written = false;
    bool read_later = false;
  };

  void forget_inputs_written_by(const Trace& trace);
  void declare_memory(const Trace& trace, Wiring& wiring);
  void declare_streams(const Trace& trace, Wiring& wiring);
  void add_event(const Event& event);
  void add_call(const Event& event, const Event::Dispatch& dispatch);
  void add_splice(const Event& event, const ir::Graph& graph);
  void add_results(const Trace& trace, Wiring& wiring);

  Cell* find_cell(const Region& region);
  Cell& cell_for(const Region& region);
  ir::Value read(const Region& region);
  void write(const Region& region, ir::Value value);
  ir::Value add_input(ir::Type type);

  ir::Builder builder_;
  int pass_ = 0;
  /// By buffer.
  std::vector<std::vector<Cell>> cells_;
  /// By generator state.
  std::vector<std::optional<ir::Value>> generator_values_;
  size_t streams_declared_ = 0;

  std::vector<ir::Value> inputs_;
  std::vector<ir::Value> outputs_;
  std::vector<int> output_buffers_;
  std::vector<ir::Write> writes_;
  size_t first_inputs_ = 0;
  size_t first_outputs_ = 0;
};

}  // namespace stoker::capture
