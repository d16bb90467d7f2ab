// The instructions that test values, or compute with them.

#include <algorithm>

#include "python/guards/call_kinds.h"
#include "python/guards/followed_sequences.h"
#include "python/guards/follower.h"
#include "python/guards/lending.h"
#include "python/guards/size_lending.h"
#include "python/guards/taped_calls.h"
#include "python/snapshot/sym_ints.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using ir::ScalarOp;

// Tests.

Followed test_for_none(const Instruction& it) {
  it.reader.tape().use_class(take_at(it, 1));
  return std::nullopt;
}

Followed test_identity(const Instruction& it) {
  for (const int depth : {1, 2}) {
    const Operand operand = take_at(it, depth);
    // Arrays are values by their identity, and the guards know which are the same.
    const bool asks_for_class = Py_TYPE(it.slot(3 - depth)) != Py_TYPE(operand.object) ||
                                it.slot(3 - depth) == Py_None || !is_constant(operand.object);
    asks_for_class ? it.reader.tape().use_class(operand) : shadow_of(it).pin(operand);
  }
  return std::nullopt;
}

/// Guards whether the top of the stack is true, if it is a value or a live container.
std::optional<bool> pin_truth(const Instruction& it) {
  TapeWriter& tape = it.reader.tape();
  Operand tested = operand_at(it, 1);
  if (!tested.is_value() && tape.is_live(tested.object)) {
    tested = tape.compute(tape.length_of(tested.object));
  }
  if (!tested.is_value() || is_array(tested.object)) {
    return std::nullopt;
  }
  if (!PyBool_Check(tested.object)) {
    tested = tape.compute(
        {.operands = {{imported_already("operator", "truth")}, tested}, .scalar = ScalarOp::Truth});
  }
  tape.shadow().pin(tested);
  return tested.object == Py_True;
}

Followed test_truth(const Instruction& it) {
  if (!pin_truth(it)) {
    return std::nullopt;
  }
  shadow_of(it).take(&it.slot(1));
  return kNative;
}

template <bool keeps_if>
Followed test_truth_and_keep(const Instruction& it) {
  const std::optional<bool> truth = pin_truth(it);
  if (truth && *truth != keeps_if) {
    shadow_of(it).take(&it.slot(1));
  }
  return truth ? Followed(kNative) : std::nullopt;
}

/// Whether a replay may look it up anew in a lasting container. A rerun that has no symbols would
/// look a size up for itself, and too late.
bool is_key(const TapeWriter& tape, const Operand& operand) {
  return operand.is_value() && !tape.is_size(operand);
}

/// `item in container`, where one of them varies. The answer is guarded.
Followed test_membership(const Instruction& it) {
  static PyObject* const hook = intern("__contains__");
  TapeWriter& tape = it.reader.tape();
  const Operand item = operand_at(it, 2);
  PyObject* container = it.slot(1);
  if (follow_search(it.reader, operand_at(it, 1), item)) {
    take_at(it, 2);
    return kNative;
  }
  const bool is_plain =
      is_constant(container) ||
      (is_container(kind_of(container)) && override_of(Py_TYPE(container), hook) == nullptr &&
       (tape.has_changed(container) || (is_key(tape, item) && tape.may_change(container))));
  if (!(item.is_value() || tape.has_changed(container)) || !is_constant(item.object) || !is_plain ||
      !Survey::of(tape, {&item, 1}).is_data ||
      (is_constant(container) && !PyTuple_Check(container) && !PyRange_Check(container)) ||
      PySlice_Check(item.object)) {
    return std::nullopt;
  }
  const Operand answer = tape.compute(
      {.operands = {{imported_already("operator", "contains")}, take_at(it, 1), take_at(it, 2)},
       .picks_items = true});
  tape.shadow().pin(answer);
  // In a rerun the container may hold other items by now.
  const py::tuple stand_in =
      answer.object == Py_True ? py::tuple(py::make_tuple(py::handle(item.object))) : py::tuple();
  it.slot(1).replace(stand_in);
  return kNative;
}

// Operators.

