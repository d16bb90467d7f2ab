#include "python/guards/native_rule.h"

#include <algorithm>
#include <sstream>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

std::vector<std::string> words_of(const char* text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

struct Index {
  std::unordered_map<std::string, const Rule*> rules;
  std::unordered_set<std::string> stateless;

  Index() {
    for (const Library& library : {python_library(), torch_library(), numpy_library()}) {
      std::ranges::for_each(library.functions, [this](const Row& row) { add(row); });
      std::ranges::move(words_of(library.stateless_classes),
                        std::inserter(stateless, stateless.end()));
    }
  }

  void add(const Row& row) {
    std::vector<std::string> owners = words_of(row.owners);
    owners.resize(std::max<size_t>(owners.size(), 1));
    for (const std::string& name : words_of(row.names)) {
      for (const std::string& owner : owners) {
        const bool is_new = rules.emplace(owner + "." + name, &row.rule).second;
        STOKER_ASSERT(is_new, owner, '.', name, " is listed twice");
      }
    }
  }

  const Rule* find(const std::string& name) const {
    const auto found = rules.find(name);
    return found == rules.end() ? nullptr : found->second;
  }
};

const Index& index() {
  static const Index instance;
  return instance;
}

bool is_builtin_exception(std::string_view name) {
  constexpr std::string_view kModule = "builtins.";
  PyObject* type = name.starts_with(kModule)
                       ? PyDict_GetItemString(PyEval_GetBuiltins(),
                                              std::string(name.substr(kModule.size())).c_str())
                       : nullptr;
  return type != nullptr && PyExceptionClass_Check(type);
}

std::string spelling(std::string_view name) {
  constexpr std::string_view kImplied = "builtins.";
  return concat('`', name.substr(name.starts_with(kImplied) ? kImplied.size() : 0), '`');
}

}  // namespace

const Rule* rule_for(const Native& native) {
  const std::string& name = native.name;
  if (const Rule* rule = index().find(name)) {
    return rule;
  }
  const size_t dot = name.rfind('.');
  const std::string method = name.substr(dot);
  // The parts of a constructor do no more than the whole.
  if (method == ".__new__" || method == ".__init__") {
    return rule_for({.name = name.substr(0, dot)}) != nullptr ? &kReadsAll : nullptr;
  }
  if (const Rule* rule =
          native.self != nullptr || native.is_unbound ? index().find(method) : nullptr) {
    return rule;
  }
  return is_builtin_exception(name) ? &kReadsAll : rule_for_op(name);
}

bool is_stateless(PyTypeObject* type) {
  static PyObject* const enumeration_mark = intern("__entries");
  const std::string name = full_name(type);
  // NumPy has a class for each dtype, pybind11 one for each enumeration, and Cython a class of
  // functions for each of its versions.
  return index().stateless.contains(name) || name.starts_with("numpy.dtypes.") ||
         _PyType_Lookup(type, enumeration_mark) != nullptr ||
         name.ends_with("cython_function_or_method");
}

Continuation apply_rule(const Rule* rule, const NativeCall& call) {
  if (rule == nullptr) {
    return refuses(call);
  }
  if (call.size() >= rule->operands) {
    return rule->note(call);
  }
  if (call.is_open) {
    call.reader.refuse(concat("it has native code call ", spelling(call.name), " unseen"),
                       "Wrap that in a Python function.");
  }
  return reads<Depth::kDeep>(call);
}

Continuation calls_back(const NativeCall& call) {
  for (PyObject* operand : call.operands) {
    note_callback(call.reader, operand);
  }
  return reads<Depth::kDeep>(call);
}

Continuation reads_setting(const NativeCall& call) {
  if (!std::ranges::all_of(call.operands, is_constant)) {
    return refuses(call);
  }
  call.reader.guard_result(call.callable, call.name, call.operands);
  return reads<Depth::kDeep>(call);
}

Continuation reads_number(const NativeCall& call) {
  reads<Depth::kDeep>(call);
  return call.size() == 1 && is_tensor(call[0])
             ? Continuation{Continuation::Kind::kNumber, holds_floats(call[0]) ? Py_True : Py_False}
             : kNative;
}

Continuation refuses(const NativeCall& call) {
  const RefusalText refusal_text = refusal_text_for_call(call.name);
  call.reader.refuse(concat("it calls ", spelling(call.name), ", ", refusal_text.cause),
                     std::string(refusal_text.remedy));
  // The operands are still noted, since `find_effects` needs them to find what the call changed.
  return reads<Depth::kDeep>(call);
}

}  // namespace stoker::python
