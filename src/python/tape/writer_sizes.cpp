// The part of a writer that keeps ints as sizes. See Note [Sizes in Python].

#include <algorithm>

#include "capture/sizes.h"
#include "python/tape/writer.h"

namespace stoker::python {
namespace {

using ir::ScalarOp;
using ir::Size;

/// Larger ints are hashes and seeds. The product of two of these cannot overflow.
constexpr size_t kMostBitsOfSize = 31;
/// Widths and counts of layers are below this, so multiplying by one leaves no guard.
constexpr int64_t kLargeCoefficient = int64_t{1} << 20;
constexpr int64_t kHighestPower = 4;
/// How many steps of arithmetic are taken back, in search of an int's source.
constexpr int kDeepestDerivation = 8;

std::optional<int64_t> small_int(PyObject* object) {
  return object != nullptr && PyLong_CheckExact(object) &&
                 std::cmp_less_equal(_PyLong_NumBits(object), kMostBitsOfSize)
             ? std::optional<int64_t>(PyLong_AsLongLong(object))
             : std::nullopt;
}

/// Python's arithmetic on sizes. Whatever it decides leaves a guard.
class SizeArithmetic {
 public:
  explicit SizeArithmetic(ir::ShapeEnv& env) : env_(env) {}

  /// None unless the result is a bool.
  std::optional<bool> test(ScalarOp op, Size a, Size b) {
    switch (op) {
      case ScalarOp::Lt:
      case ScalarOp::Ge:
        return env_.is_less(a, b) == (op == ScalarOp::Lt);
      case ScalarOp::Gt:
      case ScalarOp::Le:
        return env_.is_less(b, a) == (op == ScalarOp::Gt);
      case ScalarOp::Eq:
      case ScalarOp::Ne:
        return env_.is_equal(a, b) == (op == ScalarOp::Eq);
      case ScalarOp::Truth:
      case ScalarOp::Not:
        return env_.is_equal(a, 0) == (op == ScalarOp::Not);
      default:
        return std::nullopt;
    }
  }

  /// None unless the result is a size.
  std::optional<Size> compute(ScalarOp op, Size a, Size b) {
    try {
      return op == ScalarOp::FloorDiv || op == ScalarOp::Mod ? divide(op, a, b) : apply(op, a, b);
    } catch (const InternalError&) {
      return std::nullopt;  // No size is that involved, so it is left to the tape.
    }
  }

 private:
  std::optional<Size> apply(ScalarOp op, Size a, Size b) {
    switch (op) {
      case ScalarOp::Add:
        return a + b;
      case ScalarOp::Sub:
        return a - b;
      case ScalarOp::Mul:
        return multiply(a, b);
      case ScalarOp::Pow:
        return power(a, b);
      case ScalarOp::Min:
        return env_.is_less(b, a) ? b : a;
      case ScalarOp::Max:
        return env_.is_less(a, b) ? b : a;
      case ScalarOp::Neg:
        return -a;
      case ScalarOp::Abs:
        return env_.is_less(a, 0) ? -a : a;
      default:
        return op >= ScalarOp::Int && op <= ScalarOp::Round ? std::optional(a) : std::nullopt;
    }
  }

  std::optional<Size> divide(ScalarOp op, Size a, Size b) {
    if (b.at(env_.hints()) == 0) {
      return std::nullopt;
    }
    const Size quotient = env_.is_less(0, b)   ? ir::floor_divide(a, b)
                          : env_.is_less(b, 0) ? ir::floor_divide(-a, -b)
                                               : Size();
    return op == ScalarOp::FloorDiv ? quotient : a - (quotient * b);
  }

  bool is_small(Size size) {
    constexpr int64_t kLimit = int64_t{1} << kMostBitsOfSize;
    return env_.is_less(size, kLimit) && env_.is_less(-kLimit, size);
  }

  /// Python's ints never wrap. A power or a large multiple of a size might, so its factors are
  /// guarded.
  std::optional<Size> multiply(Size a, Size b) {
    const bool is_power =
        std::ranges::any_of(ir::symbols_in(a), [&](int symbol) { return ir::mentions(b, symbol); });
    const bool is_large = std::ranges::any_of(
        ir::monomials_of(a * b),
        [](const ir::Monomial& term) { return std::abs(term.coefficient) >= kLargeCoefficient; });
    return (is_power || is_large) && !(is_small(a) && is_small(b)) ? std::nullopt
                                                                   : std::optional(a * b);
  }

