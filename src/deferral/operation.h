#pragma once

// What deferral knows of an op before it has seen a call of it.

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "capture/scalar_rules.h"

namespace stoker::deferral {

using torch::jit::Stack;

enum class Handling : uint8_t {
  Deferred,
  /// Its kernel calls other ops, which are deferred.
  InParts,
  /// It touches no memory, as a view does not, and so runs at once.
  Immediate,
  /// It runs at once, after any pending op that it must follow.
  Alone,
  /// The same, for a kernel that may touch any tensor, and so follows all of them.
  Opaque,
};

/// An op of the dispatcher's, or a *routine*: a sequence of ops that is matched as one.
struct Operation {
  struct Parameter {
    enum class Access : uint8_t { Reads, Writes, DependsOnArguments };

    Access access = Access::Reads;
    /// Set if its numbers may vary without a new recording.
    const capture::ScalarRule* rule = nullptr;
    /// Whether its integers may be symbols.
    bool takes_sizes = false;
    /// A number that a routine is given as a 0-dim tensor.
    bool is_fed = false;
    /// If this flag is true, the call has to run at once.
    bool demands_haste = false;
  };

  /// Of an op of the dispatcher's. The result lasts for ever.
  static const Operation& of(const c10::OperatorHandle& op);

  /// How a call on these arguments is handled, where that depends on their device.
  Handling handling_for(c10::ArrayRef<c10::IValue> arguments) const;
  bool writes(size_t position, c10::ArrayRef<c10::IValue> arguments) const;

  std::string name;
  std::vector<Parameter> parameters;
  /// One of these two is set. A routine takes its arguments off the stack, and returns nothing.
  std::optional<c10::OperatorHandle> op;
  std::function<void(Stack&)> routine;

  Handling handling = Handling::Deferred;
  bool may_be_composite = false;
  bool takes_masks = false;
  bool draws = false;
  bool ignores_contents = false;
  bool host_may_fill = false;
  /// Whether an index of the call is out of range. `foresee` gives the values of a tensor, or an
  /// undefined one. May be null.
  bool (*will_fail)(c10::ArrayRef<c10::IValue> arguments,
                    c10::function_ref<at::Tensor(const at::Tensor&)> foresee) = nullptr;
};

}  // namespace stoker::deferral
