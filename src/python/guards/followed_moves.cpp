// The instructions that move values.

#include <algorithm>

#include "python/guards/followed_sequences.h"
#include "python/guards/follower.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

/// An array that is unpacked or looped over becomes one value for each row.
constexpr Py_ssize_t kMostRows = 1024;

// Variables and the stack.

void copy_shadow(Shadow& shadow, Slot& from, Slot& to) {
  shadow.put(&to, {from, shadow.at(&from)});
}

Slot& variable(const Instruction& it, int index) { return it.frame.variables().data()[index]; }

Followed load_fast(const Instruction& it) {
  copy_shadow(shadow_of(it), variable(it, it.argument), it.slot(0));
  return std::nullopt;
}

Followed load_fast_and_clear(const Instruction& it) {
  shadow_of(it).put(&it.slot(0), shadow_of(it).take(&variable(it, it.argument)));
  return std::nullopt;
}

Followed store_fast(const Instruction& it) {
  shadow_of(it).put(&variable(it, it.argument), shadow_of(it).take(&it.slot(1)));
  return std::nullopt;
}

Followed delete_fast(const Instruction& it) {
  shadow_of(it).take(&variable(it, it.argument));
  return std::nullopt;
}

/// Python 3.13 joins two instructions on variables into one.
template <bool stores_first, bool stores_second>
Followed access_two(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  int depth = 0;
  for (const auto& [index, stores] :
       {std::pair(it.argument >> 4, stores_first), std::pair(it.argument & 15, stores_second)}) {
    Slot& local = variable(it, index);
    if (stores) {
      shadow.put(&local, shadow.take(&it.slot(++depth)));
    } else {
      const Operand held = shadow.take(&local);
      shadow.put(&local, held);
      shadow.put(&it.slot(depth--), held);
    }
  }
  return std::nullopt;
}

Followed pop_top(const Instruction& it) {
  shadow_of(it).take(&it.slot(1));
  return std::nullopt;
}

/// `count` 0 stands for the instruction's argument, in this and the next two.
template <int count>
Followed copy_to_top(const Instruction& it) {
  copy_shadow(shadow_of(it), it.slot(count == 0 ? it.argument : count), it.slot(0));
  return std::nullopt;
}

Followed copy_two_to_top(const Instruction& it) {
  copy_shadow(shadow_of(it), it.slot(2), it.slot(0));
  copy_shadow(shadow_of(it), it.slot(1), it.slot(-1));
  return std::nullopt;
}

void swap_shadows(Shadow& shadow, Slot& first, Slot& second) {
  const Operand was_first = shadow.take(&first);
  shadow.put(&first, shadow.take(&second));
  shadow.put(&second, was_first);
}

Followed swap_with_top(const Instruction& it) {
  swap_shadows(shadow_of(it), it.slot(1), it.slot(it.argument));
  return std::nullopt;
}

template <int count>
Followed rotate(const Instruction& it) {
  for (int depth = 1; depth < (count == 0 ? it.argument : count); ++depth) {
    swap_shadows(shadow_of(it), it.slot(depth), it.slot(depth + 1));
  }
  return std::nullopt;
}

Followed return_top(const Instruction& it) {
  const Operand result = shadow_of(it).take(&it.slot(1));
  if (it.frame_trace.caller.kind == Continuation::Kind::kDirect) {
    shadow_of(it).hand_back(result);
  } else {
    shadow_of(it).pin(result);
  }
  return std::nullopt;
}

Followed store_in_attribute(const Instruction& it) {
  static PyObject* const hook = intern("__setattr__");
  if (shadow_of(it).has_slots()) {
    PyTypeObject* type = Py_TYPE(it.slot(1));
    PyObject* descriptor = _PyType_Lookup(type, it.name());
    const bool is_property = descriptor != nullptr && Py_TYPE(descriptor) == &PyProperty_Type;
    pass_stored(it, 2, override_of(type, hook) != nullptr ? 2 : is_property ? 1 : -1);
  }
  return std::nullopt;
}

Followed store_in_variable(const Instruction& it) {
  pass_stored(it, 1, -1);
  return std::nullopt;
}

// Containers that the call makes.

Followed build_sequence(const Instruction& it) {
  for (int index = 0; index < it.argument && shadow_of(it).has_slots(); ++index) {
    if (const Operand item = shadow_of(it).take(&it.slot(it.argument - index)); item.is_value()) {
      shadow_of(it).flight().items.emplace_back(Accessor::index(index), item);
    }
  }
  return std::nullopt;
}

