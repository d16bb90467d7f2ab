#pragma once

// How instructions are encoded. They are known by the names that the module `opcode` gives them.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "python/cpython/objects.h"

namespace stoker::python {

/// How many low bits of the argument are flags, below the index of the name.
constexpr int kLoadGlobalFlagBits = PY_MINOR_VERSION >= 11 ? 1 : 0;
constexpr int kLoadAttributeFlagBits = PY_MINOR_VERSION >= 12 ? 1 : 0;
constexpr int kComparisonFlagBits = PY_MINOR_VERSION >= 13 ? 5 : PY_MINOR_VERSION == 12 ? 4 : 0;
/// The flag that has `COMPARE_OP` give the truth of its result.
constexpr int kComparisonTests = PY_MINOR_VERSION >= 13 ? 16 : 0;
/// Where `MAKE_FUNCTION` finds its code. The top of the stack is 1.
constexpr int kMakeFunctionCodeDepth = PY_MINOR_VERSION >= 11 ? 1 : 2;

/// Where `CALL_FUNCTION_EX` finds its operands.
struct UnpackingCall {
  constexpr explicit UnpackingCall(int argument)
      : has_slot_for_keywords(PY_MINOR_VERSION >= 14 || (argument & 1) != 0),
        positional_depth(has_slot_for_keywords ? 2 : 1),
        callable_depth(positional_depth + (PY_MINOR_VERSION >= 13 ? 2 : 1)) {}

  /// That is the top one, and it may be null.
  bool has_slot_for_keywords;
  int positional_depth;
  int callable_depth;
};

/// Python 3.14 counts a subscript among the binary operators. Here it stays `BINARY_SUBSCR`, under
/// a number that no byte has.
constexpr int kOpcodeCount = 257;

/// None if the running version has no such instruction.
std::optional<int> opcode_named(const std::string& name);
std::string name_of_opcode(int opcode);

/// The instructions as they were compiled, before the interpreter specialised any.
py::bytes bytecode_of(PyCodeObject* code);

struct Decoded {
  int opcode;
  /// With the bits from its `EXTENDED_ARG` prefixes.
  int argument;
};

/// The instruction that a trace event at this offset, in bytes, stands for.
Decoded decode(const uint8_t* bytecode, int offset);

/// A row of an exception table, which code has from Python 3.11. Positions are code units.
struct ExceptionHandler {
  int start;
  int length;
  int target;
  /// Of the stack at the target.
  int depth;
};

std::vector<ExceptionHandler> handlers_of(PyCodeObject* code);

/// How deep the stack is before the instruction. This is for Python 3.12 and 3.13 alone, whose
/// frames do not tell a trace function.
int stack_depth(PyCodeObject* code, int offset);

}  // namespace stoker::python
