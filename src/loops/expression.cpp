#include "loops/expression.h"

#include <algorithm>

#include "loops/loop_nest.h"
#include "loops/sizes.h"
#include "loops/storage.h"
#include "support/check.h"

namespace stoker::loops {
namespace {

using ir::Op;
using ir::Size;
using ir::Value;
using Kind = Instruction::Kind;

/// `choose_storage` counts each value once, but a chain of stencils reads it at ever more offsets.
constexpr int kMostInlinedValues = 200;

/// A run of dimensions that is contiguous both in an owner and in another layout.
struct Digit {
  Size size;
  Size other_stride;
};

/// Innermost first.
c10::SmallVector<Digit, 5> digits_of(const ir::Type& owner, const ir::Sizes& other_strides) {
  c10::SmallVector<Digit, 5> digits;
  const Size count = owner.numel();
  for (Size stride = 1; stride != count;) {
    int64_t axis = 0;
    while (axis < owner.rank() && (owner.sizes[axis] == 1 || owner.strides[axis] != stride)) {
      ++axis;
    }
    STOKER_ASSERT(axis < owner.rank(), "an owner is dense");
    if (!digits.empty() && other_strides[axis] == digits.back().other_stride * digits.back().size) {
      digits.back().size *= owner.sizes[axis];
    } else {
      digits.push_back({owner.sizes[axis], other_strides[axis]});
    }
    stride *= owner.sizes[axis];
  }
  return digits;
}

}  // namespace

Step LoopBuilder::build(const ir::Graph& graph, ValueMemory& memory, const ir::Sizes& sizes,
                        c10::function_ref<void(LoopBuilder&)> fill) {
  LoopBuilder builder(graph, memory);
  Step& step = builder.step_;
  for (int64_t dimension = 0; dimension < std::ssize(sizes); ++dimension) {
    if (sizes[dimension] != 1) {
      builder.axes_.push_back({dimension, 1});
      step.extents.push_back(sizes[dimension]);
    }
  }
  for (fill(builder); builder.wanted_split_; fill(builder)) {
    const auto [axis, inner] = *builder.wanted_split_;
    const Axis old = builder.axes_[axis];
    builder.axes_.insert(builder.axes_.begin() + axis, {old.dimension, old.step * inner});
    step = {.extents = step.extents};
    split_axis(step, axis, inner);
    builder.known_.clear();
    builder.visited_ = 0;
    builder.wanted_split_.reset();
  }
  return std::move(step);
}

IndexMap LoopBuilder::map(const ir::Sizes& strides, Size offset) const {
  IndexMap result{.offset = offset};
  for (const Axis& axis : axes_) {
    result.strides.push_back(strides[axis.dimension] * axis.step);
  }
  return result;
}

Register LoopBuilder::read(Value value) { return read_at(value, map(graph_.type(value).strides)); }

Register LoopBuilder::compute(Value value) {
  const std::optional<Register> result = compute_at(value, map(graph_.type(value).strides));
  STOKER_ASSERT(result.has_value(), "a value is affine in its own coordinates");
  return *result;
}

Register LoopBuilder::constant(ir::DType dtype, ir::Number number) {
  return append(step_, {.kind = Kind::Constant, .dtype = dtype, .number = number});
}

Register LoopBuilder::load(BufferId buffer, ir::DType dtype, IndexMap map) {
  return append(step_, {.kind = Kind::Load, .dtype = dtype}, {buffer, dtype, std::move(map)});
}

Register LoopBuilder::read_at(Value value, IndexMap position) {
  const auto [owner, offset] = resolve_view(graph_, value);
  const ir::Node& node = graph_[owner];
  const ir::DType dtype = graph_.type(value).dtype;
  if (node.op == Op::Constant || node.op == Op::Empty) {
    return constant(dtype, node.op == Op::Empty ? ir::Number{} : node.get<ir::Number>());
  }
  position.offset += offset;
  if (!memory_.is_stored(owner)) {
    for (const Known& known : known_) {
      if (known.value == owner && known.position == position) {
        return known.result;
      }
    }
    const std::optional<Register> result = wanted_split_ || ++visited_ > kMostInlinedValues
                                               ? std::nullopt
                                               : compute_at(owner, position);
    if (result) {
      known_.push_back({owner, std::move(position), *result});
      return *result;
    }
    if (wanted_split_) {
      return constant(dtype, {});  // This attempt is thrown away.
    }
  }
  return load(memory_.buffer_of(owner), dtype, std::move(position));
}

std::optional<Register> LoopBuilder::compute_at(Value owner, const IndexMap& position) {
  const ir::Node& node = graph_[owner];
  step_.add_origin(node.origin.get());
  Instruction instruction{.kind = Kind::Compute, .dtype = node.type.dtype, .op = node.op};
  if (node.op == Op::Gather) {
    return gather_at(node, position);
  }
  if (node.op == Op::Unpack) {
    return bit_at(node, position);
  }
  if (node.op == Op::Constant || node.op == Op::Empty) {
    return read_at(owner, position);
  }
  if (node.op == Op::Iota) {
    instruction.kind = Kind::Position;
    return append(step_, instruction, {.map = position});
  }
  if (node.op == Op::Extent) {
    instruction.kind = Kind::Position;
    return append(step_, instruction, {.map = {node.get<Size>(), ir::Sizes(axes_.size(), 0)}});
  }

  c10::SmallVector<IndexMap, 3> positions;
  for (const Value operand : node.operands) {
    std::optional<IndexMap> moved = translate(position, node.type, graph_.type(operand).strides);
    if (!moved) {
      return std::nullopt;
    }
    positions.push_back(std::move(*moved));
  }
  for (size_t i = 0; i < positions.size(); ++i) {
    instruction.operands[i] = read_at(node.operands[i], std::move(positions[i]));
  }
  const bool is_copy =
      node.op == Op::Convert && graph_.type(node.operands[0]).dtype == node.type.dtype;
  return is_copy ? instruction.operands[0] : append(step_, instruction);
}

Register LoopBuilder::bit_at(const ir::Node& node, const IndexMap& position) {
  const auto [owner, offset] = resolve_view(graph_, node.operands[0]);
  const IndexMap anywhere{.offset = offset,
                          .strides = ir::Sizes(axes_.size(), 0),
                          .index = constant(ir::DType::I64, {}),
                          .index_stride = 1,
                          .index_count = graph_.type(node.operands[0]).numel()};
  const Register address = append(step_, {.kind = Kind::Address, .dtype = ir::DType::I64},
                                  {.buffer = memory_.buffer_of(owner), .map = anywhere});
  return append(step_,
                {.kind = Kind::Bit,
                 .dtype = node.type.dtype,
                 .op = node.op,
                 .operands = {address, kNoRegister, kNoRegister}},
                {.map = position});
}

std::optional<Register> LoopBuilder::gather_at(const ir::Node& node, const IndexMap& position) {
  const ir::Type& source = graph_.type(node.operands[0]);
  const int64_t axis = node.get<ir::Along>().axis;
  ir::Sizes other_strides = source.strides;
  other_strides[axis] = 0;
  std::optional<IndexMap> in_source = translate(position, node.type, other_strides);
  std::optional<IndexMap> in_index =
      translate(position, node.type, graph_.type(node.operands[1]).strides);
  if (!in_source || !in_index || in_source->is_indirect()) {
    return std::nullopt;
  }
  if (estimate(source.sizes[axis]) > 1 && source.strides[axis] != 0) {
    in_source->index = read_at(node.operands[1], std::move(*in_index));
    in_source->index_stride = source.strides[axis];
    in_source->index_count = source.sizes[axis];
  }
  return read_at(node.operands[0], std::move(*in_source));
}

// An offset into a dense layout is a number whose digits are the coordinates. The map stays affine
// as long as no digit carries into the next while the loop runs.
std::optional<IndexMap> LoopBuilder::translate(const IndexMap& position, const ir::Type& owner,
                                               const ir::Sizes& strides) {
  if (strides == owner.strides) {
    return position;
  }
  IndexMap result{.strides = ir::Sizes(axes_.size(), 0)};
  IndexMap rest = position;
  Size period = 1;
  const auto digits = digits_of(owner, strides);
  for (const Digit& digit : digits) {
    // The position stays inside the owner, so nothing carries out of the last digit.
    const bool is_last = &digit == &digits.back();
    Size largest = 0;
    const auto take = [&](Size& from, Size& into, Size steps) {
      const auto [higher, own] = is_last ? Division{0, from} : divide(from, digit.size);
      from = higher;
      into += own * digit.other_stride;
      largest += own * steps;
    };
    take(rest.offset, result.offset, 1);
    take(rest.index_stride, result.index_stride, position.index_count - 1);
    for (int axis = 0; axis < step_.rank(); ++axis) {
      take(rest.strides[axis], result.strides[axis], step_.extents[axis] - 1);
    }
    period *= digit.size;
    if (!is_last && !ir::always_at_most(largest, digit.size - 1)) {
      ask_for_split(position, period);
      return std::nullopt;
    }
  }
  if (result.index_stride != 0) {
    result.index = position.index;
    result.index_count = position.index_count;
  }
  return result;
}

void LoopBuilder::ask_for_split(const IndexMap& position, Size period) {
  for (int axis = 0; axis < step_.rank() && may_split_ && !wanted_split_; ++axis) {
    const Size inner = ir::exact_quotient(period, position.strides[axis]).value_or(1);
    if (inner != 1 && inner != step_.extents[axis] && ir::divides(inner, step_.extents[axis])) {
      wanted_split_ = {axis, inner};
    }
  }
}

}  // namespace stoker::loops