  std::optional<Size> power(Size base, Size exponent) {
    if (!exponent.is_constant() || exponent < 0 || exponent > kHighestPower) {
      return std::nullopt;
    }
    std::optional<Size> result = 1;
    for (int64_t factors = exponent; result && factors > 0; --factors) {
      result = multiply(*result, base);
    }
    return result;
  }

  ir::ShapeEnv& env_;
};

}  // namespace

bool TapeWriter::is_early(Size size) const {
  return follows_state() && capture::is_known_early(size);
}

ValueId TapeWriter::add_size(Size size) {
  if (size.is_constant()) {
    return kNoValue;
  }
  env_ = capture::shape_env();
  const auto [known, is_new] = sizes_.try_emplace(&ir::Polynomial::of(size));
  if (is_new) {
    const py::int_ hint(size.at(env_->hints()));
    known->second = add({.op = Tape::Op::kSize,
                         .is_late = !is_early(size),
                         .operands = {write_constant(hint.ptr())},
                         .size = size,
                         .is_total = true,
                         .mentions_sizes = true},
                        hint.ptr());
    values_.back().size = size;
  }
  return known->second;
}

bool TapeWriter::is_size(const Operand& operand) const {
  if (!operand.is_value() || !values_[operand.value].size || !PyLong_CheckExact(operand.object)) {
    return false;
  }
  // An int of the prologue stays one, although only the program knows its symbol.
  const Tape::Instruction& instruction = tape_.instructions[operand.value];
  return instruction.op == Tape::Op::kSize || instruction.is_late ||
         (capture::shape_env() != nullptr && is_early(*values_[operand.value].size));
}

bool TapeWriter::holds_sizes(PyObject* container) const {
  return std::ranges::any_of(shadow_.places_of(container),
                             [this](const auto& place) { return is_size(place.second); });
}

std::optional<Size> TapeWriter::size_in(const Operand& operand) const {
  if (operand.is_value()) {
    return is_size(operand) ? values_[operand.value].size : std::nullopt;
  }
  return small_int(operand.object);
}

std::optional<Operand> TapeWriter::fold(const TapedCall& call) {
  const auto operands = std::span(call.operands).subspan(1);
  if (!call.scalar || capture::shape_env() == nullptr ||
      std::ranges::none_of(operands, &Operand::is_value)) {
    return std::nullopt;
  }
  const std::optional<Size> a = size_in(operands.front());
  const std::optional<Size> b = size_in(operands.back());
  if (!a || !b) {
    return std::nullopt;
  }
  ir::ShapeEnv& env = *capture::shape_env();
  SizeArithmetic arithmetic(env);
  if (const std::optional<bool> answer = arithmetic.test(*call.scalar, *a, *b)) {
    return Operand{*answer ? Py_True : Py_False};
  }
  const std::optional<Size> result = arithmetic.compute(*call.scalar, *a, *b);
  if (!result) {
    return std::nullopt;
  }
  return Operand{keep_(py::int_(result->at(env.hints()))), add_size(*result)};
}

/// Whether the int is arithmetic on others that can be sizes. A step on the way may be below 2.
// NOLINTNEXTLINE(misc-no-recursion): bounded by kDeepestDerivation
bool TapeWriter::can_derive_size(ValueId id, int depth) const {
  const Tape::Instruction& instruction = tape_.instructions[id];
  if (depth == kDeepestDerivation || !instruction.scalar || *instruction.scalar > ScalarOp::Neg ||
      (*instruction.scalar > ScalarOp::Mod && *instruction.scalar != ScalarOp::Neg)) {
    return false;
  }
  // NOLINTNEXTLINE(misc-no-recursion): likewise
  const auto can_be_size = [&](Recipe::PieceId operand) {
    const Recipe::Piece& piece = tape_.recipe[operand];
    const std::optional<int64_t> number = small_int(object_of(operand));
    return number && (piece.kind != Recipe::Kind::kValue || values_[piece.index].size ||
                      (can_reach_ops(piece.index) &&
                       (*number >= 2 || can_derive_size(piece.index, depth + 1))));
  };
  return std::ranges::all_of(std::span(instruction.operands).subspan(1), can_be_size);
}

/// The int as arithmetic on others that become symbols, so that `i + 32` is known to be 32 more
/// than `i`.
// NOLINTNEXTLINE(misc-no-recursion): likewise
std::optional<Size> TapeWriter::derive_size(ValueId id, int depth) {
  if (!can_derive_size(id, depth)) {
    return std::nullopt;
  }
  const Tape::Instruction instruction = tape_.instructions[id];
  const auto operands = std::span(instruction.operands).subspan(1);
  ir::Sizes sizes;
  for (const Recipe::PieceId operand : operands) {
    const Recipe::Piece piece = tape_.recipe[operand];
    const std::optional<Size> size =
        piece.kind == Recipe::Kind::kValue ? make_size(piece.index, depth + 1) : std::nullopt;
    sizes.push_back(size.value_or(PyLong_AsLongLong(object_of(operand))));
  }
  return SizeArithmetic(*capture::shape_env())
      .compute(*instruction.scalar, sizes.front(), sizes.back());
}

// NOLINTNEXTLINE(misc-no-recursion): likewise
std::optional<Size> TapeWriter::make_size(ValueId id, int depth) {
  Value& value = values_[id];
  PyObject* number = value.object.ptr();
  if (capture::shape_env() != nullptr && !value.size && !value.is_pinned &&
      PyIndex_Check(number) != 0 && can_reach_ops(id)) {
    value.size = derive_size(id, depth);
    if (!value.size && small_int(checked(PyNumber_Index(number)).ptr()) >= 2) {
      value.size = capture::symbol_for(tensor_of(id));
    }
  }
  if (!value.size) {
    pin(id);
  }
  return value.size;
}

std::optional<std::vector<Operand>> TapeWriter::bounds_of(const Operand& slice) const {
  const Tape::Instruction& call = tape_.instructions[slice.value];
  if (call.op != Tape::Op::kCall || object_of(call.operands[0]) != as_object(&PySlice_Type)) {
    return std::nullopt;
  }
  std::vector<Operand> bounds;
  for (const Recipe::PieceId bound : std::span(call.operands).subspan(1)) {
    const Recipe::Piece& piece = tape_.recipe[bound];
    bounds.push_back(
        {object_of(bound), piece.kind == Recipe::Kind::kValue ? piece.index : kNoValue});
  }
  return std::ranges::all_of(bounds, std::identity(), &Operand::object) ? std::optional(bounds)
                                                                        : std::nullopt;
}

std::vector<HeldSize> TapeWriter::held_sizes(KeepAlive& keep) {
  std::vector<HeldSize> held;
  shadow_.visit_places([&](PyObject* owner, const Accessor& accessor, const Operand& operand) {
    if (const std::optional<Size> size = values_[operand.value].size;
        size && PyLong_CheckExact(operand.object) && !is_lasting(owner) &&
        accessor.read(owner) == operand.object) {
      keep(accessor.key);
      PyObject* holder = keep(checked(PyCell_New(owner)));
      held.push_back({holder, accessor, operand.object, *size});
    }
  });
  return held;
}

void TapeWriter::inherit(std::span<const HeldSize> sizes) {
  for (const auto& [holder, accessor, number, size] :
       capture::shape_env() == nullptr ? std::span<const HeldSize>() : sizes) {
    if (PyObject* owner = PyCell_GET(holder); owner != nullptr && accessor.read(owner) == number) {
      shadow_.put(owner, accessor, {number, add_size(size)});
      has_inherited_ = true;
    }
  }
}

void drop_unused(std::vector<HeldSize>& sizes) {
  // Dropping one object may leave others unused.
  for (size_t dropped = 1; dropped != 0;) {
    std::unordered_map<PyObject*, Py_ssize_t> holders;
    for (const HeldSize& held : sizes) {
      ++holders[PyCell_GET(held.holder)];
    }
    std::erase_if(holders, [](const auto& one) { return Py_REFCNT(one.first) > one.second; });
    // Freeing one may run any code, so that comes last.
    const py::list unused;
    dropped = std::erase_if(sizes, [&](const HeldSize& held) {
      PyObject* owner = PyCell_GET(held.holder);
      if (holders.contains(owner)) {
        check(PyList_Append(unused.ptr(), owner));
        PyCell_Set(held.holder, nullptr);
      }
      return holders.contains(owner);
    });
  }
}

}  // namespace stoker::python
