#include "python/tape/player.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "capture/facts.h"
#include "python/cpython/frame.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using Op = Tape::Op;

template <class T>
at::Tensor scalar_holding(T number) {
  std::optional<c10::InferenceMode> ordinary;
  if (c10::InferenceMode::is_enabled()) {
    ordinary.emplace(false);
  }
  at::Tensor tensor = at::detail::empty_cpu({}, c10::CppTypeToScalarType<T>::value);
  *static_cast<T*>(tensor.mutable_data_ptr()) = number;
  return tensor;
}

/// The generator that a method draws from.
PyObject* generator_of(std::span<PyObject* const> call) {
  if (PyMethod_Check(call[0])) {
    return PyMethod_GET_SELF(call[0]);
  }
  return PyCFunction_Check(call[0]) ? PyCFunction_GET_SELF(call[0]) : call[1];
}

/// Puts `renewed` where the recorded call has appended `recorded`.
void replace_item(const py::object& container, const py::object& recorded,
                  const py::object& renewed) {
  const py::list items = members_of(container.ptr());
  for (size_t index = items.size(); index-- > 0;) {
    const bool is_keyed = PyDict_Check(container.ptr());
    const py::object key = is_keyed ? py::object(items[index]) : py::int_(index);
    if (py::object(container[key]).is(recorded)) {
      container[key] = renewed;
      return;
    }
  }
}

}  // namespace

at::Tensor tensor_of_number(PyObject* number) {
  if (PyIndex_Check(number) == 0) {
    const double real = PyFloat_AsDouble(number);
    check(real == -1 && PyErr_Occurred() != nullptr ? -1 : 0);
    return scalar_holding(real);
  }
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(number, &overflow);
  return overflow == 0 ? scalar_holding(integer) : at::Tensor();
}

driver::HostMemory memory_of_array(PyObject* array) {
  Py_buffer view;
  check(PyObject_GetBuffer(array, &view, PyBUF_STRIDES));
  const auto* first = static_cast<const std::byte*>(view.buf);
  driver::HostMemory memory{first, first + (view.len == 0 ? 0 : view.itemsize)};
  for (int axis = 0; axis < view.ndim && view.len != 0; ++axis) {
    (view.strides[axis] < 0 ? memory.begin : memory.end) +=
        (view.shape[axis] - 1) * view.strides[axis];
  }
  PyBuffer_Release(&view);
  return memory;
}

void TapePlayer::load(int stage) {
  for (const ValueId id : tape_.loads[stage]) {
    values_[id] = borrow(table_.found(tape_.instructions[id].entry));
  }
}

py::object TapePlayer::call(const Tape::Instruction& instruction, Recipe::Builder& builder) {
  c10::SmallVector<py::object, 6> held;
  c10::SmallVector<PyObject*, 7> operands{instruction.caller};
  for (const Recipe::PieceId operand : instruction.operands) {
    operands.push_back(held.emplace_back(builder.build(operand)).ptr());
  }
  if (instruction.is_speculative) {
    log_.save(generator_of(std::span(operands).subspan(1)));
  }
  const auto all = std::span(operands).subspan(instruction.caller == nullptr ? 1 : 0);
  const size_t named = instruction.keywords == nullptr ? 0 : Py_SIZE(instruction.keywords);
  return checked(
      PyObject_Vectorcall(all[0], all.data() + 1, all.size() - 1 - named, instruction.keywords));
}

HostLog::Call& TapePlayer::make_or_take(const Tape::Instruction& instruction,
                                        Recipe::Builder& builder) {
  if (HostLog::Call* logged = log_.take(instruction.effect)) {
    return *logged;
  }
  try {
    py::object result = call(instruction, builder);
    const bool is_own =
        instruction.effect == Effect::kDraws ? is_array(result.ptr()) : is_own_array(result.ptr());
    return log_.add(
        {.effect = instruction.effect, .result = std::move(result), .is_own_array = is_own});
  } catch (py::error_already_set& error) {
    return log_.add({.effect = instruction.effect, .error = error.value()});
  }
}