struct Operator {
  /// As in the module `operator`, without a final underscore.
  const char* name;
  std::optional<ScalarOp> scalar;
  /// The op of a tensor and a number, and of a number and a tensor.
  const char* op = nullptr;
  const char* reflected_op = nullptr;
};

/// In the order of `NB_ADD` to `NB_XOR`.
constexpr auto kBinaryOperators = std::to_array<Operator>({
    {"add", ScalarOp::Add, "aten::add", "aten::add"},
    {"and"},
    {"floordiv", ScalarOp::FloorDiv},
    {"lshift"},
    {"matmul"},
    {"mul", ScalarOp::Mul, "aten::mul", "aten::mul"},
    {"mod", ScalarOp::Mod, "aten::remainder"},
    {"or"},
    {"pow", ScalarOp::Pow},
    {"rshift"},
    {"sub", ScalarOp::Sub, "aten::sub"},
    {"truediv", ScalarOp::Div, "aten::div"},
    {"xor"},
});

/// In the order of `Py_LT` to `Py_GE`.
constexpr auto kComparisons = std::to_array<Operator>({
    {"lt", ScalarOp::Lt, "aten::lt", "aten::gt"},
    {"le", ScalarOp::Le, "aten::le", "aten::ge"},
    {"eq", ScalarOp::Eq, "aten::eq", "aten::eq"},
    {"ne", ScalarOp::Ne, "aten::ne", "aten::ne"},
    {"gt", ScalarOp::Gt, "aten::gt", "aten::lt"},
    {"ge", ScalarOp::Ge, "aten::ge", "aten::le"},
});

PyObject* special(const char* form, const char* name) {
  return imported_already("operator", concat("__", form, name, "__").c_str());
}

/// One operand is a value, and the other a tensor or an instance of a Python class.
Followed hand_to_operand(const Instruction& it, const Operator& what, bool in_place,
                         bool is_reflected) {
  Shadow& shadow = shadow_of(it);
  const Operand number = take_at(it, is_reflected ? 2 : 1);
  PyObject* other = it.slot(is_reflected ? 1 : 2);
  const auto method = [&](const char* form) {
    return _PyType_Lookup(Py_TYPE(other), py::str(concat("__", form, what.name, "__")).ptr());
  };
  const bool compares = what.scalar >= ScalarOp::Lt;
  PyObject* found = is_reflected && !compares ? method("r") : in_place ? method("i") : nullptr;
  found = found != nullptr || (is_reflected && !compares) ? found : method("");
  const char* op = is_reflected ? what.reflected_op : what.op;
  if (found != nullptr && PyFunction_Check(found) && !(is_reflected && compares) &&
      (is_number(number.object) || !is_reflected || is_tensor(other))) {
    shadow.flight().spared.push_back(number.object);
    if (it.reader.tape().needs_shadow(number)) {
      shadow.flight().passed.push_back({number, 1});
    }
  } else if (op != nullptr && is_tensor(other)) {
    const OpArgument argument{number, 1};
    diverts_ops(other)
        ? pass_to_handler(it.reader, {&argument, 1})
        : lend_to_op(it.reader, concat(op, in_place && !is_reflected ? "_" : ""), {&argument, 1});
  } else {
    shadow.pin(number);
  }
  return std::nullopt;
}

/// Returns whether the operands are sequences whose shadows have been seen to.
bool apply_to_sequences(const Instruction& it, const Operator& what, bool in_place) {
  const Operand left = operand_at(it, 2);
  const Operand right = operand_at(it, 1);
  if (what.scalar == ScalarOp::Add) {
    return follow_concatenation(it.reader, left, right, in_place);
  }
  if (what.scalar == ScalarOp::Mul) {
    return !in_place &&
           (follow_repetition(it.reader, left, right) || follow_repetition(it.reader, right, left));
  }
  return (what.scalar == ScalarOp::Eq || what.scalar == ScalarOp::Ne) &&
         follow_comparison(it.reader, left, right);
}

