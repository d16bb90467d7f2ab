#include "python/guards/arguments.h"

#include <algorithm>
#include <vector>

#include "python/snapshot/tensors.h"

// NOLINTBEGIN(misc-no-recursion): bounded by kDeepestNesting

namespace stoker::python {
namespace {

/// Tensors further down are found when the code reaches them.
constexpr int kDeepestArgument = 8;

/// The places in a container or a dataclass.
std::vector<Accessor> places_in(PyObject* object) {
  static PyObject* const dataclass_mark = intern("__dataclass_fields__");
  std::vector<Accessor> places;
  const ObjectKind object_kind = kind_of(object);
  if (object_kind == ObjectKind::kTuple || object_kind == ObjectKind::kList) {
    for (Py_ssize_t index = 0; index < Py_SIZE(object); ++index) {
      places.push_back(Accessor::index(index));
    }
  } else if (object_kind == ObjectKind::kDict) {
    for (const py::handle key : members_of(object)) {
      if (is_constant(key.ptr())) {
        places.push_back(Accessor::item(key.ptr()));
      }
    }
  }
  PyTypeObject* type = Py_TYPE(object);
  if ((object_kind == ObjectKind::kRecord || object_kind == ObjectKind::kDict) &&
      _PyType_Lookup(type, dataclass_mark) != nullptr) {
    std::ranges::copy(fields_of(type), std::back_inserter(places));
    if (has_namespace(type)) {
      places.push_back({.kind = Accessor::Kind::kNamespace});
    }
  }
  return places;
}

bool holds_tensor(PyObject* object, int depth) {
  if (object == nullptr || depth > kDeepestArgument) {
    return false;
  }
  return is_tensor(object) || std::ranges::any_of(places_in(object), [&](const Accessor& place) {
           return holds_tensor(place.read(object), depth + 1);
         });
}

/// Reads only the way to each tensor. The rest is guarded if the code looks at it.
void add_tensors(Snapshot& snapshot, EntryId id, int depth) {
  PyObject* object = snapshot[id].value;
  if (is_tensor(object)) {
    snapshot.make_argument(id);
    return;
  }
  if (snapshot[id].transient) {
    return;
  }
  for (const Accessor& place : places_in(object)) {
    if (holds_tensor(place.read(object), depth + 1)) {
      snapshot[id].transient = true;
      add_tensors(snapshot, snapshot.read(id, place), depth + 1);
    }
  }
}

/// A batch has its tensors near the top, and a data set may be handed around as a list.
constexpr int kDeepestSample = 3;
constexpr size_t kWidestSample = 16;
constexpr Py_ssize_t kLongestContainer = 4096;

bool is_long_container(PyObject* object) {
  return is_container(kind_of(object)) && size_of(object) > kLongestContainer;
}

void sample_from(PyObject* object, int depth, c10::function_ref<void(PyObject*)> report) {
  if (object != nullptr && is_tensor(object)) {
    report(object);
  } else if (object != nullptr && depth < kDeepestSample && !is_long_container(object)) {
    const std::vector<Accessor> places = places_in(object);
    for (const Accessor& place : std::span(places).first(std::min(places.size(), kWidestSample))) {
      sample_from(place.read(object), depth + 1, report);
    }
  }
}

/// The parameters of a plain function or method.
class Parameters {
 public:
  Parameters(PyObject* callable, const Arguments& arguments) {
    PyObject* function = Invocation(callable, arguments).callable;
    const bool is_method = PyMethod_Check(function);
    function = is_method ? PyMethod_GET_FUNCTION(function) : function;
    if (PyFunction_Check(function)) {
      code_ = PyFunction_GET_CODE(function);
      first_ = (is_method ? 1 : 0) - (callable == nullptr ? 1 : 0);
      names_ = code_.attr("co_varnames");
    }
  }

  py::object name_at(Py_ssize_t position) const {
    if (first_ + position < 0) {
      return code_.attr("co_name");
    }
    if (code_ && first_ + position < code()->co_argcount) {
      return names_[first_ + position];
    }
    return py::str("args[{}]").format(position);
  }

  bool is_never_read(const py::object& name) const {
    if (!code_ ||
        !py::object(names_[py::slice(0, code()->co_argcount + code()->co_kwonlyargcount, 1)])
             .contains(name) ||
        code_.attr("co_cellvars").contains(name)) {
      return false;
    }
    for (const char* loophole : {"locals", "vars", "super", "_getframe", "currentframe"}) {
      if (code_.attr("co_names").contains(loophole)) {
        return false;
      }
    }
    static PyObject* const instructions = imported("dis", "get_instructions");
    for (const py::handle instruction : py::handle(instructions)(code_)) {
      // Some instructions take two variables.
      const py::object operand = instruction.attr("argval");
      if (PyTuple_Check(operand.ptr()) ? operand.contains(name)
                                       : same_value(name.ptr(), operand.ptr())) {
        return false;
      }
    }
    return true;
  }

 private:
  const PyCodeObject* code() const { return reinterpret_cast<PyCodeObject*>(code_.ptr()); }

  py::handle code_;
  py::tuple names_;
  Py_ssize_t first_ = 0;
};

}  // namespace

void add_arguments(Snapshot& snapshot, PyObject* callable, const Arguments& arguments) {
  const Parameters parameters(callable, arguments);
  for (Py_ssize_t position = 0; position < arguments.size(); ++position) {
    const py::object name =
        position < arguments.positional
            ? parameters.name_at(position)
            : borrow(PyTuple_GET_ITEM(arguments.keywords, position - arguments.positional));
    PyObject* value = arguments.values[position];
    if (is_constant(value) && parameters.is_never_read(name)) {
      continue;
    }
    const EntryId place = snapshot.add_argument(position, name.ptr(), value);
    if (const EntryId id = snapshot[place].same_as; id != kNoEntry) {
      add_tensors(snapshot, id, 0);
    }
  }
  snapshot.set_argument_count(arguments.size());
}

void sample_tensors(const Arguments& arguments, c10::function_ref<void(PyObject*)> report) {
  for (PyObject* value : std::span(arguments.values, arguments.size())) {
    sample_from(value, 0, report);
  }
}

bool has_long_container(const Arguments& arguments) {
  return std::ranges::any_of(std::span(arguments.values, arguments.size()), is_long_container);
}

void read_everything(Snapshot& snapshot) {
  for (EntryId id = 0; id < snapshot.size(); ++id) {
    const Entry& entry = snapshot[id];
    if (entry.same_as != id || entry.object_kind == ObjectKind::kTensor) {
      continue;
    }
    if (is_container(entry.object_kind)) {
      snapshot.read_contents(id);
    } else {
      snapshot.pin(id);
    }
  }
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
