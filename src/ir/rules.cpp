#include "ir/rules.h"

#include <stoker/ir/text.h>

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <vector>

#include "ir/arguments.h"
#include "ir/bits.h"
#include "ir/layout.h"
#include "ir/number.h"
#include "ir/symbols.h"
#include "support/check.h"

namespace stoker::ir {
namespace {

/// Bounds counts, strides and offsets, with headroom to add two of them and count the sum in bytes.
constexpr int64_t kMaxElements = int64_t{1} << 56;
constexpr size_t kMaxRank = 64;

Fault fault_in_layout(const Sizes& sizes, const Sizes& strides) {
  if (sizes.size() != strides.size()) {
    return "there must be one stride for each size";
  }
  if (sizes.size() > kMaxRank) {
    return "there are more than 64 axes";
  }
  int64_t count = 1;
  int64_t span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] < 0 || strides[axis] < 0) {
      return "a size or a stride is negative";
    }
    if (!sizes[axis].is_constant() && sizes[axis] < 1) {
      throw NeedsConstant(sizes[axis]);
    }
    const int64_t size = std::max<int64_t>(sizes[axis].hint(), 1);
    const int64_t stride = strides[axis].hint();
    int64_t reach = 0;
    if (stride > kMaxElements || __builtin_mul_overflow(count, size, &count) ||
        __builtin_mul_overflow(size - 1, stride, &reach) ||
        __builtin_add_overflow(span, reach, &span) || std::max(count, span) > kMaxElements) {
      return "the type is too large";
    }
  }
  return nullptr;
}

bool accepts(Domain domain, DType dtype) {
  const bool real = is_float(dtype) && !is_half(dtype);
  switch (domain) {
    case Domain::Any:
      return !is_opaque(dtype);
    case Domain::Ordered:
      return real || is_integer(dtype) || dtype == DType::Bool;
    case Domain::Number:
      return real || is_integer(dtype);
    case Domain::Real:
      return real;
    case Domain::Bits:
      return is_integer(dtype) || dtype == DType::Bool;
    case Domain::Integer:
      return is_integer(dtype);
  }
  return false;
}

bool accepts(Combine combine, DType dtype) {
  if (combine == Combine::Assign) {
    return accepts(Domain::Any, dtype);
  }
  const bool orders = combine == Combine::Min || combine == Combine::Max;
  return accepts(orders ? Domain::Ordered : Domain::Number, dtype);
}

bool has_its_attribute(const Node& node) {
  const Attribute& attribute = node.attribute;
  switch (node.op) {
    case Op::Input:
    case Op::Result:
      return std::holds_alternative<Position>(attribute);
    case Op::Constant:
      return std::holds_alternative<Number>(attribute);
    case Op::Extent:
      return std::holds_alternative<Size>(attribute);
    case Op::Data:
      return std::holds_alternative<Bytes>(attribute) && node.get<Bytes>().data;
    case Op::View:
    case Op::Update:
      return std::holds_alternative<Window>(attribute);
    case Op::Reduce:
      return std::holds_alternative<Reduction>(attribute);
    case Op::Scan:
    case Op::Gather:
    case Op::Scatter:
      return std::holds_alternative<Along>(attribute);
    case Op::Check:
      return std::holds_alternative<Message>(attribute);
    case Op::Call:
      return std::holds_alternative<CallRef>(attribute) && node.get<CallRef>();
    case Op::Group:
      return std::holds_alternative<Subgraph>(attribute) && node.get<Subgraph>();
    default:
      return std::holds_alternative<std::monostate>(attribute);
  }
}

/// What must hold before the operands and the attribute can be looked at.
Fault fault_in_form(const Node& node, std::span<const Node> earlier) {
  const int arity = info(node.op).arity;
  if (arity >= 0 && std::ssize(node.operands) != arity) {
    return "the number of operands is wrong";
  }
  for (const Value operand : node.operands) {
    if (operand >= earlier.size()) {
      return "an operand is not defined before its use";
    }
    const Op source = earlier[operand].op;
    if (node.op == Op::Result && source != Op::Call && source != Op::Group) {
      return "the operand must be a call or a group";
    }
    if (node.op != Op::Result && !has_value(source)) {
      return "an operand has no value";
    }
  }
  return has_its_attribute(node) ? nullptr : "the attribute is of the wrong kind";
}

bool same_kind(const Type& a, const Type& b) {
  return a.dtype == b.dtype && a.sizes == b.sizes && a.device == b.device;
}
bool same_memory(const Type& a, const Type& b) { return same_kind(a, b) && same_layout(a, b); }
bool is_vector(const Type& type, DType dtype) { return type.dtype == dtype && type.rank() == 1; }