/// What replays call. A comparison that goes on to test its result gives a `bool`, also of NumPy's
/// numbers and arrays.
PyObject* function_for(const Operator& what, std::span<const Operand> operands, bool writes,
                       bool tests) {
  static PyObject* const testing = imported("stoker._tape", "TESTS");
  const auto is_builtin = [](const Operand& one) {
    return PyFloat_CheckExact(one.object) || PyLong_Check(one.object) ||
           PyUnicode_CheckExact(one.object);
  };
  return tests && !std::ranges::all_of(operands, is_builtin)
             ? PyDict_GetItemString(testing, what.name)
             : special(writes ? "i" : "", what.name);
}

Followed apply_operator(const Instruction& it, const Operator& what, bool in_place,
                        bool tests = false) {
  TapeWriter& tape = it.reader.tape();
  const std::array operands{operand_at(it, 2), operand_at(it, 1)};
  const auto [left, right] = operands;
  if (in_place && what.scalar == ScalarOp::Add && PyList_CheckExact(left.object) &&
      !left.is_value() && left.object != right.object &&
      (PyList_CheckExact(right.object) || PyTuple_CheckExact(right.object)) &&
      tape.is_live(left.object)) {
    return begin_taped_call(it.reader,
                            {.operands = {{special("i", what.name)}, left, take_at(it, 1)},
                             .effect = Effect::kChangesContainer,
                             .written = left.object},
                            it.slot(2));
  }
  if (tape.shadow().has_places() && apply_to_sequences(it, what, in_place)) {
    return kNative;
  }
  const bool formats = what.scalar == ScalarOp::Mod && PyUnicode_CheckExact(left.object);
  if (!left.is_value() && !right.is_value() && !formats) {
    return std::nullopt;
  }
  const bool has_array = is_array(left.object) || is_array(right.object);
  const auto is_plain = [&](const Operand& one) {
    return one.is_value() || has_array || formats || !is_container(kind_of(one.object));
  };
  const Survey survey = Survey::of(tape, operands);
  const bool writes = in_place && !is_constant(left.object);
  if (!survey.is_data || !std::ranges::all_of(operands, is_plain) ||
      (writes && !is_array(left.object))) {
    if (left.is_value() != right.is_value() && !has_array && !formats &&
        is_constant((left.is_value() ? left : right).object)) {
      return hand_to_operand(it, what, in_place, left.is_value());
    }
    shadow_of(it).pin(take_at(it, 1));
    shadow_of(it).pin(take_at(it, 2));
    return std::nullopt;
  }
  if (!survey.varies) {
    return std::nullopt;
  }
  const auto is_real = [](PyObject* one) { return PyFloat_Check(one) || PyLong_Check(one); };
  return begin_taped_call(
      it.reader,
      {.operands = {{function_for(what, operands, writes, tests)}, take_at(it, 2), take_at(it, 1)},
       .effect = writes ? Effect::kWritesArray : Effect::kNone,
       .scalar = is_real(left.object) && is_real(right.object) ? what.scalar : std::nullopt,
       .written = writes ? left.object : nullptr},
      it.slot(2));
}

/// The argument numbers the operators, and then their in-place forms.
Followed binary_operator(const Instruction& it) {
  return apply_operator(it, kBinaryOperators[it.argument % kBinaryOperators.size()],
                        std::cmp_greater_equal(it.argument, kBinaryOperators.size()));
}

template <int number, bool in_place = false>
Followed fixed_operator(const Instruction& it) {
  return apply_operator(it, kBinaryOperators[number], in_place);
}

Followed compare(const Instruction& it) {
  return apply_operator(it, kComparisons[it.argument >> kComparisonFlagBits], /*in_place=*/false,
                        /*tests=*/(it.argument & kComparisonTests) != 0);
}

Followed apply_to_top(const Instruction& it, PyObject* function, std::optional<ScalarOp> scalar) {
  if (!operand_at(it, 1).is_value()) {
    return std::nullopt;
  }
  const bool is_real = PyFloat_Check(it.slot(1)) || PyLong_Check(it.slot(1));
  return begin_taped_call(
      it.reader,
      {.operands = {{function}, take_at(it, 1)}, .scalar = is_real ? scalar : std::nullopt},
      it.slot(1));
}

