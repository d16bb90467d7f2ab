#include "python/bindings/exported_tape.h"

#include <algorithm>
#include <map>
#include <set>

#include "export/choice.h"
#include "python/tape/writer.h"

namespace stoker::python {
namespace {

using exporting::decline;
using Op = Tape::Op;

/// Turns a tape into primitives. The numbers that it loads become state.
class TapeLowering {
 public:
  explicit TapeLowering(Guard& guard)
      : parts_(guard.parts()), tape_(parts_.tape), lowered_(tape_.instructions.size()) {
    for (const Tape::Instruction& instruction : tape_.instructions) {
      if (instruction.effect >= Effect::kReadsClock) {
        decline("it makes a host call", cite(instruction.line),
                ", which a file cannot hold. Make it outside the function, or hand it to "
                "stoker.defer if the step does not use its result.");
      }
      if (instruction.effect == Effect::kReadsData && !instruction.is_late) {
        decline("it reads an array or a list that varies", cite(instruction.line),
                ", which a file cannot hold. Pass what it needs as a tensor, or if that is a "
                "scheduler, step it outside.");
      }
    }
    values_ = guard.present_values();
    for (ValueId id = 0; id < std::ssize(values_); ++id) {
      if (tape_.instructions[id].op == Op::kLoad && values_[id] && is_constant(values_[id].ptr())) {
        add_state(id);
      }
    }
  }

  const std::vector<exporting::Schedule::Number>& state() const { return state_; }

  std::vector<ir::Value> before(ir::Builder& builder, std::span<const ir::Value> state) {
    for (const auto& [id, range] : state_of_) {
      lowered_[id] = Numbers(state.begin() + range.first, state.begin() + range.second);
    }
    std::vector<ir::Value> arguments;
    for (const ValueId id : tape_.prologue) {
      const Tape::Instruction& instruction = tape_.instructions[id];
      const capture::Location where = location_of(instruction.line);
      builder.set_origin(std::make_shared<const ir::Origin>(ir::Origin{where.file, where.line}));
      if (instruction.op == Op::kCall) {
        lowered_[id] = lower_call(builder, id);
      } else if (instruction.op == Op::kSize) {
        lowered_[id] = Numbers{builder.extent(instruction.size)};
      } else if (instruction.op == Op::kArgument) {
        // A choice between an int and a float has become a float.
        PyObject* number = values_[tape_.recipe[instruction.operands[0]].index].ptr();
        arguments.push_back(
            builder.convert(needed(builder, instruction, 0).front(),
                            PyIndex_Check(number) != 0 ? ir::DType::I64 : ir::DType::F64));
      } else if (!instruction.label) {
        add_check(builder, instruction);
      }
    }
    builder.set_origin(nullptr);
    return arguments;
  }

  std::vector<ir::Value> after(ir::Builder& builder, c10::function_ref<ir::Value(size_t)> tensor,
                               std::span<ir::Value> state) {
    std::vector<Recipe::PieceId> kept{tape_.result};
    kept.insert(kept.end(), tape_.deferred.begin(), tape_.deferred.end());
    for (const ValueId id : tape_.epilogue) {
      const Tape::Instruction& instruction = tape_.instructions[id];
      if (instruction.op == Op::kItem) {
        lowered_[id] = Numbers{tensor(instruction.index)};
      } else if (instruction.op == Op::kSize) {
        lowered_[id] = Numbers{builder.extent(instruction.size)};
      } else if (instruction.op == Op::kStore ? !store(builder, instruction, state)
                                              : instruction.effect == Effect::kChangesContainer) {
        kept.push_back(instruction.operands.back());
      } else if (instruction.op == Op::kCall) {
        lowered_[id] = lower_call(builder, id);
      }
    }

    std::vector<ir::Value> results;
    std::set<std::pair<Recipe::Kind, int32_t>> seen;
    for (const Recipe::PieceId piece : kept) {
      tape_.recipe.visit_leaves(piece, [&](const Recipe::Piece& leaf) {
        if (!seen.emplace(leaf.kind, leaf.index).second) {
          return;
        }
        if (leaf.kind == Recipe::Kind::kTensor) {
          results.push_back(tensor(leaf.index));
        } else if (const Tape::Instruction& source = tape_.instructions[leaf.index];
                   source.is_late && lowered_[leaf.index]) {
          std::ranges::copy(*lowered_[leaf.index], std::back_inserter(results));
        } else if (source.is_late && piece == tape_.result) {
          decline("it returns what only the host can compute", cite(source.line),
                  ". Return the tensor.");
        }
      });
    }
    return results;
  }

