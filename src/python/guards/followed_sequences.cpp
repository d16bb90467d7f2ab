#include "python/guards/followed_sequences.h"

#include <algorithm>

#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

bool is_sequence(const Operand& operand) {
  return !operand.is_value() && operand.object != nullptr && is_plain_sequence(operand.object);
}

bool has_shadows(Reader& reader, const Operand& operand) {
  return is_sequence(operand) && !reader.tape().shadow().places_of(operand.object).empty();
}

/// Whether a shadow would be lost to native code that looks into the sequence and into its items.
bool is_at_stake(Reader& reader, const Operand& operand) {
  const auto is_shadowed = [&](py::handle item) { return has_shadows(reader, {item.ptr()}); };
  return is_sequence(operand) && reader.tape().shadow().has_places() &&
         (has_shadows(reader, operand) ||
          std::ranges::any_of(members_of(operand.object), is_shadowed));
}

bool is_plain_int(const Operand& operand) {
  return !operand.is_value() && PyLong_CheckExact(operand.object);
}

/// The instruction takes the items as they are, and looks into none.
std::vector<Operand> take_items(Reader& reader, PyObject* sequence) {
  reader.tape().spare(sequence);
  reader.use(sequence, Depth::kItems);
  return reader.tape().items_of(sequence);
}

/// Finds out where native code will put items, by first having it move labels in their stead.
class Rehearsal {
 public:
  explicit Rehearsal(Reader& reader) : reader_(reader) {}

  py::object label(const Operand& item) {
    items_.push_back(item);
    return py::int_(items_.size() - 1);
  }

  py::list labels(PyObject* sequence) {
    py::list all;
    for (const Operand& item : take_items(reader_, sequence)) {
      all.append(label(item));
    }
    return all;
  }

  /// The item, if it needs a shadow.
  Operand shadow_of(py::handle label) const {
    const Operand& item = items_[label.cast<size_t>()];
    return reader_.tape().needs_shadow(item) ? item : Operand();
  }

  /// The instruction makes a sequence that is arranged so.
  void make(const py::list& labels) const {
    for (Py_ssize_t index = 0; index < std::ssize(labels); ++index) {
      if (const Operand item = shadow_of(labels[index]); item.is_value()) {
        reader_.tape().shadow().flight().items.emplace_back(Accessor::index(index), item);
      }
    }
  }

  /// It leaves `list` arranged so.
  void assign(PyObject* list, const py::list& labels) const {
    for (Py_ssize_t index = 0; index < std::max(std::ssize(labels), Py_SIZE(list)); ++index) {
      reader_.tape().shadow().put(
          list, Accessor::index(index),
          index < std::ssize(labels) ? shadow_of(labels[index]) : Operand());
    }
  }

 private:
  Reader& reader_;
  std::vector<Operand> items_;
};

/// Null if it has raised an error, as the instruction then does too.
py::object outcome_of(PyObject* result) {
  clear_error_of(PyExc_Exception);
  return py::reinterpret_steal<py::object>(result);
}

bool are_sizes(const TapeWriter& tape, std::span<const Operand> items) {
  return std::ranges::all_of(items,
                             [&](const Operand& item) { return tape.size_in(item).has_value(); });
}

bool guard_equality(TapeWriter& tape, const Operand& a, const Operand& b) {
  const std::optional<Operand> answer =
      tape.fold({.operands = {{}, a, b}, .scalar = ir::ScalarOp::Eq});
  return answer ? answer->object == Py_True : same_value(a.object, b.object);
}

bool compare_sequences(Reader& reader, const Operand& left, const Operand& right) {
  TapeWriter& tape = reader.tape();
  if (!is_sequence(left) || !is_sequence(right) ||
      !(tape.holds_sizes(left.object) || tape.holds_sizes(right.object))) {
    return false;
  }
  const std::vector first = take_items(reader, left.object);
  const std::vector second = take_items(reader, right.object);
  if (!are_sizes(tape, first) || !are_sizes(tape, second)) {
    tape.shadow().flight().spared.clear();
    return false;
  }
  if (first.size() != second.size() || PyList_Check(left.object) != PyList_Check(right.object)) {
    return true;
  }
  // One difference decides, and one between constants needs no guard.
  std::optional<size_t> difference;
  for (size_t index = 0; index < first.size(); ++index) {
    const bool is_free = !first[index].is_value() && !second[index].is_value();
    if (!same_value(first[index].object, second[index].object) && (!difference || is_free)) {
      difference = index;
    }
  }
  for (size_t index = 0; index < first.size(); ++index) {
    if (difference.value_or(index) == index) {
      guard_equality(tape, first[index], second[index]);
    }
  }
  return true;
}

}  // namespace

bool follow_slicing(Reader& reader, const Operand& sequence, const Operand& slice) {
  if (!has_shadows(reader, sequence) || !PySlice_Check(slice.object) ||
      !is_constant(slice.object)) {
    return false;
  }
  reader.use(slice.object, Depth::kDeep);
  Rehearsal rehearsal(reader);
  if (const py::object part =
          outcome_of(PyObject_GetItem(rehearsal.labels(sequence.object).ptr(), slice.object))) {
    rehearsal.make(part);
  }
  return true;
}

