#pragma once

// Note [Binding]
// Work on a graph with symbols is done at three rates. Its steps and its kernels are made once. Its
// schedule is made for some values of the symbols, and is right for all and quick for those nearby.
// Its plan is *bound* to the values of a run: that sets extents, tiles, the blocking of products
// and the layout of the arena, just as they would be for a graph of those sizes alone. A binding
// overwrites the last one, and skips the stages that have no symbols.

#include <memory>

#include "cpu/run/plan.h"
#include "cpu/run/shared_packs.h"

namespace stoker::cpu {

/// Owns a plan of a schedule. It refers to `lowered`.
class Binder {
 public:
  /// Binds the plan to the values in `conditions`. It can run once `kernels` has been compiled.
  Binder(const loops::LoweredGraph& lowered, std::shared_ptr<const Schedule> schedule,
         Interface interface, const Conditions& conditions, jit::KernelBatch& kernels);

  const Plan& plan() const { return plan_; }
  /// Nothing may be running the plan. If it throws, the plan is bound to no values.
  void bind(ir::SymbolValues values);

 private:
  Address home_of(loops::BufferId id);
  /// Of no bytes yet, for these stages and the rest of their waves.
  Address allocate_for(int32_t first, int32_t last);
  void add_stage(const Chain& chain, jit::KernelBatch& kernels);

  void bind_stages(std::span<const int32_t> stages);
  void bind_stage(int32_t at);
  /// Memory for each thread of the stage, for as long as it runs.
  Address allocate_per_worker(int64_t bytes, const Stage& stage);
  void place_private_buffers(int32_t at, int64_t units);
  void bind_command(const Cut& cut, int64_t units, Command& command, Stage& stage);
  void bind_total(const loops::Access& access, Command& command, Stage& stage);
  void place_allocations();

  int64_t value_of(ir::Size size) const { return size.at(conditions_.values); }

  const loops::LoweredGraph& lowered_;
  std::shared_ptr<const Schedule> schedule_;
  /// Its values last only while it binds.
  Conditions conditions_;
  /// By buffer.
  std::vector<Address> homes_;
  /// Of the first allocations. Each stage's own memory follows those, and then the packs.
  std::vector<ir::Size> buffer_bytes_;
  /// By output: it is idle before that stage.
  std::vector<std::pair<ir::Size, int32_t>> outputs_;
  std::vector<int32_t> symbolic_stages_;
  SharedPacks packs_;
  Plan plan_;
};

}  // namespace stoker::cpu