Fault unless(bool holds, Fault fault) { return holds ? nullptr : fault; }

/// A node that has passed `fault_in_form`, with access to its operands.
class Site {
 public:
  Site(const Node& node, std::span<const Node> earlier)
      : node_(node), type_(node.type), earlier_(earlier) {}

  Fault fault() const {
    if (has_value(node_.op)) {
      if (const Fault fault = fault_in(type_)) {
        return fault;
      }
      const bool is_owner =
          node_.op != Op::View && node_.op != Op::Constant && node_.op != Op::Empty;
      if (is_owner && !type_.is_dense()) {
        return "the type must be dense";
      }
    }
    const auto is_elsewhere = [&](Value x) { return earlier_[x].type.device != type_.device; };
    if (stays_on_device(node_.op) && std::ranges::any_of(node_.operands, is_elsewhere)) {
      return "operands must be on the device of the result";
    }
    return is_pointwise(node_.op) ? pointwise() : structural();
  }

 private:
  const Node& source(size_t operand) const { return earlier_[node_.operands[operand]]; }
  const Type& in(size_t operand) const { return source(operand).type; }

  Fault structural() const {
    switch (node_.op) {
      case Op::Constant:
        return unless(!is_opaque(type_.dtype) &&
                          normalized(type_.dtype, node_.get<Number>()) == node_.get<Number>(),
                      "the dtype cannot hold the number");
      case Op::Data:
        return unless(std::ssize(*node_.get<Bytes>().data) == type_.bytes(),
                      "the bytes do not fill the type");
      case Op::Iota:
        return unless(is_vector(type_, DType::I64), "the type must be i64[n]");
      case Op::Extent:
        return unless(type_.dtype == DType::I64 && type_.rank() == 0, "the type must be i64[]");
      case Op::Unpack:
        return unless(
            is_vector(type_, DType::Bool) &&
                in(0) == Type::contiguous(DType::U8, {packed_bytes(type_.numel())}, type_.device),
            "it takes u8[(n + 7) / 8 + 7] and gives bool[n]");
      case Op::View:
        return view();
      case Op::Update:
        return update();
      case Op::Transfer:
        return unless(
            type_.dtype == in(0).dtype && same_layout(type_, in(0)) && type_.device != in(0).device,
            "the result must have the operand's type, on another device");
      case Op::Reduce:
        return reduce();
      case Op::Scan:
        return scan();
      case Op::Gather:
        return gather();
      case Op::Scatter:
        return scatter();
      case Op::MatMul:
        return matmul();
      case Op::Check:
        return unless(in(0).dtype == DType::Bool, "the condition must be bool");
      case Op::Call:
        return call();
      case Op::Group:
        return group();
      case Op::Result:
        return result();
      default:
        return nullptr;
    }
  }

