#pragma once

// Compiled autograd, as its two front ends, Python and C++, see it.
//
// Note [Taking over a backward pass]
// PyTorch has a hook for this, `Engine::set_compiled_autograd`. But it is process-wide, so every
// other thread's backward would pass through it; setting it races with those threads; and it has no
// getter, so PyTorch's own compiled autograd could not be put back. Instead each front end replaces
// the object through which its language reaches the engine, and forwards the calls of threads that
// have no scope. The others go to `Scope::execute`, which hands the real engine a graph with one
// more node in front. That node does the whole pass in its `apply`, so the engine still provides
// the task, its final callbacks, and the handling of errors and warnings.

#include <c10/util/FunctionRef.h>
#include <stoker/stats.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "capture/refusal.h"
#include "compiled_autograd/backward_cache.h"
#include "engine/graph_walk.h"
#include "engine/stand_in.h"

namespace stoker::compiled_autograd {

using engine::Edge;
using engine::edge_list;
using engine::GraphWalk;
using engine::Node;
using engine::variable_list;

/// What compiled autograd needs from a front end. Called without the GIL.
class BackwardHost {
 public:
  virtual ~BackwardHost() = default;

  /// Runs work that touches the host's objects, as asking a node what it saved does.
  virtual void locked(c10::function_ref<void()> work) const { work(); }
  /// The user's line in the stack that anomaly mode stored when a node was made.
  virtual capture::Location forward_line(torch::autograd::AnomalyMetadata& /*stack*/) const {
    return {};
  }
  virtual void warn(const capture::Location& where, const std::string& message) const;
};

/// One scope's options, and what it has done.
class Scope : public std::enable_shared_from_this<Scope> {
 public:
  /// Throws `std::invalid_argument` for a wrong setting. `host` lives for ever.
  Scope(const driver::Settings& settings, const BackwardHost& host);

  /// The scope that this thread entered last and has not left, or null.
  static std::shared_ptr<Scope> current();
  void enter();
  /// Returns false if this thread has not entered the scope.
  bool leave();
  /// For descent: this many passes like the next have run so far, also outside the scope.
  void note_earlier_passes(int64_t passes) { earlier_passes_ = passes; }

  /// Does what the real engine's `execute` would. See Note [Taking over a backward pass].
  variable_list execute(BackwardRequest request);

  std::string explain(bool kernels) const;
  std::string graph(std::string_view stage) const;
  Stats stats() const;
  /// Whether the latest pass had any nodes for a program.
  bool used_programs() const;
  /// See `driver::Counters::replayed`.
  driver::Cost replayed() const { return replayed_; }

  // For the pass that `execute` starts.
  BackwardCache& cache() const { return *cache_; }
  /// Whether descent opened the scope. Only what is likely to gain is compiled then, in silence.
  bool is_chosen() const { return demand_ == driver::Demand::Chosen; }
  const BackwardHost& host() const { return host_; }
  /// Calls the program's function, and counts the call as this scope's.
  void call(const std::shared_ptr<BackwardProgram>& program, driver::Call& call);
  /// Notes, for `explain`, something that ran as it does in eager.
  void note_host_code(const std::string& what);
  /// Counts nodes that could have been a program, but ran eagerly.
  void note_eager(const std::string& what);
  /// As `note_eager`, for a pass that is refused. Warns once, or throws under `fullgraph`.
  void refuse(const capture::Refusal& refusal);

 private:
  using Programs = std::vector<std::shared_ptr<BackwardProgram>>;

  const std::shared_ptr<BackwardCache> cache_;
  const BackwardHost& host_;
  const driver::Demand demand_;
  std::atomic<int64_t> earlier_passes_ = 0;
  std::atomic<driver::Cost> replayed_ = 0;

  mutable std::mutex mutex_;
  Stats stats_;
  /// In order of first use: in the scope, and in its latest pass.
  Programs programs_;
  Programs latest_programs_;
  std::map<std::string, int64_t> host_code_;
};

}  // namespace stoker::compiled_autograd
