#include "cpu/schedule/schedule.h"

#include <algorithm>

#include "cpu/schedule/waves.h"
#include "loops/allocation.h"

namespace stoker::cpu {
namespace {

std::vector<Schedule::LiveRange> find_lives(const std::vector<Chain>& chains,
                                            const loops::LoweredGraph& lowered) {
  std::vector<Schedule::LiveRange> live_ranges(lowered.buffers.size());
  for (int32_t c = 0; c < std::ssize(chains); ++c) {
    for (int32_t m = 0; m < std::ssize(chains[c].members); ++m) {
      const auto& [at, cut] = chains[c].members[m];
      const std::vector<loops::Access>& accesses = lowered.steps[at].accesses;
      for (size_t i = 0; i < accesses.size(); ++i) {
        if (accesses[i].buffer == loops::kNoBuffer) {
          continue;
        }
        const loops::Buffer& buffer = lowered.buffers[accesses[i].buffer];
        Schedule::LiveRange& range = live_ranges[accesses[i].buffer];
        if (range.first < 0) {
          range = {.first = c,
                   .is_private = buffer.home == loops::Buffer::Home::Arena,
                   .first_member = m};
        }
        const ir::Size period = chains[c].units != 1 ? cut.periods[i] : ir::Size(0);
        range.last_period = range.last != c || range.last_period == period ? period : ir::Size(0);
        range.last = c;
        range.last_member = m;
        range.is_private &= range.first == c && period == buffer.bytes;
      }
    }
  }
  return live_ranges;
}

/// A draw may start once its operands are computed and the draws before it are done. It may
/// always run beside the stages since the last draw, and before those as far as `kBytesAhead`
/// allows.
void schedule_draws(const loops::LoweredGraph& lowered, const Conditions& conditions,
                    Schedule& schedule) {
  // The masks of 32 million elements.
  constexpr int64_t kBytesAhead = int64_t{4} << 20;
  // By buffer: the chain after the last one that wrote it, other than by a draw.
  std::vector<int32_t> ready(lowered.buffers.size());
  std::vector<int64_t> bytes;
  size_t first_ahead = 0;
  int64_t bytes_ahead = 0;
  int32_t earliest = 0;
  for (int32_t c = 0; c < std::ssize(schedule.chains); ++c) {
    for (const Chain::Member& member : schedule.chains[c].members) {
      const loops::Step& step = lowered.steps[member.step];
      if (!step.is_draw()) {
        for (const loops::Access& access : step.accesses) {
          if (access.writes() && access.buffer != loops::kNoBuffer) {
            ready[access.buffer] = c + 1;
          }
        }
        continue;
      }
      const std::span results = std::span(step.accesses).last<2>();
      bytes_ahead +=
          bytes.emplace_back(lowered.buffers[results[0].buffer].bytes.at(conditions.values) +
                             lowered.buffers[results[1].buffer].bytes.at(conditions.values));
      for (; bytes_ahead > kBytesAhead && first_ahead < schedule.draws.size(); ++first_ahead) {
        bytes_ahead -= bytes[first_ahead];
        earliest = std::max(earliest, schedule.draws[first_ahead].own + 1);
      }
      for (const loops::Access& operand :
           std::span(step.accesses).first(step.accesses.size() - 2)) {
        earliest = conditions.threads > 1 ? std::max(earliest, ready[operand.buffer]) : c;
      }
      schedule.draws.push_back({earliest, c});
      for (const loops::Access& result : results) {
        schedule.live_ranges[result.buffer].first = earliest;
      }
    }
  }
}

int64_t peak_bytes(const Schedule& schedule, int32_t chain, const loops::LoweredGraph& lowered,
                   ir::SymbolValues values) {
  c10::SmallVector<loops::Allocation, 16> allocations;
  for (const loops::BufferId buffer : schedule.private_buffers[chain]) {
    const Schedule::LiveRange& range = schedule.live_ranges[buffer];
    allocations.push_back(
        {lowered.buffers[buffer].bytes.at(values), range.first_member, range.last_member});
  }
  const auto members = static_cast<int32_t>(schedule.chains[chain].members.size());
  return allocations.empty() ? 0 : std::ranges::max(loops::bytes_alive(allocations, members));
}

/// Whether `write` could go to the memory of `read`, as far as their step is concerned.
bool can_replace(const loops::Step& step, const loops::Access& read, const loops::Access& write) {
  if (step.is_product()) {
    return &read == &step.accesses.back() && read.map == write.map &&
           std::ranges::count(step.accesses, read.buffer, &loops::Access::buffer) == 1;
  }
  return std::ranges::all_of(step.accesses, [&](const loops::Access& other) {
    return other.buffer != read.buffer || (!other.writes() && in_lockstep(other, write));
  });
}

/// A result that takes the place of an operand needs no memory of its own, and no cache line is
/// fetched just to be overwritten.
void find_in_place_results(int32_t chain, int32_t member, const loops::LoweredGraph& lowered,
                           Schedule& schedule) {
  const loops::Step& step = lowered.steps[schedule.chains[chain].members[member].step];
  const bool is_alone = schedule.chains[chain].members.size() == 1;
  for (const loops::Access& write : step.accesses) {
    if (!write.writes()) {
      continue;
    }
    const Schedule::LiveRange& born = schedule.live_ranges[write.buffer];
    if (born.is_private || born.first != chain || born.first_member != member ||
        lowered.buffers[write.buffer].home == loops::Buffer::Home::Input ||
        std::ranges::count(step.accesses, write.buffer, &loops::Access::buffer) > 1) {
      continue;
    }
    const auto dies_here = [&](const loops::Access& read) {
      if (read.writes() || read.buffer == loops::kNoBuffer) {
        return false;
      }
      const loops::Buffer& buffer = lowered.buffers[read.buffer];
      const Schedule::LiveRange& range = schedule.live_ranges[read.buffer];
      return buffer.home == loops::Buffer::Home::Arena &&
             buffer.bytes == lowered.buffers[write.buffer].bytes && !range.is_private &&
             range.in_place_result == loops::kNoBuffer && range.last == chain &&
             range.last_member == member && (is_alone || range.last_period != 0) &&
             can_replace(step, read, write);
    };
    if (const auto read = std::ranges::find_if(step.accesses, dies_here);
        read != step.accesses.end()) {
      Schedule::LiveRange& old = schedule.live_ranges[read->buffer];
      old.in_place_result =
          born.in_place_result != loops::kNoBuffer ? born.in_place_result : write.buffer;
      schedule.live_ranges[old.in_place_result].first = old.first;
      schedule.live_ranges[old.in_place_result].first_member = -1;
    }
  }
}

}  // namespace

Schedule make_schedule(const loops::LoweredGraph& lowered, const Conditions& conditions) {
  Schedule schedule{.chains = form_chains(lowered, conditions)};
  for (Chain& chain : schedule.chains) {
    // A product that is alone in its chain does its own split between threads.
    if (chain.members.size() == 1 && lowered.steps[chain.members[0].step].is_product()) {
      chain.units = 1;
    }
  }
  schedule.live_ranges = find_lives(schedule.chains, lowered);
  schedule_draws(lowered, conditions, schedule);
  schedule.private_buffers.resize(schedule.chains.size());
  for (loops::BufferId buffer = 0; buffer < std::ssize(schedule.live_ranges); ++buffer) {
    if (schedule.live_ranges[buffer].is_private) {
      schedule.private_buffers[schedule.live_ranges[buffer].first].push_back(buffer);
    }
  }
  for (auto c = static_cast<int32_t>(schedule.chains.size()); c-- > 0;) {
    for (auto m = static_cast<int32_t>(schedule.chains[c].members.size()); m-- > 0;) {
      if (lowered.steps[schedule.chains[c].members[m].step].routine() == nullptr) {
        find_in_place_results(c, m, lowered, schedule);
      }
    }
  }
  form_waves(lowered, conditions, schedule);
  return schedule;
}

Tiling tiling_of(const Schedule& schedule, int32_t chain, const loops::LoweredGraph& lowered,
                 const Conditions& conditions) {
  return choose_tiling(schedule.chains[chain],
                       peak_bytes(schedule, chain, lowered, conditions.values), lowered,
                       conditions);
}

}  // namespace stoker::cpu
