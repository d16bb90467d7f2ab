#include "python/bindings/reach.h"

#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "python/snapshot/accessor.h"
#include "python/snapshot/source.h"
#include "python/snapshot/values.h"

namespace stoker::python {
namespace {

class Search {
 public:
  void add(PyObject* object) {
    if (object != nullptr && !is_constant(object) && seen_.insert(object).second) {
      pending_.push_back(found_(object));
    }
  }

  py::list run() {
    while (!pending_.empty()) {
      for (PyObject* object : std::exchange(pending_, {})) {
        visit(object);
      }
      for (PyObject* owner : owners_) {
        add_named_parts(owner);
      }
    }
    return borrow(found_.list());
  }

 private:
  void visit(PyObject* object) {
    const ObjectKind object_kind = kind_of(object);
    if (PyFunction_Check(object)) {
      visit_function(object);
    } else if (object_kind == ObjectKind::kClass || object_kind == ObjectKind::kModule ||
               native_base(Py_TYPE(object)) == &PyBaseObject_Type ||
               Py_TYPE(object) == known_types().simple_namespace) {
      owners_.push_back(object);
    } else if (object_kind != ObjectKind::kTensor) {
      // A container, or something that holds a function: a cell, a method, a partial, a property.
      for (PyObject* referent : referents_of(object)) {
        add(referent);
      }
    }
  }

  void visit_function(PyObject* function) {
    add(PyFunction_GET_CLOSURE(function));
    PyObject* code = PyFunction_GET_CODE(function);
    if (owner_of(reinterpret_cast<PyCodeObject*>(code)) != CodeOwner::kPlatform) {
      add(PyFunction_GET_DEFAULTS(function));
      add(PyFunction_GET_KW_DEFAULTS(function));
      add_names(code, PyFunction_GET_GLOBALS(function));
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as functions are nested
  void add_names(py::handle code, PyObject* globals) {
    for (const char* table : {"co_names", "co_consts"}) {
      for (const py::handle item : code.attr(table)) {
        if (PyCode_Check(item.ptr())) {
          add_names(item, globals);
        } else if (PyUnicode_CheckExact(item.ptr())) {
          names_.push_back(borrow(item));
          add(Accessor::item(item.ptr()).read(globals));
        }
      }
    }
  }

  void add_named_parts(PyObject* owner) {
    const bool is_class = PyType_Check(owner);
    PyTypeObject* type = is_class ? as_type(owner) : Py_TYPE(owner);
    std::vector<PyObject*> tables;
    if (!is_class && has_namespace(type)) {
      tables.push_back(Accessor{.kind = Accessor::Kind::kNamespace}.read(owner));
      for (const char* table : {"_parameters", "_buffers", "_modules"}) {
        tables.push_back(PyDict_GetItemString(tables.front(), table));
      }
    }
    for (const py::object& name : names_) {
      PyObject* attribute = _PyType_Lookup(type, name.ptr());
      add(attribute);
      if (attribute != nullptr && !is_class) {
        add(field_of(attribute).read(owner));
      }
      for (PyObject* table : tables) {
        if (table != nullptr && PyDict_Check(table)) {
          add(Accessor::item(name.ptr()).read(table));
        }
      }
    }
  }

  KeepAlive found_;
  std::unordered_set<PyObject*> seen_;
  std::vector<PyObject*> pending_;
  /// The objects that are looked into by name.
  std::vector<PyObject*> owners_;
  std::vector<py::object> names_{py::str("__call__")};
};

}  // namespace

py::list reach_of(PyObject* work) {
  Search search;
  search.add(work);
  return search.run();
}

}  // namespace stoker::python
