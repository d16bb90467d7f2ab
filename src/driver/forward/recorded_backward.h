#pragma once

// A forward that has just been recorded still has its eager autograd graph. The call's nodes stand
// in front of that graph, and when a backward pass comes, run it under the recorder.

#include <memory>
#include <span>

#include "driver/forward/inner_graph.h"
#include "driver/variants/program_cache.h"

namespace stoker::driver {

/// Whether the recording has a backward pass that nodes can be put in front of. An overwritten
/// argument cannot be replaced as a result can, so there the backward is recorded in a rerun.
bool can_record_backward(const Capture& forward);

/// Replaces each differentiable result with a tensor that has no history. An inner node may have
/// saved the old one, and must not come to own the call's nodes.
void renew_results(const Capture& forward, std::vector<at::Tensor>& results);

/// Replaces each differentiable result with a tensor whose `grad_fn` is one of the new nodes.
void attach_recorded_backward(const std::shared_ptr<ProgramCache>& programs,
                              std::shared_ptr<const Capture> forward, InnerGraph inner,
                              std::vector<at::Tensor>& results);

struct TracedPass {
  /// For the boundary's roots.
  variable_list gradients;
  capture::Trace trace;
  WatchedBackward watched;
};

/// Runs `inner`, the eager graph of `forward`, under the recorder. `roots` are the forward's.
TracedPass trace_backward(ProgramCache& programs, const Capture& forward, InnerGraph inner,
                          std::span<const at::Tensor> roots, variable_list gradients,
                          bool keep_graph);

struct RecordedPass {
  /// For the boundary's roots.
  variable_list gradients;
  /// Null unless one was published.
  VariantRef variant;
};

/// As `trace_backward`, and compiles the two together. The new variant takes the place of the
/// predecessor, if there is one.
RecordedPass record_backward(ProgramCache& programs, const Capture& forward, InnerGraph inner,
                             std::span<const at::Tensor> roots, variable_list gradients,
                             bool keep_graph, const Predecessor& predecessor);

}  // namespace stoker::driver