 private:
  /// A number, or the items of a tuple of numbers.
  using Numbers = std::vector<ir::Value>;

  /// The name of the hyperparameter that the value is, or that its item at `index` is.
  std::optional<std::string> label_of(ValueId id, std::optional<Py_ssize_t> index) const {
    for (const Tape::Instruction& instruction : tape_.instructions) {
      if (instruction.op != Op::kArgument || instruction.label == nullptr) {
        continue;
      }
      const ValueId fed = tape_.recipe[instruction.operands[0]].index;
      const auto& operands = tape_.instructions[fed].operands;
      if (index ? operands.size() == 3 && tape_.recipe[operands[1]].kind == Recipe::Kind::kValue &&
                      tape_.recipe[operands[1]].index == id &&
                      same_value(py::int_(*index).ptr(), tape_.recipe[operands[2]].object)
                : fed == id) {
        return std::string(text_of(instruction.label));
      }
    }
    return std::nullopt;
  }

  bool is_stored(EntryId id) const {
    return std::ranges::any_of(tape_.instructions, [&](const Tape::Instruction& instruction) {
      return instruction.op == Op::kStore && is_place_of(instruction, id);
    });
  }

  bool is_place_of(const Tape::Instruction& store, EntryId id) const {
    const Entry& entry = parts_.table.entries()[id];
    return entry.owner == store.entry && entry.accessor == store.accessor;
  }