Followed negate(const Instruction& it) {
  return apply_to_top(it, special("", "neg"), ScalarOp::Neg);
}
Followed invert(const Instruction& it) {
  return apply_to_top(it, special("", "invert"), std::nullopt);
}
Followed deny(const Instruction& it) {
  return is_constant(it.slot(1)) ? apply_to_top(it, special("", "not"), ScalarOp::Not)
                                 : test_truth(it);
}

/// This needs no guard yet: it may be for a `not`, and a jump guards what it tests.
Followed convert_to_bool(const Instruction& it) {
  if (PyBool_Check(it.peek(1))) {
    shadow_of(it).flight().pushes = 0;
    return kNative;
  }
  return is_constant(it.peek(1))
             ? apply_to_top(it, imported_already("operator", "truth"), ScalarOp::Truth)
             : test_truth(it);
}

// Attributes and items.

template <int shift>
Followed load_from_value(const Instruction& it) {
  TapeWriter& tape = it.reader.tape();
  const Operand owner = tape.operand_of(it.slot(1));
  if (!owner.is_value() || !(is_array(owner.object) || is_constant(owner.object))) {
    return std::nullopt;
  }
  PyObject* attribute = _PyType_Lookup(Py_TYPE(owner.object), it.name(shift));
  if (attribute != nullptr && Py_TYPE(attribute) == &PyMethodDescr_Type) {
    return kDirect;  // Its call has the value as an operand.
  }
  const std::string_view name = text_of(it.name(shift));
  const bool describes = name == "shape" || name == "dtype" || name == "ndim" || name == "size";
  if (describes && tape.has_static_shape(owner)) {
    return kDirect;
  }
  if (!describes && name != "T" && name != "real" && name != "imag" && name != "nbytes") {
    return std::nullopt;
  }
  return begin_taped_call(
      it.reader,
      {.operands = {{imported_already("builtins", "getattr")}, owner, {it.name(shift)}},
       .may_pass_through = true},
      it.slot(1));
}

/// The top `count` slots are to become a slice.
Followed build_slice(const Instruction& it) {
  TapedCall call{.operands = {{as_object(&PySlice_Type)}}, .is_total = true};
  for (int depth = it.argument; depth > 0; --depth) {
    call.operands.push_back(operand_at(it, depth));
  }
  const auto bounds = std::span(call.operands).subspan(1);
  if (std::ranges::none_of(bounds, &Operand::is_value) ||
      !std::ranges::all_of(bounds, is_constant, &Operand::object)) {
    return std::nullopt;
  }
  for (int depth = it.argument; depth > 0; --depth) {
    take_at(it, depth);
  }
  return begin_taped_call(it.reader, std::move(call), it.slot(1));
}

/// Whether a replay should look the key up anew in a container that is no value.
bool picks_anew(TapeWriter& tape, PyObject* container, const Operand& key, bool key_varies) {
  const bool is_live = tape.is_live(container);
  const bool is_plain = PyList_CheckExact(container) || PyTuple_CheckExact(container) ||
                        PyDict_CheckExact(container) || Py_TYPE(container) == known_types().deque;
  if (!is_plain || !(is_live || key_varies) || !is_constant(key.object) ||
      !(is_live || tape.may_change(container) || is_constant(container))) {
    return false;
  }
  const auto item = py::reinterpret_steal<py::object>(PyObject_GetItem(container, key.object));
  clear_error_of(PyExc_Exception);
  if (is_live && (!item || tape.has_changed(container)) && tape.was_taped()) {
    return true;
  }
  if (!item || is_parameter(item.ptr()) || PyUnicode_Check(item.ptr())) {
    return false;
  }
  // What ops may work on has to be there before the program runs.
  return is_constant(item.ptr()) || PySlice_Check(key.object) ||
         (!tape.has_changed(container) &&
          (is_tensor(item.ptr()) || is_array(item.ptr()) || is_container(kind_of(item.ptr()))));
}

/// A tensor takes an array as an index by making a tensor of it.
void convert_index(TapeWriter& tape, Slot& slot) {
  const Operand index = tape.operand_of(slot);
  if (index.is_value() && is_array(slot) && !tape.is_late({&index, 1})) {
    const Operand tensor =
        tape.compute({.operands = {{imported_already("torch", "tensor")}, index}});
    slot.replace(borrow(tensor.object));
  }
}

