// Times libtorch training steps in three modes, which take turns in one process:
//
//   libtorch  the step as it is written
//   default   stoker::compile(step), with nothing listed
//   pure      with `.pure = true`, and the model and the optimizer listed
//
// It fails if a compiled step does not replay, or if its first losses are not libtorch's. It also
// builds against releases from before `Options::pure`, which have no default mode to time.

#include <stoker/stoker.h>
#include <torch/torch.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "workloads.h"

namespace {

using workloads::Batch;
using workloads::Workload;

/// They cover the recordings, the compilation and several replays.
constexpr int kFirstCalls = 8;
constexpr int kFewestRounds = 5;
/// Turns are short, so that all modes meet the same load on the machine.
constexpr double kSecondsOfATurn = 0.05;
constexpr int kFewestCallsInATurn = 4;
/// For a loss's error, as a share of the loss or of 1, whichever is larger.
constexpr double kTolerance = 1e-4;

struct NamedWorkload {
  std::string name;
  Workload (*build)();
};
const std::array<NamedWorkload, 5> kWorkloads = {{{"mlp", workloads::mlp},
                                                  {"ppo", workloads::ppo},
                                                  {"convnet", workloads::convnet},
                                                  {"transformer", workloads::transformer},
                                                  {"graphs", workloads::graphs}}};

template <class Options>
constexpr bool kHasPure = requires(Options options) { options.pure; };

std::vector<std::string> known_modes() {
  if (kHasPure<stoker::Options>) {
    return {"libtorch", "default", "pure"};
  }
  return {"libtorch", "pure"};
}

/// A template, so that the branch on `pure` is discarded where there is no such field.
template <class Options = stoker::Options>
Options pure_options(const Workload& workload) {
  Options options{.modules = {workload.model}, .optimizers = {workload.optimizer.get()}};
  if constexpr (kHasPure<Options>) {
    options.pure = true;
  } else {
    // By default those releases draw other dropout masks than libtorch.
    options.rng = "eager";
  }
  return options;
}

/// One mode's own copy of a workload, and what has been measured on it.
struct Run {
  Run(const NamedWorkload& named, std::string mode_name) : mode(std::move(mode_name)) {
    torch::manual_seed(0);
    workload = named.build();
    if (mode == "default") {
      compiled = stoker::compile(workload.step);
    } else if (mode == "pure") {
      compiled = stoker::compile(workload.step, pure_options(workload));
    }
  }

  /// The loss, and the seconds that the step took.
  std::pair<torch::Tensor, double> step(const Batch& batch) const {
    const auto start = std::chrono::steady_clock::now();
    torch::Tensor loss = compiled ? (*compiled)(batch) : workload.step(batch);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    return {std::move(loss), time.count()};
  }

  double median_seconds() const {
    std::vector<double> sorted = seconds;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }

