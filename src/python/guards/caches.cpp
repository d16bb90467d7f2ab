#include "python/guards/caches.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "python/guards/warnings.h"
#include "support/check.h"

namespace stoker::python {
namespace {

/// The dictionary inside an `lru_cache`, which it shows to the collector right before its function.
PyObject* cache_of(PyObject* wrapper, PyObject* function) {
  const std::vector<PyObject*> referents = referents_of(wrapper);
  const auto found =
      std::ranges::adjacent_find(referents, [function](PyObject* first, PyObject* next) {
        return PyDict_CheckExact(first) && next == function;
      });
  return found == referents.end() ? nullptr : *found;
}

/// A bounded cache holds links, whose last field is the result, and reuses those that it evicts.
std::optional<Accessor> result_in(PyObject* item) {
  const PyTypeObject* type = Py_TYPE(item);
  if (std::string_view(type->tp_name) != "functools._lru_list_elem") {
    return std::nullopt;
  }
  return Accessor::field(nullptr, type->tp_basicsize - static_cast<Py_ssize_t>(sizeof(PyObject*)));
}

py::object misses_of(py::handle wrapper) {
  return py::type::of(wrapper).attr("cache_info")(wrapper).attr("misses");
}

}  // namespace

py::tuple describe_cached_call(PyObject* wrapper) {
  return py::make_tuple(py::handle(wrapper), misses_of(wrapper));
}

void note_cached_result(Reader& reader, PyObject* call, PyObject* result) {
  PyObject* wrapper = PyTuple_GET_ITEM(call, 0);
  Snapshot& snapshot = reader.snapshot();
  const py::object function = py::getattr(wrapper, "__wrapped__", py::none());
  const py::str name = py::str("{}()").format(py::getattr(function, "__name__", py::str("cache")));
  const bool missed = !misses_of(wrapper).equal(py::handle(PyTuple_GET_ITEM(call, 1)));
  if (missed) {
    WarningWatch::note_cache_miss();
  }
  if (result != nullptr && !is_constant(result)) {
    snapshot.adopt(result, name.ptr());
    // A replay would make the object anew each time, where eager goes on finding it there.
    if (missed) {
      const std::string cause =
          concat("it adds to the cache of `", text_of(name.ptr()), "` on each call");
      reader.refuse({.reason = {location_of(reader.line), cause, "Call that function uncached."},
                     .subject = cause,
                     .may_settle = true});
    }
  }
  PyObject* cache = cache_of(wrapper, function.ptr());
  if (cache == nullptr) {
    return;
  }
  const EntryId id = snapshot.adopt(cache, py::str("the cache of {}").format(name).ptr());
  // The cache may be large and shared. The call's key is among those that lead to its result.
  for (const py::handle pair : checked(PyDict_Items(cache))) {
    PyObject* item = PyTuple_GET_ITEM(pair.ptr(), 1);
    const std::optional<Accessor> field = result_in(item);
    if (result == nullptr || result == (field ? field->read(item) : item)) {
      const EntryId link = snapshot.read(id, Accessor::item(PyTuple_GET_ITEM(pair.ptr(), 0)));
      if (link != kNoEntry && field) {
        snapshot.read(link, *field);
      }
    }
  }
}

}  // namespace stoker::python
