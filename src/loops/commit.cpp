#include "loops/commit.h"

#include <algorithm>
#include <numeric>

#include "loops/loop_nest.h"

namespace stoker::loops {
namespace {

const Access& source_of(const Step& commit) { return commit.accesses.front(); }
const Access& target_of(const Step& commit) { return commit.accesses.back(); }

/// Whether a step could write to `old` what it writes to `fresh`, while it reads `old`.
bool can_overwrite(const Step& step, BufferId old, BufferId fresh) {
  if (step.is_draw()) {
    return false;  // It may run ahead of the checks.
  }
  for (const Access& read : step.accesses) {
    for (const Access& write : step.accesses) {
      if (read.buffer == old && write.buffer == fresh &&
          (step.loop() == nullptr || !in_lockstep(read, write))) {
        return false;
      }
    }
  }
  return true;
}

/// What was a copy into a staging buffer may now store each element over itself.
void drop_redundant_stores(Step& step) {
  bool dropped = false;
  for (Access& write : step.accesses) {
    if (write.mode != Access::Mode::Write) {
      continue;
    }
    const Instruction& value = step.loop()->body[write.value];
    const auto writes_there = [&](const Access& a) {
      return a.writes() && a.buffer == write.buffer;
    };
    if (value.kind == Instruction::Kind::Load &&
        step.accesses[value.access].buffer == write.buffer &&
        in_lockstep(step.accesses[value.access], write) &&
        std::ranges::count_if(step.accesses, writes_there) == 1) {
      write.mode = Access::Mode::Read;
      dropped = true;
    }
  }
  if (dropped) {
    prune(step);
  }
}

}  // namespace

void postpone_new_contents(LoweredGraph& lowered) {
  std::vector<Step>& steps = lowered.steps;
  const int32_t count = lowered.first_safe_step();
  const Dependencies dependencies(lowered);

  std::vector<bool> is_urgent(steps.size());
  for (int32_t at = count - 1; at >= 0; --at) {
    is_urgent[at] = steps[at].can_fail() || std::ranges::any_of(dependencies.after[at], [&](int s) {
                      return is_urgent[s];
                    });
  }
  std::vector<bool> is_staged(lowered.buffers.size());
  for (const Step& commit : lowered.commits) {
    is_staged[source_of(commit).buffer] = true;
  }

  std::vector<bool> is_late(steps.size());
  std::vector<Step> late;
  int32_t early = 0;
  for (int32_t at = 0; at < count; ++at) {
    const auto stages = [&](const Access& a) {
      return a.writes() && a.buffer != kNoBuffer && is_staged[a.buffer];
    };
    is_late[at] = !is_urgent[at] &&
                  (std::ranges::any_of(steps[at].accesses, stages) ||
                   std::ranges::any_of(dependencies.before[at], [&](int s) { return is_late[s]; }));
    if (is_late[at]) {
      late.push_back(std::move(steps[at]));
    } else {
      std::swap(steps[early++], steps[at]);
    }
  }
  std::ranges::move(late, steps.begin() + early);
}

void commit_writes(LoweredGraph& lowered) {
  if (lowered.commits.empty()) {
    return;
  }
  std::vector<Step>& steps = lowered.steps;
  const int32_t first_safe = lowered.first_safe_step();

  std::vector<int32_t> first_use(lowered.buffers.size(), -1);
  std::vector<int32_t> last_use(lowered.buffers.size(), -1);
  for (int32_t at = 0; at < std::ssize(steps); ++at) {
    for (const Access& access : steps[at].accesses) {
      if (access.buffer != kNoBuffer) {
        first_use[access.buffer] = first_use[access.buffer] < 0 ? at : first_use[access.buffer];
        last_use[access.buffer] = at;
      }
    }
  }

  std::vector<BufferId> renamed(lowered.buffers.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  for (Step& commit : std::exchange(lowered.commits, {})) {
    const BufferId staged = source_of(commit).buffer;
    const BufferId input = target_of(commit).buffer;
    const int32_t birth = first_use[staged];
    if (source_of(commit).map == target_of(commit).map && birth >= first_safe &&
        birth >= last_use[input] && can_overwrite(steps[birth], input, staged)) {
      renamed[staged] = input;
    } else {
      steps.push_back(std::move(commit));
    }
  }
  for (Step& step : steps) {
    for (Access& access : step.accesses) {
      access.buffer = access.buffer == kNoBuffer ? kNoBuffer : renamed[access.buffer];
    }
    if (step.loop() != nullptr) {
      drop_redundant_stores(step);
    }
  }
  std::erase_if(steps, [](Step& step) { return step.loop() && step.accesses.empty(); });
}

}  // namespace stoker::loops
