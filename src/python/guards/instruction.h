#pragma once

#include <array>
#include <span>
#include <sstream>
#include <string>

#include "python/cpython/bytecode.h"
#include "python/cpython/frame.h"
#include "python/guards/reader.h"

namespace stoker::python {

/// The state needed to trace a frame, besides the frame itself.
struct FrameTrace {
  /// The bytecode of the frame's code object.
  const uint8_t* bytecode = nullptr;
  /// The continuation of the instruction that the frame returns to.
  Continuation caller;
  /// The keyword names of the next call, as an earlier `KW_NAMES` set them.
  PyObject* keywords = nullptr;
};

/// An instruction that is about to run.
struct Instruction {
  Reader& reader;
  const Frame& frame;
  std::span<Slot> stack;
  int argument;
  int opcode;
  FrameTrace& frame_trace;

  /// 1 is the top. Null beyond the bottom.
  PyObject* peek(size_t depth) const {
    return depth <= stack.size() ? stack[stack.size() - depth].get() : nullptr;
  }
  /// As `peek`. 0 and below are the slots that it may push to.
  Slot& slot(int depth) const { return stack.data()[std::ssize(stack) - depth]; }
  PyObject* name(int shift = 0) const {
    return PyTuple_GET_ITEM(frame.code()->co_names, argument >> shift);
  }
};

/// The instructions that one table entry is for. The names are separated by spaces, and those that
/// the running version of Python lacks are passed over.
template <class Entry>
struct InstructionRow {
  Entry entry;
  const char* names;
};

template <class Entry>
std::array<Entry, kOpcodeCount> by_opcode(std::span<const InstructionRow<Entry>> rows,
                                          Entry otherwise) {
  std::array<Entry, kOpcodeCount> entries{};
  entries.fill(otherwise);
  for (const InstructionRow<Entry>& row : rows) {
    std::istringstream names(row.names);
    for (std::string name; names >> name;) {
      if (const std::optional<int> opcode = opcode_named(name)) {
        entries[*opcode] = row.entry;
      }
    }
  }
  return entries;
}

}  // namespace stoker::python
