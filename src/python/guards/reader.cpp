#include "python/guards/reader.h"

#include <cstddef>
#include <string_view>

#include "support/check.h"

namespace stoker::python {

Reader::Reader(Snapshot& snapshot, Fresh& fresh)
    : snapshot_(snapshot),
      fresh_(fresh),
      tape_(snapshot, {line, [this](std::string cause, std::string remedy, bool may_settle) {
                         refuse({.reason = {location_of(line), cause, std::move(remedy)},
                                 .subject = cause,
                                 .may_settle = may_settle});
                       }}) {
  tape_.forbid(fresh.values);
}

EntryId Reader::find(PyObject* object) {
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

void Reader::refuse(std::string cause, std::string remedy) {
  if (!refused_calls_.contains(line.call)) {
    refuse({.reason = {location_of(line), cause, std::move(remedy)}, .subject = std::move(cause)});
  }
}

void Reader::refuse(HostRefusal refusal) {
  if (!refusal_) {
    refusal_ = refusal;
  }
  if (refused_calls_.insert(refusal.reason.where.call).second) {
    refusals_.push_back(std::move(refusal));
  }
}

void Reader::load(PyObject* owner, EntryId id, const Accessor& accessor) {
  const Operand loaded = tape_.load(owner, id, accessor);
  std::vector<Operand>& offers = tape_.shadow().flight().offers;
  for (const Operand& earlier : std::exchange(offers, {})) {
    tape_.shadow().pin(earlier);
  }
  if (loaded.is_value()) {
    offers.push_back(loaded);
  }
}

void Reader::write(PyObject* owner, EntryId id, const Accessor& accessor, PyObject* value) {
  const EntryId place = id == kNoEntry ? kNoEntry : snapshot_.write(id, accessor);
  tape_.store(owner, accessor, value, place);
  if (place != kNoEntry) {
    has_written = true;
    snapshot_[place].touched = line;
    snapshot_[id].touched = line;
  }
}

void Reader::get_global(PyObject* globals, PyObject* builtins, PyObject* name) {
  const Accessor place = Accessor::item(name);
  load(globals, snapshot_.adopt(globals, nullptr), place);
  if (place.read(globals) == nullptr && PyDict_Check(builtins)) {
    snapshot_.read(snapshot_.adopt(builtins, nullptr), place);
  }
}

void Reader::set_global(PyObject* globals, PyObject* name, PyObject* value) {
  write(globals, snapshot_.adopt(globals, nullptr), Accessor::item(name), value);
}

void Reader::get_module(PyObject* name) {
  static PyObject* const label = intern("sys.modules");
  if (PyUnicode_CheckExact(name)) {
    snapshot_.read(snapshot_.adopt(PyImport_GetModuleDict(), label), Accessor::item(name));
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
  if (cell != nullptr && PyCell_Check(cell)) {
    load(cell, find_cell(cell), cell_contents(name));
  }
}

void Reader::set_cell(PyObject* cell, PyObject* name, PyObject* value) {
  write(cell, find_cell(cell), cell_contents(name), value);
}

void Reader::enter_function(PyObject* function) {
  static const Accessor code =
      Accessor::field(intern("__code__"), offsetof(PyFunctionObject, func_code));
  static const Accessor globals =
      Accessor::field(intern("__globals__"), offsetof(PyFunctionObject, func_globals));
  static const Accessor defaults =
      Accessor::field(intern("__defaults__"), offsetof(PyFunctionObject, func_defaults));
  static const Accessor keyword_defaults =
      Accessor::field(intern("__kwdefaults__"), offsetof(PyFunctionObject, func_kwdefaults));
  static const Accessor closure =
      Accessor::field(intern("__closure__"), offsetof(PyFunctionObject, func_closure));
  const auto read_table = [this](EntryId owner, const Accessor& table) {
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
  // Most functions that run are the platform's, which are not made anew for each call. Guarding
  // their identity also covers their read-only fields.
  if (PyFunction_GET_CLOSURE(function) == nullptr &&
      owner_of(reinterpret_cast<PyCodeObject*>(code.read(function))) == CodeOwner::kPlatform) {
    snapshot_.pin(id);
    return;
  }
  snapshot_.adopt(globals.read(function), nullptr);
  snapshot_.read(id, globals);
  read_table(id, closure);
}

void Reader::guard_result(PyObject* function, std::string_view name,
                          std::span<PyObject* const> arguments) {
  py::tuple all(arguments.size());
  for (size_t index = 0; index < arguments.size(); ++index) {
    all[index] = py::handle(arguments[index]);
  }
  const EntryId owner = snapshot_.adopt(function, py::str(name).ptr());
  snapshot_[owner].touched = line;
  snapshot_.read(owner, Accessor::query(make_query(function, all, "()").ptr()));
}

}  // namespace stoker::python
