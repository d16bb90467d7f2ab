#pragma once

#include <stoker/ir/type.h>

#include <complex>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace stoker::ir {

/// One argument of a dispatcher op. Dtypes, layouts and memory formats are integers, as they are in
/// a `c10::IValue`. A number where the schema wants a tensor is a wrapped Python number, and
/// `std::monostate` there is an undefined tensor.
struct Argument {
  /// The node's operand at this position.
  struct Operand {
    int index;
    /// The operand is a run-time scalar: an f64[] or i64[] whose element the op takes as it would a
    /// number written in this place.
    bool is_number = false;
    bool operator==(const Operand&) const = default;
  };
  /// An object with no portable form, such as a process group; `ivalue` points to a `c10::IValue`.
  /// A graph that holds one runs, but its text does not parse back.
  struct Opaque {
    std::shared_ptr<const void> ivalue;
    const void* identity;
    bool operator==(const Opaque& other) const { return identity == other.identity; }
  };
  using List = std::vector<Argument>;

  /// A `Size` is symbolic, and stands where the schema takes an integer.
  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, std::string, Device,
               Operand, Opaque, List, Size>
      value;

  /// Floats compare by their bits.
  bool operator==(const Argument& other) const;
};

/// What a call does beyond computing its results.
enum class Effect : uint8_t {
  /// Nothing: it may be removed, merged or repeated.
  None,
  /// It may fail, depending on its operands' values. Merged or repeated, but never removed.
  Check,
  /// It has side effects, as a collective or a custom op may. Runs exactly once, in order with
  /// other such calls, and after every check that precedes it.
  Ordered,
};

/// Where a call gets its random numbers. Unless `None`, the node's last operand is the source, and
/// no generator of the process is advanced.
enum class Randomness : uint8_t {
  None,
  /// u8[n], on the CPU: the state of a generator of the call's device, as `get_state` gives it. The
  /// state after the draw is the call's last result.
  State,
};

/// One leaf of what the op returns, with lists flattened.
struct Return {
  enum class Kind : uint8_t {
    Fresh,     ///< A new tensor, which is the next of the call's results.
    Ignored,   ///< Undefined, or an alias of an operand.
    Expected,  ///< A host value. The run fails unless it equals `expected`.
  };
  Kind kind = Kind::Fresh;
  Argument expected;
  bool operator==(const Return&) const = default;
};

/// A dispatcher op in functional form: it sees each operand in exactly the layout of its type, and
/// an operand that it mutates keeps its value while the new contents become a result.
struct CallSpec {
  /// Such as "aten::add".
  std::string name;
  std::string overload;
  /// In schema order, defaults included. A generator argument is always empty. A custom op may have
  /// one more, a list of what its kernel sees of the caller: the names of the modes that are on,
  /// autocast's dtypes, and the operands that require gradients.
  std::vector<Argument> arguments;
  std::vector<Return> returns;
  /// The operands that the op writes to.
  std::vector<int> mutated;
  /// All dense: the fresh returns, then the mutated operands, then the generator state. The run
  /// fails if the op returns other sizes or dtypes.
  std::vector<Type> results;
  Effect effect = Effect::Check;
  Randomness randomness = Randomness::None;
  /// Nothing may replace the op unless it gives the same bits. Calls that were recorded under
  /// `torch.use_deterministic_algorithms` have it, so that a replay rounds as a recording does.
  bool exact = false;
  /// The symbols that get their values from this call, as the count of `nonzero` does. Each is a
  /// size of a fresh result, or an expected return. No earlier node mentions it, and no backend
  /// gets such a call.
  std::vector<int> defines;

  bool operator==(const CallSpec&) const = default;
};

}  // namespace stoker::ir