/// It may change what the guards have found, and another thread may use the table meanwhile.
bool TapePlayer::run_unknown_code(ValueId id, const Arguments& arguments,
                                  Recipe::Builder& builder) {
  const Tape::Instruction& instruction = tape_.instructions[id];
  const std::span<const Entry> entries = table_.entries().first(instruction.entries_before);
  py::list roots = arguments.list();
  std::vector<EntryId> results;
  for (const ValueId earlier : tape_.prologue) {
    if (earlier < id && tape_.instructions[earlier].entry != kNoEntry) {
      results.push_back(tape_.instructions[earlier].entry);
      roots.append(values_[earlier]);
    }
  }
  const auto holds = [&] {
    return table_.holds(arguments) && std::ranges::all_of(results, [&](EntryId root) {
             return table_.holds_for_result(
                 root, PyList_GET_ITEM(roots.ptr(), entries[root].accessor.number));
           });
  };
  if (!holds()) {
    return false;
  }
  std::vector<py::object> before(entries.size());
  for (EntryId entry = 0; entry < std::ssize(entries); ++entry) {
    before[entry] =
        borrow(entries[entry].expect == Entry::Expect::kStructure ? table_.found(entry) : nullptr);
  }

  const capture::Modes modes = capture::Modes::current();
  HostLog::Call& logged = make_or_take(instruction, builder);
  bool is_unchanged = modes == capture::Modes::current() && holds();
  for (EntryId entry = 0; is_unchanged && entry < std::ssize(entries); ++entry) {
    is_unchanged = !before[entry] || same_value(before[entry].ptr(), table_.found(entry));
  }
  if (!is_unchanged) {
    logged.rollback = std::make_unique<StateRollback>(entries, roots);
    for (EntryId entry = 0; entry < std::ssize(entries); ++entry) {
      logged.rollback->restore(entry, before[entry].ptr());
    }
    return false;
  }
  for (int stage = 0; stage <= std::ssize(results); ++stage) {
    load(stage);
  }
  values_[id] = logged.outcome();
  return logged.is_own_array || !instruction.gives_own_array;
}

bool TapePlayer::run_early_call(ValueId id, const Arguments& arguments) {
  const Tape::Instruction& instruction = tape_.instructions[id];
  const auto supply = [this](Recipe::Kind /*kind*/, int32_t index) { return values_[index]; };
  Recipe::Builder builder(tape_.recipe, supply);
  if (instruction.effect == Effect::kUnknown) {
    if (!run_unknown_code(id, arguments, builder)) {
      return false;
    }
  } else if (instruction.is_logged()) {
    const HostLog::Call& logged = make_or_take(instruction, builder);
    if (logged.error) {
      return false;
    }
    values_[id] = logged.outcome();
  } else {
    const HostLog::Call* logged = log_.take(instruction.effect);
    values_[id] = logged != nullptr ? logged->outcome() : call(instruction, builder);
  }
  PyObject* result = values_[id].ptr();
  if (instruction.entry == kNoEntry) {
    return instruction.type == nullptr || Py_TYPE(result) == instruction.type;
  }
  if (!table_.holds_for_result(instruction.entry, result)) {
    return false;
  }
  load(table_.entries()[instruction.entry].stage);
  return true;
}

bool TapePlayer::run_early(ValueId id, const Arguments& arguments, driver::Tensors& tensors) {
  const Tape::Instruction& instruction = tape_.instructions[id];
  if (instruction.op == Op::kCall) {
    return run_early_call(id, arguments);
  }
  PyObject* value = values_[tape_.recipe[instruction.operands[0]].index].ptr();
  if (instruction.op == Op::kArgument) {
    return tensors
        .emplace_back(THPVariable_Check(value) ? THPVariable_Unpack(value)
                                               : tensor_of_number(value))
        .defined();
  }
  const Recipe::Piece& other = tape_.recipe[instruction.operands[1]];
  return instruction.op == Op::kExpect ? same_constant(other.object, value)
                                       : values_[other.index].ptr() == value;
}

bool TapePlayer::load_size(ValueId id, driver::ArgumentsSoFar* so_far) {
  const Tape::Instruction& instruction = tape_.instructions[id];
  if (so_far == nullptr) {
    values_[id] = borrow(tape_.recipe[instruction.operands[0]].object);
  } else if (const std::optional<int64_t> size = so_far->value_of(instruction.size)) {
    values_[id] = py::int_(*size);
  }
  return static_cast<bool>(values_[id]);
}

ValueId TapePlayer::run_prologue(const Arguments& arguments, driver::Tensors& tensors,
                                 driver::ArgumentsSoFar* so_far) {
  const DynamoPause pause;
  std::optional<size_t> fitted;
  for (const ValueId id : tape_.prologue) {
    // The code may have come here only because of a tensor's shape.
    const Tape::Instruction& instruction = tape_.instructions[id];
    if (instruction.is_logged() && std::exchange(fitted, tensors.size()) != tensors.size() &&
        so_far != nullptr && !so_far->fit()) {
      return id;
    }
    try {
      if (!(instruction.op == Op::kSize ? load_size(id, so_far)
                                        : run_early(id, arguments, tensors))) {
        return id;
      }
    } catch (py::error_already_set& error) {
      // The user's code will raise it where it should.
      error.restore();
      clear_error_of(PyExc_Exception);
      return id;
    }
  }
  return kNoValue;
}

