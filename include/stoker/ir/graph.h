#pragma once

// The IR: an immutable, functional graph in SSA form. Note [Sizes] in size.h is about its shapes.
//
// Memory. Every value has a layout. Values other than views, constants and `Empty` are dense, and
// are called owners. A view addresses the flat memory of an owner by offset and strides, so one
// primitive covers transposes, slices, broadcasts and reshapes, and no view has another as its
// base. A layout fixes what views and calls see; it does not oblige a backend to store the value.
//
// Devices. A primitive's operands are on the device of its result. Only Transfer, calls and groups
// join two devices.
//
// Arithmetic. Floats follow IEEE 754, with NaN and infinity propagated, and a multiply and an add
// are fused only where the graph says Fma. Reductions, scans and products may add in any order that
// is fixed for a machine and a thread count. Integers wrap. No primitive traps.
//
// Effects. Inputs keep their values throughout; `writes` take effect at the end, and only if no
// check or call has failed. Nodes are in a valid order of execution.

#include <stoker/ir/call.h>
#include <stoker/ir/op.h>
#include <stoker/ir/type.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace stoker::ir {

class Graph;

/// The position of a node in its graph.
using Value = uint32_t;

/// Where a node came from. Any part may be unknown, and is then empty.
struct Origin {
  /// The user's line; in a backward pass, the forward line that made the autograd node.
  std::string file;
  int line = 0;
  /// The dispatcher op that was recorded, such as "aten::addmm".
  std::string op;
  /// Such as "AddmmBackward0".
  std::string autograd_node;
  /// Which of the host's calls within a recording ran it, or -1. It is not part of the IR's text.
  int call = -1;

  bool operator==(const Origin&) const = default;
};
using OriginRef = std::shared_ptr<const Origin>;

/// How two elements become one. `Assign` keeps the later one, and is for Scatter alone. On bool,
/// only `Min` (all), `Max` (any) and `Assign` apply; on half floats, only `Assign`.
enum class Combine : uint8_t { Add, Mul, Min, Max, Assign };

struct Position {
  int64_t index;
  bool operator==(const Position&) const = default;
};

/// `real` for float dtypes, already rounded to the dtype; otherwise `integer`, already wrapped.
struct Number {
  double real = 0;
  int64_t integer = 0;
  /// Compares bits.
  bool operator==(const Number& other) const;
};

struct Bytes {
  std::shared_ptr<const std::vector<std::byte>> data;
  bool operator==(const Bytes& other) const { return *data == *other.data; }
};

/// A part of an owner's memory, counted in elements of the view or of the stored value, whose dtype
/// may differ from the owner's. `strides` is for Update alone: a view has them in its type.
struct Window {
  Size offset = 0;
  Sizes strides;
  bool operator==(const Window&) const = default;
};

struct Reduction {
  Combine combine;
  /// Ascending.
  Dims axes;
  bool operator==(const Reduction&) const = default;
};

struct Along {
  int64_t axis;
  /// `Assign` for Gather.
  Combine combine;
  bool operator==(const Along&) const = default;
};

struct Message {
  std::string text;
  bool operator==(const Message&) const = default;
};

using CallRef = std::shared_ptr<const CallSpec>;
using Subgraph = std::shared_ptr<const Graph>;
using Attribute = std::variant<std::monostate, Position, Number, Bytes, Window, Reduction, Along,
                               Message, CallRef, Subgraph, Size>;

struct Node {
  Op op = Op::Empty;
  /// Means nothing for Check, Call and Group.
  Type type;
  c10::SmallVector<Value, 3> operands;
  Attribute attribute;
  /// May be null.
  OriginRef origin;

  template <class T>
  const T& get() const {
    return std::get<T>(attribute);
  }
  const CallSpec& call() const { return *get<CallRef>(); }
};

/// Whether the node must run even if nothing uses it.
bool has_effect(const Node& node);

/// The final contents of an input. `value` has the input's dtype, sizes and device, in any layout.
struct Write {
  int64_t input;
  Value value;
  bool operator==(const Write&) const = default;
};

class Graph {
 public:
  std::span<const Node> nodes() const { return nodes_; }
  Value size() const { return static_cast<Value>(nodes_.size()); }
  const Node& operator[](Value value) const { return nodes_[value]; }
  const Type& type(Value value) const { return nodes_[value].type; }

  /// The Input nodes, by position. Passes keep unused ones. A written input overlaps no other.
  std::span<const Value> inputs() const { return inputs_; }
  /// Values of dense type, each delivered to memory of its own in the layout of that type.
  std::span<const Value> outputs() const { return outputs_; }
  /// At most one for each input.
  std::span<const Write> writes() const { return writes_; }

 private:
  friend class Builder;

  std::vector<Node> nodes_;
  std::vector<Value> inputs_;
  std::vector<Value> outputs_;
  std::vector<Write> writes_;
};

}  // namespace stoker::ir
