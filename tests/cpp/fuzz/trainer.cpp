#include "trainer.h"

#include <c10/util/ScopeExit.h>

#include <array>
#include <bit>
#include <exception>

namespace stoker::fuzz {

Trainer::Trainer(const Program& program, double nudge) : program_(program) {
  torch::manual_seed(program.seed);
  net = std::make_shared<Network>(program);
  parameters = net->parameters();
  inputs = torch::randn({kDatasetRows, kWidth}, torch::kDouble);
  targets = torch::randn({kDatasetRows, kOutputs}, torch::kDouble);
  buffer = torch::rand({kWidth}, torch::kDouble);
  carried = torch::rand({kWidth}, torch::kDouble);
  if (nudge != 0) {
    perturb(nudge);
  }
  // A second optimizer takes the last layer.
  const auto split = parameters.end() - (program.optimizers.size() == 2 ? 2 : 0);
  optimizers.push_back(make_optimizer(program.optimizers[0], {parameters.begin(), split}));
  if (split != parameters.end()) {
    optimizers.push_back(make_optimizer(program.optimizers[1], {split, parameters.end()}));
  }
  scheduler.emplace(optimizer(), 3, 0.7);
  for (const Statement& statement : program.statements) {
    if (statement.kind->prepare != nullptr) {
      statement.kind->prepare(*this);
    }
  }
}

Trainer::~Trainer() {
  // After `create_graph`, a parameter and its gradient own each other.
  for (const Tensor& parameter : parameters) {
    parameter.mutable_grad().reset();
  }
}

Outcome Trainer::run_plain() {
  train(step());
  return {std::move(seen_), {}};
}

Outcome Trainer::run_compiled() {
  Options options{.backend = program_.backend};
  if (program_.lists_modules) {
    options.modules.emplace_back(net);
  }
  if (program_.lists_optimizers) {
    for (const AnyOptimizer& each : optimizers) {
      options.optimizers.push_back(each.optimizer.get());
    }
  }
  const auto compiled = stoker::compile(step(), std::move(options));
  train(compiled);
  return {std::move(seen_), compiled.stats()};
}

Tensor Trainer::subject() const {
  const Tensor& weight = net->last->weight;
  const std::array<const Tensor*, kSubjectNames.size()> subjects = {
      &value, &loss, &x, &weight, &net->first->bias, &weight.grad(), &buffer, &carried};
  const Tensor& chosen = *subjects[static_cast<int>(statement_->subject)];
  return chosen.defined() ? chosen : net->first->weight;
}

void Trainer::zero_grad(bool set_to_none) const {
  for (const AnyOptimizer& each : optimizers) {
    each.optimizer->zero_grad(set_to_none);
  }
}

void Trainer::update() const {
  for (const AnyOptimizer& each : optimizers) {
    each.step(nullptr);
  }
}

void Trainer::observe_state() {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string name = "parameter " + std::to_string(i);
    seen_.add_tensor(name, parameters[i]);
    seen_.add_numbers("the version of " + name, {static_cast<double>(parameters[i]._version())});
    seen_.add_tensor("the gradient of " + name, parameters[i].grad());
    for (const AnyOptimizer& each : optimizers) {
      const auto& states = each.optimizer->state();
      if (const auto found = states.find(parameters[i].unsafeGetTensorImpl());
          found != states.end()) {
        seen_.add_optimizer_state(" of " + name, found->second.get());
      }
    }
  }
  for (const auto& each : net->named_buffers()) {
    seen_.add_tensor(each.key(), each.value());
  }
  seen_.add_tensor("the buffer", buffer);
  seen_.add_numbers("the version of the buffer", {static_cast<double>(buffer._version())});
  seen_.add_tensor("the carried tensor", carried);
  seen_.add_numbers("the blob", blob);
  seen_.add_numbers("the learning rate", {optimizer().param_groups()[0].options().get_lr()});
  seen_.add_generator("the state of the default generator", at::detail::getDefaultCPUGenerator());
  seen_.add_generator("the state of the explicit generator", generator);
}