/// The container is in the slot at `depth`. With `stored`, the instruction assigns that to the
/// item.
Followed access_item(const Instruction& it, int depth, const Operand& key, const Operand* stored) {
  TapeWriter& tape = it.reader.tape();
  const Operand container = operand_at(it, depth);
  const bool is_of_array = is_array(container.object);
  if (!container.is_value() && !is_of_array && !key.is_value() &&
      !PyList_CheckExact(container.object) && Py_TYPE(container.object) != known_types().deque &&
      !tape.has_changed(container.object)) {
    return std::nullopt;
  }
  const Survey of_key = Survey::of(tape, {&key, 1});
  TapedCall call{
      .operands = {{imported_already("operator", stored == nullptr ? "getitem" : "setitem")},
                   container,
                   key},
      .index = key,
      .may_pass_through = true};
  bool is_taped = container.is_value() || (is_of_array && of_key.varies);
  if (stored == nullptr) {
    call.picks_items = !is_of_array;
    is_taped =
        is_taped || picks_anew(tape, container.object, key, of_key.varies && !tape.is_size(key));
  } else if (is_of_array) {
    const Survey of_stored = Survey::of(tape, {stored, 1}, /*allows_tensors=*/true);
    is_taped = of_stored.is_data && (is_taped || of_stored.varies);
    call.effect = Effect::kWritesArray;
  } else {
    is_taped = (PyList_CheckExact(container.object) || PyDict_CheckExact(container.object)) &&
               (key.is_value() || tape.has_changed(container.object)) && !container.is_value() &&
               !PySlice_Check(key.object) && tape.may_change(container.object);
    call.effect = Effect::kChangesContainer;
    call.inserts = true;
    call.growth = PyList_CheckExact(container.object) ? std::optional(0) : std::nullopt;
  }
  if (!is_taped || !of_key.is_data || (is_of_array && !tape.follows_state())) {
    return std::nullopt;
  }
  if (stored != nullptr) {
    call.operands.push_back(*stored);
    call.written = container.object;
  }
  for (int operand = 1; operand <= depth + (stored == nullptr ? 0 : 1); ++operand) {
    take_at(it, operand);
  }
  return begin_taped_call(it.reader, std::move(call), it.slot(depth));
}

/// The key of an instruction that is not taped may still go to a Python method.
void pass_key(const Instruction& it, const char* method) {
  PyObject* found = override_of(Py_TYPE(it.slot(2)), py::str(method).ptr());
  const Operand key = shadow_of(it).take(&it.slot(1));
  if (key.is_value() && found != nullptr && PyFunction_Check(found)) {
    shadow_of(it).flight().passed.push_back({key, 1});
  } else {
    shadow_of(it).pin(key);
  }
}

bool has_native_subscripts(PyObject* tensor) {
  static const std::array hooks = {intern("__getitem__"), intern("__setitem__")};
  return std::ranges::none_of(
      hooks, [&](PyObject* hook) { return override_of(Py_TYPE(tensor), hook) != nullptr; });
}

/// A tensor lies beneath its subscript.
void lend_subscript(const Instruction& it, bool stores) {
  if (!(it.reader.tape().has_values() || shadow_of(it).has_slots()) ||
      !has_native_subscripts(it.slot(2))) {
    return;
  }
  if (std::ranges::any_of(it.stack.last(stores ? 3 : 2), is_diverted_by)) {
    const OpArgument subscript{take_at(it, 1), 1};
    pass_to_handler(it.reader, {&subscript, 1});
  } else {
    lend_sizes(it.reader, it.slot(1));
    select_ahead(it.reader, it.slot(2), it.slot(1));
  }
}

Followed load_subscript(const Instruction& it) {
  if (is_tensor(it.slot(2))) {
    convert_index(it.reader.tape(), it.slot(1));
    lend_subscript(it, /*stores=*/false);
  } else if (follow_slicing(it.reader, operand_at(it, 2), operand_at(it, 1))) {
    return kNative;
  }
  const Followed followed = access_item(it, 2, operand_at(it, 1), nullptr);
  if (!followed && shadow_of(it).has_slots()) {
    pass_key(it, "__getitem__");
  }
  return followed;
}

