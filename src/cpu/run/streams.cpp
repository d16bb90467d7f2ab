#include "cpu/run/streams.h"

#include <algorithm>

namespace stoker::cpu {

void assign_streams(Stage& stage, const Chain& chain, const loops::LoweredGraph& lowered,
                    const Conditions& conditions) {
  // Enough to make the rounding of a count of steps negligible.
  constexpr int64_t kUnits = 48;
  std::vector<Command>& commands = stage.commands;
  const auto multiplies = [](const Command& command) {
    return command.product && command.extents.size() == 3;
  };
  for (Command& command : commands) {
    command.streams.clear();
    command.steps_per_unit = 0;
  }
  if (stage.tiling.tiles() == 1 || std::ranges::none_of(commands, multiplies)) {
    return;
  }
  // The first of each run of products fetches for all the steps up to the end of the next run.
  const auto starts_run = [&](size_t i) {
    return multiplies(commands[i]) && (i == 0 || !multiplies(commands[i - 1]));
  };
  size_t run = commands.size() - 1;
  while (!starts_run(run)) {
    --run;
  }
  // Until the first run is over, that is the last run of the tile before.
  size_t fetcher = run;
  bool is_of_next_tile = true;
  c10::SmallVector<loops::BufferId, 32> seen;
  for (size_t i = 0; i < commands.size(); ++i) {
    Command& command = commands[i];
    if (multiplies(command)) {
      run = starts_run(i) ? i : run;
      commands[run].steps_per_unit += command.product->steps(command.extents_of(kUnits)) / kUnits;
    } else if (i > 0 && multiplies(commands[i - 1])) {
      fetcher = run;
      is_of_next_tile = false;
    }
    for (size_t at = 0; at < command.addresses.size(); ++at) {
      const loops::BufferId buffer = command.step->accesses[at].buffer;
      // A smaller buffer is likely to be in a cache.
      if (chain.members[i].cut.periods[at] != 0 && command.addresses[at].per_unit != 0 &&
          lowered.buffers[buffer].bytes.at(conditions.values) > conditions.target.l2_bytes &&
          std::ranges::count(seen, buffer) == 0) {
        seen.push_back(buffer);
        commands[fetcher].streams.push_back({command.addresses[at], is_of_next_tile});
      }
    }
  }
}

void assign_next_weights(Plan& plan, const loops::LoweredGraph& lowered,
                         const Conditions& conditions) {
  Command* last = nullptr;
  for (Stage& stage : plan.stages) {
    Command& command = stage.commands.front();
    if (!command.product || stage.commands.size() > 1) {
      continue;
    }
    command.next_weight_bytes = 0;
    const loops::Access& b = command.step->accesses[loops::Product::B];
    const int64_t bytes = bytes_of(b, *command.step, conditions.values);
    if (last != nullptr && lowered.buffers[b.buffer].home == loops::Buffer::Home::Input &&
        bytes <= conditions.threads * conditions.target.l2_bytes / 3) {
      last->next_weight = command.addresses[loops::Product::B];
      last->next_weight_bytes = bytes;
    }
    last = &command;
  }
}

}  // namespace stoker::cpu
