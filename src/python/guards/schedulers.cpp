#include "python/guards/schedulers.h"

#include <torch/csrc/autograd/python_variable.h>

#include <utility>

#include "python/guards/reader.h"
#include "python/guards/tensors.h"
#include "python/guards/values.h"

namespace stoker::python {
namespace {

/// Equal for a tensor and its views.
const void* storage_of(PyObject* tensor) {
  const at::Tensor& value = THPVariable_Unpack(tensor);
  return value.has_storage() ? value.storage().unsafeGetStorageImpl() : tensor_identity(tensor);
}

bool is_scheduler(PyObject* object) {
  static PyTypeObject* const type = as_type(imported("torch.optim.lr_scheduler", "LRScheduler"));
  return PyObject_TypeCheck(object, type) != 0;
}

}  // namespace

/// Finds what a scheduler's step may touch, without running it. The user's code in it, such as the
/// function of a `LambdaLR`, is taken to read each name that it mentions, in each object that it
/// reaches.
class Schedulers::Search {
 public:
  explicit Search(Schedulers& found) : found_(found) { names_.push_back(py::str("__call__")); }

  /// The search does not look into `object`.
  void exclude(py::handle object) { seen_.insert(found_.keep_(object)); }
  void add(PyObject* object) {
    if (object != nullptr && !is_constant(object) && seen_.insert(object).second) {
      pending_.push_back(found_.keep_(object));
    }
  }

  void run() {
    while (!pending_.empty()) {
      for (PyObject* object : std::exchange(pending_, {})) {
        visit(object);
      }
      for (PyObject* owner : owners_) {
        add_named_parts(owner);
      }
    }
  }

 private:
  void visit(PyObject* object) {
    const ObjectKind object_kind = kind_of(object);
    if (object_kind == ObjectKind::kTensor) {
      found_.storages_.insert(storage_of(object));
    } else if (PyFunction_Check(object)) {
      visit_function(object);
    } else if (is_scheduler(object)) {
      visit_scheduler(object);
    } else if (object_kind == ObjectKind::kClass || object_kind == ObjectKind::kModule ||
               native_base(Py_TYPE(object)) == &PyBaseObject_Type ||
               Py_TYPE(object) == known_types().simple_namespace) {
      owners_.push_back(object);
    } else {
      // A container, or something that holds a function: a cell, a method, a partial, a property.
      if (is_container(object_kind) && object_kind != ObjectKind::kTuple) {
        found_.reached_.insert(object);
      }
      add_referents(object);
    }
  }

  /// Some schedulers are made of others.
  void visit_scheduler(PyObject* scheduler) {
    found_.reached_.insert(scheduler);
    owners_.push_back(scheduler);
    for (const char* method : {"get_lr", "_update_lr", "_get_closed_form_lr", "scale_fn"}) {
      add(_PyType_Lookup(Py_TYPE(scheduler), py::str(method).ptr()));
    }
    add_referents(Accessor{.kind = Accessor::Kind::kNamespace}.read(scheduler));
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
    for (const char* table : {"co_names", "co_freevars", "co_consts"}) {
      for (const py::handle item : code.attr(table)) {
        if (PyCode_Check(item.ptr())) {
          add_names(item, globals);
        } else if (PyUnicode_CheckExact(item.ptr())) {
          found_.names_.insert(text_of(found_.keep_(item)));
          if (std::string_view(table) != "co_freevars") {
            names_.push_back(borrow(item));
            add(Accessor::item(item.ptr()).read(globals));
          }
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

  void add_referents(PyObject* object) {
    if (PyObject_IS_GC(object) != 0) {
      const auto visitor = [](PyObject* referent, void* search) {
        static_cast<Search*>(search)->add(referent);
        return 0;
      };
      Py_TYPE(object)->tp_traverse(object, visitor, this);
    }
  }

  Schedulers& found_;
  std::unordered_set<PyObject*> seen_;
  std::vector<PyObject*> pending_;
  /// The objects that are looked into by name.
  std::vector<PyObject*> owners_;
  std::vector<py::object> names_;
};

bool Schedulers::is_step(PyObject* function) {
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function));
  return text_of(code->co_name) == "step" &&
         text_of(PyDict_GetItemString(PyFunction_GET_GLOBALS(function), "__name__")) ==
             "torch.optim.lr_scheduler";
}

py::list Schedulers::reach_of(PyObject* work) {
  Schedulers found;
  Search search(found);
  search.add(work);
  search.run();
  return borrow(found.keep_.list());
}

void Schedulers::postpone(Reader& reader, PyObject* step, PyObject* scheduler) {
  // What follows holds for this scheduler and this optimizer alone.
  static PyObject* const name = intern("optimizer");
  const py::object optimizer = py::handle(scheduler).attr(name);
  reader.get_attribute(scheduler, name);
  reader.snapshot().adopt(scheduler, nullptr);
  reader.snapshot().adopt(optimizer.ptr(), name);

  // The optimizer may be a wrapper, so it is known by its groups.
  Search search(*this);
  search.exclude(optimizer);
  for (const py::handle group : optimizer.attr("param_groups")) {
    search.exclude(group);
    reached_.insert(group.ptr());
    search.add(py::object(group["lr"]).ptr());
  }
  search.add(scheduler);
  search.run();
  reached_.insert(keep_(scheduler));
  steps_.push_back(
      py::make_tuple(py::handle(step), py::make_tuple(py::handle(scheduler)), py::dict()));
}

bool Schedulers::may_touch_storage(PyObject* object) const {
  return !storages_.empty() && is_tensor(object) && storages_.contains(storage_of(object));
}

bool Schedulers::may_touch_optimizer(PyObject* optimizer) const {
  for (const py::handle group : py::handle(optimizer).attr("param_groups")) {
    if (may_touch(group.ptr())) {
      return true;
    }
  }
  return false;
}

bool Schedulers::may_read(PyObject* name) const {
  return !names_.empty() && name != nullptr && names_.contains(text_of(name));
}

std::vector<py::object> Schedulers::take() {
  reached_.clear();
  storages_.clear();
  names_.clear();
  return std::exchange(steps_, {});
}

void Schedulers::defer(std::vector<py::object>& deferred) {
  const std::vector<py::object> steps = take();
  deferred.insert(deferred.begin(), steps.begin(), steps.end());
}

}  // namespace stoker::python
