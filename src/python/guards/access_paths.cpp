#include "python/guards/access_paths.h"

#include <algorithm>
#include <unordered_set>

#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

/// Long enough for a function that alternates among a few branches, each with state of its own.
constexpr int kMaxPathAge = 16;

/// For each object, the first place where a module holds it, if any. A weight goes by that name,
/// which `copy_to` matches, even if the code came to it first through a list or a weak reference.
std::vector<EntryId> module_places_in(const Snapshot& snapshot) {
  std::vector<EntryId> module_places(snapshot.size(), kNoEntry);
  for (EntryId id = snapshot.size() - 1; id >= 0; --id) {
    const Entry& entry = snapshot[id];
    if (entry.same_as != kNoEntry && entry.owner != kNoEntry &&
        is_module_table(snapshot[entry.owner])) {
      module_places[entry.same_as] = id;
    }
  }
  return module_places;
}

}  // namespace

PyObject* AccessPaths::Path::end(const Arguments& arguments) const {
  PyObject* object = root;
  if (root == nullptr && start.number < arguments.size()) {
    object = arguments.values[start.number];
  }
  for (const Link& link : links) {
    if (object == nullptr || Py_TYPE(object) != link.owner_type) {
      return nullptr;
    }
    object = link.accessor.read(object);
  }
  return object != nullptr && is_tensor(object) ? object : nullptr;
}

EntryId AccessPaths::Path::enter(Snapshot& snapshot, const Arguments& arguments) const {
  EntryId id = root != nullptr ? snapshot.adopt(root, start.key)
                               : snapshot.find(arguments.values[start.number]);
  for (const Link& link : links) {
    id = snapshot.read(id, link.accessor);
  }
  return id;
}

std::vector<AccessPaths::State> AccessPaths::follow(Snapshot& snapshot,
                                                    const Arguments& arguments) {
  const CollectorPause pause;
  std::vector<State> state;
  for (Path& path : paths_) {
    ++path.age;
    PyObject* tensor = path.end(arguments);
    if (tensor == nullptr) {
      continue;
    }
    // A parameter that was replaced is new state: optimizers and exports know it by its identity.
    const void* identity = tensor_identity(tensor);
    path.is_rebound = !is_parameter(tensor) && path.root != tensor &&
                      (path.is_rebound || identity != path.identity);
    path.identity = identity;
    if (path.is_rebound) {
      snapshot.make_argument(path.enter(snapshot, arguments));
      path.age = 0;
    } else {
      state.push_back({path.name, borrow(tensor)});
    }
  }
  // What is also an argument in this call is listed as that.
  std::erase_if(state, [&snapshot](const State& one) {
    const EntryId id = snapshot.find(one.tensor.ptr());
    return id != kNoEntry && snapshot[id].is_argument;
  });
  return state;
}

std::vector<AccessPaths::State> AccessPaths::learn(const Snapshot& snapshot) {
  const CollectorPause pause;
  std::vector<State> state;
  std::vector<Path> access_paths;
  std::unordered_set<const void*> reached;
  const std::vector<EntryId> module_places = module_places_in(snapshot);
  for (EntryId id = 0; id < snapshot.size(); ++id) {
    const Entry& entry = snapshot[id];
    if (entry.object_kind != ObjectKind::kTensor || entry.same_as != id || entry.is_argument) {
      continue;
    }
    Path& path = access_paths.emplace_back();
    path.name = snapshot.name(module_places[id] != kNoEntry ? module_places[id] : id);
    path.identity = tensor_identity(entry.value);
    EntryId place = id;
    for (; snapshot[place].owner != kNoEntry; place = snapshot[place].owner) {
      path.keep(snapshot[place].accessor.key);
      path.links.push_back(
          {path.keep(snapshot[snapshot[place].owner].type), snapshot[place].accessor});
    }
    std::ranges::reverse(path.links);
    path.start = snapshot[place].accessor;
    path.keep(path.start.key);
    if (path.start.kind == Accessor::Kind::kRoot) {
      path.root = path.keep(snapshot[place].value);
    }
    reached.insert(path.identity);
    state.push_back({path.name, borrow(entry.value)});
  }
  for (Path& path : paths_) {
    if (path.age < kMaxPathAge && (path.is_rebound || !reached.contains(path.identity))) {
      access_paths.push_back(std::move(path));
    }
  }
  // Dropping the old paths may run any code, so that comes last.
  paths_.swap(access_paths);
  return state;
}

void AccessPaths::list_rebound(const Arguments& arguments,
                               c10::function_ref<void(PyObject*)> report) const {
  const CollectorPause pause;
  for (const Path& path : paths_) {
    if (PyObject* tensor = path.is_rebound ? path.end(arguments) : nullptr) {
      report(tensor);
    }
  }
}

int AccessPaths::traverse(visitproc visit, void* argument) const {
  for (const Path& path : paths_) {
    if (const int status = visit(path.keep.list(), argument)) {
      return status;
    }
  }
  return 0;
}

}  // namespace stoker::python