  Fault pointwise() const {
    const size_t first = node_.op == Op::Select ? 1 : 0;
    const DType dtype = in(first).dtype;
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      if (in(i).sizes != type_.sizes) {
        return "operands must have the sizes of the result";
      }
      if (in(i).dtype != (i < first ? DType::Bool : dtype)) {
        return i < first ? "the condition must be bool" : "operands must have one dtype";
      }
    }
    if (!accepts(info(node_.op).domain.value_or(Domain::Any), dtype) || is_opaque(type_.dtype)) {
      return "the op does not take this dtype";
    }
    if (node_.op == Op::Bitcast) {
      return unless(byte_size(dtype) == byte_size(type_.dtype) &&
                        (is_integer(dtype) || is_integer(type_.dtype)) && dtype != DType::Bool &&
                        type_.dtype != DType::Bool,
                    "it casts between an integer and a number of the same width");
    }
    return unless(
        node_.op == Op::Convert || type_.dtype == (is_comparison(node_.op) ? DType::Bool : dtype),
        "the result has the wrong dtype");
  }

  Fault window_within_base(Size span, DType dtype) const {
    const Size offset = node_.get<Window>().offset;
    if (const Fault fault = fault_in_offset(offset)) {
      return fault;
    }
    return unless(offset >= 0 && (span == 0 || (offset + span) * byte_size(dtype) <= in(0).bytes()),
                  "the window leaves the memory of its base");
  }

  Fault view() const {
    const Op base = source(0).op;
    if (base == Op::View || base == Op::Constant || base == Op::Empty) {
      return "the base must be an owner";
    }
    if (!node_.get<Window>().strides.empty()) {
      return "a view has its strides in its type";
    }
    return window_within_base(type_.span(), type_.dtype);
  }

  Fault update() const {
    const Sizes& strides = node_.get<Window>().strides;
    if (!same_memory(type_, in(0))) {
      return "the result must have the type of the base";
    }
    if (const Fault fault = fault_in_layout(in(1).sizes, strides)) {
      return fault;
    }
    if (may_overlap(in(1).sizes, strides)) {
      return "the window overlaps itself";
    }
    return window_within_base(span_of(in(1).sizes, strides), in(1).dtype);
  }

  Fault combines(Combine combine) const {
    return unless(combine != Combine::Assign && accepts(combine, type_.dtype),
                  "this dtype cannot be combined in this way");
  }

  Fault reduce() const {
    const auto& [combine, axes] = node_.get<Reduction>();
    Sizes sizes = in(0).sizes;
    int64_t previous = -1;
    for (const int64_t axis : axes) {
      if (axis <= previous || axis >= in(0).rank()) {
        return "the axes must ascend within the rank";
      }
      sizes[axis] = 1;
      previous = axis;
    }
    if (type_.sizes != sizes || type_.dtype != in(0).dtype) {
      return "the result must have the operand's type, with size 1 on the reduced axes";
    }
    return combines(combine);
  }

  bool has_its_axis() const {
    const int64_t axis = node_.get<Along>().axis;
    return axis >= 0 && axis < in(0).rank();
  }

  Fault scan() const {
    if (!has_its_axis() || !same_kind(type_, in(0))) {
      return "the axis must exist, and the result have the operand's dtype and sizes";
    }
    return combines(node_.get<Along>().combine);
  }

  /// See Note [Indexing].
  Fault indexing() const {
    const auto [axis, combine] = node_.get<Along>();
    if (!has_its_axis() || in(1).dtype != DType::I64 || in(1).rank() != in(0).rank()) {
      return "the axis must exist, and the index be i64 of the indexed rank";
    }
    Sizes sizes = in(0).sizes;
    sizes[axis] = in(1).sizes[axis];
    if (sizes != in(1).sizes) {
      return "the index must have the indexed sizes on every other axis";
    }
    if (in(0).sizes[axis] == 0 && in(1).numel() != 0) {
      return "the indexed axis is empty";
    }
    return unless(type_.dtype == in(0).dtype && accepts(combine, type_.dtype),
                  "the dtype is wrong, or cannot be combined in this way");
  }

  Fault gather() const {
    if (type_.sizes != in(1).sizes || node_.get<Along>().combine != Combine::Assign) {
      return "the result must have the sizes of the index, and combines nothing";
    }
    return indexing();
  }

  Fault scatter() const {
    if (type_.sizes != in(0).sizes || in(2).sizes != in(1).sizes || in(2).dtype != in(0).dtype) {
      return "the result must match the base, and the value the index";
    }
    return indexing();
  }

  Fault matmul() const {
    const Type& a = in(0);
    const Type& b = in(1);
    if (!is_float(a.dtype) || b.dtype != a.dtype ||
        type_.dtype != (is_half(a.dtype) ? DType::F32 : a.dtype)) {
      return "it takes floats of one dtype, and gives f32 for halves";
    }
    const int64_t rank = a.rank();
    if (rank < 2 || b.rank() != rank || a.sizes[rank - 1] != b.sizes[rank - 2] ||
        !std::equal(a.sizes.begin(), a.sizes.end() - 2, b.sizes.begin())) {
      return "the operands must be [batch..., m, k] and [batch..., k, n]";
    }
    Sizes sizes = a.sizes;
    sizes.back() = b.sizes.back();
    return unless(type_.sizes == sizes, "the result must be [batch..., m, n]");
  }

  static bool well_formed(const Argument& argument, int64_t operands, int depth = 0) {
    if (const auto* operand = std::get_if<Argument::Operand>(&argument.value)) {
      return operand->index >= 0 && operand->index < operands;
    }
    const auto* list = std::get_if<Argument::List>(&argument.value);
    return list == nullptr ||
           (depth < kMaxDepth &&
            std::ranges::all_of(
                *list,
                [&](const Argument& item) { return well_formed(item, operands, depth + 1); }));
  }

  Fault call() const {
    const CallSpec& spec = node_.call();
    const int64_t tensors =
        std::ssize(node_.operands) - (spec.randomness == Randomness::None ? 0 : 1);
    if (tensors < 0) {
      return "a random call takes its source as its last operand";
    }
    for (const Argument& argument : spec.arguments) {
      if (!well_formed(argument, tensors)) {
        return "an argument names no operand, or nests too deeply";
      }
    }
    const auto is_no_scalar = [&](const Argument& argument) {
      const auto* operand = std::get_if<Argument::Operand>(&argument.value);
      if (operand == nullptr || !operand->is_number) {
        return false;
      }
      const Type& type = in(operand->index);
      return type.rank() != 0 || (type.dtype != DType::F64 && type.dtype != DType::I64) ||
             std::ranges::count(spec.mutated, operand->index) > 0;
    };
    if (any_leaf(spec.arguments, is_no_scalar)) {
      return "a number must be an f64[] or an i64[] that the call does not mutate";
    }
    for (const Type& result : spec.results) {
      if (fault_in(result) != nullptr || !result.is_dense()) {
        return "results must have valid, dense types";
      }
    }
    const int64_t fresh = std::ranges::count(spec.returns, Return::Kind::Fresh, &Return::kind);
    const int64_t states = spec.randomness == Randomness::State ? 1 : 0;
    if (std::ssize(spec.results) != fresh + std::ssize(spec.mutated) + states) {
      return "there must be a result for each fresh return, mutated operand and generator state";
    }
    for (const Return& leaf : spec.returns) {
      if (!well_formed(leaf.expected, 0)) {
        return "an expected return must be a host value";
      }
    }
    const Fault fault = mutations(fresh, tensors);
    return fault != nullptr ? fault : random_source();
  }

  Fault mutations(int64_t first_result, int64_t tensors) const {
    const CallSpec& spec = node_.call();
    std::vector<bool> seen(spec.mutated.empty() ? 0 : tensors);
    for (int64_t result = first_result; const int operand : spec.mutated) {
      if (operand < 0 || operand >= tensors || seen[operand]) {
        return "mutated operands must be distinct operands";
      }
      seen[operand] = true;
      if (!same_kind(spec.results[result++], in(operand))) {
        return "the result for a mutated operand must have its dtype and sizes";
      }
    }
    return nullptr;
  }

  Fault random_source() const {
    const CallSpec& spec = node_.call();
    if (spec.randomness == Randomness::None) {
      return nullptr;
    }
    const Type& source = in(node_.operands.size() - 1);
    return unless(
        is_vector(source, DType::U8) && source.is_dense() && same_kind(source, spec.results.back()),
        "the generator state must be u8[n], before and after");
  }

  Fault group() const {
    const Graph& body = *node_.get<Subgraph>();
    if (!body.writes().empty() || body.inputs().size() != node_.operands.size()) {
      return "the body must have an input for each operand, and no writes";
    }
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      if (!same_memory(in(i), body.type(body.inputs()[i]))) {
        return "each operand must have the type of its input";
      }
    }
    return nullptr;
  }

  Fault result() const {
    const int64_t index = node_.get<Position>().index;
    if (index < 0 || index >= result_count(source(0))) {
      return "there is no such result";
    }
    return unless(type_ == result_type(source(0), index), "the type is not that of the result");
  }

  const Node& node_;
  const Type& type_;
  std::span<const Node> earlier_;
};

