#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>

#include "capture/custom_ops.h"
#include "driver/program/compiled_graph.h"
#include "driver/program/signature.h"

namespace stoker::capture {
class Recorder;
}

namespace stoker::driver {

/// One recording, ready to replay: its guards, its compiled graph, and the way back from that
/// graph's outputs to the tensors, gradients and version counters that eager leaves.
class Program {
 public:
  /// The graph may take inputs before those of the wiring, and give outputs after them. `guards`
  /// are all that has been assumed of the symbols.
  Program(const capture::Trace& trace, capture::Wiring wiring,
          std::shared_ptr<const CompiledGraph> compiled, const ir::Guards& guards = {});

  /// A graph with no recording behind it. `BoundTensors` supplies all of its inputs, as leading
  /// tensors and then memory, and receives its outputs.
  explicit Program(std::shared_ptr<const CompiledGraph> compiled);

  const Signature& signature() const { return signature_; }
  const CompiledGraph& compiled() const { return *compiled_; }
  std::span<const at::Generator> generators() const { return generators_; }
  std::span<const capture::Result> results() const { return results_; }
  std::span<const capture::Wiring::Source> sources() const { return sources_; }
  std::span<const capture::Assignment> assignments() const { return assignments_; }
  bool has_assignments() const { return !assignments_.empty(); }
  size_t host_results() const { return host_results_; }

  /// Called at fixed points of a replay that succeeds.
  struct Callbacks {
    /// The graph has run, and version counters are still as they were.
    c10::function_ref<void()> before_results;
    /// The results are made, with no differentiable history, and nothing is assigned yet.
    c10::function_ref<void()> after_results;
    /// A piece of the graph other than its last has run. `bound.results` has the results that no
    /// later piece uses, which the callee may take. It is not for a program with assignments, or
    /// inside a recording. A failure after it does not undo what it did.
    CompiledGraph::AfterPiece after_piece;
  };

  /// The one way to run a program: gathers its inputs from `bound`, runs the graph, and applies its
  /// effects. `counters` may be null.
  ///
  /// After a failure nothing has changed, the generators included. The logged results of the custom
  /// ops that it called are reused by the next attempt, which a `RetryScope` must span. It may wait
  /// for another thread, so the GIL must be released unless `bound.call` is set, which then
  /// releases it. Inside a recording, the graph becomes part of that recording.
  Outcome replay(BoundTensors& bound, Counters* counters, const Callbacks& callbacks = {}) const;
  /// Runs the graph on copies of what the graph writes, so that nothing changes but
  /// `bound.outputs`. The graph must be one that can run twice.
  Outcome dry_run(BoundTensors& bound) const;
  /// The graph input for a stretch of memory, as a tensor on its root's storage.
  at::Tensor memory_tensor(const BoundTensors& bound, size_t stretch) const;
  /// Whether a piece after this one reads the tensor's storage.
  bool reads_after(int piece, const at::Tensor& tensor, const BoundTensors& bound) const;

 private:
  /// An output that may take the storage of the gradient that it replaces.
  struct Donation {
    int output;
    int grad_root;
  };

  /// By root: whether the graph reads or writes it.
  std::vector<bool> needed_roots() const;
  void find_donations();
  void find_pieces_of_results();
  void find_accumulating_leaves();
  /// Returns false if another thread has replaced a gradient since `bound` was filled in.
  bool lock_gradients(BoundTensors& bound) const;
  void donate_gradients(BoundTensors& bound) const;
  void synchronize() const;
  Outcome run(BoundTensors& bound, CompiledGraph::AfterPiece after_piece) const;
  Outcome execute(BoundTensors& bound, bool commits_draws,
                  CompiledGraph::AfterPiece after_piece = {}) const;
  void splice(capture::Recorder& recorder, const BoundTensors& bound) const;
  at::Tensor make_result(BoundTensors& bound, size_t index) const;
  void alter_roots(BoundTensors& bound) const;
  /// Makes those that may be made after that piece, and no earlier. With none, it makes all.
  void make_results(BoundTensors& bound, std::optional<int> piece) const;
  void hand_out_results(BoundTensors& bound, int piece) const;
  /// Makes the assignments to `.grad` and `.data`.
  void assign(BoundTensors& bound) const;

  Signature signature_;
  std::shared_ptr<const CompiledGraph> compiled_;
  std::vector<at::Generator> generators_;
  std::vector<capture::Wiring::Source> sources_;
  std::vector<capture::Result> results_;
  std::vector<capture::Assignment> assignments_;
  size_t host_results_;
  /// For each output, the result that is exactly that tensor, if any.
  std::vector<std::optional<size_t>> owners_;
  /// If the graph has pieces: for each result, the one after which it may be made.
  std::vector<int> pieces_;
  std::vector<Donation> donations_;
  capture::Conflicts conflicts_;
  runtime::Warnings warnings_;
  /// The roots whose `.grad` a backward pass adds to, or sets if there is none.
  std::vector<int> accumulating_leaves_;
  int last_piece_ = 0;
  bool writes_;
  bool synchronizes_;
  /// Of the eager code that it stands for.
  int64_t ops_;
  Cost cost_;
  /// The roots whose version counter or `requires_grad` a call changes.
  std::vector<int> altered_roots_;
};

}  // namespace stoker::driver
