#pragma once

#include "cpu/schedule/tiling.h"

namespace stoker::cpu {

/// When the steps of a `LoweredGraph` run, and along which axes they are cut into tiles.
struct Schedule {
  struct LiveRange {
    /// Chains.
    int32_t first = -1;
    int32_t last = -1;
    /// Whether one chain uses the buffer, tile by tile. Each thread then has memory for one tile of
    /// it, from member `first_member` to `last_member`, and the whole never exists.
    bool is_private = false;
    int32_t first_member = 0;
    int32_t last_member = 0;
    /// The period that all accesses of the last chain have, or 0.
    ir::Size last_period = 0;
    /// The buffer whose memory this one uses, because a step turns this one into that one, element
    /// by element, and nothing reads it afterwards. The live range of that buffer then covers both.
    loops::BufferId in_place_result = loops::kNoBuffer;
  };

  /// The chain at which a draw may start, and its own. See Note [Drawing ahead].
  struct Draw {
    int32_t earliest;
    int32_t own;
  };

  /// Chains, both included. See Note [Waves].
  struct Wave {
    int32_t first;
    int32_t last;
  };

  std::vector<Chain> chains;
  /// By chain. One that is in none is a wave of its own.
  std::vector<Wave> waves;
  /// In order.
  std::vector<Draw> draws;
  /// By chain.
  std::vector<std::vector<loops::BufferId>> private_buffers;
  /// By buffer.
  std::vector<LiveRange> live_ranges;
};

Schedule make_schedule(const loops::LoweredGraph& lowered, const Conditions& conditions);

/// The tiles of one of its chains. The symbols may have other values than it was made for.
Tiling tiling_of(const Schedule& schedule, int32_t chain, const loops::LoweredGraph& lowered,
                 const Conditions& conditions);

}  // namespace stoker::cpu
