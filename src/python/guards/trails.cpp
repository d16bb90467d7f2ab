#include "python/guards/trails.h"

#include <algorithm>
#include <unordered_set>

#include "python/guards/tensors.h"

namespace stoker::python {
namespace {

/// Long enough for a function that takes turns among a few branches, each with state of its own.
constexpr int kOldestTrail = 16;

/// For each object, the first place where a module holds it, if any. A weight goes by that name,
/// which `copy_to` matches, even if the code came to it first through a list or a weak reference.
std::vector<EntryId> homes_in(const Snapshot& snapshot) {
  std::vector<EntryId> homes(snapshot.size(), kNoEntry);
  for (EntryId id = snapshot.size() - 1; id >= 0; --id) {
    const Entry& entry = snapshot[id];
    if (entry.same_as != kNoEntry && entry.owner != kNoEntry &&
        is_module_table(snapshot[entry.owner])) {
      homes[entry.same_as] = id;
    }
  }
  return homes;
}

}  // namespace

PyObject* Trails::Trail::end(const Arguments& arguments) const {
  PyObject* object = root;
  if (root == nullptr && start.number < arguments.size()) {
    object = arguments.values[start.number];
  }
  for (const Step& step : steps) {
    if (object == nullptr || Py_TYPE(object) != step.owner_type) {
      return nullptr;
    }
    object = step.access.read(object);
  }
  return object != nullptr && is_tensor(object) ? object : nullptr;
}

EntryId Trails::Trail::enter(Snapshot& snapshot, const Arguments& arguments) const {
  EntryId id = root != nullptr ? snapshot.adopt(root, start.key)
                               : snapshot.find(arguments.values[start.number]);
  for (const Step& step : steps) {
    id = snapshot.read(id, step.access);
  }
  return id;
}

std::vector<Trails::State> Trails::follow(Snapshot& snapshot, const Arguments& arguments) {
  const CollectorPause pause;
  std::vector<State> state;
  for (Trail& trail : trails_) {
    ++trail.age;
    PyObject* tensor = trail.end(arguments);
    if (tensor == nullptr) {
      continue;
    }
    // A parameter that was replaced is new state: optimizers and exports know it by its identity.
    const void* identity = tensor_identity(tensor);
    trail.is_rebound = !is_parameter(tensor) && trail.root != tensor &&
                       (trail.is_rebound || identity != trail.identity);
    trail.identity = identity;
    if (trail.is_rebound) {
      snapshot.make_argument(trail.enter(snapshot, arguments));
      trail.age = 0;
    } else {
      state.push_back({trail.name, borrow(tensor)});
    }
  }
  // What is also an argument in this call is listed as that.
  std::erase_if(state, [&snapshot](const State& one) {
    const EntryId id = snapshot.find(one.tensor.ptr());
    return id != kNoEntry && snapshot[id].is_argument;
  });
  return state;
}

std::vector<Trails::State> Trails::learn(const Snapshot& snapshot) {
  const CollectorPause pause;
  std::vector<State> state;
  std::vector<Trail> trails;
  std::unordered_set<const void*> reached;
  const std::vector<EntryId> homes = homes_in(snapshot);
  for (EntryId id = 0; id < snapshot.size(); ++id) {
    const Entry& entry = snapshot[id];
    if (entry.nature != Nature::kTensor || entry.same_as != id || entry.is_argument) {
      continue;
    }
    Trail& trail = trails.emplace_back();
    trail.name = snapshot.name(homes[id] != kNoEntry ? homes[id] : id);
    trail.identity = tensor_identity(entry.value);
    EntryId place = id;
    for (; snapshot[place].owner != kNoEntry; place = snapshot[place].owner) {
      trail.keep(snapshot[place].access.key);
      trail.steps.push_back(
          {trail.keep(snapshot[snapshot[place].owner].type), snapshot[place].access});
    }
    std::ranges::reverse(trail.steps);
    trail.start = snapshot[place].access;
    trail.keep(trail.start.key);
    if (trail.start.kind == Access::Kind::kRoot) {
      trail.root = trail.keep(snapshot[place].value);
    }
    reached.insert(trail.identity);
    state.push_back({trail.name, borrow(entry.value)});
  }
  for (Trail& trail : trails_) {
    if (trail.age < kOldestTrail && (trail.is_rebound || !reached.contains(trail.identity))) {
      trails.push_back(std::move(trail));
    }
  }
  // Dropping the old trails may run any code, so that comes last.
  trails_.swap(trails);
  return state;
}

int Trails::traverse(visitproc visit, void* argument) const {
  for (const Trail& trail : trails_) {
    if (const int status = visit(trail.keep.list(), argument)) {
      return status;
    }
  }
  return 0;
}

}  // namespace stoker::python