/// A later item with the same key takes the place of an earlier one.
void add_item(Shadow& shadow, PyObject* key, const Operand& item) {
  if (!is_constant(key) || PySlice_Check(key)) {
    shadow.pin(item);
    return;
  }
  const Accessor place = Accessor::item(key);
  std::erase_if(shadow.flight().items, [&](const auto& one) { return one.first == place; });
  if (item.is_value()) {
    shadow.flight().items.emplace_back(place, item);
  }
}

Followed build_map(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  for (int depth = shadow.has_slots() ? 2 * it.argument : 0; depth > 0; depth -= 2) {
    add_item(shadow, it.reader.keep(it.slot(depth)), shadow.take(&it.slot(depth - 1)));
  }
  return std::nullopt;
}

Followed build_map_of_known_keys(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  for (int index = shadow.has_slots() ? 0 : it.argument; index < it.argument; ++index) {
    add_item(shadow, PyTuple_GET_ITEM(it.peek(1), index),
             shadow.take(&it.slot(it.argument + 1 - index)));
  }
  return std::nullopt;
}

Followed append_to_list(const Instruction& it) {
  PyObject* list = it.slot(it.argument + 1);
  shadow_of(it).put(list, Accessor::index(Py_SIZE(list)), shadow_of(it).take(&it.slot(1)));
  return std::nullopt;
}

Followed add_to_map(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  if (PyObject* key = it.slot(2); is_constant(key) && !PySlice_Check(key)) {
    shadow.put(it.slot(it.argument + 2), Accessor::item(key), shadow.take(&it.slot(1)));
  }
  return std::nullopt;
}

Followed extend_list(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  PyObject* list = it.slot(it.argument + 1);
  if (PyObject* source = it.slot(1); is_plain_sequence(source)) {
    it.reader.tape().spare(source);
    const auto places = shadow.places_of(source);
    for (const auto& [place, item] : std::vector(places.begin(), places.end())) {
      shadow.put(list, Accessor::index(Py_SIZE(list) + place.number), item);
    }
  }
  return std::nullopt;
}

Followed update_map(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  PyObject* map = it.slot(it.argument + 1);
  PyObject* source = it.slot(1);
  if (!PyDict_CheckExact(source)) {
    shadow.release(map);
    return std::nullopt;
  }
  it.reader.tape().spare(source);
  for (const py::handle key : shadow.has_places() ? members_of(source) : py::list()) {
    if (is_constant(key.ptr())) {
      const Accessor place = Accessor::item(key.ptr());
      shadow.put(map, place, {place.read(source), shadow.at(source, place)});
    }
  }
  return std::nullopt;
}

Followed list_to_tuple(const Instruction& it) {
  std::ranges::copy(shadow_of(it).places_of(it.slot(1)),
                    std::back_inserter(shadow_of(it).flight().items));
  return std::nullopt;
}

Followed intrinsic(const Instruction& it) {
  constexpr int kListToTuple = 6;
  return it.argument == kListToTuple ? list_to_tuple(it) : std::nullopt;
}

/// A function's defaults are read where no instruction sees it.
Followed release_top(const Instruction& it) {
  constexpr size_t kMostParts = 6;
  for (PyObject* part : it.stack.last(std::min(it.stack.size(), kMostParts))) {
    shadow_of(it).release(part);
  }
  return std::nullopt;
}

/// Replaces a value that has items, or a lasting sequence, with a tuple of its items as values.
void expose_items(const Instruction& it) {
  TapeWriter& tape = it.reader.tape();
  const Operand whole = operand_at(it, 1);
  const bool is_sequence = PyList_CheckExact(whole.object) || PyTuple_CheckExact(whole.object);
  const bool has_rows =
      is_array(whole.object) && py::handle(whole.object).attr("ndim").cast<int>() > 0;
  const EntryId id = is_sequence && !whole.is_value() ? it.reader.find(whole.object) : kNoEntry;
  if (!(whole.is_value() ? is_sequence || has_rows : id != kNoEntry) ||
      PyObject_Length(whole.object) > kMostRows) {
    return;
  }
  if (id != kNoEntry) {
    it.reader.snapshot().read_size(id);
  } else if (!tape.has_static_shape(whole)) {
    tape.shadow().pin(tape.compute({.operands = {{imported_already("builtins", "len")}, whole}}));
  }
  py::tuple items(PyObject_Length(whole.object));
  for (Py_ssize_t index = 0; index < std::ssize(items); ++index) {
    const Accessor place = Accessor::index(index);
    const Operand item = id != kNoEntry
                             ? tape.load(whole.object, id, place)
                             : tape.compute({.operands = {{imported_already("operator", "getitem")},
                                                          whole,
                                                          {it.reader.keep(py::int_(index))}}});
    Slot slot(borrow(id != kNoEntry ? place.read(whole.object) : item.object));
    tape.shadow().put(items.ptr(), place,
                      tape.needs_shadow(item) ? tape.adopt(slot, item) : Operand());
    items[index] = py::handle(slot.get());
  }
  tape.shadow().take(&it.slot(1));
  it.reader.keep(it.slot(1).replace(items));
}

