#include "python/cpython/bytecode.h"

#include <opcode.h>

#include <array>
#include <memory>
#include <string_view>
#include <utility>

#include "support/check.h"

namespace stoker::python {
namespace {

constexpr int kSubscript = kOpcodeCount - 1;

}  // namespace

std::optional<int> opcode_named(const std::string& name) {
  const py::dict opcodes = py::module_::import("opcode").attr("opmap");
  if (!opcodes.contains(name)) {
    return name == "BINARY_SUBSCR" ? std::optional(kSubscript) : std::nullopt;
  }
  // Larger numbers belong to instructions that only the compiler uses.
  const int opcode = opcodes[name.c_str()].cast<int>();
  return opcode <= UINT8_MAX ? std::optional(opcode) : std::nullopt;
}

std::string name_of_opcode(int opcode) {
  return py::module_::import("opcode").attr("opname")[py::int_(opcode)].cast<std::string>();
}

Decoded decode(const uint8_t* bytecode, int offset) {
  // Before Python 3.12, the only event of an instruction comes at its first prefix.
  while (PY_MINOR_VERSION < 12 && bytecode[offset] == EXTENDED_ARG) {
    offset += 2;
  }
  Decoded decoded{bytecode[offset], bytecode[offset + 1]};
  for (int shift = 8; offset >= 2 && bytecode[offset - 2] == EXTENDED_ARG; shift += 8) {
    offset -= 2;
    decoded.argument |= bytecode[offset + 1] << shift;
  }
#ifdef NB_SUBSCR
  if (decoded.opcode == BINARY_OP && decoded.argument == NB_SUBSCR) {
    return {kSubscript, 0};
  }
#endif
  return decoded;
}

#if PY_VERSION_HEX >= 0x030B0000

py::bytes bytecode_of(PyCodeObject* code) { return checked(PyCode_GetCode(code)); }

std::vector<ExceptionHandler> handlers_of(PyCodeObject* code) {
  // Each row is a start, a length, a target and a depth with a flag, in groups of six bits.
  std::vector<int> numbers{0};
  for (const char byte :
       std::string_view(py::reinterpret_borrow<py::bytes>(code->co_exceptiontable))) {
    numbers.back() = (numbers.back() << 6) | (byte & 63);
    if ((byte & 64) == 0) {
      numbers.push_back(0);
    }
  }
  std::vector<ExceptionHandler> handlers;
  for (size_t row = 0; row + 4 < numbers.size(); row += 4) {
    handlers.push_back({numbers[row], numbers[row + 1], numbers[row + 2],
                        (numbers[row + 3] >> 1) + (numbers[row + 3] & 1) + 1});
  }
  return handlers;
}

#else

py::bytes bytecode_of(PyCodeObject* code) {
  return py::reinterpret_borrow<py::bytes>(code->co_code);
}

#endif
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030E0000

namespace {

// The depth at each instruction is fixed, and follows from the bytecode.

/// By code unit, and -1 where control never arrives.
using Depths = std::vector<int>;

enum class Flow : uint8_t { kOnward, kForward, kBackward };

struct Opcode {
  Flow jump = Flow::kOnward;
  bool falls_through = true;
};

std::array<Opcode, 256> describe_opcodes() {
  std::array<Opcode, 256> opcodes{};
  const py::module_ module = py::module_::import("opcode");
  for (const auto& [key, value] : module.attr("opmap").cast<py::dict>()) {
    const auto name = key.cast<std::string>();
    if (value.cast<size_t>() >= opcodes.size()) {
      continue;
    }
    Opcode& opcode = opcodes[value.cast<size_t>()];
    if (module.attr("hasjrel").contains(value)) {
      opcode.jump = name.starts_with("JUMP_BACKWARD") ? Flow::kBackward : Flow::kForward;
    }
    opcode.falls_through = !name.starts_with("JUMP_") && name != "RETURN_VALUE" &&
                           name != "RETURN_CONST" && name != "RAISE_VARARGS" && name != "RERAISE";
  }
  return opcodes;
}

/// Where control starts, as a code unit and a depth: at the top, and in each exception handler.
std::vector<std::pair<int, int>> entrances(PyCodeObject* code) {
  // Python 3.12 does not count the value that a generator is first resumed with.
  const bool is_resumed =
      (code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) != 0;
  std::vector<std::pair<int, int>> found{{0, is_resumed && PY_MINOR_VERSION == 12 ? 1 : 0}};
  for (const ExceptionHandler& handler : handlers_of(code)) {
    found.emplace_back(handler.target, handler.depth);
  }
  return found;
}

Depths find_depths(PyCodeObject* code) {
  static const std::array<Opcode, 256> opcodes = describe_opcodes();
  const py::bytes held = bytecode_of(code);
  const auto* bytes = reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(held.ptr()));
  const auto size = static_cast<int>(PyBytes_GET_SIZE(held.ptr()) / 2);
  Depths depths(size, -1);
  for (auto pending = entrances(code); !pending.empty();) {
    auto [unit, depth] = pending.back();
    pending.pop_back();
    for (int argument = 0; unit < size && depths[unit] < 0;) {
      depths[unit] = depth;
      const int opcode = bytes[2 * unit];
      argument = (argument << 8) | bytes[(2 * unit) + 1];
      do {
        ++unit;
      } while (unit < size && bytes[2 * unit] == CACHE);
      if (opcode == EXTENDED_ARG) {
        continue;
      }
      if (const Flow jump = opcodes[opcode].jump; jump != Flow::kOnward) {
        pending.emplace_back(jump == Flow::kForward ? unit + argument : unit - argument,
                             depth + PyCompile_OpcodeStackEffectWithJump(opcode, argument, 1));
      }
      if (!opcodes[opcode].falls_through) {
        break;
      }
      depth += PyCompile_OpcodeStackEffectWithJump(opcode, std::exchange(argument, 0), 0);
    }
  }
  return depths;
}

}  // namespace

/// The depths are kept in the code object, which frees them.
int stack_depth(PyCodeObject* code, int offset) {
  static const Py_ssize_t slot = PyUnstable_Eval_RequestCodeExtraIndex(
      [](void* depths) { std::default_delete<Depths>()(static_cast<Depths*>(depths)); });
  auto* object = reinterpret_cast<PyObject*>(code);
  void* depths = nullptr;
  check(PyUnstable_Code_GetExtra(object, slot, &depths));
  if (depths == nullptr) {
    depths = std::make_unique<Depths>(find_depths(code)).release();
    check(PyUnstable_Code_SetExtra(object, slot, depths));
  }
  const int depth = static_cast<Depths*>(depths)->at(offset / 2);
  STOKER_ASSERT(depth >= 0 && depth <= code->co_stacksize, "no stack depth at ", offset);
  return depth;
}

#endif

}  // namespace stoker::python