Followed store_subscript(const Instruction& it) {
  if (is_tensor(it.slot(2))) {
    lend_subscript(it, /*stores=*/true);
  }
  const Operand stored = operand_at(it, 3);
  const Followed followed = access_item(it, 2, operand_at(it, 1), &stored);
  if (!followed && shadow_of(it).has_slots()) {
    pass_key(it, "__setitem__");
    pass_stored(it, 3, 2);
  }
  return followed;
}

/// The instruction would make a slice of its own, which is no value. So a stand-in for the
/// container takes the tape's slice to it, by an instruction that has a subscript.
Continuation divert_slice(const Instruction& it, const Operand& slice, bool stores) {
  static const py::handle stand_in = imported("stoker._tape", "Sliced");
  Shadow& shadow = shadow_of(it);
  shadow.pin(take_at(it, 3));
  it.slot(3).replace(stand_in(py::handle(it.peek(3)), py::handle(slice.object)));
  for (const int depth : {1, 2}) {
    take_at(it, depth);
    it.slot(depth).replace(py::none());
  }
  if (stores) {
    pass_stored(it, 4, 2);
  }
  return kDirect;
}

/// From Python 3.12, the bounds of a simple slice lie on the stack, above the container.
template <bool stores>
Followed access_slice(const Instruction& it) {
  TapeWriter& tape = it.reader.tape();
  if (is_tensor(it.slot(3)) && has_native_subscripts(it.slot(3)) && !diverts_ops(it.slot(3)) &&
      !(stores && diverts_ops(it.slot(4)))) {
    lend_sizes(it.reader, it.slot(2));
    lend_sizes(it.reader, it.slot(1));
    return std::nullopt;
  }
  const std::array bounds{operand_at(it, 2), operand_at(it, 1)};
  Operand key{it.reader.keep(checked(PySlice_New(bounds[0].object, bounds[1].object, nullptr)))};
  if (std::ranges::any_of(bounds, &Operand::is_value) && is_constant(key.object)) {
    key = tape.compute(
        {.operands = {{as_object(&PySlice_Type)}, bounds[0], bounds[1]}, .is_total = true});
  } else if (!stores && follow_slicing(it.reader, operand_at(it, 3), key)) {
    return kNative;
  }
  const Operand stored = stores ? operand_at(it, 4) : Operand();
  const Followed followed = access_item(it, 3, key, stores ? &stored : nullptr);
  return followed || !key.is_value() ? followed : divert_slice(it, key, stores);
}

// Text.

/// The top `count` slots are to be the arguments of `pattern.format`.
Followed format_top(const Instruction& it, int count, const std::string& pattern) {
  static PyObject* const format = _PyType_Lookup(&PyUnicode_Type, intern("format"));
  TapedCall call{.operands = {{format}, {}}, .is_total = true};
  for (int depth = count; depth > 0; --depth) {
    call.operands.push_back(operand_at(it, depth));
  }
  if (const Survey survey = Survey::of(it.reader.tape(), std::span(call.operands).subspan(2));
      !survey.is_data || !survey.varies) {
    return std::nullopt;
  }
  call.operands[1] = {it.reader.keep(py::str(pattern))};
  for (int depth = count; depth > 0; --depth) {
    take_at(it, depth);
  }
  return begin_taped_call(it.reader, std::move(call), it.slot(count));
}

/// The text that its `__format__` returns is the instruction's result.
Followed format_tensor(const Instruction& it, int count) {
  for (Slot& slot : it.stack.last(count)) {
    shadow_of(it).pin(shadow_of(it).take(&slot));
    it.reader.use(slot, Depth::kDeep);
  }
  return kDirect;
}

constexpr std::array kConversions{"", "!s", "!r", "!a"};