Trainer::Step Trainer::step() {
  return [this](const Tensor& input, const Tensor& target, double number, int64_t integer) {
    // A tensor that outlived the function would have to be an output of the compiled program.
    const auto end_of_scope = c10::make_scope_exit([this] { drop_variables(); });
    std::tie(x, y, double_argument, integer_argument) = std::tie(input, target, number, integer);
    returned_number = 0;
    forward();
    if (program_.forward_only) {
      return Result(loss, returned_tensor, returned_number);
    }
    backward_and_update();
    return Result(loss.detach(), returned_tensor, returned_number);
  };
}

void Trainer::forward() {
  value = x;
  reach(kBeforeForward);
  value = net->first(value);
  if (net->norm) {
    value = net->norm(value);
  }
  reach(kInForward);
  value = value.tanh();
  if (program_.dropout) {
    value = net->dropout(value);
  }
  loss = torch::mse_loss(net->last(value), y);
  reach(kAfterForward);
}

void Trainer::backward_and_update() {
  reach(kBackward);
  if (!replaced) {
    loss.backward();
  }
  reach(kAfterBackward);
  accumulating = false;
  reach(kUpdate);
  if (!replaced) {
    update();
  }
  reach(kAfterUpdate);
}

void Trainer::reach(Point point) {
  replaced = false;
  if (point == program_.zeroes && !accumulating) {
    zero_grad(program_.sets_to_none);
  }
  for (const Statement& statement : program_.statements) {
    if (statement.point == point && statement.runs[call] && !replaced) {
      statement_ = &statement;
      statement.kind->run(*this);
    }
  }
  for (Postponed& each : postponed_) {
    if (each.point == point && each.rest) {
      statement_ = each.statement;
      std::exchange(each.rest, nullptr)();
    }
  }
}

void Trainer::train(const Step& function) {
  for (call = 0; call < program_.calls; ++call) {
    seen_.start_call(call);
    try {
      call_once(function);
    } catch (const c10::Error& error) {
      seen_.add_numbers("a c10::Error: " + error.msg().substr(0, error.msg().find('\n')));
    } catch (const std::exception& error) {
      seen_.add_numbers(std::string("an exception: ") + error.what());
    }
    seen_.add_numbers("the counter", {static_cast<double>(counter)});
    for (const auto& [name, tensor] : std::exchange(shown_, {})) {
      seen_.add_tensor("the tensor from " + std::string(name), tensor);
    }
    drop_variables();
    postponed_.clear();
    deferred.clear();
    if (program_.watched || call == program_.calls - 1) {
      observe_state();
    }
  }
  seen_.add_tensor("the dataset", inputs);
  for (size_t i = 0; i < kept.size(); ++i) {
    seen_.add_tensor("kept tensor " + std::to_string(i), kept[i]);
  }
}

void Trainer::call_once(const Step& function) {
  x = inputs.narrow(0, 3 * call, rows()).clone();
  y = targets.narrow(0, 3 * call, rows()).clone();
  reach(kBeforeCall);
  const Tensor input = std::exchange(x, {});
  const Tensor target = std::exchange(y, {});
  std::tie(loss, value, returned_number) =
      function(input, target, double_argument, integer_argument);
  x = input;
  y = target;
  seen_.add_tensor("the returned loss", loss);
  seen_.add_tensor("the returned tensor", value);
  seen_.add_numbers("the returned number", {returned_number});
  seen_.add_tensor("the input", x);
  seen_.add_numbers("the deferred work", deferred);
  if (program_.forward_only) {
    backward_and_update();
  }
  reach(kAfterCall);
}

void Trainer::perturb(double nudge) {
  const torch::NoGradGuard no_grad;
  const at::Generator noise = at::detail::createCPUGenerator(std::bit_cast<uint64_t>(nudge));
  std::vector<Tensor> all = parameters;
  all.insert(all.end(), {inputs, targets, buffer, carried});
  for (const Tensor& tensor : all) {
    // Through `data`, which leaves the version as it is.
    tensor.data().mul_(1 + nudge * torch::randn(tensor.sizes(), noise, torch::kDouble));
  }
}

}  // namespace stoker::fuzz
