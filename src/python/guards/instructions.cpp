// One table serves every version of Python: it goes by the names of instructions, and those that
// the running version lacks are passed over. An instruction that is not in the table refuses the
// recording.

#include "python/guards/instructions.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "python/guards/native_paths.h"
#include "python/guards/taped_instructions.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using Note = Continuation (*)(const Instruction&);

Continuation nothing(const Instruction& /*instruction*/) { return kNative; }

Continuation unknown(const Instruction& it) {
  it.reader.refuse(
      concat("it runs the instruction ", name_of_opcode(it.opcode), ", which stoker cannot follow"),
      "Move that code out of the function.");
  return kNative;
}

template <size_t count, Depth depth>
Continuation use_top(const Instruction& it) {
  for (size_t index = 1; index <= count; ++index) {
    it.reader.use(it.peek(index), depth);
  }
  return kNative;
}

template <size_t stride>
Continuation use_counted(const Instruction& it) {
  for (size_t index = 1; index <= static_cast<size_t>(it.argument); ++index) {
    it.reader.use(it.peek(index * stride), Depth::kDeep);
  }
  return kNative;
}

Continuation compare_objects(const Instruction& it) {
  it.reader.pin_object_with_id(it.peek(1));
  it.reader.pin_object_with_id(it.peek(2));
  return use_top<2, Depth::kDeep>(it);
}

/// A bit of the argument says whether a format lies above the value.
Continuation format_value(const Instruction& it) {
  return (it.argument & 4) != 0 ? use_top<2, Depth::kDeep>(it) : use_top<1, Depth::kDeep>(it);
}

/// A field of a template string: a value, the text of its expression, and perhaps a format.
Continuation interpolate(const Instruction& it) {
  return (it.argument & 1) != 0 ? use_top<3, Depth::kDeep>(it) : use_top<2, Depth::kDeep>(it);
}

/// The argument is one of `INTRINSIC_PRINT` and the rest.
Continuation call_intrinsic(const Instruction& it) {
  switch (it.argument) {
    case 3:  // A generator's StopIteration becomes an error.
    case 6:  // A list becomes a tuple.
      return kNative;
    case 5:  // Unary plus.
      return use_top<1, Depth::kDeep>(it);
    default:
      return unknown(it);
  }
}

Continuation use_second(const Instruction& it) {
  it.reader.use(it.peek(2), Depth::kDeep);
  return kNative;
}

template <size_t depth>
Continuation advance(const Instruction& it) {
  return note_iteration(it.reader, it.peek(depth));
}

Continuation hand_back(const Instruction& it) {
  const Continuation& caller = it.frame_trace.caller;
  if (caller.kind == Continuation::Kind::kPaths) {
    resume_paths(it.reader, it.peek(1), caller.subject);
  }
  // `item` and its like hand on what a `__torch_function__` gives them.
  const bool is_passed_on = caller.kind == Continuation::Kind::kDirect ||
                            (caller.kind == Continuation::Kind::kNumber && is_number(it.peek(1))) ||
                            (caller.kind == Continuation::Kind::kMapped && is_array(it.peek(1)));
  return is_passed_on ? kNative : use_top<1, Depth::kDeep>(it);
}

/// What a descriptor returns to native code may be a special method, which is then called.
Continuation return_value(const Instruction& it) {
  if (it.frame_trace.caller.kind != Continuation::Kind::kDirect && !PyType_Check(it.peek(1))) {
    note_callback(it.reader, it.peek(1));
  }
  return hand_back(it);
}

Continuation import_module(const Instruction& it) {
  it.reader.get_module(it.name());
  return kNative;
}

/// The class gives the names of its positional patterns, and the top of the stack the others.
Continuation match_class(const Instruction& it) {
  static PyObject* const positional = intern("__match_args__");
  py::list paths;
  const auto add = [&paths](py::handle name) { paths.append(dotted_path(py::str(name))); };
  std::ranges::for_each(py::reinterpret_borrow<py::tuple>(it.peek(1)), add);
  if (it.argument > 0) {
    it.reader.get_attribute(it.peek(2), positional);
    if (const py::object names = peek_attribute(it.peek(2), positional);
        names && PyTuple_Check(names.ptr())) {
      std::ranges::for_each(py::tuple(names[py::slice(0, it.argument, 1)]), add);
    }
  }
  it.reader.use(it.peek(2), Depth::kClass);
  it.reader.use(it.peek(3), Depth::kClass);
  return follow_paths(it.reader, it.peek(3), paths, Depth::kClass);
}

