#pragma once

// Note [Skipping a backward pass]
// The ops of a backward pass follow from its graph, if all the nodes are PyTorch's formulas, were
// made by the ops of this segment and have no hooks. So the graph is described, and matched as one
// more step. If the pass has been seen after that step, the segment goes straight to its end, and
// the leaves are given their gradients by hand.
//
// The numbers that nodes saved are the exception. A scalar rule says where one turns up again, and
// it is followed there. See Note [Run-time scalars]. Any other has to be as it was.

#include <optional>
#include <vector>

#include "deferral/segment.h"
#include "engine/stand_in.h"

namespace torch::autograd {
struct AccumulateGrad;
}

namespace stoker::deferral {

/// Which calls made autograd's nodes, since the segment began.
class NodeHistory {
 public:
  /// A step with numbers that autograd may have saved, and its node where that is certain.
  struct Saver {
    const Step* step;
    std::optional<uint64_t> node;
  };

  /// No pass that reaches an earlier node will be skipped.
  void restart();
  /// Whether a node has been made for the op that has just arrived.
  bool has_new_node() const;
  void note_step(const Step& step, const OpKey& key);
  /// For an op that is no step, and has a new node.
  void note_view(const OpKey& key);

  uint64_t first_node() const { return first_node_; }
  const Words& words() const { return words_; }
  std::span<const Saver> savers() const { return savers_; }

 private:
  uint64_t first_node_ = 0;
  uint64_t next_node_ = 0;
  Words words_;
  c10::SmallVector<Saver, 16> savers_;
};

/// The graph of a pass that may be skipped.
struct BackwardGraph {
  /// None if it may not.
  static std::optional<BackwardGraph> of(const engine::BackwardRequest& request,
                                         const NodeHistory& history);

  Words words;
  c10::SmallVector<engine::Node*, 32> nodes;
  c10::SmallVector<torch::autograd::AccumulateGrad*, 32> leaves;
};

/// What a pass did, from the step that describes its graph to the step `end`.
struct Shortcut {
  /// A step of the pass, with the sequence number of the node that ran it.
  using Walked = std::pair<const Step*, uint64_t>;

  /// The pass has just ended. `had_gradient` says for each leaf how it was before. Null if the pass
  /// did something that a shortcut cannot.
  static std::shared_ptr<Shortcut> learn(const Segment& segment, std::span<const Walked> walked,
                                         const NodeHistory& history, const BackwardGraph& graph,
                                         const std::vector<bool>& had_gradient);

  bool applies(const Segment& segment) const;
  void take(Segment& segment, const BackwardGraph& graph) const;

  struct Followed {
    int number;
    const capture::ScalarRule* rule;
  };
  struct Derived {
    int source;
    /// Counted from the first number of the pass.
    int target;
    capture::ScalarFunction function;
  };
  struct Gradient {
    int leaf;
    int slot;
    int64_t slot_bytes;
    ir::Type type;
    int64_t byte_offset;
  };

  const Step* end = nullptr;
  const Shortcut* next = nullptr;
  std::vector<Number> numbers;
  std::vector<std::pair<int, Number>> pinned;
  std::vector<Followed> followed;
  std::vector<Derived> derived;
  /// The inputs that it reads.
  std::vector<int> inputs;
  std::vector<Gradient> new_gradients;
};

}  // namespace stoker::deferral
