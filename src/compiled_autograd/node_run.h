#pragma once

#include <torch/csrc/dynamo/compiled_autograd.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "capture/runtime_scalars.h"
#include "compiled_autograd/key.h"
#include "compiled_autograd/scope.h"
#include "engine/graph_walk.h"

namespace stoker::compiled_autograd {

using Visits = std::span<const GraphWalk::Visit* const>;

/// Nodes that follow each other in the engine's order with no host code between them, seen as one
/// call of a pure function. Its arguments are the values of its symbols, what the nodes saved, with
/// the numbers that have changed, the leaves whose `.grad` they accumulate, and the gradients that
/// are waiting. Its results are the gradients for later nodes.
class NodeRun final : public driver::Call {
 public:
  /// Takes as many of `visits` as it can from the front. It stops before a node whose saved tensors
  /// cannot be collected, which is left to raise its own error, so the run may be empty.
  NodeRun(GraphWalk& walk, Visits visits, const BackwardHost& host);

  Visits visits() const { return visits_; }
  const Structure& structure() const { return structure_; }

  /// Does the nodes' work, through the function that serves this structure.
  void call(Scope& scope, const std::shared_ptr<BackwardProgram>& program);

  void run() override {
    run([this](size_t node) { walk_.evaluate(*visits_[node]); });
  }
  uint64_t shapes() override { return driver::hash_of_shapes(arguments_); }
  driver::Preparation prepare(driver::HostGuard* model) override;
  driver::Observation observe() override;
  void complete() override {}
  capture::Location locate() override;
  void warn(const capture::Location& where, const std::string& message) override;

 private:
  class Guard;
  using Slot = GraphWalk::Slot;

  /// A saved tensor that was packed by a hook.
  struct Packed {
    size_t node;
    torch::autograd::SavedVariable* variable;
    at::Tensor unpacked;
  };

  /// A number that a node saved: a wrapped number, or else a member.
  struct Number {
    size_t node;
    /// A member has one once it is a run-time scalar.
    at::Tensor tensor;
    std::optional<capture::SavedScalar> member;
  };

  bool collect(size_t index);
  bool collect_saved(size_t index);
  bool admit_packed(size_t index, size_t first_hook);
  void add_saved(size_t index, at::Tensor tensor);
  void add_numbers();
  void connect();
  void unpack();
  void lock_leaves();
  /// `evaluate` runs the node of this index.
  void run(c10::function_ref<void(size_t)> evaluate);

  GraphWalk& walk_;
  Visits visits_;
  const BackwardHost& host_;
  BackwardProgram* program_ = nullptr;

  torch::dynamo::autograd::AutogradCompilerCall collector_;
  Structure structure_;
  Details details_;
  driver::Tensors arguments_;
  std::vector<Packed> packed_;
  std::vector<Number> numbers_;
  /// The slots of later nodes that the run sends gradients to.
  std::vector<Slot> exits_;
  bool was_replayed_ = false;
  bool is_spot_check_ = false;

  /// For a recording: the runs that it is to serve, and the values of their symbols in this one.
  driver::SizePattern pattern_;
  std::vector<at::Tensor> symbols_;

  std::vector<std::mutex*> leaf_mutexes_;
  std::vector<std::unique_lock<std::mutex>> leaf_locks_;
};

}  // namespace stoker::compiled_autograd
