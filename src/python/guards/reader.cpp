#include "python/guards/reader.h"

#include <cstddef>
#include <string_view>

#include "support/check.h"

namespace stoker::python {
namespace {

Access cell_contents(PyObject* name) { return Access::field(name, offsetof(PyCellObject, ob_ref)); }

}  // namespace

void Reader::catch_up() {
  schedulers->caught_up_at = line;
  for (const py::object& step : schedulers->take()) {
    step[py::int_(0)](*step[py::int_(1)]);
  }
}

EntryId Reader::find(PyObject* object) {
  if (schedulers != nullptr && schedulers->owe(object)) {
    catch_up();
  }
  const EntryId id = snapshot_.find(object);
  if (id != kNoEntry || !recognise) {
    return id;
  }
  PyObject* name = recognise(object);
  return name == nullptr ? kNoEntry : snapshot_.adopt(object, name);
}

/// Modules, and classes that the call did not make, are lasting however the code came by them.
EntryId Reader::find_or_adopt(PyObject* object) {
  if (PyType_Check(object)) {
    return adopt_class(as_type(object));
  }
  const EntryId id = find(object);
  if (id != kNoEntry || !PyModule_Check(object)) {
    return id;
  }
  return snapshot_.adopt(object, PyDict_GetItemString(PyModule_GetDict(object), "__name__"));
}

std::string Reader::mention(PyObject* object) {
  const EntryId id = find(object);
  const std::string name = id == kNoEntry ? "" : snapshot_.name(id);
  return name.empty() ? describe(object) : concat("`", name, "`");
}

void Reader::object(std::string cause, std::string remedy) {
  if (!objection_) {
    objection_ = {.refusal = {location_of(line), cause, std::move(remedy)},
                  .subject = std::move(cause)};
  }
}

void Reader::object(Objection objection) {
  if (!objection_) {
    objection_ = std::move(objection);
  }
}

void Reader::write(EntryId owner, const Access& access) {
  if (schedulers != nullptr && schedulers->may_read(access.key)) {
    catch_up();
  }
  const EntryId place = snapshot_.write(owner, access);
  has_written = true;
  snapshot_[place].touched = line;
  snapshot_[owner].touched = line;
}

void Reader::get_global(PyObject* globals, PyObject* builtins, PyObject* name) {
  const Access place = Access::item(name);
  snapshot_.read(snapshot_.adopt(globals, nullptr), place);
  if (place.read(globals) == nullptr && PyDict_Check(builtins)) {
    snapshot_.read(snapshot_.adopt(builtins, nullptr), place);
  }
}

void Reader::set_global(PyObject* globals, PyObject* name) {
  write(snapshot_.adopt(globals, nullptr), Access::item(name));
}

void Reader::get_module(PyObject* name) {
  static PyObject* const label = intern("sys.modules");
  if (PyUnicode_CheckExact(name)) {
    snapshot_.read(snapshot_.adopt(PyImport_GetModuleDict(), label), Access::item(name));
  }
}

EntryId Reader::find_cell(PyObject* cell) {
  if (cell == nullptr || !PyCell_Check(cell)) {
    return kNoEntry;
  }
  const EntryId id = find(cell);
  return id != kNoEntry || fresh_.addresses.contains(cell) ? id : snapshot_.adopt(cell, nullptr);
}

void Reader::get_cell(PyObject* cell, PyObject* name) {
  if (const EntryId id = find_cell(cell); id != kNoEntry) {
    snapshot_.read(id, cell_contents(name));
  }
}

void Reader::set_cell(PyObject* cell, PyObject* name) {
  if (const EntryId id = find_cell(cell); id != kNoEntry) {
    write(id, cell_contents(name));
  }
}

void Reader::enter_function(PyObject* function) {
  static const Access code =
      Access::field(intern("__code__"), offsetof(PyFunctionObject, func_code));
  static const Access globals =
      Access::field(intern("__globals__"), offsetof(PyFunctionObject, func_globals));
  static const Access defaults =
      Access::field(intern("__defaults__"), offsetof(PyFunctionObject, func_defaults));
  static const Access keyword_defaults =
      Access::field(intern("__kwdefaults__"), offsetof(PyFunctionObject, func_kwdefaults));
  static const Access closure =
      Access::field(intern("__closure__"), offsetof(PyFunctionObject, func_closure));
  const auto read_table = [this](EntryId owner, const Access& table) {
    if (const EntryId found = snapshot_.read(owner, table); found != kNoEntry) {
      snapshot_.read_contents(found);
    }
  };

  EntryId id = find(function);
  if (id == kNoEntry) {
    if (fresh_.addresses.contains(code.read(function))) {
      return;
    }
    id = snapshot_.adopt(function, reinterpret_cast<PyFunctionObject*>(function)->func_qualname);
  }
  if (!entered_.insert(id).second) {
    return;
  }
  snapshot_.read(id, code);
  read_table(id, defaults);
  read_table(id, keyword_defaults);
  // Most functions that run are the platform's, which are not made anew for each call. Their
  // identity vouches for the fields that cannot be assigned to.
  if (PyFunction_GET_CLOSURE(function) == nullptr &&
      author_of(reinterpret_cast<PyCodeObject*>(code.read(function))) == Author::kPlatform) {
    snapshot_.pin(id);
    return;
  }
  snapshot_.adopt(globals.read(function), nullptr);
  snapshot_.read(id, globals);
  read_table(id, closure);
}

void Reader::ask(PyObject* function, std::string_view name, std::span<PyObject* const> arguments) {
  py::tuple all(arguments.size());
  for (size_t index = 0; index < arguments.size(); ++index) {
    all[index] = py::handle(arguments[index]);
  }
  const EntryId owner = snapshot_.adopt(function, py::str(name).ptr());
  snapshot_[owner].touched = line;
  snapshot_.read(owner, Access::query(make_query(function, all, "()").ptr()));
}

}  // namespace stoker::python
