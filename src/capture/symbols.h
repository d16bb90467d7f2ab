#pragma once

// The symbols of a recording, and which sizes become one. See Note [Recording sizes].

#include <compare>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "capture/refusal.h"
#include "ir/shape_env.h"

namespace stoker::capture {

/// Where a call meets an integer that may vary. It is the same in every recording of a function.
struct SizeSite {
  enum class Kind : uint8_t {
    /// Of the argument at position `owner`, along axis `index`.
    Size,
    Stride,
    /// The number in that argument, a 0-dim int64 tensor.
    Number,
    /// Found by an op, as the count of `nonzero` is. `owner` is a hash of the user's line, and
    /// `index` counts such sites there.
    Count,
  };
  Kind kind = Kind::Size;
  uint64_t owner = 0;
  int64_t index = 0;
  /// Of an argument that is sparse: which of its parts has the size or the stride, if not itself.
  std::optional<int> part;

  auto operator<=>(const SizeSite&) const = default;
};

/// Is told each site's value in this call, and says whether that is to be a symbol.
using Varies = std::function<bool(const SizeSite& site, int64_t value)>;

struct Symbols {
  /// A size that was a symbol until some code needed its value.
  struct Pin {
    Location where;
    /// Such as "aten::lstm". Empty for the host's own code.
    std::string op;
    ir::Size size;
    int64_t value = 0;
  };

  /// The hints and the guards.
  ir::ShapeEnv env;
  /// By symbol.
  std::vector<SizeSite> sites;
  /// By symbol: itself, or what it was found to equal. Only the metadata of arguments, guards and
  /// the host's tape still mention one of the latter kind.
  ir::Sizes replacements;
  /// How many come first that are the forward pass's, in the trace of a backward pass.
  size_t inherited = 0;
  std::vector<Pin> pins;
  /// The sites that were said to vary, be their value 0 or 1. Unset if none could.
  std::optional<std::set<SizeSite>> varying;

  size_t size() const { return sites.size(); }
  bool empty() const { return sites.empty(); }
  /// Whether the size has its value before the program runs.
  bool is_known_early(ir::Size size) const;
  /// Gives the symbols that were replaced their values, once the others have theirs.
  void complete(std::span<int64_t> values) const;
  /// Whether two recordings made the same symbols, and found the same ones equal.
  bool is_like(const Symbols& other) const {
    return sites == other.sites && replacements == other.replacements;
  }
  /// Whether the guard says no more than that a symbol equals its replacement.
  bool is_replacement(const ir::Guard& guard) const;
  /// Has another recording treat each site as this one did. May be null.
  Varies as_model() const;
};

/// Such as "size 1 of tensor argument 0".
std::string to_text(const SizeSite& site);
/// With a cause such as "aten::lstm pins size 1 of tensor argument 0".
Refusal as_refusal(const Symbols::Pin& pin, const Symbols& symbols);

}  // namespace stoker::capture
