#pragma once

// Note [Descent]
// Where a function cannot be served whole, its Python runs, and the largest calls inside it are
// served in its place. `stoker.enable` is the same from the top of the program.
//
// The first two calls of each function from each caller are measured. One with enough work in it
// becomes a *site*, which is compiled like any other function. Calls are entered from the outside
// in, so the outermost site is recorded first, and hides those inside. If that recording is
// refused, it has shown in which calls the obstacles lie. Those and the calls around them are
// blocked, so the next to be tried are the largest that have none.
//
// A backward pass goes to compiled autograd instead, since its graph was built elsewhere.
//
// Every choice is the policy's (Note [The policy]), and none can change a result beyond rounding.
// Everything here needs the GIL.

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include "driver/host/settings.h"
#include "python/descent/accounts.h"
#include "python/descent/orphans.h"
#include "python/descent/watch.h"
#include "python/guards/call_tree.h"

namespace stoker::python {

class Site;

class Descent final : public Watcher, public std::enable_shared_from_this<Descent> {
 public:
  enum class Start : uint8_t { kInFunction, kAtTop };

  /// `settings` are the options for its sites.
  Descent(driver::Settings settings, const std::shared_ptr<driver::Budget>& budget, Start start);
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() override;

  PyObject* evaluate(NewFrame& frame) override;

  /// While one lives, the first frame that this thread starts is that of a function which has just
  /// been turned down, and so is not served.
  class Entrance {
   public:
    Entrance();
    Entrance(const Entrance&) = delete;
    Entrance& operator=(const Entrance&) = delete;
    ~Entrance();
  };

  /// These calls are not to be served, for this reason unless they have one already.
  void block(std::span<const CallKey> calls, const capture::Refusal& obstacle);

  /// Drops every site.
  void clear();

  const driver::Budget& budget() const { return *settings_.chosen_under; }
  driver::Findings findings(bool with_kernels) const;
  /// Visits the Python objects that it keeps alive, as `tp_traverse` does.
  int traverse(visitproc visit, void* argument) const;

 private:
  struct Node;
  class SiteCall;

  Node& node_for(const NewFrame& frame);
  void forget_idle_nodes();
  void make_site(Node& node, const NewFrame& frame);
  /// Drops the sites for models, optimizers and tensors that nothing else refers to any more.
  void drop_orphans();
  void drop_orphans_if_due();
  static bool has_new_receiver(Node& node);
  /// Returns whether there were any.
  bool drop_sites_if(c10::function_ref<bool(const Node&)> should_go);

  PyObject* dispatch(NewFrame& frame);
  // The ways to evaluate a frame.
  PyObject* run(Node& node, NewFrame& frame);
  PyObject* skip(Node& node, NewFrame& frame);
  PyObject* measure(Node& node, NewFrame& frame);
  PyObject* time(Node& node, NewFrame& frame);
  PyObject* serve(Node& node, NewFrame& frame);
  PyObject* run_backward(Node& node, NewFrame& frame);

  driver::Settings settings_;
  const Start start_;
  std::unordered_map<CallKey, Node, CallKey::Hash> nodes_;
  size_t most_nodes_;
  Accounts accounts_;
  /// How many backward passes have begun, also inside calls that were not looked into.
  int64_t step_ = 0;
  /// Whether the next backward pass may hold programs or recordings, and so is no sample of eager.
  bool has_served_a_forward_ = false;
  int64_t calls_served_since_search_ = 0;
  int fruitless_searches_ = 0;
  /// At the top, no object of the user's owns the sites, so the collector could never free them.
  std::optional<FullCollectionWatch> collections_;
};

}  // namespace stoker::python
