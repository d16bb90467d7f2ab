// Times a C++ call that adds to one tensor of four numbers, eagerly and compiled.

#include <ATen/ops/ones.h>
#include <stoker/stoker.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

namespace {

/// The median of several rounds.
double microseconds(const auto& function, const at::Tensor& x) {
  constexpr int kCalls = 100'000;
  std::array<double, 9> rounds{};
  for (double& round : rounds) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) {
      function(x);
    }
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    round = time.count() / kCalls;
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

}  // namespace

int main() {
  const auto eager = [](const at::Tensor& x) { return x.add(1); };
  const auto compiled = stoker::compile(eager, {.fullgraph = true});
  const auto pure = stoker::compile(eager, {.fullgraph = true, .pure = true});
  const at::Tensor x = at::ones({4});
  std::printf("A C++ call on one tiny tensor: %.2f us eager, %.2f us compiled, %.2f us pure\n",
              microseconds(eager, x), microseconds(compiled, x), microseconds(pure, x));
  return compiled.stats().replays > 0 && pure.stats().replays > 0 ? 0 : 1;
}
