#pragma once

#include <cstdint>

namespace stoker::capture {

/// What a piece of eager code does, in counts that are the same on every run and every machine.
struct Work {
  /// Tensor ops that ran eagerly, views included, and the bytes that they made.
  int64_t ops = 0;
  int64_t bytes = 0;
  /// Ops that programs ran in place of eager code.
  int64_t replayed_ops = 0;
  /// Autograd nodes that were made, and that a backward pass will have to run.
  int64_t nodes = 0;
  /// Calls of the host's functions.
  int64_t calls = 0;

  Work operator-(const Work& earlier) const {
    return {ops - earlier.ops, bytes - earlier.bytes, replayed_ops - earlier.replayed_ops,
            nodes - earlier.nodes, calls - earlier.calls};
  }
};

/// How far a recording has come.
struct Progress {
  Work work;
  int64_t backward_passes = 0;
  /// Numbers that the host has read from tensors.
  int64_t reads = 0;
  /// The host's instructions that were traced, and the places and tensors that need a guard.
  int64_t instructions = 0;
  int64_t guards = 0;
  /// The host's integers that became symbols.
  int64_t integers = 0;
  /// Whether it is known that the recording will not be replayed.
  bool is_refused = false;
};

}  // namespace stoker::capture
