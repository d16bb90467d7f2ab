#include "cpu/backend.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "cpu/products/scratch.h"
#include "cpu/run/arena.h"
#include "cpu/run/describe.h"
#include "cpu/run/draw_queue.h"
#include "cpu/run/plan_cache.h"
#include "cpu/run/profiler.h"
#include "cpu/run/routines.h"
#include "cpu/run/timing.h"
#include "cpu/specialize/round_weights.h"
#include "cpu/specialize/specialize.h"
#include "ir/symbols.h"
#include "loops/commit.h"
#include "loops/loop_nest.h"
#include "loops/lower.h"
#include "loops/merge.h"
#include "loops/postpone.h"
#include "loops/recompute.h"
#include "loops/transpose.h"
#include "loops/window.h"
#include "passes/inline_groups.h"
#include "runtime/parallel.h"
#include "runtime/task_trace.h"
#include "support/stack.h"

namespace stoker::cpu {
namespace {

/// Ascending.
std::vector<int> symbols_of(const ir::Graph& graph) {
  std::set<int> symbols;
  // With no values in scope there are no symbols, which saves the search.
  for (const ir::Node& node :
       graph.nodes().first(ir::SizeScope::values().empty() ? 0 : graph.size())) {
    std::ranges::copy(ir::symbols_in(node), std::inserter(symbols, symbols.end()));
  }
  return {symbols.begin(), symbols.end()};
}

class CpuExecutable final : public Executable, public report::Timed {
 public:
  CpuExecutable(const Specialized& specialized, bool recomputes, ArenaPool& arenas,
                jit::KernelBatch& kernels)
      : graph_(specialized.graph),
        lowered_(lower_and_fuse(*graph_, recomputes, kernels, specialized.short_sums)),
        plans_(lowered_, Interface::of(*graph_, lowered_), symbols_of(*graph_)),
        arenas_(arenas) {
    plans_.plan_for(runtime::thread_count(), ir::SizeScope::values(), kernels);
    counts_ = kernels.compile();
  }

  Outcome run(std::span<void* const> inputs, std::span<void* const> outputs) override {
    // Other sizes and other numbers of threads need other tiles and memory, but the same kernels.
    jit::KernelBatch known;
    const std::shared_ptr<const Plan> held =
        plans_.plan_for(runtime::thread_count(), ir::SizeScope::values(), known);
    const Plan& plan = *held;
    const ArenaPool::Lease arena(arenas_, plan.arena_bytes);
    products::Scratch::hold_reserve();
    const auto bases = bases_of(plan, inputs, outputs, arena.data());

    const std::unique_ptr<DrawQueue> draws =
        plan.draws.empty()
            ? nullptr
            : std::make_unique<DrawQueue>(plan, std::span(bases.data(), bases.size()));
    const bool profiling = is_profiling();
    const bool timing =
        is_timed(std::atomic_ref(plan.runs).fetch_add(1, std::memory_order_relaxed));
    Outcome outcome{.aten_calls = plan.aten_calls};
    // Profilers and reports want the time of each stage.
    const bool in_waves = runtime::TaskTrace::current() != nullptr || !(profiling || timing);
    for (std::span stages(plan.stages); !stages.empty() && !outcome.failure;) {
      const Stage& stage = stages.front();
      const std::span wave = stages.first(in_waves ? stage.wave_length : 1);
      const auto run_it = [&] {
        if (draws && draws->enter(stage)) {
          return;
        }
        if (wave.size() > 1) {
          run_wave(wave, {bases.data(), bases.size()}, plan.values);
        } else {
          outcome.failure = run_stage(stage, {bases.data(), bases.size()}, plan.values);
        }
      };
      if (profiling) {
        run_profiled(stage.name, run_it);
      } else {
        timing ? run_timed(stage, run_it) : run_it();
      }
      stages = stages.subspan(wave.size());
    }
    return outcome;
  }

  std::string describe() const override { return cpu::describe(*plans_.latest()); }
  report::Timeline timeline() const override { return timeline_of(*plans_.latest()); }
  int64_t kernels_built() const override { return counts_.built; }
  int64_t kernels_loaded() const override { return counts_.loaded; }

 private:
  /// As `Base` says.
  c10::SmallVector<std::byte*, 512> bases_of(const Plan& plan, std::span<void* const> inputs,
                                             std::span<void* const> outputs,
                                             std::byte* arena) const {
    c10::SmallVector<std::byte*, 512> bases;
    bases.resize_for_overwrite(plan.interface.first_allocation_base() + plan.allocations.size());
    std::byte** next = bases.data();
    *next++ = nullptr;
    for (const std::span<void* const> pointers : {inputs, outputs}) {
      for (void* pointer : pointers) {
        *next++ = static_cast<std::byte*>(pointer);
      }
    }
    for (const std::byte* literal : lowered_.literals) {
      *next++ = const_cast<std::byte*>(literal);  // No step writes to one.
    }
    for (const loops::Allocation& allocation : plan.allocations) {
      void* block = allocation.idle_buffer < 0 ? arena : outputs[allocation.idle_buffer];
      *next++ = static_cast<std::byte*>(block) + allocation.offset;
    }
    return bases;
  }

  std::shared_ptr<const ir::Graph> graph_;
  loops::LoweredGraph lowered_;
  PlanCache plans_;
  ArenaPool& arenas_;
  jit::KernelCounts counts_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend() = default;
  CpuBackend(const CpuBackend&) = delete;
  CpuBackend& operator=(const CpuBackend&) = delete;
  /// The idle arenas may be as large as they are for this function alone.
  ~CpuBackend() override {
    if (recomputes_) {
      arenas_.release();
    }
  }

  std::unique_ptr<Executable> compile(std::shared_ptr<const ir::Graph> graph) override {
    const Specialized specialized =
        specialize(passes::inline_groups(std::move(graph)), jit::Target::host());
    if (!recomputes_) {
      recomputes_ =
          loops::gains_from_recomputation(*specialized.graph, jit::Target::host().l2_bytes);
    }
    jit::KernelBatch kernels;
    return std::make_unique<CpuExecutable>(specialized, *recomputes_, arenas_, kernels);
  }

  bool takes_symbols() const override { return true; }
  void release_memory() override { arenas_.release(); }

 private:
  ArenaPool& arenas_ = ArenaPool::shared();
  /// Whether to rematerialise. The first graph decides, since a change would need other kernels.
  std::optional<bool> recomputes_;
};

}  // namespace

loops::LoweredGraph lower_and_fuse(const ir::Graph& graph, bool recomputes,
                                   jit::KernelBatch& kernels,
                                   std::span<const ir::Value> short_sums) {
  Routines routines(kernels);
  loops::LoweredGraph lowered =
      with_sufficient_stack([&] { return loops::lower(graph, recomputes, routines); });
  for (loops::Step& step : lowered.steps) {
    if (auto* product = std::get_if<loops::Product>(&step.work)) {
      product->has_short_sums = std::ranges::binary_search(short_sums, product->value);
    }
  }
  if (kernels.target().has_bf16_pairs()) {
    round_weights_in_products(lowered);
  }
  postpone_new_contents(lowered);
  // Merging first lets one loop update a parameter and its state, each in place.
  merge_loops(lowered);
  commit_writes(lowered);
  for (loops::Step& step : lowered.steps) {
    if (step.loop() != nullptr) {
      choose_axis_order(step);
    }
  }
  window_scatters(lowered);
  postpone_large_outputs(lowered, ir::SizeScope::values());
  stage_transposes(lowered);
  return lowered;
}

std::unique_ptr<Backend> make_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace stoker::cpu