  void add_state(ValueId id) {
    const EntryId entry = tape_.instructions[id].entry;
    const bool is_tuple = PyTuple_Check(values_[id].ptr());
    const py::tuple numbers =
        is_tuple ? py::tuple(values_[id]) : py::tuple(py::make_tuple(values_[id]));
    state_of_[id] = {state_.size(), state_.size() + numbers.size()};
    for (Py_ssize_t index = 0; index < std::ssize(numbers); ++index) {
      PyObject* number = PyTuple_GET_ITEM(numbers.ptr(), index);
      const std::string name = name_of(parts_.table.entries(), entry);
      const auto label = label_of(id, is_tuple ? std::optional(index) : std::nullopt);
      at::Tensor value = PyNumber_Check(number) != 0 && !PyComplex_Check(number)
                             ? tensor_of_number(number)
                             : at::Tensor();
      if (!value.defined()) {
        decline('`', name, "` is no number that a file can hold.");
      }
      value = label ? value.to(at::kDouble) : value;
      state_.push_back(
          {.name = label.value_or(is_tuple ? concat(name, '[', index, ']') : name),
           .value = value,
           .is_hyperparameter = label || (value.is_floating_point() && !is_stored(entry))});
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion): one level, for a tuple
  std::optional<Numbers> lower_piece(ir::Builder& builder, Recipe::PieceId id) const {
    const Recipe::Piece& piece = tape_.recipe[id];
    if (piece.kind == Recipe::Kind::kValue) {
      return lowered_[piece.index];
    }
    Numbers numbers;
    if (piece.kind == Recipe::Kind::kInstance && piece.object == as_object(&PyTuple_Type)) {
      for (const Recipe::PieceId item : piece.items) {
        const std::optional<Numbers> one = lower_piece(builder, item);
        if (!one || one->size() != 1) {
          return std::nullopt;
        }
        numbers.push_back(one->front());
      }
      return numbers;
    }
    if (piece.kind != Recipe::Kind::kConstant || piece.object == nullptr) {
      return std::nullopt;
    }
    const py::handle constant = piece.object;
    for (const py::handle item :
         PyTuple_Check(piece.object) ? borrow(constant) : py::object(py::make_tuple(constant))) {
      if (!PyFloat_Check(item.ptr()) &&
          !(PyLong_Check(item.ptr()) && tensor_of_number(item.ptr()).defined())) {
        return std::nullopt;
      }
      numbers.push_back(constant_of(builder, item.ptr()));
    }
    return numbers;
  }

  Numbers needed(ir::Builder& builder, const Tape::Instruction& instruction, size_t operand) const {
    const std::optional<Numbers> numbers = lower_piece(builder, instruction.operands[operand]);
    if (!numbers) {
      decline("it depends on a value that only the host can compute", cite(instruction.line),
              ". Use Python's operators and the module math.");
    }
    return *numbers;
  }

  std::optional<Numbers> lower_call(ir::Builder& builder, ValueId id) const {
    const Tape::Instruction& call = tape_.instructions[id];
    std::vector<std::optional<Numbers>> operands;
    for (const Recipe::PieceId operand : std::span(call.operands).subspan(1)) {
      operands.push_back(lower_piece(builder, operand));
    }
    if (operands.empty() || !operands[0]) {
      return std::nullopt;
    }
    if (call.scalar) {
      Numbers numbers;
      for (const std::optional<Numbers>& operand : operands) {
        if (!operand || operand->size() != 1) {
          return std::nullopt;
        }
        numbers.push_back(operand->front());
      }
      return Numbers{ir::apply(builder, *call.scalar, numbers)};
    }
    return lower_call_on_tuple(builder, call, *operands[0]);
  }

  /// A tuple keeps its length, so the positions of its items stand in for them.
  std::optional<Numbers> lower_call_on_tuple(ir::Builder& builder, const Tape::Instruction& call,
                                             const Numbers& items) const {
    PyObject* function = tape_.recipe[call.operands[0]].object;
    if (function == imported_already("builtins", "len")) {
      return Numbers{builder.integer(ir::DType::I64, {}, std::ssize(items))};
    }
    const Recipe::Piece& key = tape_.recipe[call.operands.back()];
    if (function != imported_already("operator", "getitem") ||
        key.kind != Recipe::Kind::kConstant) {
      return std::nullopt;
    }
    const py::object chosen = py::handle(as_object(&PyRange_Type))(items.size())[key.object];
    Numbers numbers;
    for (const py::handle index :
         PyLong_Check(chosen.ptr()) ? py::object(py::make_tuple(chosen)) : chosen) {
      numbers.push_back(items[index.cast<size_t>()]);
    }
    return numbers;
  }

  void add_check(ir::Builder& builder, const Tape::Instruction& expect) const {
    const Numbers found = needed(builder, expect, 0);
    const Numbers expected = needed(builder, expect, 1);
    for (size_t i = 0; i < found.size(); ++i) {
      builder.check(
          ir::apply(builder, ir::ScalarOp::Eq, std::array{found[i], expected.at(i)}),
          "the step's Python code would now take a branch that the file does not hold. If that is "
          "a scheduler's, export the step without it, and set the rate yourself");
    }
  }

  /// Returns whether the place is state.
  bool store(ir::Builder& builder, const Tape::Instruction& instruction,
             std::span<ir::Value> state) const {
    for (const auto& [id, range] : state_of_) {
      const EntryId entry = tape_.instructions[id].entry;
      if (!is_place_of(instruction, entry)) {
        continue;
      }
      const Numbers numbers = needed(builder, instruction, 1);
      const std::span<ir::Value> place = state.subspan(range.first, range.second - range.first);
      for (size_t i = 0; i < place.size(); ++i) {
        const ir::DType dtype = builder.type(place[i]).dtype;
        if (numbers.size() != place.size() ||
            (is_float(builder.type(numbers[i]).dtype) && !is_float(dtype))) {
          decline("it stores another kind of number in `", name_of(parts_.table.entries(), entry),
                  "`. Start it as a float.");
        }
        place[i] = builder.convert(numbers[i], dtype);
      }
      return true;
    }
    return false;
  }

  const Guard::Parts& parts_;
  const Tape& tape_;
  TapeValues values_;
  std::vector<exporting::Schedule::Number> state_;
  /// By load, a range of the state.
  std::map<ValueId, std::pair<size_t, size_t>> state_of_;
  /// By value. None for what is no number.
  std::vector<std::optional<Numbers>> lowered_;
};

}  // namespace

exporting::Schedule schedule_of(Guard& guard) {
  const auto lowering = std::make_shared<TapeLowering>(guard);
  return {.state = lowering->state(),
          .before = std::bind_front(&TapeLowering::before, lowering),
          .after = std::bind_front(&TapeLowering::after, lowering)};
}

}  // namespace stoker::python
