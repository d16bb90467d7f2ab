#pragma once

#include <c10/util/FunctionRef.h>
#include <stoker/backend.h>

#include "backends/defining_call.h"
#include "passes/split_segments.h"
#include "report/timeline.h"
#include "runtime/execute.h"

namespace stoker::backends {

/// Throws `std::invalid_argument` if its backend keeps no timings.
report::Timeline timeline_of(const Executable& executable);

/// Called between two segments, with the position of the one that has run.
using AfterSegment = c10::function_ref<void(int)>;

/// Runs the segments of a graph one after another.
class SegmentedExecutable final : public Executable, public report::Timed {
 public:
  SegmentedExecutable(passes::Segments split,
                      c10::function_ref<Backend&(const passes::Segment&)> backend_for);

  /// For a graph that defines no symbols.
  Outcome run(std::span<void* const> inputs, std::span<void* const> outputs) override;
  /// For any graph. `outputs` has a place for each output, and those that are undefined, or whose
  /// sizes the graph defines, are allocated as soon as their sizes are known.
  Outcome run(const Bindings& bindings, std::span<void* const> inputs, runtime::Tensors& outputs,
              AfterSegment after_segment = {});

  std::string describe() const override;
  report::Timeline timeline() const override;
  int64_t kernels_built() const override { return total(&Executable::kernels_built); }
  int64_t kernels_loaded() const override { return total(&Executable::kernels_loaded); }

 private:
  class Run;

  /// It has one of the two.
  struct Step {
    passes::Segment segment;
    std::unique_ptr<Executable> executable;
    std::unique_ptr<DefiningCall> definition;
    /// The temporaries on the CPU that no later step reads.
    std::vector<int> dead_slots;
  };

  void plan_temporaries();
  int64_t total(int64_t (Executable::*count)() const) const;

  std::vector<Step> steps_;
  int first_temporary_;
  /// By slot. Most temporaries are numbers, which share one allocation: this is where, or else -1.
  std::vector<int> words_;
  int word_count_ = 0;
  /// By slot: whether its sizes depend on a symbol that the graph defines.
  std::vector<bool> is_sized_late_;
};

}  // namespace stoker::backends
