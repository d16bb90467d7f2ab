#pragma once

#include <memory>

#include "capture/custom_ops.h"
#include "driver/compiled_graph.h"
#include "driver/signature.h"

namespace stoker::capture {
class Recorder;
}

namespace stoker::driver {

/// One recording, ready to replay: its guards, its compiled graph, and the way back from that
/// graph's outputs to the tensors, gradients and version counters that eager leaves.
class Program {
 public:
  /// The graph may take inputs before those of the wiring, and give outputs after them.
  Program(const capture::Trace& trace, capture::Wiring wiring,
          std::shared_ptr<const CompiledGraph> compiled);

  const Signature& signature() const { return signature_; }
  const CompiledGraph& compiled() const { return *compiled_; }
  std::span<const at::Generator> generators() const { return generators_; }
  std::span<const capture::Result> results() const { return results_; }
  std::span<const capture::Wiring::Source> sources() const { return sources_; }
  std::span<const capture::Store> stores() const { return stores_; }
  bool has_stores() const { return !stores_.empty(); }
  size_t host_results() const { return host_results_; }

  /// Runs the graph on a bound frame, and fills in its outputs. After a failure nothing has
  /// changed, the generators included. The custom ops that it called by then answer for the next
  /// attempt, which a `RetryScope` must span. May wait for another thread, so the GIL must be
  /// released. Inside a recording, the graph becomes part of that recording.
  Outcome run(Frame& frame) const;
  /// As `run`, but on copies of what the graph writes, so that nothing changes but the frame's
  /// outputs. The graph must be one that can run twice.
  Outcome rehearse(Frame& frame) const;
  /// After a run that did not fail: makes the results, all but their differentiable history.
  void make_results(Frame& frame) const;
  /// Assigns to `.grad` and `.data`.
  void store(Frame& frame) const;

  /// The graph input for a stretch of memory, as a tensor on its root's storage.
  at::Tensor memory_tensor(const Frame& frame, size_t stretch) const;

 private:
  /// An output that may take the storage of the gradient that it replaces.
  struct Heir {
    int output;
    int grad_root;
  };

  /// By root: whether the graph reads or writes it.
  std::vector<bool> needed_roots() const;
  void find_heirs();
  void find_accumulating_leaves();
  /// Returns false if another thread has replaced a gradient since the frame was bound.
  bool lock_gradients(Frame& frame) const;
  void allocate_outputs(Frame& frame) const;
  Outcome execute(Frame& frame, bool commits_draws = true) const;
  void splice(capture::Recorder& recorder, const Frame& frame) const;
  at::Tensor make_result(Frame& frame, size_t index) const;

  Signature signature_;
  std::shared_ptr<const CompiledGraph> compiled_;
  std::vector<at::Generator> generators_;
  std::vector<capture::Wiring::Source> sources_;
  std::vector<capture::Result> results_;
  std::vector<capture::Store> stores_;
  size_t host_results_;
  /// For each output, the result that is exactly that tensor, if any.
  std::vector<std::optional<size_t>> owners_;
  std::vector<Heir> heirs_;
  capture::Conflicts conflicts_;
  runtime::Warnings warnings_;
  /// The roots whose `.grad` a backward pass adds to, or sets if there is none.
  std::vector<int> accumulating_leaves_;
  bool writes_;
  /// The roots whose version counter or `requires_grad` a call changes.
  std::vector<int> altered_roots_;
};

}  // namespace stoker::driver