Continuation load_global(const Instruction& it) {
  it.reader.get_global(it.frame.globals(), it.frame.builtins(), it.name(kLoadGlobalFlagBits));
  return kDirect;
}

Continuation load_name(const Instruction& it) {
  it.reader.get_global(it.frame.globals(), it.frame.builtins(), it.name());
  return kDirect;
}

Continuation store_global(const Instruction& it) {
  it.reader.set_global(it.frame.globals(), it.name(), it.peek(1));
  return kNative;
}

Continuation load_cell(const Instruction& it) {
  it.reader.get_cell(it.frame.cell(it.argument), it.frame.cell_name(it.argument));
  return kDirect;
}

Continuation store_cell(const Instruction& it) {
  PyObject* cell = it.frame.cell(it.argument);
  // From Python 3.12, a comprehension makes its cells after the frame has begun.
  if (std::ranges::count(it.frame.variables(), cell, &Slot::get) > 0) {
    it.reader.note_fresh(cell);
  }
  it.reader.set_cell(cell, it.frame.cell_name(it.argument), it.peek(1));
  return kNative;
}

template <int shift>
Continuation load_attribute(const Instruction& it) {
  return it.reader.get_attribute(it.peek(1), it.name(shift));
}

Continuation load_inherited_attribute(const Instruction& it) {
  return PyType_Check(it.peek(2))
             ? it.reader.get_inherited_attribute(it.peek(2), it.peek(1), it.name(2))
             : kNative;
}

Continuation store_attribute(const Instruction& it) {
  it.reader.set_attribute(it.peek(1), it.name(), it.peek(2));
  return kNative;
}

/// Deleting fails where there is nothing, so it reads as well.
Continuation delete_attribute(const Instruction& it) {
  it.reader.get_attribute(it.peek(1), it.name(), /*directly=*/true);
  it.reader.tape().shadow().flight().offers.clear();
  it.reader.set_attribute(it.peek(1), it.name(), nullptr);
  return kNative;
}

Continuation load_item(const Instruction& it) { return it.reader.get_item(it.peek(2), it.peek(1)); }

Continuation store_item(const Instruction& it) {
  it.reader.set_item(it.peek(2), it.peek(1), it.peek(3));
  return kNative;
}

/// From Python 3.12, the bounds of a simple slice lie on the stack, above the container.
PyObject* slice_on_top(const Instruction& it) {
  use_top<2, Depth::kDeep>(it);
  return it.reader.keep(checked(PySlice_New(it.peek(2), it.peek(1), nullptr)));
}

Continuation load_slice(const Instruction& it) {
  return it.reader.get_item(it.peek(3), slice_on_top(it));
}

Continuation store_slice(const Instruction& it) {
  it.reader.set_item(it.peek(3), slice_on_top(it), it.peek(4));
  return kNative;
}

template <Note load, Note store>
Continuation remove(const Instruction& it) {
  load(it);
  it.reader.tape().shadow().flight().offers.clear();
  return store(it);
}

Continuation delete_item(const Instruction& it) {
  // The later items of a list move up.
  if (!PyDict_Check(it.peek(2))) {
    return use_top<2, Depth::kDeep>(it);
  }
  it.reader.look_up(it.peek(2), it.peek(1));
  it.reader.set_item(it.peek(2), it.peek(1), nullptr);
  return kNative;
}

Continuation contains(const Instruction& it) {
  it.reader.test_membership(it.peek(1), it.peek(2));
  return kNative;
}

Continuation make_function(const Instruction& it) {
  it.reader.note_fresh(it.peek(kMakeFunctionCodeDepth));
  return kNative;
}

Continuation name_keywords(const Instruction& it) {
  it.frame_trace.keywords = PyTuple_GET_ITEM(it.frame.code()->co_consts, it.argument);
  return kNative;
}

/// Beneath the arguments are two slots, for a function and its `self` or for a callable and a null.
/// Above them are the keywords, if `extra` is 1.
template <size_t extra>
Continuation call(const Instruction& it) {
  const size_t count = it.argument;
  const std::span<Slot> slots = it.stack.last(count + 2 + extra).first(count + 2);
  PyObject* keywords = extra == 0 ? std::exchange(it.frame_trace.keywords, nullptr) : it.peek(1);
  return note_or_divert_call(
      it.reader, {slots[slots[0] == nullptr ? 1 : 0],
                  slots.subspan(slots[0] == nullptr || slots[1] == nullptr ? 2 : 1), keywords});
}

