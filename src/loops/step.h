#pragma once

// A graph after lowering: steps that read and write buffers, in a valid order.
//
// A loop and a product both range over a box of `extents`, and each of their accesses is an affine
// map from that box into a buffer. Fusion, in-place updates and tiling therefore use the same
// analysis for every step, whatever it computes. Extents and maps may be symbolic.

#include <stoker/ir/graph.h>

#include <any>
#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace stoker::loops {

using BufferId = int32_t;
/// A buffer at address zero, so that an access to it yields its own offset.
constexpr BufferId kNoBuffer = -1;

struct Buffer {
  enum class Home : uint8_t { Arena, Input, Output, Literal };
  Home home = Home::Arena;
  /// The position among the inputs, the outputs or the literals.
  int64_t index = 0;
  ir::Size bytes = 0;
  ir::Device device;
};

/// The position of an instruction in its loop.
using Register = int32_t;
constexpr Register kNoRegister = -1;

/// An offset in elements, as a function of a step's coordinates.
struct IndexMap {
  ir::Size offset = 0;
  ir::Sizes strides;
  /// Gathers and scatters add `index_stride` times this register, clamped to [0, `index_count`).
  Register index = kNoRegister;
  ir::Size index_stride = 0;
  ir::Size index_count = 1;

  bool is_indirect() const { return index != kNoRegister; }
  /// Whether it moves along every axis, so that the step touches as many elements as it has points.
  bool is_full() const;
  /// The elements from the first one addressed to the last, both included.
  ir::Size span(const ir::Sizes& extents) const;
  bool is_static() const;
  bool operator==(const IndexMap&) const = default;
};

struct Access {
  enum class Mode : uint8_t {
    Read,
    Write,
    /// Defines a whole buffer, by combining the points along the axes of stride 0.
    Reduce,
    /// Combines into what the buffer holds.
    Scatter,
  };

  BufferId buffer = kNoBuffer;
  ir::DType dtype = ir::DType::U8;
  IndexMap map;
  Mode mode = Mode::Read;
  ir::Combine combine = ir::Combine::Assign;
  /// What a loop writes.
  Register value = kNoRegister;

  bool writes() const { return mode != Mode::Read; }
  bool operator==(const Access&) const = default;
};

struct Instruction {
  enum class Kind : uint8_t {
    Constant,
    Load,
    /// The offset of an access to `kNoBuffer`, as an i64.
    Position,
    /// Where the buffer of an access starts, as an i64. The access spans all of it.
    Address,
    /// The bit at the offset of an access to `kNoBuffer`, counted from the Address that is its
    /// operand.
    Bit,
    /// A pointwise op.
    Compute,
  };

  Kind kind = Kind::Constant;
  ir::DType dtype = ir::DType::F32;
  ir::Op op = ir::Op::Empty;
  std::array<Register, 3> operands = {kNoRegister, kNoRegister, kNoRegister};
  int32_t access = -1;
  ir::Number number;

  bool operator==(const Instruction&) const = default;
};

/// At each point, runs `body` and then the accesses that write, in order.
struct Loop {
  std::vector<Instruction> body;
  /// See Note [Windows].
  bool has_window = false;
};

/// Its extents are those of the batch, then m, n and k.
struct Product {
  enum Operand : uint8_t { A, B, C, Addend };
  /// Its MatMul node.
  ir::Value value = 0;
  /// Whether to spend a little time on rounding less.
  bool has_short_sums = false;
};

using Failure = std::optional<std::string>;

/// Work that is not generated. It has no extents, and may touch all of each buffer that it names.
struct Routine {
  enum class Kind : uint8_t { Scan, Check, Call, Native, Transfer };
  /// Takes one pointer for each access.
  using Function = std::function<Failure(std::span<void* const>)>;

  Kind kind;
  std::string name;
  Function run;
  /// In place of `run`, where that must be made for the values of the symbols.
  std::function<Function(ir::SymbolValues)> bind;
  /// In place of `run`: the backend's own form of a random draw, which may start early. See
  /// Note [Drawing ahead].
  std::any draw;
  /// The node that it runs.
  ir::Value value = 0;
};

struct Step {
  /// None is 0, for any values of the symbols.
  ir::Sizes extents;
  std::vector<Access> accesses;
  std::variant<Loop, Product, Routine> work;
  /// Distinct, and owned by the graph.
  std::vector<const ir::Origin*> origins;

  Loop* loop() { return std::get_if<Loop>(&work); }
  const Loop* loop() const { return std::get_if<Loop>(&work); }
  bool is_product() const { return std::holds_alternative<Product>(work); }
  const Routine* routine() const { return std::get_if<Routine>(&work); }
  bool has_window() const { return loop() != nullptr && loop()->has_window; }
  bool is_draw() const { return routine() != nullptr && routine()->draw.has_value(); }
  bool can_fail() const;

  int rank() const { return static_cast<int>(extents.size()); }
  ir::Size points() const;
  void add_origin(const ir::Origin* origin);
};

struct LoweredGraph {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  /// Owned by the graph.
  std::vector<const std::byte*> literals;
  /// The steps that give inputs their final contents, each a copy from a buffer that is no input.
  /// They follow all the others, until `commit_writes` merges them into `steps`.
  std::vector<Step> commits;

  /// The step after the last one that can fail.
  int32_t first_safe_step() const;
};

/// The steps that each step must follow directly, and precede, in ascending order. Steps that can
/// fail keep their order, and come before any that writes to an input.
struct Dependencies {
  using Steps = c10::SmallVector<int32_t, 6>;
  std::vector<Steps> before;
  std::vector<Steps> after;

  explicit Dependencies(const LoweredGraph& lowered);
};

/// Whether two accesses of one step touch the same bytes at each point, and no other point does.
bool in_lockstep(const Access& a, const Access& b);
/// Whether two accesses of one step to one buffer are known to have no byte in common.
bool disjoint(const Access& a, const Access& b, const ir::Sizes& extents);

/// Roughly the cycles that a primitive takes for one vector.
int cost_of(ir::Op op);
int cost_of(const Loop& loop);

}  // namespace stoker::loops
