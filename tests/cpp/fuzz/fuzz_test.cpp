// Runs random training steps in plain libtorch and under stoker::compile, and compares the two.
//
//   STOKER_FUZZ_FIRST    the first seed
//   STOKER_FUZZ_COUNT    the number of seeds
//   STOKER_FUZZ_BACKEND  one backend for all, in place of "reference" for seven seeds in eight
//   STOKER_FUZZ_WITHOUT  statements to leave out, by name, with commas

#include <gtest/gtest.h>
#include <stoker/stats.h>
#include <torch/torch.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>

#include "crash_report.h"
#include "judge.h"
#include "program.h"
#include "runtime/warning_log.h"

namespace stoker::fuzz {
namespace {

constexpr uint64_t kDefaultCount = 48;
/// Later failures get one line each.
constexpr int kFailuresToShrink = 5;

std::string setting(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

Program program_of(uint64_t seed) {
  Program program = generate_program(seed);
  program.backend = setting("STOKER_FUZZ_BACKEND", program.backend);
  const std::string without = "," + setting("STOKER_FUZZ_WITHOUT") + ",";
  std::erase_if(program.statements, [&](const Statement& statement) {
    return without.find("," + std::string(statement.kind->name) + ",") != std::string::npos;
  });
  return program;
}

struct Summary {
  void add(const Verdict& verdict) {
    ++programs;
    failed += verdict.fault.has_value();
    ill_conditioned += verdict.ill_conditioned;
    replayed += verdict.stats.replays > 0;
    for (const auto& [name, counter] : kCounters) {
      totals.*counter += verdict.stats.*counter;
    }
  }

  void print() const {
    std::cout << programs << " programs: " << failed << " failed, " << ill_conditioned
              << " ill-conditioned, " << replayed << " replayed (" << 100 * replayed / programs
              << "%)\n";
    for (const auto& [name, counter] : kCounters) {
      std::cout << "  " << name << ' ' << totals.*counter << '\n';
    }
  }

  static constexpr std::pair<const char*, int64_t Stats::*> kCounters[] = {
      {"recordings", &Stats::recordings},       {"replays", &Stats::replays},
      {"eager_calls", &Stats::eager_calls},     {"aten_calls", &Stats::aten_calls},
      {"kernels_built", &Stats::kernels_built}, {"kernels_loaded", &Stats::kernels_loaded},
  };

  int64_t programs = 0;
  int64_t failed = 0;
  int64_t ill_conditioned = 0;
  int64_t replayed = 0;
  Stats totals;
};

TEST(Fuzz, CompiledStepsMatchPlainLibtorch) {
  const uint64_t first = std::stoull(setting("STOKER_FUZZ_FIRST", "0"));
  const uint64_t count = std::stoull(setting("STOKER_FUZZ_COUNT", std::to_string(kDefaultCount)));
  ASSERT_GT(count, 0U);
  torch::set_num_threads(1);
  const runtime::WarningLog quiet(runtime::WarningLog::kMute);

  const CrashReport crash_report;
  Summary summary;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    const Program program = program_of(seed);
    crash_report.running(program);
    const Verdict verdict = judge(program);
    summary.add(verdict);
    if (verdict.fault && summary.failed <= kFailuresToShrink) {
      const auto [smallest, fault] = shrink(program, *verdict.fault);
      ADD_FAILURE() << smallest << fault.text << "\nRun it alone with STOKER_FUZZ_FIRST=" << seed
                    << " STOKER_FUZZ_COUNT=1";
    } else if (verdict.fault) {
      std::cout << "seed " << seed << " fails too, at " << verdict.fault->text << '\n';
    }
  }
  summary.print();

  // The comparison proves little if it is waived, or if both sides ran eagerly.
  EXPECT_LE(summary.ill_conditioned, 1 + summary.programs / 100);
  if (count >= kDefaultCount && setting("STOKER_DISABLE", "0") == "0") {
    EXPECT_GT(summary.replayed, summary.programs / 2);
  }
}

}  // namespace
}  // namespace stoker::fuzz
