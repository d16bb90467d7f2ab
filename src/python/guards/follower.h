#pragma once

// What an instruction means for the values of the tape. See Note [Following values].

#include <optional>
#include <span>

#include "python/guards/instruction.h"

namespace stoker::python {

/// See `follow_values`.
using Followed = std::optional<Continuation>;

inline Followed no_values(const Instruction& /*instruction*/) { return std::nullopt; }

struct Follower {
  Followed (*follow)(const Instruction&) = no_values;
  /// See `Shadow::Flight`.
  int pushes = 1;
  /// Whether it has nothing to do in a frame with no shadows.
  bool only_moves = false;
};

/// For the instructions that move values, among slots and in and out of containers.
std::span<const InstructionRow<Follower>> moving_followers();
/// For those that test them or compute with them, and so go on the tape.
std::span<const InstructionRow<Follower>> computing_followers();

inline Shadow& shadow_of(const Instruction& it) { return it.reader.tape().shadow(); }
inline Operand operand_at(const Instruction& it, int depth) {
  return it.reader.tape().operand_at(it.slot(depth));
}
/// The same, and the slot's shadow is now the caller's to see to.
inline Operand take_at(const Instruction& it, int depth) {
  const Operand operand = operand_at(it, depth);
  shadow_of(it).take(&it.slot(depth));
  return operand;
}

/// The instruction stores the slot's object, or gives it to a Python function at `position`.
inline void pass_stored(const Instruction& it, int depth, Py_ssize_t position) {
  if (const Operand stored = shadow_of(it).take(&it.slot(depth)); stored.is_value()) {
    shadow_of(it).flight().passed.push_back(
        {.operand = stored, .position = position, .may_be_stored = true});
  }
}

}  // namespace stoker::python