template <size_t extra>
Continuation call_function(const Instruction& it) {
  const size_t count = it.argument;
  const std::span<Slot> slots = it.stack.last(count + 1 + extra).first(count + 1);
  return note_or_divert_call(it.reader,
                             {slots[0], slots.subspan(1), extra == 0 ? nullptr : it.peek(1)});
}

/// `positional` is a tuple or a list. `keywords` is a dictionary that the frame has just made, or
/// null.
Continuation call_unpacked(Reader& reader, Slot& callable, Slot& positional, PyObject* keywords) {
  const py::list given = members_of(positional);
  const py::tuple names = keywords == nullptr ? py::tuple() : py::tuple(members_of(keywords));
  // Shadows go by the addresses of these.
  std::vector<Slot> arguments;
  arguments.reserve(given.size() + names.size());
  Shadow& shadow = reader.tape().shadow();
  const auto add = [&](py::handle argument, PyObject* holder, const Accessor& place) {
    shadow.put(&arguments.emplace_back(borrow(argument)),
               {argument.ptr(), shadow.at(holder, place)});
  };
  for (const py::handle argument : given) {
    add(argument, positional, Accessor::index(std::ssize(arguments)));
  }
  for (const py::handle name : names) {
    add(PyDict_GetItem(keywords, name.ptr()), keywords, Accessor::item(name.ptr()));
  }
  const std::vector<PyObject*> before(arguments.begin(), arguments.end());
  const Continuation continuation = note_or_divert_call(reader, {callable, arguments, names.ptr()});
  if (!std::ranges::equal(arguments, before, {}, &Slot::get)) {
    for (size_t index = 0; index < given.size(); ++index) {
      given[index] = py::handle(arguments[index].get());
    }
    positional.replace(given);
    for (size_t index = 0; index < names.size(); ++index) {
      check(PyDict_SetItem(keywords, PyTuple_GET_ITEM(names.ptr(), index),
                           arguments[given.size() + index]));
    }
  }
  return continuation;
}

Continuation call_unpacking(const Instruction& it) {
  const UnpackingCall layout(it.argument);
  Slot& positional = it.slot(layout.positional_depth);
  Slot& callable = it.slot(layout.callable_depth);
  PyObject* top = layout.has_slot_for_keywords ? it.peek(1) : nullptr;
  PyObject* keywords = top != nullptr && PyDict_Check(top) ? top : nullptr;
  const bool is_sequence = PyTuple_Check(positional) || PyList_Check(positional);
  Shadow& shadow = it.reader.tape().shadow();
  shadow.pin(it.reader.tape().operand_at(positional));
  if (is_sequence) {
    shadow.flight().spared = {positional, keywords};
  }
  it.reader.use(positional, Depth::kItems);
  it.reader.use(keywords, Depth::kItems);
  shadow.flight().spared.clear();
  if (is_sequence) {
    return call_unpacked(it.reader, callable, positional, keywords);
  }
  if (!PyFunction_Check(callable) && !PyMethod_Check(callable)) {
    it.reader.use(positional, Depth::kDeep);
    it.reader.use(keywords, Depth::kDeep);
  }
  // An iterator is unpacked within this instruction, and what it yields may go to native code.
  const Continuation continuation = note_call(it.reader, callable, {}, /*is_open=*/true);
  return continuation.kind == Continuation::Kind::kDirect ? kNative : continuation;
}

