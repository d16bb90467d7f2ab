#pragma once

// Note [The tape]
// A replay skips the user's code, but not all that it computes is constant. The tape is the part
// that varies: a straight line of instructions on Python objects, each of which gives one *value*.
// Values start at places that vary, at arrays, at numbers read from tensors and at host calls. They
// end in guards, in the program's arguments, in stores and in the call's result. Every operation is
// CPython's own, so its meaning is Python's.
//
// The program runs in one piece, so the tape has two parts. The *prologue* has all that can be done
// before the program, and every guard. The *epilogue* has what depends on the program's results,
// and the effects that must wait until nothing can fail any more. Its values are called *late*. A
// late number that steers the code or reaches an op is also computed inside the program.
//
// Note [Host calls]
// A call with an effect is made once for each call of the function, in eager's order.
//  - In the prologue, if nothing comes before it that could fail or that it could see. Its result
//    is logged. If a later guard or check fails, the next attempt is given that result in place of
//    the call, and until then does not see what the call changed.
//  - A draw from a known generator may also pass ops, since it can be undone.
//  - Otherwise in the epilogue, after the stores that precede it, if no op overwrites what it is
//    given. Code that is not known may read or change anything, so the ops that follow it
//    may use only what the call has made, and what the function reads after it is read anew.
// A recording that fits none of these is refused.
//
// Note [Sizes in Python]
// The user's code never sees a `torch.SymInt`. A size that varies is a plain int, and a value of
// the tape that a shadow follows, in a `torch.Size` as in any tuple.
//  - Where an instruction asks a tensor for it, the tape knows which size the result is. On any
//  other
//    way into Python, it is pinned (snapshot/sym_ints.h).
//  - Integer arithmetic on sizes gives sizes, and a comparison leaves a guard with the recording,
//  so
//    neither costs a replay anything. All else is an ordinary call on the tape, for which a replay
//    loads the size from its symbols: in the prologue, if the arguments give them.
//  - An op that takes a `SymInt` is given one in place of the int, for that call alone. Any other
//    int of the tape becomes a symbol there (guards/size_lending.h).

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/scalars.h"
#include "python/snapshot/recipe.h"
#include "python/snapshot/snapshot.h"

namespace stoker::python {

/// The position of an instruction on the tape.
using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;

/// What a call does, besides computing its result from constants.
enum class Effect : uint8_t {
  kNone,
  /// It reads arrays or containers that may change.
  kReadsData,
  /// It appends to a container, or the like.
  kChangesContainer,
  // The rest are logged, if the prologue makes them.
  kReadsClock,
  kDraws,
  kWritesArray,
  kUnknown,
};

struct Tape {
  enum class Op : uint8_t {
    /// The object that the guards found at `entry`.
    kLoad,
    /// (owner) What is in its place `accessor` by now.
    kReload,
    /// The number in the program's result `index`, as a `type`.
    kItem,
    /// (constant) The int that `size` is. The operand is what it was in the recording.
    kSize,
    /// (callable, arguments...) In the prologue it must give a `type`, and if `entry` is set,
    /// something that the guards from there on accept.
    kCall,
    /// (value, constant) The two are equal.
    kExpect,
    /// (value, value) The two are one object.
    kExpectSame,
    /// (tensor or number) The program's next argument. A number becomes a 0-dim tensor.
    kArgument,
    /// (owner, value) Writes the place `accessor`, of the object at `entry`.
    kStore,
  };

  struct Instruction {
    Op op;
    bool is_late = false;
    c10::SmallVector<Recipe::PieceId, 3> operands;
    EntryId entry = kNoEntry;
    Accessor accessor;
    int32_t index = 0;
    PyTypeObject* type = nullptr;
    ir::Size size;
    Line line;
    /// The name of the hyperparameter that an argument is, or whose range a guard is on. May be
    /// null.
    PyObject* label = nullptr;
    /// Whether it cannot fail, and so is left out if nothing needs its value.
    bool is_total = false;
    /// Whether it is a size, or has one among its sources.
    bool mentions_sizes = false;

    // For a call.
    Effect effect = Effect::kNone;
    std::optional<ir::ScalarOp> scalar;
    /// A tuple that names the last arguments, or null.
    PyObject* keywords = nullptr;
    /// Makes the call as if from the user's line, which logs and warnings cite. May be null.
    PyObject* caller = nullptr;
    /// For a draw that an attempt undoes when it fails.
    bool is_speculative = false;
    /// Whether it is the first in the epilogue to run code that is not known.
    bool is_barrier = false;
    /// For unknown code: whether it must give an array that nothing else can reach.
    bool gives_own_array = false;
    /// Whether it puts its last operand, which the call has made, in a container.
    bool inserts_fresh = false;
    /// How many entries the snapshot had.
    EntryId entries_before = 0;
    /// For unknown code in the epilogue: the places that the function relies on after it, as the
    /// values of their owners and their entries. An owner's own entry stands for its length.
    std::vector<std::pair<ValueId, EntryId>> relied_on;

    bool is_logged() const { return !is_late && !is_speculative && effect >= Effect::kReadsClock; }
  };

  /// An array that the tape uses out of turn with the ops.
  struct Array {
    ValueId value;
    bool is_written;
  };

  /// Builds the operands, the call's result and its deferred work.
  Recipe recipe;
  std::vector<Instruction> instructions;
  /// The loads by stage, and the other instructions that are needed.
  std::vector<std::vector<ValueId>> loads;
  std::vector<ValueId> prologue;
  std::vector<ValueId> epilogue;
  std::vector<Array> arrays;

  Recipe::PieceId result = 0;
  /// Each builds a tuple of a function, its arguments and its keywords.
  std::vector<Recipe::PieceId> deferred;
  /// How many tensors the program has to deliver.
  size_t tensors = 0;
  /// Whether anything varies, so that a rerun has to be told what it was.
  bool varies = false;
};

}  // namespace stoker::python
