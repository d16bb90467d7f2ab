#pragma once

// torch::optim inside a recording, and before and after a replay.

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "api/optimizer_kinds.h"
#include "driver/host/host.h"
#include "optim/updater.h"

namespace stoker::api {

/// An optimizer that a function lists, with the tensors that carry its host numbers into programs.
/// They are the same in every recording, as state must be.
class ListedOptimizer {
 public:
  ListedOptimizer(torch::optim::Optimizer& optimizer, std::string name)
      : optimizer(optimizer), kind(kind_of(optimizer)), name(std::move(name)) {}

  at::Tensor hyper_feed(size_t group, optim::Hyper hyper);
  /// `parameter` counts through all groups.
  at::Tensor step_feed(size_t parameter);

  torch::optim::Optimizer& optimizer;
  /// Null if there is no rule for it.
  const OptimizerKind* const kind;
  const std::string name;
  /// Set once a recording has seen the function change the options. In a recording that saw no
  /// change, it may then have assigned the values already there, so that one is valid only for
  /// them.
  std::atomic<bool> is_set_by_function = false;

 private:
  std::mutex mutex_;
  std::vector<optim::PerHyper<at::Tensor>> hyper_feeds_;
  std::vector<at::Tensor> step_feeds_;
};

/// What one recording did with an optimizer, and what it assumed.
class OptimizerUse {
 public:
  /// To be made before the user's code runs.
  explicit OptimizerUse(ListedOptimizer& listed);

  /// Does the work of one `step`. If the rule cannot, it refuses the recording and returns false.
  bool update();
  /// Refuses the recording if the user's code has changed the optimizer's groups or options.
  void finish();

  /// The first assumption that fails. While none does, it brings the feeds up to date.
  std::optional<std::string> refresh() const;
  /// Advances the step counts, which live on the host, after a replay.
  void count_steps() const;

  void list_state(std::vector<driver::NamedTensor>& state) const;

 private:
  struct Group {
    std::vector<at::Tensor> parameters;
    GroupOptions options;
    /// Set for an optimizer whose own code may have read it.
    std::optional<double> fixed_lr;
    /// Defined once the group has been updated.
    optim::PerHyper<at::Tensor> feeds;
  };
  /// A parameter that was updated.
  struct Updated {
    at::Tensor parameter;
    std::array<at::Tensor, 3> buffers;
    at::Tensor step;
    int64_t times = 0;
  };

  std::optional<StateFields> fields_of(const at::Tensor& parameter) const;
  std::optional<std::string> gather(const Group& group, size_t number,
                                    std::vector<optim::Parameter>& parameters);
  std::optional<std::string> group_difference() const;
  bool options_changed() const;
  void refuse_change() const;

  ListedOptimizer* listed_;
  std::vector<Group> groups_;
  /// By the parameter's number; an entry with no `times` stands for one that was left alone.
  std::vector<Updated> updated_;
  optim::Updater updater_;
};

}  // namespace stoker::api
