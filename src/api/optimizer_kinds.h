#pragma once

// One view of the options and the state of each optimizer in torch::optim that has a rule.

#include <torch/optim/optimizer.h>

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "optim/rules.h"

namespace stoker::api {

struct GroupOptions {
  optim::Flags flags;
  optim::PerHyper<double> numbers{};

  bool operator==(const GroupOptions&) const = default;
};

/// The fields of one parameter's state. Those that the optimizer lacks are null.
struct StateFields {
  int64_t* step = nullptr;
  /// In the order of `Rule::buffers`.
  std::array<at::Tensor*, 3> buffers{};
};

struct OptimizerKind {
  const optim::Rule& rule;
  GroupOptions (*read)(const torch::optim::OptimizerOptions&);
  StateFields (*fields)(torch::optim::OptimizerParamState&);
  /// Null if `step` never makes state.
  std::unique_ptr<torch::optim::OptimizerParamState> (*make_state)();
  /// Compares the rule with the stock `step`, once for each set of flags. Returns any mismatch.
  std::optional<std::string> (*check)(const OptimizerKind&, const optim::Flags&);
  /// The stock class itself.
  const std::type_info& type;
};

/// The stock optimizer that this one is or derives from; null if there is none.
const OptimizerKind* kind_of(const torch::optim::Optimizer& optimizer);

/// A parameter's state before its first step. `kind` must make state.
std::unique_ptr<torch::optim::OptimizerParamState> make_zero_state(const OptimizerKind& kind,
                                                                   const optim::Flags& flags,
                                                                   const at::Tensor& value);
/// Whether its `step` writes through `data()`, which leaves a parameter's version as it is.
inline bool writes_through_data(const OptimizerKind& kind) { return kind.rule.name == "SGD"; }

}  // namespace stoker::api
