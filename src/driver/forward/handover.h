#pragma once

// Note [Handing over gradients]
// DDP's reducer has a hook on each parameter's accumulator, and starts a bucket's all-reduce when
// the hooks of all its parameters have run. The engine runs no accumulator until the call's node
// has returned, and then runs them in no useful order. So where a recording finds such hooks, its
// backward is compiled in pieces (passes/split_at_gradients.h), and the node itself runs the
// accumulators of the gradients that each piece completes.
//
// A pass that no program serves hands over all its gradients at its end. That still matters: the
// reducer forms its buckets from the order in which the gradients of its first pass arrived.

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <vector>

#include "engine/early_accumulation.h"

namespace stoker::driver {

/// The gradients of one backward pass of a call, on their way to a reducer.
class Handover {
 public:
  /// `roots` has the edge of each of the boundary's roots, and `order` is `Boundary::reduced`.
  Handover(engine::edge_list roots, std::span<const int> order);

  /// Whether the node that this thread is applying may run accumulators.
  static bool is_possible();

  /// Accumulates and takes those of the roots' `gradients` that are defined and that nothing else
  /// in the pass adds to. Hooks may update a parameter, so one that `is_in_use` is left for later.
  void offer(std::span<at::Tensor> gradients,
             c10::function_ref<bool(const at::Tensor&)> is_in_use = {});

  bool has_begun() const { return !taken_.empty(); }
  /// `wanted`, in which empty means all roots, without those whose gradients have been taken.
  std::vector<bool> still_wanted(std::vector<bool> wanted) const;

 private:
  engine::edge_list roots_;
  /// Positions in `roots_`.
  std::vector<int> waiting_;
  std::vector<int> taken_;
  engine::EarlyAccumulation accumulation_;
  /// Those of the pass. A program runs with others.
  c10::impl::LocalDispatchKeySet dispatch_keys_ = c10::impl::tls_local_dispatch_key_set();
};

}  // namespace stoker::driver
