#pragma once

// Runs a program, in plain libtorch or compiled, and notes all that a user could observe.

#include <ATen/CPUGeneratorImpl.h>
#include <stoker/stoker.h>
#include <torch/torch.h>

#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "model.h"
#include "observations.h"
#include "program.h"

namespace stoker::fuzz {

struct Outcome {
  Observations seen;
  Stats stats;
};

/// One run of a program. Its public members are what the step captures, and statements work on.
class Trainer {
 public:
  /// `nudge` perturbs the data and the parameters by about that fraction of themselves.
  explicit Trainer(const Program& program, double nudge = 0);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  Outcome run_plain();
  Outcome run_compiled();

  // The operands of the statement that is running.

  double number() const { return statement_->numbers[call]; }
  /// From 0 to 4.
  int64_t integer() const { return std::lround(2 * number()); }
  int64_t rows() const { return program_.rows[call]; }
  bool flag() const { return number() >= 1; }

  /// Never empty. A weight stands in for a tensor that does not exist at this point.
  Tensor subject() const;

  /// Runs `rest` after the statements at a point of this call, unless the call throws first.
  void at(Point point, std::function<void()> rest) {
    postponed_.push_back({point, statement_, std::move(rest)});
  }
  void later(std::function<void()> rest) { at(statement_->later, std::move(rest)); }

  /// Notes what the statement has read on the host.
  void note(std::vector<double> values, const std::string& detail = "") {
    seen_.add_numbers("what " + std::string(statement_->kind->name) + " read" + detail,
                      std::move(values));
  }
  void note(double read) { note(std::vector{read}); }

  /// Has a tensor compared after the call, so that the step itself reads nothing.
  void show(const Tensor& tensor) { shown_.emplace_back(statement_->kind->name, tensor); }

  // The parts of the usual step.

  optim::Optimizer& optimizer() const { return *optimizers[0].optimizer; }

  void zero_grad(bool set_to_none) const;
  void update() const;

  /// A second forward, with no statements in it.
  Tensor plain_loss() const { return torch::mse_loss(net->last(net->first(x.detach()).tanh()), y); }

  void observe_state();

  // What lasts from call to call.

  int call = 0;
  std::shared_ptr<Network> net;
  std::vector<Tensor> parameters;
  std::vector<AnyOptimizer> optimizers;
  std::optional<optim::StepLR> scheduler;
  Tensor inputs;
  Tensor targets;
  /// Only ever written in place.
  Tensor buffer;
  /// May be given another tensor.
  Tensor carried;
  /// Compared after the last call.
  std::vector<Tensor> kept;
  std::vector<double> blob = std::vector<double>(kWidth, 0.25);
  at::Generator generator = at::detail::createCPUGenerator(1);
  /// Taken before the first call, if a statement uses it. Whoever gives the weight other memory
  /// must keep the old.
  double* weight_pointer = nullptr;
  std::optional<at::TensorAccessor<double, 1>> buffer_accessor;
  int64_t counter = 0;
  /// Read by hooks and custom functions when they run, and not when they are made.
  double gain = 1;
  bool has_lasting_hook = false;
  bool accumulating = false;
  /// Written by `stoker::defer`, which in plain libtorch runs at once, and so is noted apart.
  std::vector<double> deferred;

  // The arguments before the call, the function's variables during it, and its results after it.

  Tensor x;
  Tensor y;
  double double_argument = 1;
  int64_t integer_argument = 1;
  /// The input, and then the hidden layer.
  Tensor value;
  Tensor loss;
  Tensor returned_tensor;
  double returned_number = 0;
  /// Set by a statement that takes the place of the backward pass or the update.
  bool replaced = false;

 private:
  using Result = std::tuple<Tensor, Tensor, double>;
  using Step = std::function<Result(const Tensor&, const Tensor&, double, int64_t)>;

  struct Postponed {
    Point point;
    const Statement* statement;
    std::function<void()> rest;
  };

  Step step();
  void forward();
  void backward_and_update();
  void reach(Point point);
  void drop_variables() { x = y = value = loss = returned_tensor = Tensor(); }
  void train(const Step& function);
  void call_once(const Step& function);
  void perturb(double nudge);

  const Program& program_;
  const Statement* statement_ = nullptr;
  std::vector<Postponed> postponed_;
  std::vector<std::pair<std::string_view, Tensor>> shown_;
  Observations seen_;
};

}  // namespace stoker::fuzz
