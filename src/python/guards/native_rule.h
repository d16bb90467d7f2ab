#pragma once

// The form of the tables of native code. See Note [Native code].

#include <span>
#include <string_view>

#include "python/guards/calls.h"
#include "python/guards/natives.h"

namespace stoker::python {

/// A call of a native function that is about to happen.
struct NativeCall {
  Reader& reader;
  PyObject* callable;
  std::string_view name;
  Operands operands;
  /// Whether other operands, which are not known, follow.
  /// See Note [Calls that no instruction makes].
  bool is_open = false;

  PyObject* operator[](size_t index) const { return operands[index]; }
  size_t size() const { return operands.size(); }
};

/// The parameters that a function calls.
struct Callback {
  /// One bit for each position. That of a method's object is 0.
  unsigned positions = 0;
  std::string_view keyword;
  /// With fewer positional operands than this, none is a callback.
  size_t operands = 0;

  bool is_at(size_t position, size_t count) const {
    return position < 8 && ((positions >> position) & 1U) != 0 && count >= operands;
  }
};

struct Rule {
  Continuation (*note)(const NativeCall&);
  /// How many operands `note` needs. With fewer, the function is taken to look deep into them.
  size_t operands = 0;
  Callback callback;
};

/// Each of the names, in each of the modules or classes. Both lists are separated by spaces. With
/// no owner, they are methods of any class.
struct Row {
  Rule rule;
  const char* owners;
  const char* names;
};

struct Library {
  std::span<const Row> functions;
  /// The classes whose lasting instances may be used, since nothing about them can change unseen.
  const char* stateless_classes;
};

Library python_library();
Library torch_library();
Library numpy_library();
/// For the functions that stand for an op of the dispatcher, or null.
const Rule* rule_for_op(std::string_view name);
/// Whether the function is where torch binds ATen's ops, so that one with an op's name is that op.
bool is_op_binding(std::string_view name);

/// Null if the function is not listed.
const Rule* rule_for(const Native& native);
bool is_stateless(PyTypeObject* type);
/// Refuses the recording if `rule` is null.
Continuation apply_rule(const Rule* rule, const NativeCall& call);

// The rules that every library has a use for.

/// The function's result, and all that it changes, follow from its operands as far as `depth`.
template <Depth depth>
Continuation reads(const NativeCall& call) {
  for (PyObject* operand : call.operands) {
    call.reader.use(operand, depth);
  }
  return kNative;
}
inline constexpr Rule kReadsClasses{reads<Depth::kClass>};
inline constexpr Rule kReadsItems{reads<Depth::kItems>};
inline constexpr Rule kReadsAll{reads<Depth::kDeep>};

/// It reads all of its operands, and may call them.
Continuation calls_back(const NativeCall& call);
/// It returns a setting of the process or the thread. The guard calls it again before a replay.
Continuation reads_setting(const NativeCall& call);
/// The result is a number that it reads from its one operand, if that is a tensor.
Continuation reads_number(const NativeCall& call);
Continuation refuses(const NativeCall& call);

}  // namespace stoker::python
