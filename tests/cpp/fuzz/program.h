#pragma once

// A random training step, as data.
//
// Every program trains the same small network. Its statements stand at points of that step, and
// each is a row of a table in a *_statements.cpp file, with operands. Any statement may be left
// out, and the rest is still a valid program, which is how a failure is shrunk.

#include <array>
#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::fuzz {

class Trainer;

/// Where a statement stands, in the order of execution. One at `kBackward` or `kUpdate` may take
/// the place of the usual backward pass or update.
enum Point : unsigned {
  kBeforeCall,
  kBeforeForward,
  kInForward,
  kAfterForward,
  kBackward,
  kAfterBackward,
  kUpdate,
  kAfterUpdate,
  kAfterCall,
};
inline constexpr std::array kPointNames = {
    "before the call",   "before the forward", "in the forward",
    "after the forward", "as the backward",    "after the backward",
    "as the update",     "after the update",   "after the call"};

/// A set of points, one bit for each.
using Points = unsigned;

template <class... Each>
constexpr Points only(Each... points) {
  return ((1U << points) | ...);
}
inline constexpr Points kForward = only(kBeforeForward, kInForward);
inline constexpr Points kInside = kForward | only(kAfterForward, kAfterBackward, kAfterUpdate);
inline constexpr Points kAnywhere = kInside | only(kBeforeCall, kAfterCall);

/// The tensor that a statement reads or writes, if it can work on any.
enum class Subject { Value, Loss, Input, Weight, Bias, Gradient, Buffer, Carried };
inline constexpr std::array kSubjectNames = {"value", "loss",     "input",  "weight",
                                             "bias",  "gradient", "buffer", "carried"};

enum class Algorithm { Sgd, Adam, AdamW, RmsProp, Adagrad, DerivedSgd };
inline constexpr std::array kAlgorithmNames = {"SGD",     "Adam",    "AdamW",
                                               "RMSprop", "Adagrad", "a subclass of SGD"};

struct StatementKind {
  std::string_view name;
  Points points;
  void (*run)(Trainer&);
  /// Runs before the first call, if it is not null.
  void (*prepare)(Trainer&) = nullptr;
};

struct Statement {
  const StatementKind* kind;
  Point point;
  /// Where its second half runs, if it has one. Never before `point`.
  Point later;
  Subject subject;
  /// For each call: whether it runs, and its number, from 0 to 2.
  std::vector<bool> runs;
  std::vector<double> numbers;
};

struct OptimizerChoice {
  Algorithm algorithm;
  /// From 0 to 2: the higher, the more of its options are on.
  int extras;
  bool called_virtually;
};

struct Program {
  uint64_t seed;
  int calls;
  /// For each call: the size of its batch.
  std::vector<int64_t> rows;
  std::string backend;
  /// Only the forward is compiled. The backward pass and the update run outside.
  bool forward_only;
  bool lists_modules;
  bool lists_optimizers;
  /// The whole state is compared after every call, and not only after the last.
  bool watched;
  bool batch_norm;
  bool dropout;
  /// `zero_grad` is called on reaching this point.
  Point zeroes;
  bool sets_to_none;
  std::vector<OptimizerChoice> optimizers;
  std::vector<Statement> statements;
};

Program generate_program(uint64_t seed);

std::ostream& operator<<(std::ostream& out, const Program& program);

}  // namespace stoker::fuzz
