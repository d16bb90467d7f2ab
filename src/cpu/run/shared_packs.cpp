#include "cpu/run/shared_packs.h"

#include <algorithm>

namespace stoker::cpu {
namespace {

/// A product that is alone in its stage and has more rows than this packs its `b` in a small share
/// of its time.
constexpr int64_t kFewRows = 256;
/// In stages. A packed copy serves the steps of an unrolled loop, but is not kept for a distant
/// one.
constexpr int32_t kMostPackReuseDistance = 16;

/// Of two products without a batch that read the same buffer.
bool have_one_b(const loops::Step& x, const loops::Step& y) {
  return x.accesses[loops::Product::B] == y.accesses[loops::Product::B] &&
         x.extents[1] == y.extents[1] && x.extents[2] == y.extents[2];
}

bool gains_from_packing(const Command& command, const Stage& stage) {
  return command.product->packed_bytes() > 0 &&
         (stage.commands.size() > 1 || command.extents[0] <= kFewRows);
}

}  // namespace

SharedPacks::SharedPacks(const loops::LoweredGraph& lowered, const Schedule& schedule) {
  struct Matrix {
    const loops::Step* step;
    int32_t first_reader;
    int32_t last_stage;
  };
  // By buffer: what has been read of it lately, and since it was last written.
  std::vector<std::vector<Matrix>> read(lowered.buffers.size());
  const auto add_reader = [&](const loops::Step& step, int32_t stage, int32_t command) {
    std::vector<Matrix>& known = read[step.accesses[loops::Product::B].buffer];
    std::erase_if(known, [&](Matrix m) { return stage - m.last_stage > kMostPackReuseDistance; });
    auto same = std::ranges::find_if(known, [&](Matrix m) { return have_one_b(*m.step, step); });
    if (same == known.end()) {
      same = known.insert(same, {&step, static_cast<int32_t>(readers_.size())});
    }
    same->last_stage = stage;
    readers_.push_back({stage, command, same->first_reader});
  };
  for (int32_t at = 0; at < std::ssize(schedule.chains); ++at) {
    const std::vector<Chain::Member>& members = schedule.chains[at].members;
    for (int32_t i = 0; i < std::ssize(members); ++i) {
      const loops::Step& step = lowered.steps[members[i].step];
      if (step.is_product() && step.rank() == 3 &&
          (members.size() == 1 || members[i].cut.axis == 0)) {
        add_reader(step, at, i);
      }
      for (const loops::Access& access : step.accesses) {
        if (access.writes() && access.buffer != loops::kNoBuffer) {
          read[access.buffer].clear();
        }
      }
    }
  }
}

void SharedPacks::bind(Plan& plan) const {
  /// The readers of one packed copy so far. It is made as soon as a second tile would read it.
  struct Group {
    Command* first = nullptr;
    int32_t first_stage = 0;
    int32_t last_stage = 0;
  };
  // By first reader.
  c10::SmallVector<Group, 32> groups(readers_.size());
  for (const Reader& reader : readers_) {
    Stage& stage = plan.stages[reader.stage];
    stage.packs.clear();
    stage.commands[reader.command].packed = {};
  }
  for (const Reader& reader : readers_) {
    Stage& stage = plan.stages[reader.stage];
    Command& command = stage.commands[reader.command];
    if (!gains_from_packing(command, stage)) {
      continue;
    }
    Group& group = groups[reader.first];
    if (group.first == nullptr || reader.stage - group.last_stage > kMostPackReuseDistance) {
      group = {&command, reader.stage};
    }
    group.last_stage = reader.stage;
    Command& first = *group.first;
    if (&first == &command && stage.tiling.tiles() == 1) {
      continue;
    }
    if (first.packed.base == kNullBase) {
      first.packed = plan.allocate({first.product->packed_bytes(), group.first_stage});
      plan.stages[group.first_stage].packs.push_back(
          {*first.product, first.addresses[loops::Product::B], first.packed});
    }
    command.packed = first.packed;
    plan.allocation_at(first.packed).last = reader.stage;
  }
}

}  // namespace stoker::cpu