std::vector<driver::HostMemory> TapePlayer::memory_of_arrays() const {
  std::vector<driver::HostMemory> memory;
  for (const auto& [value, is_written] : tape_.arrays) {
    if (values_[value]) {
      memory.emplace_back(memory_of_array(values_[value].ptr())).is_written = is_written;
    }
  }
  return memory;
}

std::string TapePlayer::difference(ValueId failed, const Arguments& arguments) const {
  const Tape::Instruction& instruction = tape_.instructions[failed];
  const std::string where = cite(instruction.line);
  if (instruction.op == Op::kExpect) {
    PyObject* expected = tape_.recipe[instruction.operands[1]].object;
    PyObject* found = values_[tape_.recipe[instruction.operands[0]].index].ptr();
    if (instruction.label != nullptr) {
      return concat(text_of(instruction.label), " has left the range that it was recorded in");
    }
    return PyBool_Check(expected) ? "a branch went the other way" + where
                                  : concat("a value that it relies on changed",
                                           describe_change({}, expected, found), where);
  }
  if (instruction.op == Op::kSize) {
    return "";  // The driver knows which tensor does not fit.
  }
  if (instruction.op != Op::kCall) {
    return "a value was of another kind" + where;
  }
  if (!values_[failed]) {
    return concat("a call raised an error, or changed what the function had read", where);
  }
  return instruction.entry == kNoEntry ||
                 table_.holds_for_result(instruction.entry, values_[failed].ptr())
             ? concat("a call gave ", describe(values_[failed].ptr()), where)
             : table_.difference(arguments) + where;
}

std::vector<py::object> TapePlayer::relied_on(const Tape::Instruction& instruction) const {
  std::vector<py::object> found;
  for (const auto& [value, id] : instruction.relied_on) {
    PyObject* owner = values_[value].ptr();
    found.push_back(tape_.instructions[value].entry == id
                        ? py::int_(size_of(owner))
                        : borrow(table_.entries()[id].accessor.read(owner)));
  }
  return found;
}

py::object TapePlayer::run_late_call(const Tape::Instruction& instruction,
                                     Recipe::Builder& builder) {
  if (const HostLog::Call* logged = log_.take(instruction.effect)) {
    return logged->outcome();
  }
  const std::vector<py::object> before = relied_on(instruction);
  py::object result = call(instruction, builder);
  const std::vector<py::object> after = relied_on(instruction);
  for (size_t i = 0; i < before.size(); ++i) {
    TORCH_CHECK(same_value(before[i].ptr(), after[i].ptr()), "stoker: a call",
                cite(instruction.line), " has changed `",
                name_of(table_.entries(), instruction.relied_on[i].second),
                "`, which it left alone when it was recorded, and which the compiled function goes "
                "on to use. Make that call outside the function.");
  }
  return result;
}

TapePlayer::Delivery TapePlayer::run_epilogue(std::span<const at::Tensor> tensors,
                                              bool is_recorded) {
  const auto supply = [&](Recipe::Kind kind, int32_t index) {
    return kind == Recipe::Kind::kValue ? values_[index]
                                        : checked(THPVariable_Wrap(tensors[index]));
  };
  Recipe::Builder builder(tape_.recipe, supply);
  std::optional<DynamoPause> pause;
  for (const ValueId id : tape_.epilogue) {
    const Tape::Instruction& instruction = tape_.instructions[id];
    const auto operand = [&](size_t index) { return builder.build(instruction.operands[index]); };
    if (instruction.op == Op::kStore) {
      instruction.accessor.write(operand(0).ptr(), operand(1).ptr());
    } else if (is_recorded) {
      if (instruction.inserts_fresh) {
        replace_item(operand(1), values_[id], operand(instruction.operands.size() - 1));
      }
    } else if (instruction.op == Op::kItem) {
      const at::Tensor& tensor = tensors[instruction.index];
      values_[id] =
          checked(instruction.type == &PyFloat_Type ? PyFloat_FromDouble(tensor.item<double>())
                                                    : PyLong_FromLongLong(tensor.item<int64_t>()));
    } else if (instruction.op == Op::kSize) {
      values_[id] = py::int_(instruction.size.hint());
    } else if (instruction.op == Op::kReload) {
      values_[id] = borrow(instruction.accessor.read(operand(0).ptr()));
      TORCH_CHECK(values_[id], "stoker: a call has removed what the compiled function reads next",
                  cite(instruction.line), ". Make that call outside the function.");
    } else {
      if (!pause) {
        pause.emplace();
      }
      values_[id] = run_late_call(instruction, builder);
    }
  }
  Delivery delivery{builder.build(tape_.result)};
  for (const Recipe::PieceId work : tape_.deferred) {
    delivery.deferred.push_back(builder.build(work));
  }
  return delivery;
}

}  // namespace stoker::python
