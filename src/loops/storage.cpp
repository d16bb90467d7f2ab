#include "loops/storage.h"

#include <algorithm>
#include <limits>

#include "loops/sizes.h"
#include "loops/step.h"
#include "runtime/draws.h"

namespace stoker::loops {
namespace {

using ir::Op;
using ir::Value;

constexpr Value kNone = std::numeric_limits<Value>::max();
constexpr Value kMany = kNone - 1;

/// The cost of an expression that every loop may compute again. It admits a scaled dropout mask and
/// a normalisation, and no transcendental function.
constexpr int kCheap = 10;
/// Bounds a loop, in ops, with a load counting as `kLoadSize`. LLVM's time grows faster than the
/// size of a kernel, and a loop with many memory streams exceeds what the prefetchers track.
constexpr int kLoopSize = 72;
constexpr int kLoadSize = 3;
/// A product of this depth dwarfs the addition that follows it.
constexpr int64_t kDeepProduct = 64;

bool is_free(Op op) {
  return op == Op::Constant || op == Op::Empty || op == Op::Iota || op == Op::Extent;
}

/// A draw touches too little memory to evict anything from the cache.
bool takes_time(const ir::Node& node) {
  return node.op == Op::MatMul || (node.op == Op::Call && !runtime::is_draw(node.call()));
}

bool repeats_elements(const ir::Type& type) {
  for (int64_t axis = 0; axis < type.rank(); ++axis) {
    if (estimate(type.sizes[axis]) > 1 && type.strides[axis] == 0) {
      return true;
    }
  }
  return estimate(type.numel()) > estimate(type.span());
}

/// Whether a broadcast is constant along the axis that is contiguous in its user. A loop then
/// computes it once for a row.
bool is_constant_along_rows(const ir::Type& broadcast, const ir::Type& user) {
  for (int64_t axis = 0; axis < user.rank(); ++axis) {
    if (estimate(user.sizes[axis]) > 1 && user.strides[axis] == 1) {
      return broadcast.strides[axis] == 0;
    }
  }
  return true;
}

class StorageChooser {
 public:
  StorageChooser(const ir::Graph& graph, bool recomputes)
      : graph_(graph),
        recomputes_(recomputes),
        uses_(graph.size()),
        is_scatter_base_(graph.size()),
        recipes_(graph.size()) {
    storage_.stored.resize(graph.size());
    storage_.required.resize(graph.size());
    storage_.multiplied.resize(graph.size());
    for (const ir::Node& node : graph.nodes()) {
      if (node.op == Op::Scatter) {
        is_scatter_base_[owner(node.operands[0])] = true;
      }
    }
  }

  Storage run() && {
    int32_t time = 0;
    for (Value value = 0; value < graph_.size(); ++value) {
      storage_.times.push_back(time += takes_time(graph_[value]) ? 1 : 0);
      note_uses(value);
    }
    for (const Value output : graph_.outputs()) {
      keep(output);
    }
    for (const ir::Write& write : graph_.writes()) {
      keep(write.value);
    }
    for (Value value = 0; value < graph_.size(); ++value) {
      find_product_sum(value);
      find_recipe(value);
    }
    assign_to_loops();
    return std::move(storage_);
  }

 private:
  /// What it takes to compute a value again.
  struct Recipe {
    int cost = 0;
    /// The stored value, no smaller than itself, that it reads; or `kNone`, or `kMany`.
    Value leaf = kNone;

    bool is_cheap() const { return cost <= kCheap && leaf != kMany; }
  };

  Value owner(Value value) const { return resolve_view(graph_, value).owner; }

  void store(Value value) {
    const Op op = graph_[value].op;
    storage_.stored[value] = op != Op::Constant && op != Op::Empty;
  }

  void require(Value value) {
    store(value);
    storage_.required[value] = true;
  }

  void keep(Value value) {
    ++uses_[owner(value)];
    if (covers_owner(graph_, value)) {
      require(owner(value));
    }
  }

  bool needs_memory(const ir::Node& user, size_t position) const {
    const ir::Type& type = graph_.type(user.operands[position]);
    if (type.dtype != graph_.type(owner(user.operands[position])).dtype) {
      return true;
    }
    if (user.op == Op::Gather) {
      // Picking a few elements, as a loss does, is no reason to compute all of them.
      return position == 0 && estimate(user.type.numel()) >= estimate(type.span());
    }
    return user.op == Op::Unpack || user.op == Op::Scan || user.op == Op::Transfer;
  }

  /// A few rows of a table that is then scattered into, as a sparse optimizer reads. If a later
  /// loop gathered them, the scatter would have to work on a copy of the whole table.
  bool must_precede_scatter(const ir::Node& node) const {
    return node.op == Op::Gather && is_scatter_base_[owner(node.operands[0])] &&
           estimate(node.type.numel()) < estimate(graph_.type(owner(node.operands[0])).numel());
  }

  void note_uses(Value value) {
    const ir::Node& node = graph_[value];
    if (node.op == Op::View) {
      return;
    }
    if (!is_inlinable(node.op) || must_precede_scatter(node)) {
      require(value);
    }
    for (size_t position = 0; position < node.operands.size(); ++position) {
      const Value operand = owner(node.operands[position]);
      ++uses_[operand];
      if (needs_memory(node, position)) {
        require(operand);
      } else if (node.op == Op::MatMul || node.op == Op::Call) {
        store(operand);
        storage_.multiplied[operand] = true;
      }
    }
  }

