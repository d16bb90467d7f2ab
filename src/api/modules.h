#pragma once

#include <stoker/stoker.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "driver/host/host.h"

namespace stoker::api {

/// The training flags, parameters, buffers and submodules of some module trees at one moment.
class ModuleSnapshot {
 public:
  explicit ModuleSnapshot(std::span<const ModuleRef> roots);

  /// The first thing that is no longer as it was.
  std::optional<std::string> difference() const;
  /// Gives the modules the training flags that they had, and returns those that they have now.
  ModuleSnapshot restore_training_flags() const;
  void list_state(std::vector<driver::NamedTensor>& state) const;

 private:
  struct Node {
    std::shared_ptr<torch::nn::Module> module;
    std::string name;
    bool training;
    std::vector<at::Tensor> parameters;
    std::vector<at::Tensor> buffers;
    std::vector<std::shared_ptr<torch::nn::Module>> children;
  };

  void add(const std::shared_ptr<torch::nn::Module>& module, const std::string& name);

  std::vector<Node> nodes_;
  std::vector<driver::NamedTensor> state_;
};

}  // namespace stoker::api
