#include "python/guards/calls.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "python/cpython/version.h"
#include "python/guards/caches.h"
#include "python/guards/native_rule.h"
#include "python/guards/natives.h"
#include "python/guards/taped_calls.h"

// NOLINTBEGIN(misc-no-recursion): one level for each wrapper around a callable

namespace stoker::python {
namespace {

/// A special method can be made to call itself through native code alone.
constexpr int kDeepestWrapping = 32;

std::vector<PyObject*> prepended(PyObject* first, Operands rest) {
  std::vector<PyObject*> all{first};
  all.insert(all.end(), rest.begin(), rest.end());
  return all;
}

bool is_traced(PyObject* callable) {
  return PyFunction_Check(PyMethod_Check(callable) ? PyMethod_GET_FUNCTION(callable) : callable);
}

/// Such a function would see the relay's variables.
bool looks_at_its_caller(PyObject* callable) {
  while (Py_TYPE(callable) == known_types().partial) {
    callable = py::object(py::handle(callable).attr("func")).ptr();
  }
  constexpr auto kNames = std::to_array<std::string_view>(
      {"builtins.eval", "builtins.exec", "builtins.globals", "builtins.locals", "sys._getframe"});
  return PyCFunction_Check(callable) && std::ranges::count(kNames, Native::of(callable).name) != 0;
}

Continuation note_native_call(Reader& reader, PyObject* callable, Operands arguments,
                              bool is_open) {
  if (Py_TYPE(callable) == &PyMethodDescr_Type || Py_TYPE(callable) == &PyWrapperDescr_Type) {
    if (!arguments.empty() && PyObject_TypeCheck(arguments[0], PyDescr_TYPE(callable)) == 0) {
      return kNative;  // It raises.
    }
  }
  const Native native = Native::of(callable);
  std::vector<PyObject*> with_self;
  if (native.self != nullptr) {
    // What a lasting method is bound to is lasting too.
    if (native.self != callable && reader.find(callable) != kNoEntry && !is_constant(native.self)) {
      reader.snapshot().adopt(native.self, nullptr);
    }
    with_self = prepended(native.self, arguments);
    arguments = with_self;
  }
  return apply_rule(rule_for(native), {reader, callable, native.name, arguments, is_open});
}

/// A class may have native functions of its own for these, in place of those of its native base.
void note_constructors(Reader& reader, PyTypeObject* type, Operands arguments) {
  static const std::array names = {intern("__new__"), intern("__init__")};
  for (PyObject* name : names) {
    PyObject* method = _PyType_Lookup(type, name);
    if (method != _PyType_Lookup(native_base(type), name)) {
      note_method_call(reader, method, nullptr, arguments, /*is_open=*/true);
    }
  }
}

Continuation note_object_call(Reader& reader, PyObject* callable, Operands arguments,
                              bool is_open) {
  static PyObject* const call = intern("__call__");
  PyTypeObject* type = Py_TYPE(callable);
  reader.use(callable, Depth::kClass);
  PyObject* method = _PyType_Lookup(type, call);
  if (method == nullptr) {
    return kNative;
  }
  if (method == _PyType_Lookup(native_base(type), call)) {
    if (PyType_Check(callable)) {
      note_constructors(reader, as_type(callable), arguments);
    }
    if (is_named_tuple(callable)) {
      return kDirect;
    }
    return note_native_call(reader, callable, arguments, is_open);
  }
  if (PyObject_TypeCheck(method, &PyProperty_Type) == 0 ||
      PyFunction_Check(reader.get_field(method, "fget"))) {
    return note_method_call(reader, method, callable, arguments, is_open);
  }
  // A native getter, as a compiled module has, can be asked ahead. It may fail on an object that is
  // not complete, and that nothing is going to call yet.
  reader.get_attribute(callable, call);
  const py::object supplied = py::getattr(callable, call, py::none());
  return note_call(reader, supplied.ptr(), arguments, is_open);
}

/// Relays the arguments that a native function is known to call.
void relay_callbacks(const CallSite& site) {
  const Native native = Native::of(site.callable);
  const Rule* rule = rule_for(native);
  if (rule == nullptr) {
    return;
  }
  const size_t positional =
      site.arguments.size() - (site.keywords == nullptr ? 0 : PyTuple_GET_SIZE(site.keywords));
  const size_t first = native.self == nullptr ? 0 : 1;
  for (size_t index = 0; index < site.arguments.size(); ++index) {
    if (index < positional ? rule->callback.is_at(first + index, first + positional)
                           : rule->callback.keyword ==
                                 text_of(PyTuple_GET_ITEM(site.keywords, index - positional))) {
      relay(site.arguments[index]);
    }
  }
}

bool is_python_callable(PyObject* callable) {
  return PyMethod_Check(callable) || native_base(Py_TYPE(callable)) == &PyBaseObject_Type;
}

}  // namespace

bool is_named_tuple(PyObject* callable) {
  static PyObject* const make = intern("__new__");
  static PyObject* const initialise = intern("__init__");
  return Py_TYPE(callable) == &PyType_Type && native_base(as_type(callable)) == &PyTuple_Type &&
         override_of(as_type(callable), make) != nullptr &&
         override_of(as_type(callable), initialise) == nullptr;
}

Continuation note_iteration(Reader& reader, PyObject* iterable) {
  reader.use(iterable, Depth::kItems);
  if (PyGen_Check(iterable)) {
    return kDirect;
  }
  return Py_TYPE(iterable) == &PyMap_Type ? Continuation{Continuation::Kind::kMapped} : kNative;
}

Continuation note_call(Reader& reader, PyObject* callable, Operands arguments, bool is_open) {
  if (PyFunction_Check(callable)) {
    if constexpr (!kFramesKnowTheirFunction) {
      reader.enter_function(callable);
    }
    return kDirect;
  }
  if (PyMethod_Check(callable)) {
    return note_call(reader, PyMethod_GET_FUNCTION(callable),
                     prepended(PyMethod_GET_SELF(callable), arguments), is_open);
  }
  thread_local int depth = 0;
  const auto leave = c10::make_scope_exit([] { --depth; });
  if (++depth > kDeepestWrapping) {
    reader.refuse("it calls native functions that are wrapped too deeply in one another",
                  "Use Python functions.");
    return kNative;
  }
  return note_object_call(reader, callable, arguments, is_open);
}

Continuation note_method_call(Reader& reader, PyObject* attribute, PyObject* self,
                              Operands arguments, bool is_open) {
  PyTypeObject* kind = native_base(Py_TYPE(attribute));
  if (kind == &PyStaticMethod_Type) {
    return note_call(reader, reader.get_field(attribute, "__func__"), arguments, is_open);
  }
  if (kind == &PyClassMethod_Type) {
    return note_method_call(reader, reader.get_field(attribute, "__func__"),
                            self == nullptr ? nullptr : as_object(Py_TYPE(self)), arguments,
                            is_open);
  }
  if (kind->tp_descr_get == nullptr && Py_TYPE(attribute)->tp_descr_get != nullptr) {
    return kNative;  // Its `__get__` is traced, and hands what is to be called back to native code.
  }
  if (kind == &PyProperty_Type) {
    if (!PyFunction_Check(reader.get_field(attribute, "fget"))) {
      reader.refuse("it uses a special method that a native property supplies",
                    "Write that method in Python.");
    }
    return kNative;
  }
  if (kind->tp_descr_get == nullptr || PyMethod_Check(attribute)) {
    return note_call(reader, attribute, arguments, is_open);
  }
  return self == nullptr ? note_call(reader, attribute, {}, /*is_open=*/true)
                         : note_call(reader, attribute, prepended(self, arguments), is_open);
}

void note_callback(Reader& reader, PyObject* callback) {
  if (callback != nullptr && PyCallable_Check(callback) != 0) {
    note_unseen_result(reader, note_call(reader, callback, {}, /*is_open=*/true));
  }
}

void relay(Slot& slot) {
  static PyObject* const function = imported("stoker._tracing", "relay");
  if (PyCallable_Check(slot) != 0 && !is_traced(slot) && !looks_at_its_caller(slot)) {
    slot.replace(checked(PyMethod_New(function, slot)));
  }
}

Continuation note_or_divert_call(Reader& reader, const CallSite& site) {
  if (const std::optional<Continuation> taped = follow_call(reader, site)) {
    return *taped;
  }
  Slot& slot = site.callable;
  if (!is_traced(slot) && !is_python_callable(slot)) {
    relay_callbacks(site);
  }
  const c10::SmallVector<PyObject*, 8> arguments(site.arguments.begin(), site.arguments.end());
  if (!is_traced(slot)) {
    return note_call(reader, slot, arguments);
  }
  PyObject* self = PyMethod_Check(slot) ? PyMethod_Self(slot) : nullptr;
  PyObject* function = self == nullptr ? slot : PyMethod_Function(slot);
  // What torch.compile has wrapped is better compiled along with the rest.
  if (text_of(reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function))->co_name) ==
      "compile_wrapper") {
    static PyObject* const name = intern("_torchdynamo_orig_callable");
    reader.get_attribute(function, name);
    if (const py::object original = py::getattr(function, name, py::none()); !original.is_none()) {
      slot.replace(self == nullptr ? original : checked(PyMethod_New(original.ptr(), self)));
    }
  }
  return note_call(reader, slot, arguments);
}

void note_result(Reader& reader, const Continuation& continuation, Slot& result) {
  if (continuation.kind == Continuation::Kind::kNumber) {
    reader.tape().read_number(result, /*is_of_floats=*/continuation.subject == Py_True);
  } else if (continuation.kind == Continuation::Kind::kCached) {
    note_cached_result(reader, continuation.subject, result);
  } else if (continuation.kind == Continuation::Kind::kNewDefinition) {
    reader.note_new_definition(result);
  } else if (!is_constant(result)) {
    reader.snapshot().adopt(result, continuation.subject);
  }
}

void note_unseen_result(Reader& reader, const Continuation& continuation) {
  using enum Continuation::Kind;
  if (continuation.kind == kCached) {
    note_cached_result(reader, continuation.subject, nullptr);
  } else if (continuation.kind == kPaths || continuation.kind == kLasting) {
    reader.refuse("it has one native function work on what another returns",
                  "Wrap the second in a Python function.");
  }
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
