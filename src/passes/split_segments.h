#pragma once

// A graph that is cut into segments, which run one after another and pass values through memory.

#include <c10/util/FunctionRef.h>
#include <stoker/ir/builder.h>

#include <map>
#include <unordered_map>
#include <vector>

namespace stoker::passes {

struct Segment {
  ir::Device device;
  /// Set by `split_by_support`, for the nodes that the backend lacks.
  bool is_fallback = false;
  ir::Subgraph graph;
  /// A slot for each input and output of `graph`. The slots are the whole graph's inputs, then its
  /// outputs, and then the temporaries.
  std::vector<int> inputs;
  std::vector<int> outputs;
};

struct Segments {
  /// In the order in which they run. None that can fail comes after one that writes to an input.
  std::vector<Segment> segments;
  int first_temporary = 0;
  int slots = 0;
};

/// A check, or a call that stands for a branch of the host.
bool tests_values(const ir::Node& node);

/// Builds the segments, for a subclass that gives each node its *turn*: the number of its segment.
class Segmenter {
 public:
  Segmenter(const Segmenter&) = delete;
  Segmenter& operator=(const Segmenter&) = delete;

 protected:
  explicit Segmenter(const ir::Graph& graph);
  ~Segmenter() = default;

  /// It has a value, but no operands and no memory of the caller's.
  static bool is_source(const ir::Node& node);
  /// Whether a segment that reads the value computes it again. Views are always made again.
  virtual bool is_recomputed(ir::Value value, int turn) const = 0;

  /// Adds a node to a segment, which gets its operands from wherever they are.
  ir::Value copy(ir::Value value, int turn);
  /// Has a segment store a value in a slot.
  void deliver(ir::Value value, int turn, int slot);
  void write(ir::Write write, int turn);
  bool has_slot(ir::Value value) const { return slots_.contains(value); }
  /// The last turn that reads a value from its slot.
  int last_read(ir::Value value) { return last_reads_[value]; }
  /// Leaves out the turns in which nothing runs. `label` may say who runs each of the others.
  Segments finish(c10::function_ref<void(Segment&, int turn)> label = {});

  const ir::Graph& graph() const { return graph_; }
  int& turn_of(ir::Value value) { return turns_[value]; }

 private:
  /// A segment that is being built.
  struct Draft {
    Segment segment;
    ir::Builder builder;
    /// By value of the whole graph.
    std::unordered_map<ir::Value, ir::Value> values;
    std::vector<ir::Value> outputs;
    std::vector<ir::Write> writes;
  };

  /// What stands for `value` in the segment of `turn`.
  ir::Value fetch(ir::Value value, int turn);

  const ir::Graph& graph_;
  std::vector<int> turns_;
  std::unordered_map<ir::Value, int> slots_;
  std::unordered_map<ir::Value, int> last_reads_;
  std::map<int, Draft> drafts_;
  Segments split_;
};

}  // namespace stoker::passes
