#pragma once

// What the compiler knows of the dispatcher's ops by their names. traits.cpp has the table. A new
// op needs a row there only if its schema and tags say too little, or the wrong thing.

#include <stoker/ir/call.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace stoker::ir {

enum class Trait : uint8_t {
  // Whose op it is.

  /// One of ATen's.
  Aten,
  /// torch's or stoker's own, and known to do nothing but what its schema and its row say. Any
  /// other is a custom op. See Note [Custom ops].
  Builtin,

  // What it does to tensors.

  /// Moves no data: it gives a view, or changes only sizes, strides or storage. Most schemas show
  /// that, so ask `capture::has_trait`.
  View,
  /// May grow its first argument's storage.
  Resizes,
  /// Draws from a generator. Tags show that, so ask `capture::has_trait`.
  Random,
  /// Leaves its result uninitialised.
  Uninitialized,
  /// Its strides are arguments, so the elements of its result may overlap.
  TakesStrides,
  /// Looks at its operands' types alone.
  IgnoresContents,
  /// Leaves nothing to record: a profiler range, or a question that guards answer already.
  Bookkeeping,
  /// On the meta device it works out shapes and nothing else.
  InfersShapes,
  /// The sizes of its results depend on the values in its operands. Most tags show that, so ask
  /// `capture::has_trait`.
  SizesFromValues,
  /// Its result shares its operand's memory, until one of them is written.
  CopiesLazily,
  /// It is about how memory is allocated, and not about what that holds.
  ActsOnAllocation,
  /// Its result has no memory.
  MakesZeroTensor,
  /// Processes the items of its lists in order, so one may see what it wrote to another.
  Foreach,
  /// Writes its `running_` arguments, which its schema does not mark.
  UpdatesRunningStats,
  /// The same, if its argument `training` is true.
  UpdatesRunningStatsInTraining,
  /// In training, its dropout draws from a state that it keeps to itself, and not from a generator.
  HidesDropoutState,
  /// Writes its argument `reserve`, which its schema does not mark.
  WritesReserve,
  /// Its two results on the CPU are the seed and the offset that it drew from. In a CUDA graph, it
  /// gives those on the GPU instead.
  ReturnsSeed,
  /// The backward of such an op, which takes them in the same way.
  TakesSeed,
  /// Has an effect outside the graph, as any custom op may.
  SideEffect,

  // What passes between it and the host (the Python or C++ code of the step).

  /// Returns the one element of its operand.
  ReadsNumber,
  /// Returns whether its operands hold the same values.
  ComparesContents,
  /// A composite that reads this argument, counted from 0, without the dispatcher.
  HostReadsArgument1,
  HostReadsArgument2,
  /// A composite that reads or writes other memory without the dispatcher, and so is refused.
  BypassesDispatcher,
  /// The host may fill its result. See Note [Tensors filled by the host].
  HostMayFill,
  /// The host has just filled its operand.
  LiftsLiteral,
  /// The host may take the address of its result, as `numpy` does.
  MayExposeMemory,

  // The ops of `torch.distributed`.

  Collective,
  /// Returns a handle to wait on, and keeps no operand afterwards.
  ReturnsWork,
  /// Returns tensors that must be waited for.
  ReturnsPendingTensors,
  /// Writes its first argument, which its schema does not mark.
  WritesFirstArgument,
  /// Fills its tensors with no op of ATen's, and so leaves their versions alone.
  KeepsVersions,
  /// A message between two ranks.
  PointToPoint,

  // How it is recorded and compiled.

  /// A composite that is recorded as the ops that its ATen implementation calls.
  RecordedInParts,
  /// Fails only on its operands' types. Having run once when recorded, it cannot fail. Nor does it
  /// wait for a GPU, so a CUDA graph can hold it. A row may name one overload: ask `cannot_fail`.
  CannotFail,
  /// Costs a multiply-add for each element of its result and each weight of a filter.
  Convolution,
  /// Makes a workspace for its backward only if it finds grad mode on.
  WorkspaceNeedsGradMode,
  /// A backward op that repeats its forward's work to find what eager keeps in such a workspace.
  RebuildsWorkspace,

  // Whether an exported file may call it. See export/allowed_ops.cpp.

  /// From a library of torch's that only computes.
  OnlyComputes,
  /// From any other library of torch's.
  NeverExported,
  /// Its strings choose a variant of the computation, or are the text of a message.
  HarmlessStrings,
};

/// `op` is a name such as "aten::add", with no overload.
bool has_trait(std::string_view op, Trait trait);

inline bool is_custom_op(std::string_view op) { return !has_trait(op, Trait::Builtin); }

/// A call with a run-time scalar always can: the recording has tried only one value.
bool cannot_fail(const CallSpec& call);

/// The rows that have the trait, as they are written.
std::vector<std::string_view> ops_with(Trait trait);

/// For people: ATen's ops go without their library.
std::string_view short_name(std::string_view op);

}  // namespace stoker::ir
