#pragma once

// What one recording saw, in terms of memory: buffers, and the events that read and wrote regions
// of them. View ops leave no event, since a region already says all that a view does.
//
// A trace refers to tensors weakly. A strong reference would change whether `AccumulateGrad` steals
// a gradient, and a bare address may be reused once it is freed.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <stoker/ir/graph.h>
#include <torch/csrc/autograd/variable.h>

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "capture/call_nodes.h"
#include "capture/facts.h"
#include "capture/pending_use.h"
#include "capture/refusal.h"
#include "capture/symbols.h"
#include "capture/weak_tensor.h"
#include "capture/work.h"
#include "runtime/warning_log.h"

namespace stoker::capture {

struct Buffer {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  /// Whether the recorded code made it. Any other is reached through a root.
  bool made = false;
};

/// A tensor's place in its storage, in elements.
struct Layout {
  ir::Sizes sizes;
  ir::Sizes strides;
  ir::Size offset = 0;

  bool is_constant() const {
    return sizes.is_constant() && strides.is_constant() && offset.is_constant();
  }
  bool operator==(const Layout&) const = default;
};

/// A tensor's place in a buffer.
struct Region {
  int buffer = -1;
  ir::Type type;
  /// In elements.
  ir::Size offset = 0;

  /// In bytes.
  ir::Size begin() const { return offset * ir::byte_size(type.dtype); }
  ir::Size end() const { return begin() + type.bytes(); }
  bool empty() const { return type.numel() == 0; }
  /// By the hints. The view that reads a region leaves the guard that it stays there.
  bool lies_within(ir::Size first, ir::Size last) const {
    return first.hint() <= begin().hint() && end().hint() <= last.hint();
  }
  bool contains(const Region& other) const {
    return buffer == other.buffer && other.lies_within(begin(), end());
  }
  bool operator==(const Region&) const = default;
};

/// One generator, from the state that it had when a recording began.
struct Stream {
  at::Generator generator;
  /// Positions among the trace's generator states.
  int start = 0;
  int end = 0;
  bool is_drawn_from = false;
};

/// A state that a stream passed through.
struct StreamState {
  int stream = 0;
  std::string bytes;
};

/// A transition from one generator state to another. Checkpointing rewinds the generator, so
/// several draws may start from one state.
struct Draw {
  int from = 0;
  int to = 0;
};

struct Event {
  struct Dispatch {
    ir::CallSpec spec;
    std::optional<Draw> draw;
  };
  /// The host filled the region. No bytes stand for zeros.
  struct Literal {
    std::vector<std::byte> bytes;
  };
  /// A compiled program ran.
  struct Splice {
    ir::Subgraph graph;
  };

  std::variant<Dispatch, Literal, Splice> what;
  std::vector<Region> operands;
  /// The regions that it made.
  std::vector<Region> fresh;
  ir::OriginRef origin;
};

/// A tensor that existed before the call. See Note [Arguments and state].
struct Root {
  enum class Source : uint8_t { Argument, State, Grad, Part };
  Source source = Source::State;
  /// The argument's position, or the root whose `.grad` or part this is.
  int index = 0;
  /// Which of a sparse tensor's parts it is. See Note [Sparse tensors].
  int part = 0;
  WeakTensor tensor;
  std::string name;

  // As it was before the call.
  TensorFacts facts;
  Region region;
  uint32_t version = 0;
  /// The root that was its `.grad`.
  std::optional<int> grad;
  /// An earlier root that is the very same tensor.
  std::optional<int> same_as;

  // What the call did to it.
  uint32_t version_bumps = 0;
  bool flips_requires_grad = false;
  /// Its `.grad` was gone before the first op ran, so no outcome of the call can see that memory.
  bool drops_grad_first = false;

  /// False for a tensor that turned out not to matter, which no guard need look at.
  bool guarded = true;

  /// Whether it is reached through the root at `index`.
  bool has_owner() const { return source == Source::Grad || source == Source::Part; }
};

/// A tensor that outlives the call.
struct Result {
  /// At most one of these is set, if the result is a tensor that is known already.
  std::optional<int> is_root;
  std::optional<int> is_result;

