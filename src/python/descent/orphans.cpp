// Trial deletion, as the garbage collector does it, on a part of the heap. Whatever the search does
// not look into counts as holding on to what it refers to, so an object in use is never listed.

#include "python/descent/orphans.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "python/snapshot/values.h"

namespace stoker::python {
namespace {

/// A model with its optimizer and its trainer is a few thousand objects.
constexpr size_t kMostObjectsSearched = 50'000;
constexpr Py_ssize_t kLongestContainerSearched = 2'048;

/// Modules, their globals and classes lead to the whole heap.
bool is_worth_searching(PyObject* object) {
  static PyObject* const builtins = intern("__builtins__");
  if (PyModule_Check(object) || PyType_Check(object) ||
      (is_container(kind_of(object)) && size_of(object) > kLongestContainerSearched)) {
    return false;
  }
  PyObject* key = nullptr;
  for (Py_ssize_t cursor = 0;
       PyDict_CheckExact(object) && PyDict_Next(object, &cursor, &key, nullptr) != 0;) {
    if (key == builtins) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::unordered_set<PyObject*> held_only_by(std::span<PyObject* const> references) {
  const CollectorPause pause;
  struct Found {
    Py_ssize_t references = 0;
    std::vector<PyObject*> referents;
  };
  std::unordered_map<PyObject*, Found> found;
  std::vector<PyObject*> order;
  const auto count = [&](PyObject* object) {
    if (PyObject_IS_GC(object) != 0 && ++found[object].references == 1) {
      order.push_back(object);
    }
  };
  std::ranges::for_each(references, count);
  const size_t given = order.size();
  for (size_t next = 0; next < std::min(order.size(), given + kMostObjectsSearched); ++next) {
    if (next < given || is_worth_searching(order[next])) {
      const std::vector<PyObject*>& referents = found[order[next]].referents =
          referents_of(order[next]);
      std::ranges::for_each(referents, count);
    }
  }

  std::unordered_set<PyObject*> orphans(order.begin(), order.end());
  std::erase_if(order,
                [&](PyObject* object) { return Py_REFCNT(object) <= found[object].references; });
  while (!order.empty()) {
    PyObject* in_use = order.back();
    order.pop_back();
    if (orphans.erase(in_use) != 0) {
      std::ranges::copy(found[in_use].referents, std::back_inserter(order));
    }
  }
  return orphans;
}

FullCollectionWatch::FullCollectionWatch(std::function<void()> action)
    : callbacks_(py::module_::import("gc").attr("callbacks")),
      callback_(py::cpp_function(
          [action = std::move(action)](const py::str& /*phase*/, const py::dict& details) {
            if (details["generation"].cast<int>() == 2) {
              action();
            }
          })) {
  check(PyList_Append(callbacks_.ptr(), callback_.ptr()));
}

FullCollectionWatch::~FullCollectionWatch() {
  const std::span all(PySequence_Fast_ITEMS(callbacks_.ptr()), PyList_GET_SIZE(callbacks_.ptr()));
  const auto position = std::ranges::find(all, callback_.ptr()) - all.begin();
  PyList_SetSlice(callbacks_.ptr(), position, position + 1, nullptr);
}

}  // namespace stoker::python
