#pragma once

// Note [Sizes that the host computed]
// Deferral and compiled autograd come to a call after plain C++ code has turned its sizes into
// other integers: those of a view, the arguments of an op, the members of a node. Nothing says how.
// Each is therefore only *guessed* to be a polynomial in a few of the others, from the values that
// they had in some calls, and every later call is tested against the guess. So a wrong one costs a
// recording, and never a result. The sizes of what an op makes cannot be tested in time, and are
// not guessed: they come from its shape rule (Note [Recording sizes]).

#include <optional>
#include <span>
#include <vector>

#include "ir/shape_env.h"

namespace stoker::driver {

/// The integers of a call, and of all calls that are like it.
struct SizePattern {
  struct Formula {
    size_t position;
    ir::Size size;
  };

  /// Whether the call's integers fit. `values` is given those of the symbols that this adds.
  bool matches(std::span<const int64_t> given, ir::Dims& values) const {
    return is_exact() ? std::ranges::equal(integers, given)
                      : binds(given, values) && ir::first_failing(guards, values) == nullptr;
  }
  /// The same, but for the guards.
  bool binds(std::span<const int64_t> given, ir::Dims& values) const;
  bool is_exact() const { return formulas.empty(); }
  /// Null where the integer is a constant.
  const Formula* formula_at(size_t position) const;
  ir::Size operator[](size_t position) const;
  ir::Sizes slice(size_t first, size_t count) const;
  /// The integers of a call that matched.
  std::vector<int64_t> at(ir::SymbolValues values) const;

  /// Those of the call that it was made for.
  std::vector<int64_t> integers;
  /// By position.
  std::vector<Formula> formulas;
  /// Where each symbol that it adds gets its value.
  std::vector<size_t> sources;
  ir::Guards guards;
};

/// Guesses formulas for integers from their values in the present call and in some earlier ones.
class SizeGuesser {
 public:
  /// An integer's value in each call, the present one first.
  using Column = c10::SmallVector<int64_t, 12>;

  explicit SizeGuesser(size_t calls) : values_(calls) {}

  /// Of the symbols so far. Whoever finds more of them adds their values for every call.
  ir::Dims& values_in(size_t call) { return values_[call]; }
  void drop_call(size_t call);

  /// Lets later formulas be built from this size, and before any that was offered earlier.
  void offer(ir::Size size);
  /// Gives `pattern` a formula for the integer if it varies, with a new symbol if it must. Such an
  /// integer is at least 2 in every call.
  void guess(SizePattern& pattern, size_t position, const Column& column);

 private:
  struct Known {
    ir::Size size;
    Column column;
  };
  using Guess = std::optional<ir::Size>;

  Guess as_product(const Column& column, int factors, bool may_shift) const;
  Guess as_shifted(const Column& column) const;

  /// By call.
  std::vector<ir::Dims> values_;
  /// The latest first.
  std::vector<Known> known_;
};

}  // namespace stoker::driver
