#include "cpu/schedule/schedule.h"

#include <algorithm>

#include "cpu/schedule/packing.h"

namespace stoker::cpu {
namespace {

std::vector<Schedule::Life> find_lives(const std::vector<Chain>& chains, const Program& program) {
  std::vector<Schedule::Life> lives(program.buffers.size());
  for (int32_t c = 0; c < std::ssize(chains); ++c) {
    for (int32_t m = 0; m < std::ssize(chains[c].members); ++m) {
      const auto& [at, cut] = chains[c].members[m];
      const std::vector<Access>& accesses = program.steps[at].accesses;
      for (size_t i = 0; i < accesses.size(); ++i) {
        if (accesses[i].buffer == kNoBuffer) {
          continue;
        }
        const Buffer& buffer = program.buffers[accesses[i].buffer];
        Schedule::Life& life = lives[accesses[i].buffer];
        if (life.first < 0) {
          life = {.first = c, .is_private = buffer.home == Buffer::Home::Arena, .first_member = m};
        }
        const int64_t period = chains[c].units > 1 ? cut.periods[i] : 0;
        life.last_period = life.last != c || life.last_period == period ? period : 0;
        life.last = c;
        life.last_member = m;
        life.is_private &= life.first == c && period == buffer.bytes;
      }
    }
  }
  return lives;
}

/// A draw may start once its state is there and the draws before it are done. It may always run
/// beside the stages since the last draw, and before those as far as `kBytesAhead` allows.
void schedule_draws(const Program& program, const Machine& machine, Schedule& schedule) {
  // The masks of 32 million elements.
  constexpr int64_t kBytesAhead = int64_t{4} << 20;
  // By buffer: the chain after the last one that wrote it, other than by a draw.
  std::vector<int32_t> ready(program.buffers.size());
  std::vector<int64_t> bytes;
  size_t first_ahead = 0;
  int64_t bytes_ahead = 0;
  int32_t earliest = 0;
  for (int32_t c = 0; c < std::ssize(schedule.chains); ++c) {
    for (const Chain::Member& member : schedule.chains[c].members) {
      const Step& step = program.steps[member.step];
      if (step.draw() == nullptr) {
        for (const Access& access : step.accesses) {
          if (access.writes() && access.buffer != kNoBuffer) {
            ready[access.buffer] = c + 1;
          }
        }
        continue;
      }
      const std::span results = std::span(step.accesses).subspan(1);
      bytes_ahead += bytes.emplace_back(program.buffers[results[0].buffer].bytes +
                                        program.buffers[results[1].buffer].bytes);
      for (; bytes_ahead > kBytesAhead && first_ahead < schedule.draws.size(); ++first_ahead) {
        bytes_ahead -= bytes[first_ahead];
        earliest = std::max(earliest, schedule.draws[first_ahead].own + 1);
      }
      earliest = machine.threads > 1 ? std::max(earliest, ready[step.accesses[0].buffer]) : c;
      schedule.draws.push_back({earliest, c});
      for (const Access& result : results) {
        schedule.lives[result.buffer].first = earliest;
      }
    }
  }
}

int64_t peak_bytes(const Schedule& schedule, size_t chain, const Program& program) {
  std::vector<Lease> leases;
  for (const BufferId buffer : schedule.private_buffers[chain]) {
    const Schedule::Life& life = schedule.lives[buffer];
    leases.push_back({program.buffers[buffer].bytes, life.first_member, life.last_member});
  }
  const auto members = static_cast<int32_t>(schedule.chains[chain].members.size());
  return std::ranges::max(bytes_alive(leases, members));
}

/// Whether `write` could go to the memory of `read`, as far as their step is concerned.
bool can_replace(const Step& step, const Access& read, const Access& write) {
  if (step.is_product()) {
    return &read == &step.accesses.back() && read.map == write.map &&
           std::ranges::count(step.accesses, read.buffer, &Access::buffer) == 1;
  }
  return std::ranges::all_of(step.accesses, [&](const Access& other) {
    return other.buffer != read.buffer || (!other.writes() && in_lockstep(other, write));
  });
}

/// A result that takes the place of an operand needs no memory of its own, and no cache line is
/// fetched just to be overwritten.
void find_heirs(int32_t chain, int32_t member, const Program& program, Schedule& schedule) {
  const Step& step = program.steps[schedule.chains[chain].members[member].step];
  const bool is_alone = schedule.chains[chain].members.size() == 1;
  for (const Access& write : step.accesses) {
    if (!write.writes()) {
      continue;
    }
    const Schedule::Life& born = schedule.lives[write.buffer];
    if (born.is_private || born.first != chain || born.first_member != member ||
        program.buffers[write.buffer].home == Buffer::Home::Input ||
        std::ranges::count(step.accesses, write.buffer, &Access::buffer) > 1) {
      continue;
    }
    const auto dies_here = [&](const Access& read) {
      if (read.writes() || read.buffer == kNoBuffer) {
        return false;
      }
      const Buffer& buffer = program.buffers[read.buffer];
      const Schedule::Life& life = schedule.lives[read.buffer];
      return buffer.home == Buffer::Home::Arena &&
             buffer.bytes == program.buffers[write.buffer].bytes && !life.is_private &&
             life.heir == kNoBuffer && life.last == chain && life.last_member == member &&
             (is_alone || life.last_period != 0) && can_replace(step, read, write);
    };
    if (const auto read = std::ranges::find_if(step.accesses, dies_here);
        read != step.accesses.end()) {
      Schedule::Life& old = schedule.lives[read->buffer];
      old.heir = born.heir != kNoBuffer ? born.heir : write.buffer;
      schedule.lives[old.heir].first = old.first;
      schedule.lives[old.heir].first_member = -1;
    }
  }
}

}  // namespace

Schedule make_schedule(const Program& program, const Machine& machine) {
  Schedule schedule{.chains = form_chains(program, machine)};
  for (Chain& chain : schedule.chains) {
    // A product that is alone knows best how to use the threads.
    if (chain.members.size() == 1 && program.steps[chain.members[0].step].is_product()) {
      chain.units = 1;
    }
  }
  schedule.lives = find_lives(schedule.chains, program);
  schedule_draws(program, machine, schedule);
  schedule.private_buffers.resize(schedule.chains.size());
  for (BufferId buffer = 0; buffer < std::ssize(schedule.lives); ++buffer) {
    if (schedule.lives[buffer].is_private) {
      schedule.private_buffers[schedule.lives[buffer].first].push_back(buffer);
    }
  }
  for (size_t c = 0; c < schedule.chains.size(); ++c) {
    schedule.tilings.push_back(
        choose_tiling(schedule.chains[c], peak_bytes(schedule, c, program), program, machine));
  }
  for (auto c = static_cast<int32_t>(schedule.chains.size()); c-- > 0;) {
    for (auto m = static_cast<int32_t>(schedule.chains[c].members.size()); m-- > 0;) {
      if (program.steps[schedule.chains[c].members[m].step].routine() == nullptr) {
        find_heirs(c, m, program, schedule);
      }
    }
  }
  return schedule;
}

}  // namespace stoker::cpu