  /// Whether `operand` of the Add `sum` is a product that nothing else uses, in the sum's layout.
  bool is_private_product(const ir::Node& sum, Value operand) const {
    const ir::Node& product = graph_[owner(operand)];
    if (product.op != Op::MatMul || uses_[owner(operand)] != 1 ||
        product.type.dtype != sum.type.dtype || !covers_owner(graph_, operand) ||
        !ir::same_layout(graph_.type(operand), sum.type)) {
      return false;
    }
    // A deep product over the rows of both operands is a weight's gradient. Left alone, it can be
    // summed tile by tile beside the steps that make those rows.
    const ir::Type& a = graph_.type(product.operands[0]);
    const int64_t depth = estimate(a.sizes.back());
    return depth > 0 && (a.strides.back() == 1 || depth < kDeepProduct);
  }

  void find_product_sum(Value value) {
    const ir::Node& node = graph_[value];
    if (node.op != Op::Add) {
      return;
    }
    // The later product first: an accumulator then never waits for more than one.
    const int later = owner(node.operands[0]) < owner(node.operands[1]) ? 1 : 0;
    for (const int side : {later, 1 - later}) {
      const Value addend = node.operands[1 - side];
      if (!is_private_product(node, node.operands[side]) || !storage_.stored[owner(addend)]) {
        continue;
      }
      const Value product = owner(node.operands[side]);
      const ir::Type& type = graph_.type(product);
      const bool is_flat = ir::same_layout(graph_.type(addend), node.type);
      if (is_flat || (type.sizes == node.type.sizes && ir::same_layout(type, node.type))) {
        storage_.product_sums[value] = {product, addend,
                                        is_flat ? type.strides : graph_.type(addend).strides};
        require(value);
        return;
      }
    }
  }

  void find_recipe(Value value) {
    const ir::Node& node = graph_[value];
    if (!is_inlinable(node.op)) {
      return;
    }
    Recipe& recipe = recipes_[value];
    recipe.cost = is_free(node.op) ? 0 : cost_of(node.op);
    for (const Value operand : node.operands) {
      const Value source = owner(operand);
      const bool broadcast = repeats_elements(graph_.type(operand));
      if (broadcast && !is_free(graph_[source].op) &&
          !(recipes_[source].is_cheap() &&
            is_constant_along_rows(graph_.type(operand), node.type))) {
        require(source);
      }
      if (broadcast || estimate(graph_.type(operand).numel()) < estimate(node.type.numel())) {
        continue;
      }
      // An expensive value with several uses will be stored, or else share a loop with them all.
      const bool is_leaf =
          storage_.stored[source] || (!recipes_[source].is_cheap() && uses_[source] > 1);
      const Recipe part = is_leaf ? Recipe{0, source} : recipes_[source];
      recipe.cost = std::min(recipe.cost + part.cost, kCheap + 1);
      if (part.leaf != kNone) {
        recipe.leaf = recipe.leaf == kNone || recipe.leaf == part.leaf ? part.leaf : kMany;
      }
    }
  }

  /// Whether computing `value` in `loop` would greatly extend the live ranges of its operands, as
  /// the indices of a max pool would its input's. For a conversion, its operand is tested instead.
  bool is_far_from(Value loop, Value value) const {
    return recomputes_ && graph_[value].op != Op::Convert &&
           storage_.times[loop] - storage_.times[value] >= kFar;
  }

  /// Walks back from the stored values, noting which loop computes each of the others.
  void assign_to_loops() {
    std::vector<Value> loop_of(graph_.size(), kNone);
    std::vector<int> loop_sizes(graph_.size());
    std::vector<Value>& last_reader = storage_.last_reader;
    last_reader.resize(graph_.size());
    for (Value value = graph_.size(); value-- > 0;) {
      const ir::Node& node = graph_[value];
      if (node.op == Op::View || is_free(node.op)) {
        continue;
      }
      Value& loop = loop_of[value];
      if (loop != kNone && !recipes_[value].is_cheap() &&
          (loop == kMany || loop_sizes[loop] > kLoopSize || is_far_from(loop, value))) {
        store(value);
      }
      if (storage_.stored[value] || loop == kNone) {
        loop = value;
      }
      for (const Value operand : node.operands) {
        const Value source = owner(operand);
        last_reader[source] =
            std::max(last_reader[source], loop == value ? value : last_reader[value]);
        if (loop != kMany && loop_of[source] != loop) {
          loop_sizes[loop] += storage_.stored[source] ? kLoadSize : 1;
        }
        loop_of[source] = loop_of[source] == kNone || loop_of[source] == loop ? loop : kMany;
      }
    }
  }

  const ir::Graph& graph_;
  bool recomputes_;
  std::vector<int> uses_;
  std::vector<bool> is_scatter_base_;
  std::vector<Recipe> recipes_;
  Storage storage_;
};

}  // namespace

ResolvedView resolve_view(const ir::Graph& graph, Value value) {
  const ir::Node& node = graph[value];
  return node.op == Op::View ? ResolvedView{node.operands[0], node.get<ir::Window>().offset}
                             : ResolvedView{value, 0};
}

bool covers_owner(const ir::Graph& graph, Value value) {
  const auto [owner, offset] = resolve_view(graph, value);
  return offset == 0 && graph.type(value).is_dense() &&
         graph.type(value).bytes() == graph.type(owner).bytes();
}

bool is_inlinable(Op op) {
  return is_free(op) || ir::is_pointwise(op) || op == Op::Unpack || op == Op::Gather;
}

Storage choose_storage(const ir::Graph& graph, bool recomputes) {
  return StorageChooser(graph, recomputes).run();
}

}  // namespace stoker::loops
