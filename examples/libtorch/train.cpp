// Trains an MLP and a small convolutional net twice from one seed, eagerly and compiled, checks
// that the two runs agree, and prints the speed-up. The step is ordinary C++: it counts its calls,
// warms up the learning rate and a loss weight, and keeps a running loss.

#include <stoker/stoker.h>
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <vector>

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int steps = 300;
constexpr double rate_warm_up_steps = 50;
constexpr double weight_warm_up_steps = 200;
constexpr int64_t batch_size = 64;
constexpr int64_t classes = 10;

nn::Sequential mlp() {
  return nn::Sequential(nn::Flatten(), nn::Linear(64, 64), nn::Tanh(), nn::Linear(64, 64),
                        nn::Tanh(), nn::Linear(64, classes));
}

nn::Sequential conv_net() {
  const auto conv = [](int64_t from, int64_t to, int64_t stride) {
    return nn::Conv2d(nn::Conv2dOptions(from, to, 3).padding(1).stride(stride).bias(false));
  };
  return nn::Sequential(conv(1, 16, 1), nn::BatchNorm2d(16), nn::SiLU(), conv(16, 32, 2),
                        nn::BatchNorm2d(32), nn::SiLU(), nn::Flatten(),
                        nn::Linear(32 * 4 * 4, classes));
}

struct Run {
  std::vector<double> losses;
  double running_loss = 0;
  int steps_counted = 0;
  double microseconds = 0;
  int64_t replays = 0;
};

/// Each class is a random 8x8 picture, seen through noise.
Run train(nn::Sequential (*make_net)(), bool compiled) {
  torch::manual_seed(0);
  const Tensor pictures = torch::randn({classes, 1, 8, 8});
  nn::Sequential net = make_net();
  torch::optim::Adam adam(net->parameters(), 1e-3);

  int count = 0;
  double running = 0;
  const auto step = [&](const Tensor& x, const Tensor& label) {
    ++count;
    for (auto& group : adam.param_groups()) {
      group.options().set_lr(1e-3 * std::min(1.0, count / rate_warm_up_steps));
    }
    const double weight = 0.01 * std::min(1.0, count / weight_warm_up_steps);

    adam.zero_grad();
    const Tensor logits = net->forward(x);
    const Tensor penalty = logits.square().mean();
    const Tensor loss = nn::functional::cross_entropy(logits, label) + weight * penalty;
    loss.backward();
    adam.step();
    running = 0.9 * running + 0.1 * loss.item<double>();
    return loss.detach();
  };
  const auto compiled_step = stoker::compile(step);

  Run run;
  std::vector<double> times;
  for (int i = 0; i < steps; ++i) {
    const Tensor label = torch::randint(classes, {batch_size}, torch::kLong);
    const Tensor x = pictures.index_select(0, label) + 2 * torch::randn({batch_size, 1, 8, 8});
    const auto start = std::chrono::steady_clock::now();
    const Tensor loss = compiled ? compiled_step(x, label) : step(x, label);
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count());
    run.losses.push_back(loss.item<double>());
  }
  run.running_loss = running;
  run.steps_counted = count;
  std::ranges::sort(times);
  run.microseconds = times[steps / 2];
  run.replays = compiled_step.stats().replays;
  return run;
}

bool compare(const char* name, nn::Sequential (*make_net)()) {
  const Run eager = train(make_net, false);
  const Run compiled = train(make_net, true);
  bool matches = compiled.steps_counted == eager.steps_counted &&
                 std::abs(eager.running_loss - compiled.running_loss) < 1e-3;
  for (int i = 0; i < steps; ++i) {
    matches &= std::abs(eager.losses[i] - compiled.losses[i]) < 1e-3;
  }
  std::printf(
      "%-8s running loss %.4f eager, %.4f compiled (%s)   %.0f us -> %.0f us a step   %.1fx\n",
      name, eager.running_loss, compiled.running_loss, matches ? "match" : "MISMATCH",
      eager.microseconds, compiled.microseconds, eager.microseconds / compiled.microseconds);
  if (compiled.replays == 0) {
    std::printf("%-8s was never replayed\n", name);
  }
  return matches && compiled.replays > 0;
}

}  // namespace

int main() {
  const bool mlp_matches = compare("MLP", mlp);
  const bool conv_net_matches = compare("conv net", conv_net);
  return mlp_matches && conv_net_matches ? 0 : 1;
}