constexpr InstructionRow<Note> kInstructionRows[] = {
    {nothing,
     "EXTENDED_ARG NOP NOT_TAKEN RESUME POP_TOP POP_ITER PUSH_NULL COPY SWAP DUP_TOP DUP_TOP_TWO "
     "ROT_TWO ROT_THREE ROT_FOUR ROT_N "
     "LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW "
     "LOAD_CONST LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST STORE_FAST "
     "STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST DELETE_FAST STORE_NAME LOAD_CLOSURE MAKE_CELL "
     "COPY_FREE_VARS SET_FUNCTION_ATTRIBUTE PRECALL IS_OP JUMP_FORWARD JUMP_BACKWARD "
     "JUMP_ABSOLUTE JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE "
     "POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE "
     "POP_JUMP_BACKWARD_IF_NOT_NONE BUILD_TUPLE BUILD_LIST BUILD_CONST_KEY_MAP BUILD_STRING "
     "LIST_APPEND LIST_TO_TUPLE DELETE_NAME RETURN_CONST RETURN_GENERATOR GEN_START END_FOR "
     "END_SEND SETUP_FINALLY POP_BLOCK POP_EXCEPT PUSH_EXC_INFO CLEANUP_THROW RERAISE "
     "WITH_EXCEPT_START LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_LOCALS SETUP_ANNOTATIONS "
     "GET_AWAITABLE "
     "MATCH_MAPPING MATCH_SEQUENCE"},
    {use_top<1, Depth::kLength>,
     "TO_BOOL UNARY_NOT GET_LEN POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE "
     "POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE "
     "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"},
    {use_top<1, Depth::kItems>,
     "GET_ITER GET_YIELD_FROM_ITER DICT_UPDATE DICT_MERGE "
     "BEFORE_WITH SETUP_WITH LOAD_SPECIAL"},
    {compare_objects, "COMPARE_OP"},
    {use_top<1, Depth::kDeep>,
     "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT SET_ADD SET_UPDATE FORMAT_SIMPLE CONVERT_VALUE "
     "CHECK_EXC_MATCH "
     "JUMP_IF_NOT_EXC_MATCH"},
    {use_top<2, Depth::kDeep>,
     "BINARY_OP BINARY_ADD BINARY_SUBTRACT BINARY_MULTIPLY BINARY_TRUE_DIVIDE BINARY_POWER "
     "INPLACE_ADD INPLACE_SUBTRACT INPLACE_MULTIPLY INPLACE_TRUE_DIVIDE INPLACE_POWER "
     "BINARY_MATRIX_MULTIPLY BINARY_FLOOR_DIVIDE BINARY_MODULO BINARY_LSHIFT BINARY_RSHIFT "
     "BINARY_AND BINARY_OR BINARY_XOR INPLACE_MATRIX_MULTIPLY INPLACE_FLOOR_DIVIDE INPLACE_MODULO "
     "INPLACE_LSHIFT INPLACE_RSHIFT INPLACE_AND INPLACE_OR INPLACE_XOR FORMAT_WITH_SPEC MATCH_KEYS "
     "COPY_DICT_WITHOUT_KEYS BUILD_TEMPLATE"},
    {interpolate, "BUILD_INTERPOLATION"},
    {format_value, "FORMAT_VALUE"},
    {call_intrinsic, "CALL_INTRINSIC_1"},
    {match_class, "MATCH_CLASS"},
    {use_counted<1>, "BUILD_SLICE BUILD_SET RAISE_VARARGS"},
    {use_counted<2>, "BUILD_MAP"},
    {use_second, "MAP_ADD"},
    {advance<1>, "FOR_ITER LIST_EXTEND UNPACK_EX UNPACK_SEQUENCE"},
    {advance<2>, "SEND YIELD_FROM"},
    {return_value, "RETURN_VALUE"},
    {hand_back, "YIELD_VALUE"},
    {import_module, "IMPORT_NAME"},
    {load_global, "LOAD_GLOBAL"},
    {load_name, "LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS"},
    {store_global, "STORE_GLOBAL"},
    {remove<load_name, store_global>, "DELETE_GLOBAL"},
    {load_cell, "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF"},
    {store_cell, "STORE_DEREF"},
    {remove<load_cell, store_cell>, "DELETE_DEREF"},
    {load_attribute<kLoadAttributeFlagBits>, "LOAD_ATTR"},
    {load_attribute<0>, "LOAD_METHOD IMPORT_FROM"},
    {load_inherited_attribute, "LOAD_SUPER_ATTR"},
    {store_attribute, "STORE_ATTR"},
    {delete_attribute, "DELETE_ATTR"},
    {load_item, "BINARY_SUBSCR"},
    {store_item, "STORE_SUBSCR"},
    {delete_item, "DELETE_SUBSCR"},
    {load_slice, "BINARY_SLICE"},
    {store_slice, "STORE_SLICE"},
    {contains, "CONTAINS_OP"},
    {make_function, "MAKE_FUNCTION"},
    {name_keywords, "KW_NAMES"},
    {call<0>, "CALL CALL_METHOD"},
    {call<1>, "CALL_KW"},
    {call_function<0>, "CALL_FUNCTION"},
    {call_function<1>, "CALL_FUNCTION_KW"},
    {call_unpacking, "CALL_FUNCTION_EX"},
};

}  // namespace

Continuation note_instruction(Reader& reader, const Frame& frame, FrameTrace& frame_trace) {
  static const std::array notes = by_opcode<Note>(kInstructionRows, unknown);
  const auto [opcode, argument] = decode(frame_trace.bytecode, frame.offset());
  const Instruction instruction{reader, frame, frame.stack(), argument, opcode, frame_trace};
  const std::optional<Continuation> followed = follow_values(instruction);
  return followed ? *followed : notes[opcode](instruction);
}

}  // namespace stoker::python
