#pragma once

#include <stoker/ir/graph.h>

#include <initializer_list>

namespace stoker::ir {

/// The only way to make a graph. It infers types and keeps views canonical; a misuse throws
/// `InternalError`. References from `operator[]` and `type` last until the next node is added.
class Builder {
 public:
  const Node& operator[](Value value) const { return graph_[value]; }
  const Type& type(Value value) const { return graph_.type(value); }
  Value size() const { return graph_.size(); }
  std::span<const Node> nodes() const { return graph_.nodes(); }

  /// The origin of the nodes that follow, except those that `add` is given with their own.
  void set_origin(OriginRef origin) { origin_ = std::move(origin); }
  /// The device of the constants, literals, `Empty` and `Iota` that follow, unless their types name
  /// another than the CPU. Every other primitive is made on the device of its operands.
  void set_device(Device device) { device_ = device; }

  /// Appends a node as it is, but for views, which go through `view`, and inputs, which are
  /// numbered in order.
  Value add(Node node);
  /// Appends the nodes of `graph` with `inputs` for its inputs, and returns what each of its values
  /// became. Its outputs and writes are left to the caller.
  std::vector<Value> splice(const Graph& graph, std::span<const Value> inputs);

  Value input(Type type);
  /// `number` is rounded or wrapped to the dtype.
  Value constant(Type type, Number number);
  Value real(DType dtype, Sizes sizes, double number);
  Value integer(DType dtype, Sizes sizes, int64_t number);
  Value empty(Type type);
  Value data(Type type, std::vector<std::byte> bytes);
  Value iota(Size count);
  /// i64[]
  Value extent(Size size);
  Value unpack(Value bits, Size count);

  /// Reads the memory behind `x`, starting `offset` elements of `type` after the first element of
  /// `x`. A view of a view refers to the owner, a view of a constant or of `Empty` is one itself,
  /// and a view that changes nothing is its owner.
  Value view(Value x, Type type, Size offset = 0);
  /// The memory behind `base`, which has a dense type, with `value` stored in `window`.
  Value update(Value base, Value value, Window window);
  /// `x` itself if it is on that device.
  Value transfer(Value x, Device device);

  // Views by logical position. Axes are never negative.
  Value permute(Value x, const Dims& order);
  /// Broadcasts as PyTorch does, adding leading axes where needed.
  Value expand(Value x, const Sizes& sizes);
  Value slice(Value x, int64_t axis, Size start, Size count, int64_t step = 1);
  /// Keeps row-major order, with a copy if no view can.
  Value reshape(Value x, const Sizes& sizes);
  /// `x` with exactly the strides of `type`, which is dense and has the sizes of `x`, converted to
  /// its dtype. Copies only if it must, and stays on the device of `x`.
  Value with_type(Value x, const Type& type);

  /// Any pointwise op but Convert and Bitcast. Operands are broadcast to each other, and the result
  /// takes its order of dimensions from theirs, the first taking priority.
  Value pointwise(Op op, std::initializer_list<Value> operands);
  /// `x` itself if it has that dtype.
  Value convert(Value x, DType dtype);
  Value bitcast(Value x, DType dtype);

  Value reduce(Value x, Combine combine, Dims axes);
  Value scan(Value x, Combine combine, int64_t axis);
  Value gather(Value source, Value index, int64_t axis);
  Value scatter(Value base, Value index, Value value, int64_t axis, Combine combine);
  /// The result is row-major.
  Value matmul(Value a, Value b);

  void check(Value condition, std::string message);
  /// These two return one Result node for each result.
  std::vector<Value> call(CallRef spec, std::span<const Value> operands);
  std::vector<Value> group(Subgraph body, std::span<const Value> operands);

  Graph finish(std::vector<Value> outputs, std::vector<Write> writes = {}) &&;

 private:
  Value append(Node node);
  Value infer(Node node);
  Value source(Op op, Type type, Attribute attribute = {});
  std::vector<Value> with_results(Node node);

  Graph graph_;
  OriginRef origin_;
  Device device_;
};

}  // namespace stoker::ir
