#include <stoker/ir/builder.h>
#include <stoker/ir/text.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/layout.h"
#include "ir/number.h"
#include "ir/rules.h"
#include "ir/shape_env.h"
#include "support/check.h"
#include "support/rounding.h"

namespace stoker::ir {
namespace {

/// Opaque elements are moved as integers, so that no primitive but View has to know them. An
/// element wider than any integer becomes a last axis of words.
Type as_words(Type type) {
  switch (byte_size(type.dtype)) {
    case 2:
      type.dtype = DType::I16;
      break;
    case 4:
      type.dtype = DType::I32;
      break;
    case 8:
      type.dtype = DType::I64;
      break;
    default:
      type.dtype = DType::I64;
      for (Size& stride : type.strides) {
        stride *= 2;
      }
      type.sizes.push_back(2);
      type.strides.push_back(1);
  }
  return type;
}

/// What memory that is filled with one number holds when it is read as another dtype.
std::optional<Number> reinterpreted(Number number, DType from, DType to) {
  if (is_opaque(to)) {
    return std::nullopt;
  }
  const auto repeated = [](uint64_t bits, DType dtype) {
    for (int64_t width = 8 * byte_size(dtype); width < 64; width *= 2) {
      bits |= bits << width;
    }
    return bits;
  };
  const uint64_t memory = repeated(to_bits(from, number), from);
  const uint64_t element = memory & (~uint64_t{0} >> (64 - 8 * byte_size(to)));
  return repeated(element, to) == memory ? from_bits(to, element) : std::nullopt;
}

Value view_of_constant(Builder& b, Value x, Type type, Size offset) {
  const DType dtype = b.type(x).dtype;
  const Number number = b[x].get<Number>();
  const std::optional<Number> same =
      dtype == type.dtype ? number : reinterpreted(number, dtype, type.dtype);
  if (same) {
    return b.add({.op = Op::Constant, .type = std::move(type), .attribute = *same});
  }
  const int64_t period = std::max<int64_t>(byte_size(dtype) / byte_size(type.dtype), 1);
  const Size phase = ((offset % period) + period) % period;
  const Size bytes = (phase + type.span()) * byte_size(type.dtype);
  const Type filled = Type::contiguous(dtype, {divide_up(bytes, byte_size(dtype))});
  const Value stored = b.add({.op = Op::Convert, .type = filled, .operands = {b.view(x, filled)}});
  return b.view(stored, std::move(type), phase);
}

void broadcast_into(Sizes& sizes, const Sizes& other) {
  if (other.size() > sizes.size()) {
    sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  }
  for (size_t i = 0; i < other.size(); ++i) {
    Size& size = sizes[sizes.size() - other.size() + i];
    size = size == 1 ? other[i] : size;
  }
}

}  // namespace

Value Builder::append(Node node) {
  if (stays_on_device(node.op) && !node.operands.empty() && node.operands[0] < size()) {
    node.type.device = type(node.operands[0]).device;
  }
  if (const std::optional<std::string> fault = fault_in(node, graph_.nodes_)) {
    throw InternalError(*fault);
  }
  if (!node.origin) {
    node.origin = origin_;
  }
  graph_.nodes_.push_back(std::move(node));
  return size() - 1;
}

Value Builder::infer(Node node) {
  node.type = inferred_type(node, graph_.nodes_).value_or(Type{});
  return append(std::move(node));
}

Value Builder::source(Op op, Type type, Attribute attribute) {
  type.device = type.device.is_cpu() ? device_ : type.device;
  return append({.op = op, .type = std::move(type), .attribute = std::move(attribute)});
}

std::vector<Value> Builder::with_results(Node node) {
  const Value source = append(std::move(node));
  std::vector<Value> results(result_count(graph_[source]));
  for (int64_t index = 0; Value& result : results) {
    result = infer({.op = Op::Result, .operands = {source}, .attribute = Position{index++}});
  }
  return results;
}

Value Builder::add(Node node) {
  if (node.op == Op::Input) {
    node.attribute = Position{std::ssize(graph_.inputs_)};
    return graph_.inputs_.emplace_back(append(std::move(node)));
  }
  if (const auto* size = std::get_if<Size>(&node.attribute); size && size->is_constant()) {
    node.op = Op::Constant;
    node.attribute = Number{.integer = *size};
  }
  if (node.op != Op::View || node.operands.size() != 1 ||
      !std::holds_alternative<Window>(node.attribute)) {
    return append(std::move(node));
  }
  OriginRef outer = std::exchange(origin_, node.origin ? node.origin : origin_);
  const Value value = view(node.operands[0], std::move(node.type), node.get<Window>().offset);
  origin_ = std::move(outer);
  return value;
}

std::vector<Value> Builder::splice(const Graph& graph, std::span<const Value> inputs) {
  STOKER_ASSERT(inputs.size() == graph.inputs().size(), inputs.size(), " inputs were given");
  std::vector<Value> values;
  values.reserve(graph.size());
  for (Node node : graph.nodes()) {
    if (node.op == Op::Input) {
      values.push_back(with_type(inputs[node.get<Position>().index], node.type));
      continue;
    }
    for (Value& operand : node.operands) {
      operand = values[operand];
    }
    values.push_back(add(std::move(node)));
  }
  return values;
}

Value Builder::input(Type type) { return add({.op = Op::Input, .type = std::move(type)}); }

Value Builder::constant(Type type, Number number) {
  number = normalized(type.dtype, number);
  return source(Op::Constant, std::move(type), number);
}

Value Builder::real(DType dtype, Sizes sizes, double number) {
  const std::optional<Number> held =
      converted({.real = number}, DType::F64, is_integer(dtype) ? DType::I64 : dtype);
  STOKER_ASSERT(held.has_value(), number, " is no ", name_of(dtype));
  return constant(Type::contiguous(dtype, std::move(sizes)), *held);
}

Value Builder::integer(DType dtype, Sizes sizes, int64_t number) {
  return constant(Type::contiguous(dtype, std::move(sizes)),
                  converted({.integer = number}, DType::I64, dtype).value_or(Number{}));
}

Value Builder::empty(Type type) { return source(Op::Empty, std::move(type)); }

Value Builder::data(Type type, std::vector<std::byte> bytes) {
  return source(Op::Data, std::move(type),
                Bytes{std::make_shared<const std::vector<std::byte>>(std::move(bytes))});
}

Value Builder::iota(Size count) { return source(Op::Iota, Type::contiguous(DType::I64, {count})); }

Value Builder::extent(Size size) {
  return size.is_constant() ? integer(DType::I64, {}, size)
                            : source(Op::Extent, Type::contiguous(DType::I64, {}), size);
}

Value Builder::unpack(Value bits, Size count) {
  return append(
      {.op = Op::Unpack, .type = Type::contiguous(DType::Bool, {count}), .operands = {bits}});
}

Value Builder::view(Value x, Type type, Size offset) {
  STOKER_ASSERT(x < size() && has_value(graph_[x].op), "the base of a view has no value");
  for (const Fault fault : {fault_in(type), fault_in_offset(offset)}) {
    if (fault != nullptr) {
      throw InternalError(concat("view to ", to_text(type), ": ", fault));
    }
  }
  const Node& base = graph_[x];
  type.device = base.type.device;
  if (base.type == type && (offset == 0 || base.op == Op::Constant || base.op == Op::Empty)) {
    return x;
  }
  if (base.op == Op::Empty) {
    return append({.op = Op::Empty, .type = std::move(type)});
  }
  if (base.op == Op::Constant) {
    return view_of_constant(*this, x, std::move(type), offset);
  }
  if (base.op == Op::View) {
    const Size start = base.get<Window>().offset * byte_size(base.type.dtype);
    STOKER_ASSERT(guard_equal(start % byte_size(type.dtype), 0),
                  "a view is not aligned to its elements");
    offset += start / byte_size(type.dtype);
    return view(base.operands[0], std::move(type), offset);
  }
  return append({.op = Op::View,
                 .type = std::move(type),
                 .operands = {x},
                 .attribute = Window{.offset = offset}});
}

Value Builder::update(Value base, Value value, Window window) {
  if (const Type stored = type(value); is_opaque(stored.dtype)) {
    const Type words = as_words({stored.dtype, stored.sizes, std::move(window.strides)});
    window = {window.offset * byte_size(stored.dtype) / byte_size(words.dtype), words.strides};
    value = view(value, as_words(stored));
  }
  if (const Type whole = type(base); is_opaque(whole.dtype)) {
    return view(update(view(base, as_words(whole)), value, std::move(window)), whole);
  }
  return infer({.op = Op::Update, .operands = {base, value}, .attribute = std::move(window)});
}

Value Builder::transfer(Value x, Device device) {
  if (type(x).device == device) {
    return x;
  }
  Type moved = Type::dense_like(type(x).dtype, type(x));
  x = with_type(x, moved);
  moved.device = device;
  return append({.op = Op::Transfer, .type = std::move(moved), .operands = {x}});
}

Value Builder::permute(Value x, const Dims& order) {
  const Type& source = type(x);
  Dims axes(source.sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  STOKER_ASSERT(std::ranges::is_permutation(order, axes), "of ", to_text(source));
  Type permuted = source;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    permuted.sizes[axis] = source.sizes[order[axis]];
    permuted.strides[axis] = source.strides[order[axis]];
  }
  return view(x, std::move(permuted));
}

Value Builder::expand(Value x, const Sizes& sizes) {
  const Type& source = type(x);
  if (source.sizes == sizes) {
    return x;
  }
  Type expanded{source.dtype, sizes, Sizes(sizes.size(), 0), source.device};
  const int64_t added = expanded.rank() - source.rank();
  STOKER_ASSERT(added >= 0, "cannot expand ", to_text(source), " to ", to_text(expanded));
  for (int64_t axis = 0; axis < source.rank(); ++axis) {
    const bool kept = source.sizes[axis] == sizes[added + axis];
    STOKER_ASSERT(kept || source.sizes[axis] == 1, "cannot expand ", to_text(source), " to ",
                  to_text(expanded));
    expanded.strides[added + axis] = kept ? source.strides[axis] : Size(0);
  }
  return view(x, std::move(expanded));
}

Value Builder::slice(Value x, int64_t axis, Size start, Size count, int64_t step) {
  Type sliced = type(x);
  STOKER_ASSERT(axis >= 0 && axis < sliced.rank() && start >= 0 && count >= 0 && step > 0 &&
                    (count == 0 || start + (count - 1) * step < sliced.sizes[axis]),
                count, " elements from ", start, " on axis ", axis, " of ", to_text(sliced));
  const Size offset = count == 0 ? Size(0) : start * sliced.strides[axis];
  sliced.sizes[axis] = count;
  sliced.strides[axis] *= is_long(count) ? step : 1;
  return view(x, std::move(sliced), offset);
}

Value Builder::reshape(Value x, const Sizes& sizes) {
  const Type source = type(x);
  if (source.sizes == sizes) {
    return x;
  }
  Type reshaped = Type::contiguous(source.dtype, sizes);
  STOKER_ASSERT(guard_equal(reshaped.numel(), source.numel()), "cannot reshape ", to_text(source),
                " to ", to_text(reshaped));
  if (std::optional<Sizes> strides = reshaped_strides(source, sizes)) {
    reshaped.strides = std::move(*strides);
  } else {
    x = with_type(x, Type::contiguous(source.dtype, source.sizes));
  }
  return view(x, std::move(reshaped));
}

Value Builder::with_type(Value x, const Type& type) {
  if (graph_.type(x) == type) {
    return x;
  }
  // Copies, since `type` may refer to a node.
  const Type source = graph_.type(x);
  Type target = type;
  STOKER_ASSERT(source.sizes == target.sizes, "cannot turn ", to_text(source), " into ",
                to_text(target));
  if (source.dtype == target.dtype) {
    if (same_layout(source, target) || graph_[x].op == Op::Constant || graph_[x].op == Op::Empty) {
      return view(x, std::move(target));
    }
    if (is_opaque(source.dtype)) {
      const Value words = with_type(view(x, as_words(source)), as_words(target));
      return view(words, std::move(target));
    }
  }
  return append({.op = Op::Convert, .type = std::move(target), .operands = {x}});
}

Value Builder::pointwise(Op op, std::initializer_list<Value> operands) {
  Sizes sizes;
  for (const Value operand : operands) {
    broadcast_into(sizes, type(operand).sizes);
  }
  Node node{.op = op};
  for (const Value operand : operands) {
    node.operands.push_back(expand(operand, sizes));
  }
  STOKER_ASSERT(is_pointwise(op) && op != Op::Convert && op != Op::Bitcast, info(op).name);
  return infer(std::move(node));
}

Value Builder::convert(Value x, DType dtype) {
  return type(x).dtype == dtype ? x : with_type(x, Type::dense_like(dtype, type(x)));
}

Value Builder::bitcast(Value x, DType dtype) {
  if (type(x).dtype == dtype) {
    return x;
  }
  return append({.op = Op::Bitcast, .type = Type::dense_like(dtype, type(x)), .operands = {x}});
}

Value Builder::reduce(Value x, Combine combine, Dims axes) {
  if (axes.empty()) {
    return x;
  }
  std::ranges::sort(axes);
  return infer(
      {.op = Op::Reduce, .operands = {x}, .attribute = Reduction{combine, std::move(axes)}});
}

Value Builder::scan(Value x, Combine combine, int64_t axis) {
  return infer({.op = Op::Scan, .operands = {x}, .attribute = Along{axis, combine}});
}

Value Builder::gather(Value source, Value index, int64_t axis) {
  return infer(
      {.op = Op::Gather, .operands = {source, index}, .attribute = Along{axis, Combine::Assign}});
}

Value Builder::scatter(Value base, Value index, Value value, int64_t axis, Combine combine) {
  return infer(
      {.op = Op::Scatter, .operands = {base, index, value}, .attribute = Along{axis, combine}});
}

Value Builder::matmul(Value a, Value b) { return infer({.op = Op::MatMul, .operands = {a, b}}); }

void Builder::check(Value condition, std::string message) {
  append({.op = Op::Check, .operands = {condition}, .attribute = Message{std::move(message)}});
}

std::vector<Value> Builder::call(CallRef spec, std::span<const Value> operands) {
  Node node{.op = Op::Call, .attribute = std::move(spec)};
  node.operands.assign(operands.begin(), operands.end());
  return with_results(std::move(node));
}

std::vector<Value> Builder::group(Subgraph body, std::span<const Value> operands) {
  Node node{.op = Op::Group, .attribute = std::move(body)};
  node.operands.assign(operands.begin(), operands.end());
  return with_results(std::move(node));
}

Graph Builder::finish(std::vector<Value> outputs, std::vector<Write> writes) && {
  graph_.outputs_ = std::move(outputs);
  graph_.writes_ = std::move(writes);
  if (const std::optional<std::string> fault = fault_in_results(graph_)) {
    throw InternalError(*fault);
  }
  return std::move(graph_);
}

}  // namespace stoker::ir
