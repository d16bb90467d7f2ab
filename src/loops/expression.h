#pragma once

// Builds one loop, by inlining the values that are not stored through the views that they are read
// by.

#include <c10/util/FunctionRef.h>

#include "loops/step.h"

namespace stoker::loops {

/// What a loop needs to know of the values around it.
class ValueMemory {
 public:
  virtual ~ValueMemory() = default;
  virtual bool is_stored(ir::Value owner) const = 0;
  /// The value is stored from now on, if it was not.
  virtual BufferId buffer_of(ir::Value owner) = 0;
};

class LoopBuilder {
 public:
  /// A loop over `sizes`, none of which is 0. `fill` gives it its writes, and is called again
  /// whenever a view turns out to need an axis split in two.
  static Step build(const ir::Graph& graph, ValueMemory& memory, const ir::Sizes& sizes,
                    c10::function_ref<void(LoopBuilder&)> fill);

  /// The map of a layout of the loop's sizes.
  IndexMap map(const ir::Sizes& strides, ir::Size offset = 0) const;
  /// A value of the loop's sizes.
  Register read(ir::Value value);
  /// The same, computed even though it is stored.
  Register compute(ir::Value value);
  Register constant(ir::DType dtype, ir::Number number);
  Register load(BufferId buffer, ir::DType dtype, IndexMap map);
  void write(Access access) { step_.accesses.push_back(std::move(access)); }
  /// From now on a value is stored if inlining it would split an axis.
  void keep_axes() { may_split_ = false; }

 private:
  /// An axis of the loop moves by `step` along dimension `dimension` of the sizes.
  struct Axis {
    int64_t dimension;
    ir::Size step;
  };
  struct Split {
    int axis;
    ir::Size inner;
  };
  struct Known {
    ir::Value value;
    IndexMap position;
    Register result;
  };

  LoopBuilder(const ir::Graph& graph, ValueMemory& memory) : graph_(graph), memory_(memory) {}

  /// `position` counts from the value's first element, through its strides.
  Register read_at(ir::Value value, IndexMap position);
  std::optional<Register> compute_at(ir::Value owner, const IndexMap& position);
  Register bit_at(const ir::Node& node, const IndexMap& position);
  std::optional<Register> gather_at(const ir::Node& node, const IndexMap& position);
  /// The elements at `position` in the dense layout `owner`, in another layout of the same sizes.
  /// Empty if that is not affine.
  std::optional<IndexMap> translate(const IndexMap& position, const ir::Type& owner,
                                    const ir::Sizes& strides);
  void ask_for_split(const IndexMap& position, ir::Size period);

  const ir::Graph& graph_;
  ValueMemory& memory_;
  c10::SmallVector<Axis, 5> axes_;
  Step step_;
  std::vector<Known> known_;
  int visited_ = 0;
  bool may_split_ = true;
  std::optional<Split> wanted_split_;
};

}  // namespace stoker::loops
