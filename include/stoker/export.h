#pragma once

// Continues training with a step that was exported, in a program that needs no Python.
//
//   stoker::LoadedStep step = stoker::load("gpt2.stoker");
//   step.set_learning_rate(1e-4);
//   torch::Tensor loss = step({tokens})[0];
//   step.save("gpt2.stoker");

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace stoker {

using NamedTensors = std::map<std::string, at::Tensor>;

/// A step with its own parameters, optimizer state and random generator. Copies share all of them,
/// and calls from several threads run one at a time.
class LoadedStep {
 public:
  /// Takes the recorded function's tensor arguments, in any layout, and returns its tensors, both
  /// in order. Throws `std::invalid_argument` for other dtypes or for sizes outside its range, and
  /// `std::runtime_error` if a check inside the step fails. Nothing has changed then.
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& arguments) const;

  /// Parameters, buffers and optimizer state. These are the tensors that the step reads and
  /// updates.
  NamedTensors state() const;

  /// Under names such as "optimizer.0.lr", where 0 is the parameter group.
  std::map<std::string, double> hyperparameters() const;
  /// These throw `std::invalid_argument` for an unknown name, or a value that is not finite.
  void set_hyperparameter(const std::string& name, double value);
  /// For every parameter group of every optimizer.
  void set_learning_rate(double value);

  /// Copies the state called `prefix` + "." + name into each of `targets`. The prefix may be
  /// left out if only one of the step's modules matches them. Returns the names of the targets
  /// that the step does not hold. Throws `std::invalid_argument`, having copied nothing, if the
  /// match is ambiguous, or if a target cannot take its values.
  std::vector<std::string> copy_to(const NamedTensors& targets,
                                   const std::optional<std::string>& prefix = std::nullopt) const;
  /// The same for the parameters and buffers of a `torch::nn::Module`.
  template <class Module>
    requires requires(const Module& module) { module.named_buffers(); }
  std::vector<std::string> copy_to(const Module& module,
                                   const std::optional<std::string>& prefix = std::nullopt) const {
    NamedTensors targets;
    for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
      for (const auto& item : tensors) {
        targets.emplace(item.key(), item.value());
      }
    }
    return copy_to(targets, prefix);
  }

  /// Writes the step as it is now. An existing file is replaced at once or not at all, and keeps
  /// its permissions.
  void save(const std::filesystem::path& path) const;

  /// What the file held, and what the backend made of it.
  std::string explain() const;

 private:
  friend LoadedStep load(const std::filesystem::path& path, const std::string& backend);
  class Impl;

  explicit LoadedStep(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

/// Verifies an export file and compiles it for this machine. Throws `std::invalid_argument`, naming
/// the cause, for a damaged or newer file, and `std::filesystem::filesystem_error` for one that
/// cannot be opened.
LoadedStep load(const std::filesystem::path& path, const std::string& backend = "auto");

}  // namespace stoker
