#include "export/input_uses.h"

#include <stoker/ir/builder.h>

#include <algorithm>
#include <optional>
#include <set>

#include "ir/symbols.h"
#include "passes/simplify.h"
#include "runtime/execute.h"

namespace stoker::exporting {
namespace {

using ir::Op;
using ir::Type;
using ir::Value;

/// The part of a graph that depends on no input and no symbol, which can be run ahead of time.
class Constants {
 public:
  explicit Constants(const ir::Graph& graph) : copies_(graph.size()) {
    for (Value value = 0; value < graph.size(); ++value) {
      ir::Node node = graph[value];
      if (node.op != Op::Input && node.op != Op::Call && node.op != Op::Check &&
          ir::symbols_in(node).empty() &&
          std::ranges::all_of(node.operands, [&](Value operand) { return has(operand); })) {
        std::ranges::for_each(node.operands, [&](Value& x) { x = copies_[x].value(); });
        copies_[value] = builder_.add(std::move(node));
      }
    }
  }

  bool has(Value value) const { return copies_[value].has_value(); }

  /// The positions that an index takes along an axis of that size. See Note [Indexing].
  std::set<int64_t> positions(Value index, int64_t size) const {
    ir::Builder b = builder_;
    Value distinct = copies_[index].value();
    for (int64_t axis = 0; axis < b.type(distinct).rank(); ++axis) {
      distinct = b.type(distinct).strides[axis] == 0 ? b.slice(distinct, axis, 0, 1) : distinct;
    }
    const Type type = Type::contiguous(ir::DType::I64, b.type(distinct).sizes);
    const Value output = b.with_type(distinct, type);
    const at::Tensor indices =
        runtime::interpret(passes::remove_dead_code(std::move(b).finish({output})), {})[0];
    std::set<int64_t> found;
    for (const int64_t position : std::span(indices.const_data_ptr<int64_t>(), indices.numel())) {
      found.insert(std::clamp<int64_t>(position, 0, size - 1));
    }
    return found;
  }

 private:
  ir::Builder builder_;
  std::vector<std::optional<Value>> copies_;
};

class Finder {
 public:
  explicit Finder(const ir::Graph& graph)
      : graph_(graph), constants_(graph), found_(graph.inputs().size()), places_(graph.size()) {}

  std::vector<InputUse> find() && {
    for (Value value = 0; value < graph_.size(); ++value) {
      visit(value, graph_[value]);
    }
    std::ranges::for_each(graph_.outputs(), [&](Value output) { use(output); });
    for (const auto [input, value] : graph_.writes()) {
      // What updates leave as it was merely passes through.
      if (places_[value].input != &found_[input] || graph_[value].op == Op::View) {
        use(value);
        use(graph_.inputs()[input]);
      }
    }
    return std::move(found_);
  }

 private:
  /// Where a value lies, if it is an input, a view of one, or one with updates.
  struct Place {
    InputUse* input = nullptr;
    InputRegion region;
  };

  /// One that moves or grows with a symbol may reach any element of its base.
  bool has_fixed_window(const ir::Node& node) const {
    return ir::symbols_in(node).empty() &&
           (node.op != Op::Update || graph_.type(node.operands[1]).sizes.is_constant());
  }

  void visit(Value value, const ir::Node& node) {
    const Place base = node.operands.empty() ? Place() : places_[node.operands[0]];
    if (node.op == Op::Input) {
      places_[value] = {&found_[node.get<ir::Position>().index], {node.type}};
    } else if (!has_fixed_window(node)) {
      std::ranges::for_each(node.operands, [&](Value operand) { use(operand); });
    } else if (base.input != nullptr && node.op == Op::View) {
      places_[value] = {base.input, {node.type, node.get<ir::Window>().offset}};
    } else if (base.input != nullptr && node.op == Op::Update) {
      const Type& stored = graph_.type(node.operands[1]);
      const auto& window = node.get<ir::Window>();
      const InputRegion region{{stored.dtype, stored.sizes, window.strides}, window.offset};
      places_[value] = {base.input, {node.type}};
      base.input->writes.push_back(region);
      use({base.input, region});
      use(node.operands[1]);
    } else if (base.input != nullptr && node.op == Op::Gather && node.type.numel() > 0 &&
               constants_.has(node.operands[1])) {
      const int64_t axis = node.get<ir::Along>().axis;
      const Type& source = base.region.type;
      for (const int64_t position : constants_.positions(node.operands[1], source.sizes[axis])) {
        Place slice = base;
        slice.region.type.sizes[axis] = 1;
        slice.region.offset += position * source.strides[axis];
        use(slice);
      }
    } else {
      std::ranges::for_each(node.operands, [&](Value operand) { use(operand); });
    }
  }

  void use(Value value) { use(places_[value]); }
  static void use(const Place& place) {
    if (place.input != nullptr && place.region.type.numel() > 0) {
      place.input->all.push_back(place.region);
    }
  }

  const ir::Graph& graph_;
  Constants constants_;
  std::vector<InputUse> found_;
  std::vector<Place> places_;
};

}  // namespace

std::vector<InputUse> find_input_uses(const ir::Graph& graph) { return Finder(graph).find(); }

}  // namespace stoker::exporting
