#pragma once

// The autograd nodes of one call of a compiled forward.
//
// Note [The nodes of a call]
// Which hooks run, which graphs are freed and what `grad(y, h)` finds all follow from autograd's
// edges, so the nodes of a call have a path wherever eager's have one, and nowhere else. A call
// with one differentiable result needs one node for that. Otherwise each result has a node, and so
// has each group of roots that the same results reach. A result's node has edges to the results and
// the groups that it was computed from, and a group's node has edges to its roots.
//
// Usually nothing flows along the edges between them. The results' nodes only put their gradients
// aside, and the first group's node to run does the whole backward pass. But a result that another
// was computed from may be *observed*: it has a hook or retains its gradient, or the pass was asked
// for that. It must then get its whole gradient through its edges, so the pass goes through the
// call's eager graph in stages, and stops at each result until that result's node has run.

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "capture/trace.h"
#include "driver/forward/inner_graph.h"
#include "driver/variants/variant.h"
#include "engine/opaque_node.h"

namespace stoker::driver {

class CallNode;
class Handover;

/// The backward passes of one call. Its nodes own it. See Note [The nodes of a call].
class CallBackward : public std::enable_shared_from_this<CallBackward> {
 public:
  explicit CallBackward(std::shared_ptr<const Boundary> boundary);
  CallBackward(const CallBackward&) = delete;
  CallBackward& operator=(const CallBackward&) = delete;
  virtual ~CallBackward();

  /// Makes the nodes, and the boundary's results their outputs. `roots` has the edge of each of the
  /// boundary's roots.
  void attach(std::span<const at::Tensor> results, edge_list roots);

  virtual std::string name() const = 0;

 protected:
  /// Which of the boundary's roots need their gradient. Empty means all of them.
  using Wanted = std::vector<bool>;

  const Boundary& boundary() const { return *boundary_; }
  bool has_eager_graph() const { return eager_.has_value(); }
  InnerGraph& eager_graph();
  void set_eager_graph(InnerGraph graph) { eager_ = std::move(graph); }
  /// Whether the pass that is running has to leave the eager graph usable by another.
  bool keeps_graph() const;
  /// Whether a later pass can still arrive at the result.
  bool is_alive(size_t result) const { return !results_[result].node.expired(); }
  /// Whether a pass with these gradients may meet a node that an earlier pass has freed.
  bool may_meet_freed_nodes(const variable_list& gradients) const;
  bool may_meet_freed_nodes(size_t result) const;
  /// Whether eager leaves out a custom function or a hook, since it leads to no wanted root.
  bool skips_host_code(const variable_list& gradients, const Wanted& wanted) const;

  /// Does a whole pass by other means than a plain walk through the eager graph, if it can.
  /// `handover` is null unless gradients may leave before the pass has ended.
  virtual std::optional<variable_list> run_compiled(variable_list& gradients, const Wanted& wanted,
                                                    Handover* handover) = 0;
  /// Sets the eager graph if there is none yet, and accepts that hooks may be moved in it.
  virtual void prepare_eager_graph() = 0;
  /// A pass through these results has ended, and eager would have freed what it used.
  virtual void release(const std::vector<bool>& /*results*/, const Wanted& /*wanted*/) {}
  /// Adds the edges to earlier graphs that this keeps alive.
  virtual void list_edges(edge_list& edges) const;

 private:
  friend class CallNode;
  struct Pass;
  struct Output {
    WeakNodePtr node;
    capture::WeakTensor tensor;
  };

  edge_list make_nodes(std::span<const at::Tensor> results, edge_list roots);
  variable_list apply(CallNode& node, at::Tensor gradient);
  variable_list run_whole(const CallNode& node, variable_list gradients, const Wanted& wanted);
  variable_list compute(variable_list gradients, const Wanted& wanted, Handover* handover);
  /// By root. Invalid for one that the running pass does not lead to.
  edge_list root_edges(const CallNode& node) const;
  std::unique_ptr<Pass> begin_pass(const CallNode& first) const;
  variable_list apply_result(Pass& pass, const CallNode& node, at::Tensor gradient);
  variable_list apply_group(Pass& pass, const CallNode& node);
  void split(Pass& pass);
  void note_freed(const std::vector<bool>& results, const Wanted& wanted);
  void note_create_graph();
  void graft();

  std::shared_ptr<const Boundary> boundary_;
  c10::SmallVector<Output, 1> results_;
  std::vector<WeakNodePtr> groups_;

  /// A hook may start another pass through the same call.
  std::recursive_mutex mutex_;
  /// By the id of their graph task.
  std::unordered_map<int, std::unique_ptr<Pass>> passes_;
  std::optional<InnerGraph> eager_;
  /// The components in which a pass has freed nodes.
  std::vector<int> freed_;
  /// A pass with `create_graph` has made nodes that lead into the eager graph.
  bool is_shared_ = false;
};

class CallNode final : public engine::OpaqueNode {
 public:
  enum class Kind : uint8_t { OnlyResult, Result, RootGroup };

  /// `position` is among the boundary's results, or its root groups.
  CallNode(std::shared_ptr<CallBackward> call, Kind kind, int position, edge_list edges);

  std::string name() const override;
  void release_resources() override;

  /// The call, if this node is its only one.
  const CallBackward* whole_call() const {
    return kind_ == Kind::OnlyResult ? call_.get() : nullptr;
  }

 private:
  friend class CallBackward;
  class InnerHooks;

  variable_list apply(variable_list&& gradients) override;
  variable_list apply_in_graph(variable_list gradients) override;
  void release_saved() override;

  void add_inner_hooks();
  bool is_observed();
  void graft(const Edge& inner, const at::Tensor& result);

  /// Null once the node has been grafted, and only passes its gradient on.
  std::shared_ptr<CallBackward> call_;
  Kind kind_;
  int position_;
  /// Among the node's tensor hooks, or null.
  InnerHooks* inner_hooks_ = nullptr;
};

}  // namespace stoker::driver
