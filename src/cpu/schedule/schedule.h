#pragma once

#include "cpu/schedule/tiling.h"

namespace stoker::cpu {

/// When a program's steps run, and on which tiles.
struct Schedule {
  struct Life {
    /// Chains.
    int32_t first = -1;
    int32_t last = -1;
    /// Whether one chain uses the buffer, tile by tile. Each thread then has room for one tile of
    /// it, from member `first_member` to `last_member`, and the whole never exists.
    bool is_private = false;
    int32_t first_member = 0;
    int32_t last_member = 0;
    /// The period that all accesses of the last chain have, or 0.
    int64_t last_period = 0;
    /// The buffer whose memory this one uses, because a step turns this one into that one, element
    /// by element, and nothing reads it afterwards. The heir's life then covers both.
    BufferId heir = kNoBuffer;
  };

  /// The chains between which a draw runs. See Note [Drawing ahead].
  struct Draw {
    int32_t earliest;
    int32_t own;
  };

  std::vector<Chain> chains;
  /// In order.
  std::vector<Draw> draws;
  /// By chain.
  std::vector<Tiling> tilings;
  std::vector<std::vector<BufferId>> private_buffers;
  /// By buffer.
  std::vector<Life> lives;
};

Schedule make_schedule(const Program& program, const Machine& machine);

}  // namespace stoker::cpu
