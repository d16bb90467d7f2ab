#pragma once

// The values that symbols have on this thread, and the guards that questions about them leave. See
// Note [Sizes].

#include <stoker/errors.h>
#include <stoker/ir/size.h>

#include <optional>
#include <string>
#include <vector>

#include "ir/polynomial.h"

namespace stoker::ir {

/// A condition on symbols.
struct Guard {
  enum class Kind : uint8_t { Zero, NonZero, NonNegative };
  Kind kind = Kind::Zero;
  Size size;

  bool holds(SymbolValues values) const {
    const int64_t value = size.at(values);
    return kind == Kind::Zero ? value == 0 : kind == Kind::NonZero ? value != 0 : value >= 0;
  }
  bool operator==(const Guard&) const = default;
};
using Guards = std::vector<Guard>;

/// Such as "s0 >= 201".
std::string to_text(const Guard& guard);
inline void hash_append(Hasher& hasher, const Guard& guard) { hasher.add(guard.kind, guard.size); }
/// Null if all hold.
const Guard* first_failing(const Guards& guards, SymbolValues values);

/// Thrown where the compiler converts a symbolic size to an integer. Whoever can do without that
/// code catches it: a lowering leaves its op to ATen, and the driver makes the symbols constants.
class NeedsConstant : public InternalError {
 public:
  explicit NeedsConstant(Size wanted);
  Size size;
};

/// Symbols with their hints, and all that has been assumed of them.
class ShapeEnv {
 public:
  ShapeEnv() = default;
  explicit ShapeEnv(SymbolValues hints) : hints_(hints.begin(), hints.end()) {}

  /// `hint` is at least 2.
  Size add_symbol(int64_t hint);
  SymbolValues hints() const { return hints_; }
  bool empty() const { return hints_.empty(); }
  const Guards& guards() const { return guards_; }

  /// The guard holds for the hints. One that is evident or implied is left out.
  void assume(Guard guard);
  /// The answers for the hints, which are guarded.
  bool is_equal(Size a, Size b);
  bool is_less(Size a, Size b);
  int64_t pin(Size size);

 private:
  std::vector<int64_t> hints_;
  Guards guards_;
};

/// While one lives, this thread's symbols have these values. Scopes nest, and the innermost counts.
class SizeScope {
 public:
  enum class Pins : uint8_t { Refused, Allowed };

  /// For work that is to hold for other values too, such as compiling. `env` gets its guards.
  explicit SizeScope(ShapeEnv& env, Pins pins = Pins::Refused);
  /// For a run, where every size is simply its value.
  explicit SizeScope(SymbolValues values);
  SizeScope(const SizeScope&) = delete;
  SizeScope& operator=(const SizeScope&) = delete;
  ~SizeScope();

  /// Those of the innermost scope. None outside any.
  static SymbolValues values();
  /// Null in a run, and outside any scope.
  static ShapeEnv* env();

 private:
  friend class Size;

  ShapeEnv* env_ = nullptr;
  Pins pins_ = Pins::Allowed;
  SymbolValues values_;
  SizeScope* outer_;
};

/// Unlike `==`, this gives the answer for the hints, and leaves a guard.
bool guard_equal(Size a, Size b);

}  // namespace stoker::ir
