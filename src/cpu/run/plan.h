#pragma once

// A scheduled `LoweredGraph` with its kernels and its memory, for one value of each symbol, laid
// out so that running it is a walk over flat arrays. `Binder` makes one.

#include "cpu/kernels/loop_kernel.h"
#include "cpu/products/matmul.h"
#include "cpu/schedule/schedule.h"
#include "loops/allocation.h"

namespace stoker::cpu {

/// The first of the base addresses of a run. The inputs follow, then the outputs, the literals and
/// the allocations.
enum Base : int32_t { kNullBase, kFirstInputBase };

struct Address {
  int32_t base = kNullBase;
  /// All in bytes. `per_unit` is the stride over a chain's units, and `per_worker` the stride
  /// between the threads' own memory.
  int64_t offset = 0;
  int64_t per_unit = 0;
  int64_t per_worker = 0;
};

/// The accumulator of a reduction or a scatter that needs work outside its kernel: clearing it, or
/// combining partial results.
struct Total {
  int32_t access;
  ir::Combine combine;
  ir::DType dtype;
  /// In elements: of one unit if tiles each have a part of it, and otherwise of the whole.
  int64_t count;
  /// Whether the memory must hold the identity before the step.
  bool clears;
  /// Whether the result counts as the first term, as the base of a scatter does.
  bool adds_to_result = false;
  /// Whether the access goes to a thread's own copy. At the end of the stage the copies are folded
  /// into `result`, in order.
  bool is_partial = false;
  /// If a thread has more tiles than this, its copy is folded into `running` at this interval.
  /// Otherwise `running` is null, and the first thread's copy is `result` itself.
  int64_t tiles_per_flush = 1;
  Address running;
  Address result;
  /// Null unless a tile sums a long column: then the thread's f64 accumulators for those sums.
  Address wide;

  bool flushes() const { return running.base != kNullBase; }
  /// The elements that a tile of so many units computes.
  int64_t count_in(int64_t units, bool is_tiled) const {
    return is_tiled && !is_partial ? count * units : count;
  }
};

/// A step, bound to addresses.
struct Command {
  const loops::Step* step;
  ir::Dims extents;
  std::vector<Address> addresses;
  /// The axis that tiles cut, or -1, and its extent in one unit.
  int axis = -1;
  int64_t per_unit = 0;
  std::vector<Total> totals;

  LoopKernel loop;
  /// Without its batch if it runs by tiles.
  std::optional<MatMul> product;
  /// Null unless `b` is packed ahead.
  Address packed;
  /// What this product and those right after it fetch ahead, and their `MatMul::steps`.
  struct Stream {
    Address address;
    bool is_of_next_tile;
  };
  std::vector<Stream> streams;
  int64_t steps_per_unit = 0;
  /// For a product that runs alone: the weight of the next such.
  Address next_weight;
  int64_t next_weight_bytes = 0;
  /// Of a routine that is bound to sizes.
  loops::Routine::Function routine;

  /// Of a tile of so many units.
  ir::Dims extents_of(int64_t units) const {
    ir::Dims tile = extents;
    if (axis >= 0) {
      tile[axis] = units * per_unit;
    }
    return tile;
  }
};

struct Pack {
  MatMul product;
  Address from;
  Address to;
};

/// A chain, bound to addresses. The threads synchronise between stages.
struct Stage {
  /// For profilers.
  std::string name;
  std::vector<Pack> packs;
  std::vector<Command> commands;
  Tiling tiling;
  /// The stages of its wave, from this one on.
  int32_t wave_length = 1;
  /// The elements of all its partial totals.
  int64_t partial_elements = 0;
  /// Of the buffers that exist only a tile at a time.
  int64_t private_bytes = 0;
  /// The allocation for those tiles and for its totals.
  Address scratch;
  /// The shortest time that it has been seen to take, or 0. Accessed atomically.
  mutable double least_seconds = 0;
};

struct Interface {
  int32_t inputs = 0;
  int32_t outputs = 0;
  int32_t literals = 0;

  static Interface of(const ir::Graph& graph, const loops::LoweredGraph& lowered) {
    return {static_cast<int32_t>(graph.inputs().size()),
            static_cast<int32_t>(graph.outputs().size()),
            static_cast<int32_t>(lowered.literals.size())};
  }

  int32_t first_output_base() const { return kFirstInputBase + inputs; }
  int32_t first_literal_base() const { return first_output_base() + outputs; }
  int32_t first_allocation_base() const { return first_literal_base() + literals; }
};

/// Refers to the `LoweredGraph` that it was made from.
struct Plan {
  int threads = 1;
  /// By symbol.
  ir::Dims values;
  Interface interface;
  std::vector<Stage> stages;
  std::vector<Schedule::Draw> draws;
  /// Their times are stages, and their idle buffers are outputs.
  std::vector<loops::Allocation> allocations;
  int64_t arena_bytes = 0;
  int64_t aten_calls = 0;
  /// Accessed atomically.
  mutable uint64_t runs = 0;

  Address allocate(const loops::Allocation& allocation) {
    allocations.push_back(allocation);
    return {.base =
                interface.first_allocation_base() + static_cast<int32_t>(allocations.size()) - 1};
  }
  loops::Allocation& allocation_at(const Address& address) {
    return allocations[address.base - interface.first_allocation_base()];
  }
  /// What the arena holds while each stage runs.
  std::vector<int64_t> live_bytes() const {
    return bytes_alive(allocations, static_cast<int32_t>(stages.size()));
  }
};

/// `bases` is as `Base` says. A draw is left to `DrawQueue`.
loops::Failure run_stage(const Stage& stage, std::span<std::byte* const> bases,
                         ir::SymbolValues values);
void run_wave(std::span<const Stage> stages, std::span<std::byte* const> bases,
              ir::SymbolValues values);

}  // namespace stoker::cpu