Followed unpack(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  if (it.reader.tape().follows_state() || operand_at(it, 1).is_value()) {
    expose_items(it);
  }
  // The first item ends up on top.
  if (PyObject* items = it.slot(1);
      (PyTuple_Check(items) || PyList_CheckExact(items)) && Py_SIZE(items) == it.argument &&
      Py_TYPE(items)->tp_iter == native_base(Py_TYPE(items))->tp_iter &&
      shadow.at(&it.slot(1)) == kNoValue) {
    shadow.flight().spared.push_back(items);
    shadow.flight().pushes = 0;
    for (const auto& [place, item] : shadow.places_of(items)) {
      if (place.kind == Accessor::Kind::kIndex && place.number < it.argument) {
        shadow.put(&it.slot(2 - it.argument + static_cast<int>(place.number)), item);
      }
    }
  }
  return std::nullopt;
}

Followed unpack_with_star(const Instruction& it) {
  return follow_starred_unpacking(it.reader, it.slot(1), it.argument & 0xFF, it.argument >> 8)
             ? Followed(kNative)
             : std::nullopt;
}

/// `zip(*rows)`, as a sample of transitions is taken apart. It becomes an iterator over columns
/// that are values, and so may hold other numbers on each replay.
Followed unpack_arguments(const Instruction& it) {
  static PyObject* const count_columns = imported("stoker._tape", "count_columns");
  static PyObject* const column = imported("stoker._tape", "column");
  TapeWriter& tape = it.reader.tape();
  const UnpackingCall layout(it.argument);
  Slot& callable = it.slot(layout.callable_depth);
  PyObject* rows = it.peek(layout.positional_depth);
  const bool has_keywords = layout.has_slot_for_keywords && it.peek(1) != nullptr;
  const auto is_row = [](py::handle row) {
    return PyTuple_Check(row.ptr()) || PyList_Check(row.ptr());
  };
  if (has_keywords || callable != as_object(&PyZip_Type) || !PyList_CheckExact(rows) ||
      !tape.is_live(rows) ||
      !std::all_of(PySequence_Fast_ITEMS(rows), PySequence_Fast_ITEMS(rows) + Py_SIZE(rows),
                   is_row)) {
    return std::nullopt;
  }
  const Operand count = tape.compute({.operands = {{count_columns}, {rows}}});
  tape.shadow().pin(count);
  py::list columns;
  for (Py_ssize_t index = 0; index < PyLong_AsSsize_t(count.object); ++index) {
    const Operand one =
        tape.compute({.operands = {{column}, {rows}, {it.reader.keep(py::int_(index))}}});
    columns.append(py::handle(one.object));
  }
  callable.replace(borrow(imported_already("builtins", "iter")));
  it.slot(layout.positional_depth).replace(py::make_tuple(columns));
  return kNative;
}

/// The list, tuple or dictionary that an iterator or a view goes through from the front, or null.
PyObject* container_behind(PyObject* window) {
  PyTypeObject* type = Py_TYPE(window);
  const bool is_plain = type == &PyListIter_Type || type == &PyTupleIter_Type ||
                        type == &PyDictIterItem_Type || type == &PyDictIterValue_Type ||
                        type == &PyDictIterKey_Type || type == &PyDictItems_Type ||
                        type == &PyDictValues_Type || type == &PyDictKeys_Type;
  const std::vector<PyObject*> referents =
      is_plain ? referents_of(window) : std::vector<PyObject*>();
  return referents.empty() ? nullptr : referents[0];
}

Followed iterate(const Instruction& it) {
  const EntryId id = PyList_CheckExact(it.slot(1)) ? it.reader.find(it.slot(1)) : kNoEntry;
  if (operand_at(it, 1).is_value() || (id != kNoEntry && it.reader.snapshot()[id].stage > 0 &&
                                       it.reader.snapshot()[id].owner == kNoEntry)) {
    expose_items(it);
  }
  PyObject* iterable = it.slot(1);
  if (!operand_at(it, 1).is_value()) {
    const bool is_plain = is_plain_sequence(iterable) || PyDict_CheckExact(iterable);
    shadow_of(it).flight().spared.push_back(is_plain ? iterable : container_behind(iterable));
  }
  return std::nullopt;
}

