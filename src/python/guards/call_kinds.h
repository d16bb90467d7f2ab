#pragma once

// Which calls go on the tape. See Note [The tape] and Note [Host calls].

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "python/tape/writer.h"

namespace stoker::python {

/// `names` are separated by spaces.
bool is_one_of(std::string_view name, std::string_view names);

/// A call as an instruction makes it.
struct Callee {
  PyObject* callable;
  /// With its module and its class, such as "builtins.list.append".
  std::string name;
  /// Null for native code.
  PyObject* code = nullptr;
  bool is_listed = true;
  /// What a method works on comes first, whether or not it is bound.
  std::vector<Operand> operands;
  bool is_bound = false;
  PyObject* keywords = nullptr;

  std::string_view method() const { return std::string_view(name).substr(name.rfind('.') + 1); }
  std::string_view owner() const { return std::string_view(name).substr(0, name.rfind('.')); }
  size_t positional() const {
    return operands.size() - (keywords == nullptr ? 0 : Py_SIZE(keywords));
  }
  PyObject* operator[](size_t index) const {
    return index < positional() ? operands[index].object : nullptr;
  }
  PyObject* keyword_of(size_t index) const {
    return index < positional() ? nullptr : PyTuple_GET_ITEM(keywords, index - positional());
  }
  PyObject* named(std::string_view keyword) const {
    for (size_t index = positional(); index < operands.size(); ++index) {
      if (text_of(keyword_of(index)) == keyword) {
        return operands[index].object;
      }
    }
    return nullptr;
  }

  /// `call` with the operands of this one.
  TapedCall as(TapedCall call) const {
    call.operands = {{callable}};
    call.operands.insert(call.operands.end(), operands.begin() + (is_bound ? 1 : 0),
                         operands.end());
    call.keywords = keywords != nullptr && Py_SIZE(keywords) > 0 ? keywords : nullptr;
    return call;
  }
};

/// None if the call stays off the tape.
std::optional<TapedCall> as_taped_call(TapeWriter& tape, const Callee& callee);

/// What the operands of a call are, taken together.
struct Survey {
  /// Whether they are only numbers, strings, arrays and containers of those.
  bool is_data = true;
  bool varies = false;

  static Survey of(TapeWriter& tape, std::span<const Operand> operands,
                   bool allows_tensors = false);
};

}  // namespace stoker::python