std::string signature(const Node& node, std::span<const Node> earlier) {
  std::string text(node.op == Op::Call && has_its_attribute(node) ? node.call().name
                                                                  : info(node.op).name);
  for (const char* separator = " of "; const Value operand : node.operands) {
    if (operand < earlier.size() && has_value(earlier[operand].op)) {
      text += std::exchange(separator, ", ") + to_text(earlier[operand].type);
    }
  }
  return has_value(node.op) ? concat(text, " to ", to_text(node.type)) : text;
}

void verify_nested(const Graph& graph, int depth) {
  if (depth > kMaxDepth) {
    throw std::invalid_argument("verify: groups nest too deeply");
  }
  for (Value value = 0; value < graph.size(); ++value) {
    if (const auto fault = fault_in(graph[value], graph.nodes().first(value))) {
      throw std::invalid_argument(concat("verify: %", value, ": ", *fault));
    }
    if (graph[value].op == Op::Group) {
      verify_nested(*graph[value].get<Subgraph>(), depth + 1);
    }
  }
  if (const auto fault = fault_in_results(graph)) {
    throw std::invalid_argument("verify: " + *fault);
  }
}

}  // namespace

Fault fault_in(const Type& type) { return fault_in_layout(type.sizes, type.strides); }

Fault fault_in_offset(Size offset) {
  return unless(offset.hint() >= -kMaxElements && offset.hint() <= kMaxElements,
                "the offset is too large");
}