  std::string mode;
  Workload workload;
  std::optional<stoker::Compiled<torch::Tensor(const Batch&)>> compiled;
  std::vector<double> first_losses;
  double seconds_of_first_calls = 0;
  int64_t replays_in_first_calls = 0;
  std::vector<double> seconds;
};

const Run* find_run(const std::vector<Run>& runs, std::string_view mode) {
  const auto found = std::ranges::find(runs, mode, &Run::mode);
  return found == runs.end() ? nullptr : &*found;
}

std::vector<Batch> draw_batches(const Workload& workload, int count) {
  std::vector<Batch> batches(count);
  std::ranges::generate(batches, workload.draw_batch);
  return batches;
}

void time_first_calls(std::vector<Run>& runs) {
  const std::vector<Batch> batches = draw_batches(runs.front().workload, kFirstCalls);
  for (Run& run : runs) {
    torch::manual_seed(1);  // For the same dropout masks in each mode.
    for (const Batch& batch : batches) {
      const auto [loss, seconds] = run.step(batch);
      run.first_losses.push_back(loss.item<double>());
      run.seconds_of_first_calls += seconds;
    }
    run.replays_in_first_calls = run.compiled ? run.compiled->stats().replays : 0;
  }
}

void time_rounds(std::vector<Run>& runs, double total_seconds) {
  int calls = kFewestCallsInATurn;
  double spent = 0;
  for (int round = 0; round < kFewestRounds || spent < total_seconds; ++round) {
    // New batches, since a model that has memorised a few has denormal gradients, which are slow.
    const std::vector<Batch> batches = draw_batches(runs.front().workload, 1 + calls);
    double longest_turn = 0;
    for (size_t turn = 0; turn < runs.size(); ++turn) {
      Run& run = runs[(round + turn) % runs.size()];
      // The first call of a turn pays for the caches and threads that the last mode left behind.
      double seconds = run.step(batches.front()).second;
      for (int call = 1; call <= calls; ++call) {
        run.seconds.push_back(run.step(batches[call]).second);
        seconds += run.seconds.back();
      }
      longest_turn = std::max(longest_turn, seconds);
      spent += seconds;
    }
    calls = std::max(kFewestCallsInATurn, static_cast<int>(calls * kSecondsOfATurn / longest_turn));
  }
}

void report(const std::string& name, const std::vector<Run>& runs) {
  const Run* libtorch = find_run(runs, "libtorch");
  const Run* pure = find_run(runs, "pure");
  const auto print_ratio = [](const Run* dividend, const Run* divisor) {
    if (dividend && divisor && dividend != divisor) {
      std::printf(" %9.2fx", dividend->median_seconds() / divisor->median_seconds());
    } else {
      std::printf(" %10s", "-");
    }
  };
  for (const Run& run : runs) {
    std::printf("%-12s %-9s %10.1f", name.c_str(), run.mode.c_str(), run.median_seconds() * 1e6);
    print_ratio(libtorch, &run);
    print_ratio(run.mode == "default" ? &run : nullptr, pure);
    std::printf(" %12.1f", run.seconds_of_first_calls * 1e3);
    if (run.compiled) {
      const stoker::Stats stats = run.compiled->stats();
      for (const long long count :
           {stats.kernels_built, stats.recordings, stats.replays, stats.eager_calls}) {
        std::printf(" %9lld", count);
      }
    }
    std::printf("\n");
  }
  std::fflush(stdout);
}

/// Prints what is wrong with a compiled run. Its losses are compared only if `libtorch` is given.
bool check(const std::string& name, const Run& run, const Run* libtorch) {
  if (run.compiled->stats().replays == run.replays_in_first_calls) {
    std::fprintf(stderr, "FAILED: %s, %s: no timed call was replayed\n%s\n", name.c_str(),
                 run.mode.c_str(), run.compiled->explain().c_str());
    return false;
  }
  for (int call = 0; libtorch && call < kFirstCalls; ++call) {
    const double loss = run.first_losses[call];
    const double expected = libtorch->first_losses[call];
    const bool is_close =
        std::abs(loss - expected) <= kTolerance * std::max(1.0, std::abs(expected));
    if (!is_close) {
      std::fprintf(stderr, "FAILED: %s, %s: call %d has a loss of %.7g, and libtorch's has %.7g\n",
                   name.c_str(), run.mode.c_str(), call + 1, loss, expected);
      return false;
    }
  }
  return true;
}

struct Settings {
  std::vector<NamedWorkload> workloads;
  std::vector<std::string> modes = known_modes();
  double seconds = 10;
};

std::vector<std::string> parse_modes(const std::string& list) {
  const std::vector<std::string> known = known_modes();
  std::vector<std::string> modes;
  std::istringstream stream(list + ",");
  for (std::string mode; std::getline(stream, mode, ',');) {
    if (std::ranges::find(known, mode) == known.end()) {
      throw std::invalid_argument("there is no mode '" + mode + "'");
    }
    modes.push_back(mode);
  }
  return modes;
}

double parse_seconds(const std::string& text) {
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !std::isfinite(seconds) || seconds <= 0) {
    throw std::invalid_argument("--seconds takes a positive number, not '" + text + "'");
  }
  return seconds;
}

Settings parse_arguments(const std::vector<std::string>& arguments) {
  Settings settings;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    const auto value = [&] {
      if (++i == arguments.size()) {
        throw std::invalid_argument(argument + " needs a value");
      }
      return arguments[i];
    };
    const auto named = std::ranges::find(kWorkloads, argument, &NamedWorkload::name);
    if (named != kWorkloads.end()) {
      settings.workloads.push_back(*named);
    } else if (argument == "--modes") {
      settings.modes = parse_modes(value());
    } else if (argument == "--seconds") {
      settings.seconds = parse_seconds(value());
    } else {
      throw std::invalid_argument("there is no workload or option '" + argument + "'");
    }
  }
  if (settings.workloads.empty()) {
    settings.workloads.assign(kWorkloads.begin(), kWorkloads.end());
  }
  return settings;
}

void print_usage() {
  std::fputs("usage: bench [WORKLOAD...] [--modes MODE,...] [--seconds PER_WORKLOAD]\nworkloads:",
             stderr);
  for (const NamedWorkload& named : kWorkloads) {
    std::fprintf(stderr, " %s", named.name.c_str());
  }
  std::fputs("\nmodes:", stderr);
  for (const std::string& mode : known_modes()) {
    std::fprintf(stderr, " %s", mode.c_str());
  }
  std::fputs("\nLosses are checked only if libtorch is among the modes.\n", stderr);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  try {
    settings = parse_arguments({argv + 1, argv + argc});
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "bench: %s\n", error.what());
    print_usage();
    return 2;
  }

  std::printf(
      "%d threads. 'start' is the total of the first %d calls. It depends on 'kernels', the "
      "number\n"
      "that were built and not found in a cache, which an earlier mode or run may have filled.\n\n",
      torch::get_num_threads(), kFirstCalls);
  std::printf("%-12s %-9s %10s %10s %10s %12s %9s %9s %9s %9s\n", "workload", "mode", "median us",
              "speed-up", "time/pure", "start ms", "kernels", "recorded", "replayed", "eager");
  bool passes = true;
  for (const NamedWorkload& named : settings.workloads) {
    std::vector<Run> runs;
    for (const std::string& mode : settings.modes) {
      runs.emplace_back(named, mode);
    }
    time_first_calls(runs);
    time_rounds(runs, settings.seconds);
    report(named.name, runs);
    for (const Run& run : runs) {
      passes &= !run.compiled || check(named.name, run, find_run(runs, "libtorch"));
    }
  }
  return passes ? 0 : 1;
}