Followed take_next(const Instruction& it) {
  Shadow& shadow = shadow_of(it);
  PyObject* iterator = it.slot(1);
  PyObject* container = shadow.has_places() ? container_behind(iterator) : nullptr;
  if (container == nullptr || shadow.places_of(container).empty()) {
    return std::nullopt;
  }
  // An iterator over a dictionary also holds the pair that it gave last.
  std::ranges::copy(referents_of(iterator), std::back_inserter(shadow.flight().spared));
  const Py_ssize_t left = PyObject_LengthHint(iterator, 0);
  if (left <= 0 || Py_TYPE(iterator) == &PyDictIterKey_Type) {
    return std::nullopt;
  }
  const Py_ssize_t position = size_of(container) - left;
  const py::object key =
      PyDict_Check(container) ? py::object(members_of(container)[position]) : py::object();
  if (key && !is_constant(key.ptr())) {
    return std::nullopt;
  }
  const Accessor place = key ? Accessor::item(key.ptr()) : Accessor::index(position);
  const Operand item{place.read(container), shadow.at(container, place)};
  if (!item.is_value()) {
    return std::nullopt;
  }
  if (Py_TYPE(iterator) == &PyDictIterItem_Type) {
    shadow.flight().items.emplace_back(Accessor::index(1), item);
  } else {
    shadow.flight().offers.push_back(item);
  }
  return kDirect;
}

// clang-format off
constexpr InstructionRow<Follower> kMoving[] = {
    {{no_values, 0, true},
     "NOP NOT_TAKEN RESUME PRECALL KW_NAMES EXTENDED_ARG JUMP_FORWARD JUMP_BACKWARD JUMP_ABSOLUTE "
     "JUMP_BACKWARD_NO_INTERRUPT DELETE_ATTR DELETE_SUBSCR DELETE_DEREF DELETE_GLOBAL MAKE_CELL "
     "SETUP_FINALLY POP_BLOCK POP_EXCEPT END_FOR SET_ADD SET_UPDATE"},
    {{load_fast, 0, true}, "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW"},
    {{load_fast_and_clear, 0, true}, "LOAD_FAST_AND_CLEAR"},
    {{store_fast, 0, true}, "STORE_FAST"},
    {{delete_fast, 0, true}, "DELETE_FAST"},
    {{access_two<false, false>, 0, true}, "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW"},
    {{access_two<true, false>, 0, true}, "STORE_FAST_LOAD_FAST"},
    {{access_two<true, true>, 0, true}, "STORE_FAST_STORE_FAST"},
    {{pop_top, 0, true}, "POP_TOP POP_ITER"},
    {{copy_to_top<0>, 0, true}, "COPY"},
    {{copy_to_top<1>, 0, true}, "DUP_TOP"},
    {{copy_two_to_top, 0, true}, "DUP_TOP_TWO"},
    {{swap_with_top, 0, true}, "SWAP"},
    {{rotate<2>, 0, true}, "ROT_TWO"},
    {{rotate<3>, 0, true}, "ROT_THREE"},
    {{rotate<4>, 0, true}, "ROT_FOUR"},
    {{rotate<0>, 0, true}, "ROT_N"},
    {{return_top, 0, true}, "RETURN_VALUE YIELD_VALUE"},
    {{store_in_variable, 0, true}, "STORE_DEREF STORE_GLOBAL"},
    {{store_in_attribute, 0, true}, "STORE_ATTR"},

    {{build_sequence, 1, true}, "BUILD_TUPLE BUILD_LIST"},
    {{build_map, 1, true}, "BUILD_MAP"},
    {{build_map_of_known_keys, 1, true}, "BUILD_CONST_KEY_MAP"},
    {{append_to_list, 0, true}, "LIST_APPEND"},
    {{add_to_map, 0}, "MAP_ADD"},
    {{extend_list, 0}, "LIST_EXTEND"},
    {{update_map, 0}, "DICT_MERGE DICT_UPDATE"},
    {{list_to_tuple}, "LIST_TO_TUPLE"},
    {{intrinsic}, "CALL_INTRINSIC_1"},
    {{release_top}, "MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE"},
    {{unpack}, "UNPACK_SEQUENCE"},
    {{unpack_with_star}, "UNPACK_EX"},
    {{iterate}, "GET_ITER"},
    {{take_next, 0}, "FOR_ITER"},
    {{unpack_arguments}, "CALL_FUNCTION_EX"},
};
// clang-format on

}  // namespace

std::span<const InstructionRow<Follower>> moving_followers() { return kMoving; }

}  // namespace stoker::python