std::optional<std::string> fault_in(const Node& node, std::span<const Node> earlier) {
  Fault fault = fault_in_form(node, earlier);
  if (fault == nullptr) {
    fault = Site(node, earlier).fault();
  }
  if (fault == nullptr) {
    return std::nullopt;
  }
  return concat(signature(node, earlier), ": ", fault);
}

std::optional<std::string> fault_in_results(const Graph& graph) {
  const auto is_value = [&](Value value) {
    return value < graph.size() && has_value(graph[value].op);
  };
  for (const Value output : graph.outputs()) {
    if (!is_value(output) || !graph.type(output).is_dense()) {
      return concat("the output %", output, " must be a value of dense type");
    }
  }
  std::vector<bool> written(graph.inputs().size());
  for (const auto [input, value] : graph.writes()) {
    if (input < 0 || input >= std::ssize(written) || written[input]) {
      return concat("input ", input, " does not exist, or is written twice");
    }
    written[input] = true;
    if (!is_value(value) || !same_kind(graph.type(value), graph.type(graph.inputs()[input]))) {
      return concat("the value written to input ", input, " must have its dtype and sizes");
    }
  }
  return std::nullopt;
}

Device device_of(const CallSpec& call, std::span<const Type> operands) {
  for (const std::span<const Type> types : {std::span(call.results), operands}) {
    for (const Type& type : types) {
      if (!type.device.is_cpu()) {
        return type.device;
      }
    }
  }
  return Device::Cpu;
}

Device device_of(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.op == Op::Result) {
    return device_of(graph, node.operands[0]);
  }
  Device device = has_value(node.op) ? node.type.device : Device::Cpu;
  const bool has_results = node.op == Op::Call || node.op == Op::Group;
  for (int64_t i = 0; has_results && i < result_count(node) && device.is_cpu(); ++i) {
    device = result_type(node, i).device;
  }
  for (size_t i = 0; i < node.operands.size() && device.is_cpu(); ++i) {
    device = graph.type(node.operands[i]).device;
  }
  return device;
}

int64_t result_count(const Node& node) {
  return node.op == Op::Call ? std::ssize(node.call().results)
                             : std::ssize(node.get<Subgraph>()->outputs());
}

const Type& result_type(const Node& node, int64_t index) {
  if (node.op == Op::Call) {
    return node.call().results[index];
  }
  const Graph& body = *node.get<Subgraph>();
  return body.type(body.outputs()[index]);
}

std::optional<Type> inferred_type(const Node& node, std::span<const Node> earlier) {
  if (node.operands.empty() || fault_in_form(node, earlier) != nullptr) {
    return std::nullopt;
  }
  const Node& first = earlier[node.operands.front()];
  const Type& last = earlier[node.operands.back()].type;
  DType dtype = first.type.dtype;
  Sizes sizes = first.type.sizes;
  switch (node.op) {
    case Op::Result: {
      const int64_t index = node.get<Position>().index;
      return index >= 0 && index < result_count(first) ? result_type(first, index) : Type{};
    }
    case Op::Update:
      return first.type;
    case Op::MatMul:
      if (!sizes.empty() && !last.sizes.empty()) {
        sizes.back() = last.sizes.back();
      }
      return Type::contiguous(is_half(dtype) ? DType::F32 : dtype, std::move(sizes));
    case Op::Reduce:
      for (const int64_t axis : node.get<Reduction>().axes) {
        if (axis >= 0 && axis < first.type.rank()) {
          sizes[axis] = 1;
        }
      }
      break;
    case Op::Gather:
      sizes = last.sizes;
      break;
    case Op::Scan:
    case Op::Scatter:
      break;
    default:
      if (!is_pointwise(node.op) || node.op == Op::Convert || node.op == Op::Bitcast) {
        return std::nullopt;
      }
      dtype = is_comparison(node.op) ? DType::Bool : last.dtype;
  }

  // A constant occupies no memory, so its strides are ignored.
  c10::SmallVector<const Type*, 3> models;
  for (const Value operand : node.operands) {
    const Node& source = earlier[operand];
    if (source.op != Op::Constant && source.type.sizes.size() == sizes.size()) {
      models.push_back(&source.type);
    }
  }
  Sizes strides = dense_strides(sizes, models);
  return Type{.dtype = dtype,
              .sizes = std::move(sizes),
              .strides = std::move(strides),
              .device = first.type.device};
}

void verify(const Graph& graph) { verify_nested(graph, 0); }

}  // namespace stoker::ir
