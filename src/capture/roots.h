#pragma once

#include <span>
#include <unordered_map>
#include <unordered_set>

#include "capture/memory_map.h"
#include "capture/trace.h"

namespace stoker::capture {

/// Finds the tensors that existed before a recorded call, and what the call did to them.
class RootTracker {
 public:
  RootTracker(Trace& trace, MemoryMap& memory, SizeTracker& sizes)
      : trace_(trace), memory_(memory), sizes_(sizes) {}

  // Before the call, arguments first.
  void add_argument(const at::Tensor& tensor);
  /// The host reaches this tensor, so it is guarded whether or not an op touches it.
  void add_state(const at::Tensor& tensor, std::string name);
  /// An earlier recording touched this tensor. It is guarded only if this one does.
  void add_candidate(const at::Tensor& tensor);

  // During the call.
  void before_first_op();
  /// An op was given this tensor, which lies in a buffer that the call did not make.
  void note_use(const at::Tensor& tensor);
  /// The same for any sparse tensor, whose parts tell whether the call made it.
  void note_sparse_use(const at::Tensor& tensor);
  /// An op returned this tensor as a view, so it is no root.
  void derive(const at::Tensor& tensor);

  // After the call.
  void add_late_state(const at::Tensor& tensor, std::string name);
  /// Compares each root with what it was. Returns the tensors that were assigned to roots, each
  /// with its assignment, whose `result` is left to the caller.
  std::vector<std::pair<Assignment, at::Tensor>> finish();

  std::optional<int> find(const at::Tensor& tensor) const;

 private:
  /// How a root came to be known.
  enum class Discovery : uint8_t { Declared, Candidate, Touched };

  std::optional<int> add(const at::Tensor& tensor, Root root, Discovery discovery);
  void follow_sizes(const at::Tensor& tensor, const Root& root);
  bool is_made(const at::Tensor& tensor);
  /// Whether an in-place op has given a sparse root other parts, or another form.
  bool has_new_parts(int index, const at::Tensor& tensor) const;
  void resolve_touched(int index);
  /// Notes it if an in-place op gave the root a history that a replay can give it too.
  bool note_overwrite(int index, const at::Tensor& tensor);
  void compare(int index, const at::Tensor& tensor,
               std::vector<std::pair<Assignment, at::Tensor>>& assignments);

  Trace& trace_;
  MemoryMap& memory_;
  SizeTracker& sizes_;
  std::vector<Discovery> discoveries_;
  /// The autograd history that each root had.
  std::vector<Overwrite> histories_;
  std::unordered_map<const c10::TensorImpl*, int> roots_;

  /// The values of `Touched` 0-dim tensors, by root, in case they prove to be temporaries.
  std::unordered_map<int, std::vector<std::byte>> scalars_;
};

/// For a function that cannot look at a `.grad` unseen: drops the guards on gradients, unless the
/// trace uses or sets one.
void unguard_unused_grads(Trace& trace);

/// The argument or the state through which a root is reached, which may be that root.
const Root& origin_of(std::span<const Root> roots, int index);

/// Guards a root, and those through which it is reached.
void guard_root(std::span<Root> roots, int index);

/// How messages refer to a root, such as "argument 0" or "`model.weight`.grad".
std::string label(std::span<const Root> roots, int index);

Refusal unsupported_tensor_refusal(const std::string& kind);
/// For a trace that is not complete.
Refusal new_state_refusal();

}  // namespace stoker::capture
