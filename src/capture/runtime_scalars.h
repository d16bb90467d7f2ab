#pragma once

// Note [Run-time scalars]
// A number that varies from call to call is an operand of the op that takes it: a 0-dim tensor that
// the IR marks as a number, so that it promotes and rounds as one.
//
// Eager's own code runs on the plain number, composites and derivative formulas included. They pass
// it on, compute with it and branch on it, all above the recorder. A rule (scalar_rules.h) says for
// one argument of one op where its number turns up again, and the number is followed there: into
// the ops that a composite calls, and into those of the op's autograd node, whenever that runs.
// Each of those has a rule in turn, which is how a double backward is served.
//
// A wrapped number needs no following. It is a tensor, which autograd saves and hands back.
//
// Where the host's call cannot be served, the scalar is not taken. Where a later call cannot, the
// program checks that the scalar has its recorded value.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace torch::autograd {
struct Node;
}

namespace stoker::capture {

class ScalarCall;

/// An argument of the host's call, whose number varies.
struct RuntimeScalar {
  /// Among the positional arguments, where a method's `self` is 0. Otherwise -1, and `keyword`.
  int position = -1;
  std::string keyword;
  /// Its index within a list, or -1.
  int item = -1;
  /// Its value in this recording: a double or an int64.
  c10::Scalar number;
  /// Gives a 0-dim float64 or int64 tensor that the recorder knows, and may record ops to do so.
  /// Once it has been called, the recording depends on `number` only through checks. If it is never
  /// called, the host must guard the value.
  std::function<at::Tensor()> take;
};

/// Whether a parameter of this type takes numbers to compute with, unlike a size, an axis or a
/// mode.
bool is_arithmetic(const c10::Type& type);

/// Whether some overload of the op, such as "aten::add" or "aten::add_", has a rule.
bool takes_runtime_scalars(std::string_view op);

/// While one lives, the first top-level call of `op` on this thread takes these as run-time scalars
/// where its rule allows.
class ScalarScope {
 public:
  ScalarScope(std::string op, std::vector<RuntimeScalar> scalars);
  ScalarScope(const ScalarScope&) = delete;
  ScalarScope& operator=(const ScalarScope&) = delete;
  ~ScalarScope();

 private:
  friend class ScalarCall;

  std::string op_;
  std::vector<RuntimeScalar> scalars_;
  ScalarScope* outer_;
  /// The call that was running when the scope began.
  const ScalarCall* caller_;
};

/// A number that an autograd node saved before the recording began.
struct SavedScalar {
  torch::autograd::Node* node = nullptr;
  /// The op that made the node, as its rule names it, and the argument that held the number.
  std::string_view op;
  std::string_view argument;
  c10::Scalar number;

  /// Whether one recording of the node serves this value and all others for which this is true.
  bool can_vary() const;
  /// Makes the node use `scalar`, a tensor that the recorder knows, when it runs in this recording.
  void follow(const at::Tensor& scalar) const;
};

// For the dispatcher's hook and the recorder.

/// Above autograd: finds the run-time scalars of the op on `stack`, and follows them while `run`
/// runs it.
void call_with_scalars(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack, c10::function_ref<void()> run);

/// Below autograd: the op's arguments, with a wrapped number for each of its run-time scalars.
/// Empty if it has none but those that are wrapped already.
std::vector<c10::IValue> with_scalars_wrapped(const c10::OperatorHandle& op,
                                              c10::ArrayRef<c10::IValue> arguments);

}  // namespace stoker::capture