Followed format_operand(const Instruction& it) {
  const bool has_format = (it.argument & 4) != 0;
  if ((it.argument & 3) == 0 && is_tensor(it.slot(has_format ? 2 : 1))) {
    return format_tensor(it, has_format ? 2 : 1);
  }
  return format_top(it, has_format ? 2 : 1,
                    concat('{', kConversions[it.argument & 3], has_format ? ":{}}" : "}"));
}

Followed convert_operand(const Instruction& it) {
  return format_top(it, 1, concat('{', kConversions[it.argument & 3], '}'));
}

template <int count>
Followed format_plainly(const Instruction& it) {
  return is_tensor(it.slot(count)) ? format_tensor(it, count)
                                   : format_top(it, count, count == 1 ? "{}" : "{:{}}");
}

Followed join_strings(const Instruction& it) {
  std::string pattern;
  for (int part = 0; part < it.argument; ++part) {
    pattern += "{}";
  }
  return format_top(it, it.argument, pattern);
}

// clang-format off
constexpr InstructionRow<Follower> kComputing[] = {
    {{test_for_none, 0},
     "POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE "
     "POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE"},
    {{test_identity}, "IS_OP"},
    {{test_membership}, "CONTAINS_OP"},
    {{test_truth, 0},
     "POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE "
     "POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE"},
    {{test_truth_and_keep<true>, 0}, "JUMP_IF_TRUE_OR_POP"},
    {{test_truth_and_keep<false>, 0}, "JUMP_IF_FALSE_OR_POP"},

    {{binary_operator}, "BINARY_OP"},
    {{fixed_operator<0>}, "BINARY_ADD"}, {{fixed_operator<0, true>}, "INPLACE_ADD"},
    {{fixed_operator<1>}, "BINARY_AND"}, {{fixed_operator<1, true>}, "INPLACE_AND"},
    {{fixed_operator<2>}, "BINARY_FLOOR_DIVIDE"}, {{fixed_operator<2, true>}, "INPLACE_FLOOR_DIVIDE"},
    {{fixed_operator<4>}, "BINARY_MATRIX_MULTIPLY"},
    {{fixed_operator<5>}, "BINARY_MULTIPLY"}, {{fixed_operator<5, true>}, "INPLACE_MULTIPLY"},
    {{fixed_operator<6>}, "BINARY_MODULO"}, {{fixed_operator<6, true>}, "INPLACE_MODULO"},
    {{fixed_operator<7>}, "BINARY_OR"}, {{fixed_operator<7, true>}, "INPLACE_OR"},
    {{fixed_operator<8>}, "BINARY_POWER"}, {{fixed_operator<8, true>}, "INPLACE_POWER"},
    {{fixed_operator<10>}, "BINARY_SUBTRACT"}, {{fixed_operator<10, true>}, "INPLACE_SUBTRACT"},
    {{fixed_operator<11>}, "BINARY_TRUE_DIVIDE"}, {{fixed_operator<11, true>}, "INPLACE_TRUE_DIVIDE"},
    {{compare}, "COMPARE_OP"},
    {{negate}, "UNARY_NEGATIVE"},
    {{invert}, "UNARY_INVERT"},
    {{deny}, "UNARY_NOT"},
    {{convert_to_bool}, "TO_BOOL"},

    {{load_from_value<kLoadAttributeFlagBits>}, "LOAD_ATTR"},
    {{load_from_value<0>}, "LOAD_METHOD"},
    {{build_slice}, "BUILD_SLICE"},
    {{load_subscript}, "BINARY_SUBSCR"},
    {{store_subscript, 0}, "STORE_SUBSCR"},
    {{access_slice<false>}, "BINARY_SLICE"},
    {{access_slice<true>, 0}, "STORE_SLICE"},

    {{format_operand}, "FORMAT_VALUE"},
    {{convert_operand}, "CONVERT_VALUE"},
    {{format_plainly<1>}, "FORMAT_SIMPLE"},
    {{format_plainly<2>}, "FORMAT_WITH_SPEC"},
    {{join_strings}, "BUILD_STRING"},
};
// clang-format on

}  // namespace

std::span<const InstructionRow<Follower>> computing_followers() { return kComputing; }

}  // namespace stoker::python