  /// Of a sparse tensor, only the dtype and the sizes.
  Region region;
  std::optional<runtime::SparseForm> sparse;
  /// The results that are its parts.
  std::vector<int> parts;
  uint32_t version = 0;

  enum class History : uint8_t {
    None,
    /// A leaf that requires gradients.
    Leaf,
    /// Its graph has been through a backward pass, which freed it.
    Freed,
    Differentiable,
  };
  History history = History::None;

  /// At most one of these is set, if autograd must know the result as a view of that tensor.
  std::optional<int> view_of_root;
  std::optional<int> view_of_result;
  torch::autograd::CreationMeta creation = torch::autograd::CreationMeta::DEFAULT;
};

/// An assignment to `.grad` or `.data`.
struct Assignment {
  enum class Field : uint8_t { RootGrad, RootData, ResultGrad };
  Field field = Field::RootGrad;
  int target = 0;
  /// The result that is assigned; none clears a gradient.
  std::optional<int> result;
};

/// An argument to which an in-place op gave a new autograd history.
struct Overwrite {
  int root = 0;
  /// The history that it had, and that its base had if it is a view. Invalid where there was none.
  torch::autograd::Edge before;
  torch::autograd::Edge base_before;
};

/// What autograd's nodes will do with the run-time scalars that they saved, by each node's thread
/// and sequence number. These tensors are the recording's own, so it may hold them.
using NodeUses = std::map<std::pair<uint64_t, uint64_t>, std::vector<PendingUse>>;

struct Trace {
  /// See `SizeTracker::id`.
  uint64_t id = 0;
  Modes modes;
  Symbols symbols;
  std::vector<Buffer> buffers;
  std::vector<Root> roots;
  /// How many there were. An undefined one has no root.
  int arguments = 0;
  /// How many of them the host made during the call.
  int made_arguments = 0;
  /// Whether a replay needs each root's `.grad` to be set or unset as it was.
  bool guards_grads = true;
  std::vector<Event> events;
  std::vector<Stream> streams;
  std::vector<StreamState> generator_states;

  /// The host's results come first, then those that assignments, overwrites and views need.
  std::vector<Result> results;
  size_t host_results = 0;
  std::vector<Assignment> assignments;
  /// Each is among the differentiable results too.
  std::vector<Overwrite> overwrites;
  /// Those that the host did not take, and those of each custom call. See Note [Warnings].
  runtime::Warnings warnings;
  std::vector<runtime::Warnings> custom_warnings;

  /// Those that it used, other than the CPU.
  std::vector<ir::Device> devices;
  /// The current device of each of their types, which is what a name such as "cuda" meant.
  std::vector<ir::Device> current_devices;
  /// Whether the host waited for a device.
  bool synchronizes = false;

  CallNodes own_nodes;
  /// Whether the autograd engine ran inside the call.
  bool ran_backward = false;
  /// Whether every root was known before the call. If not, an early change to one went unseen, and
  /// the trace serves only to be compared with the next recording.
  bool complete = true;
  Progress progress;
  /// Whether the refusal is that the recording had become too long.
  bool is_too_long = false;
  std::optional<Refusal> refusal;
  /// Whether the refusal may be transient, as when a first call sets things up.
  bool refusal_is_transient = false;

  /// Views that the call took of its roots, which a backward pass must not mistake for state.
  std::unordered_map<const c10::TensorImpl*, WeakTensor> derived;
  /// Those that were alive at the end, for a backward pass to go on with.
  std::vector<std::pair<WeakTensor, Layout>> symbolic_tensors;
  /// The user's line that made each autograd node, by sequence number.
  std::unordered_map<uint64_t, Location> node_lines;
  NodeUses saved_scalars;

  void refuse(Refusal reason, bool is_transient = false) {
    if (!refusal) {
      refusal = std::move(reason);
      refusal_is_transient = is_transient;
    }
  }
};

}  // namespace stoker::capture