bool follow_concatenation(Reader& reader, const Operand& left, const Operand& right,
                          bool in_place) {
  if (!is_sequence(left) || !is_sequence(right) ||
      !(is_at_stake(reader, left) || is_at_stake(reader, right))) {
    return false;
  }
  const bool extends = in_place && PyList_Check(left.object);
  if (extends ? reader.find(left.object) != kNoEntry
              : PyList_Check(left.object) != PyList_Check(right.object)) {
    return false;
  }
  Rehearsal rehearsal(reader);
  const py::list first = rehearsal.labels(left.object);
  const py::list all = first + rehearsal.labels(right.object);
  extends ? rehearsal.assign(left.object, all) : rehearsal.make(all);
  return true;
}

bool follow_repetition(Reader& reader, const Operand& sequence, const Operand& count) {
  constexpr Py_ssize_t kMostRepeats = 1024;
  if (!is_at_stake(reader, sequence) || !is_plain_int(count) ||
      PyNumber_AsSsize_t(count.object, nullptr) > kMostRepeats) {
    return false;
  }
  Rehearsal rehearsal(reader);
  if (const py::object all =
          outcome_of(PyNumber_Multiply(rehearsal.labels(sequence.object).ptr(), count.object))) {
    rehearsal.make(all);
  }
  return true;
}

bool follow_list_method(Reader& reader, const Callee& callee) {
  const std::string_view method = callee.method();
  const std::span operands(callee.operands);
  if (callee.owner() != "builtins.list" || !is_one_of(method, "copy extend insert pop reverse") ||
      callee.positional() != operands.size() || operands.empty() || !is_sequence(operands[0]) ||
      !PyList_Check(callee[0]) || reader.find(callee[0]) != kNoEntry) {
    return false;
  }
  const auto matters = [&](const Operand& one) {
    return is_at_stake(reader, one) || reader.tape().needs_shadow(one);
  };
  const bool has_known_argument =
      operands.size() == 1 || (method == "extend" ? is_sequence : is_plain_int)(operands[1]);
  if (!has_known_argument || std::ranges::none_of(operands, matters)) {
    return false;
  }
  Rehearsal rehearsal(reader);
  const py::list labels = rehearsal.labels(callee[0]);
  py::tuple arguments(operands.size() - 1);
  for (size_t index = 1; index < operands.size(); ++index) {
    arguments[index - 1] = index > 1            ? rehearsal.label(operands[index])
                           : method == "extend" ? rehearsal.labels(callee[index])
                                                : borrow(callee[index]);
  }
  const py::object function = labels.attr(std::string(method).c_str());
  const py::object result = outcome_of(PyObject_Call(function.ptr(), arguments.ptr(), nullptr));
  rehearsal.assign(callee[0], labels);
  if (result && method == "copy") {
    rehearsal.make(result);
  } else if (result && method == "pop" && rehearsal.shadow_of(result).is_value()) {
    reader.tape().shadow().flight().offers.push_back(rehearsal.shadow_of(result));
  }
  return true;
}

bool follow_starred_unpacking(Reader& reader, Slot& top, int before, int after) {
  if (!has_shadows(reader, reader.tape().operand_at(top)) || Py_SIZE(top.get()) < before + after) {
    return false;
  }
  Shadow& shadow = reader.tape().shadow();
  Rehearsal rehearsal(reader);
  const py::list labels = rehearsal.labels(top);
  const Py_ssize_t rest = std::ssize(labels) - after;
  // The last item takes the sequence's slot, and the first ends up on top.
  for (int above = 0; above <= before + after; ++above) {
    if (above != after) {
      const Py_ssize_t index =
          above < after ? std::ssize(labels) - 1 - above : before + after - above;
      shadow.put(&top + above, rehearsal.shadow_of(labels[index]));
    }
  }
  rehearsal.make(checked(PyList_GetSlice(labels.ptr(), before, rest)));
  shadow.flight().items_depth = before;
  shadow.flight().pushes = 0;
  return true;
}

bool follow_comparison(Reader& reader, const Operand& left, const Operand& right) {
  if (!PyDict_CheckExact(left.object) || !PyDict_CheckExact(right.object)) {
    return compare_sequences(reader, left, right);
  }
  // A checkpoint compares shapes that are in dictionaries. The rest is left to the reader.
  for (const py::handle key : members_of(left.object)) {
    if (PyUnicode_CheckExact(key.ptr())) {
      const Accessor place = Accessor::item(key.ptr());
      compare_sequences(reader, reader.tape().operand_of(place.read(left.object)),
                        reader.tape().operand_of(place.read(right.object)));
    }
  }
  return false;
}

bool follow_search(Reader& reader, const Operand& sequence, const Operand& item) {
  TapeWriter& tape = reader.tape();
  if (!is_sequence(sequence) || !tape.size_in(item) || tape.is_live(sequence.object) ||
      !(item.is_value() || tape.holds_sizes(sequence.object))) {
    return false;
  }
  const std::vector items = take_items(reader, sequence.object);
  if (!are_sizes(tape, items)) {
    tape.shadow().flight().spared.clear();
    return false;
  }
  std::ignore = std::ranges::any_of(
      items, [&](const Operand& other) { return guard_equality(tape, item, other); });
  return true;
}

}  // namespace stoker::python
