#include "python/observer.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "python/guards/arguments.h"
#include "python/guards/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using Kind = Recipe::Kind;

void append_state(std::vector<driver::NamedTensor>& list, const std::vector<Trails::State>& state) {
  for (const Trails::State& one : state) {
    list.push_back({one.name, THPVariable_Unpack(one.tensor.ptr())});
  }
}

/// Whether a replay, which makes plain tensors, can stand in for this fresh one.
bool is_plain(PyObject* tensor) {
  PyObject** names = _PyObject_GetDictPtr(tensor);
  return Py_TYPE(tensor) == as_type(THPVariableClass) &&
         (names == nullptr || *names == nullptr || PyDict_GET_SIZE(*names) == 0);
}

/// For the store that was last added to `ending`. None if it leaves the place as it was: whether
/// there is such a store depends on which of two equal objects was there.
std::optional<driver::HostEffect> effect_of(const Snapshot& snapshot, const Store& store,
                                            const Ending& ending) {
  const EntryId place = snapshot.place(store.owner, store.access);
  if (place != kNoEntry && (snapshot[place].expect != Entry::Expect::kAnything || !store.value) &&
      same_value(snapshot[place].value, store.value.ptr())) {
    return std::nullopt;
  }
  const EntryId id = place == kNoEntry ? store.owner : place;
  return {{concat("writes to `", snapshot.name(id), '`'),
           ending.recipe.hash(ending.stores.back().value), location_of(snapshot[id].touched)}};
}

}  // namespace

py::object invoke_traced(Reader& reader, Keep& keep, PyObject* callable, const Arguments& arguments,
                         Tracer::Covers covers) {
  const DynamoPause pause;
  if (!is_inside_trace_function() && !tracing_works()) {
    reader.object("stoker cannot follow the instructions of this Python interpreter",
                  "Use a version of CPython that the manual lists.");
  }
  const Sequel sequel =
      note_call(reader, callable, {arguments.values, static_cast<size_t>(arguments.size())});
  const Tracer tracer(reader, keep, sequel, std::move(covers));
  return invoke(callable, arguments);
}

/// Names start from the module or the `self` that is being called.
void Observer::add_callable() {
  PyObject* callable = subject_.callable.ptr();
  if (PyMethod_Check(callable) && !is_constant(PyMethod_GET_SELF(callable))) {
    snapshot_.adopt(PyMethod_GET_SELF(callable), py::str("self").ptr());
  }
  snapshot_.adopt(callable, PyFunction_Check(callable)
                                ? reinterpret_cast<PyFunctionObject*>(callable)->func_qualname
                                : nullptr);
}

driver::Preparation Observer::prepare() {
  const Arguments& arguments = call_.arguments;
  driver::Preparation known;
  add_arguments(snapshot_, subject_.callable.ptr(), arguments);
  if (subject_.pure) {
    read_everything(snapshot_);
  } else {
    add_callable();
  }
  append_state(known.state, subject_.trails.follow(snapshot_, arguments));
  for (const auto& [name, weak] : subject_.optimizer_state) {
    if (auto tensor = weak.lock()) {
      known.state.push_back({name, at::Tensor(std::move(tensor))});
    }
  }
  for (const EntryId id : snapshot_.arguments()) {
    known.arguments.push_back(THPVariable_Unpack(snapshot_[id].value));
    if (!known.arguments.back().is_nested()) {
      situation_ = c10::get_hash(situation_, known.arguments.back().sizes());
    }
  }

  py::tuple values(arguments.size());
  for (Py_ssize_t position = 0; position < arguments.size(); ++position) {
    values[position] = py::handle(arguments.values[position]);
  }
  const auto leaf = [&](PyObject* object) -> std::optional<Recipe::Piece> {
    const EntryId id = snapshot_.find(object);
    if (id != kNoEntry && snapshot_[id].is_argument) {
      const auto tensors = snapshot_.arguments();
      return {{.kind = Kind::kTensor,
               .index = static_cast<int32_t>(std::ranges::find(tensors, id) - tensors.begin())}};
    }
    const bool is_rebuilt = object == values.ptr() || (id != kNoEntry && snapshot_[id].transient &&
                                                       Recipe::can_rebuild(Py_TYPE(object)));
    return is_rebuilt ? std::nullopt : std::optional(Recipe::Piece{.object = object});
  };
  Recipe::Writer(arguments_recipe_, arguments_keep_, leaf).write(values.ptr());
  return known;
}

std::unique_ptr<OptimizerGuard> Observer::run() {
  const Arguments& arguments = call_.arguments;
  PyObject* callable = subject_.callable.ptr();
  const DeferralScope scope(call_.deferred);
  if (subject_.pure) {
    call_.result = invoke(callable, arguments);
    return nullptr;
  }
  reader_.schedulers = &schedulers_;
  // Also if the code throws.
  const auto defer_schedulers = c10::make_scope_exit([this] { schedulers_.defer(call_.deferred); });
  OptimizerScope optimizers(reader_);
  call_.result =
      invoke_traced(reader_, scratch_, callable, arguments,
                    [&optimizers](PyFrameObject* frame) { return optimizers.covers(frame); });
  if (schedulers_.caught_up_at) {
    reader_.line = *schedulers_.caught_up_at;
    reader_.object(
        "it goes back to a scheduler, its optimizer or what it reads after stepping it",
        "Step the scheduler last, and read rates outside the function or through stoker.defer.");
  }
  return optimizers.finish();
}

Ending Observer::write_ending(std::span<const Store> stores, Keep& keep,
                              driver::Observation& seen) {
  Ending ending;
  const auto add_result = [&](Kind kind, const at::Tensor& tensor, bool is_float) {
    seen.results.push_back(tensor);
    ending.is_float.push_back(is_float);
    return Recipe::Piece{.kind = kind, .index = static_cast<int32_t>(seen.results.size() - 1)};
  };
  const auto leaf = [&](PyObject* object) -> std::optional<Recipe::Piece> {
    if (const at::Tensor* source = reader_.numbers().source_of(object)) {
      return add_result(Kind::kNumber, *source, PyFloat_Check(object));
    }
    if (const EntryId id = snapshot_.find(object); id != kNoEntry) {
      ending.lasting.push_back(id);
      call_.lasting.push_back(borrow(object));
      return {{.kind = Kind::kLasting, .index = static_cast<int32_t>(ending.lasting.size() - 1)}};
    }
    if (!is_tensor(object)) {
      return std::nullopt;
    }
    if (!is_plain(object)) {
      throw Recipe::Unbuildable("a tensor with a class or attributes of its own");
    }
    return add_result(Kind::kTensor, THPVariable_Unpack(object), false);
  };

  call_.lasting.clear();
  Recipe::Writer writer(ending.recipe, keep, leaf);
  std::string action = "it returns";
  try {
    ending.result = writer.write(call_.result.ptr());
    // A first call stores more than later ones, as it fills caches.
    seen.result_shape = ending.recipe.hash(ending.result);
    action = "it defers work on";
    for (const py::object& work : call_.deferred) {
      ending.deferred.push_back(writer.write(work.ptr()));
      seen.effects.push_back({concat("defers work (number ", ending.deferred.size(), ")"),
                              ending.recipe.hash(ending.deferred.back())});
    }
    for (const Store& store : stores) {
      action = concat("it leaves in ", reader_.mention(snapshot_[store.owner].value));
      reader_.line = snapshot_[store.owner].touched;
      keep(store.access.key);
      ending.stores.push_back({store.owner, writer.write(snapshot_[store.owner].value),
                               store.access, writer.write(store.value.ptr())});
      if (const auto effect = effect_of(snapshot_, store, ending)) {
        seen.effects.push_back(*effect);
      }
    }
  } catch (const Recipe::Unbuildable& error) {
    reader_.object(concat(action, " ", error.what(), ", which a replay cannot make"),
                   "Use tensors, numbers, strings, containers and plain objects.");
  }
  return ending;
}

Guard::Forward Observer::describe_forward(Keep& keep) {
  keep(arguments_keep_.list());
  for (PyObject* number : reader_.numbers().unchecked()) {
    fresh_.numbers.push_back(keep(number));
  }
  Guard::Forward forward{.callable = keep(subject_.callable),
                         .pure = subject_.pure,
                         .arguments = std::move(arguments_recipe_),
                         .positional = call_.arguments.positional,
                         .keywords = keep(call_.arguments.keywords),
                         .fresh = std::move(fresh_)};
  for (EntryId id = 0; id < snapshot_.size(); ++id) {
    // Keeping what holds a call's tensors would keep their graphs.
    const Entry& entry = snapshot_[id];
    if (entry.same_as != id || entry.transient || entry.nature == Nature::kTensor ||
        entry.nature == Nature::kTuple) {
      continue;
    }
    if (entry.access.kind == Access::Kind::kReferent) {
      forward.weakly_lasting.emplace_back(keep(snapshot_[entry.owner].value), id);
    } else {
      forward.lasting.emplace(keep(entry.value), id);
    }
  }
  return forward;
}

driver::Verdict Observer::judge(const std::optional<Objection>& objection) {
  if (!objection) {
    subject_.patience.reset();
    return {};
  }
  const bool is_final =
      subject_.patience.is_final(*objection, objection->may_settle ? situation_ : 0);
  if (objection->is_harmless && !is_final) {
    return {};
  }
  return {objection->refusal, !is_final};
}

driver::Observation Observer::observe() {
  driver::Observation seen;
  Keep keep;
  std::optional<WarningWatch> watch(std::in_place, keep);
  std::unique_ptr<OptimizerGuard> optimizers = run();
  Warnings warnings = std::move(*watch).finish();
  watch.reset();
  const Effects effects = subject_.pure ? Effects() : find_effects(snapshot_);

  Checklist checklist(snapshot_, call_.arguments, keep);
  std::optional<Objection> objection =
      reader_.objection() ? reader_.objection() : effects.objection;
  if (!objection && !subject_.pure && !checklist.holds_again(call_.arguments)) {
    objection = unsettled(snapshot_, checklist, call_.arguments);
  }
  reader_.line = {};
  Ending ending = write_ending(effects.stores, keep, seen);
  if (reader_.objection() && (!objection || objection->is_harmless)) {
    objection = reader_.objection();
  }
  if (warnings.objection() && (!objection || objection->is_harmless)) {
    objection = warnings.objection();
  }
  seen.verdict = judge(objection);
  seen.set_saved_tensor_hooks = reader_.set_saved_tensor_hooks;

  append_state(seen.state, subject_.trails.learn(snapshot_));
  if (optimizers != nullptr) {
    const size_t first = seen.state.size();
    optimizers->list_state(seen.state);
    subject_.optimizer_state.clear();
    for (const auto& [name, tensor] : std::span(seen.state).subspan(first)) {
      subject_.optimizer_state.emplace_back(name, tensor.getIntrusivePtr());
    }
  }

  std::optional<Guard::Forward> forward;
  if (c10::GradMode::is_enabled()) {
    const auto is_differentiable = [](const at::Tensor& tensor) {
      return tensor.grad_fn() != nullptr;
    };
    const auto has_history = [&](const Entry& entry) {
      return entry.nature == Nature::kTensor && is_differentiable(THPVariable_Unpack(entry.value));
    };
    if (std::ranges::any_of(seen.results, &at::Tensor::requires_grad) ||
        std::ranges::any_of(snapshot_.entries(), has_history)) {
      forward = describe_forward(keep);
    }
  }
  const auto arguments = snapshot_.arguments();
  StatePaths paths(snapshot_, keep);
  std::vector<EntryId> written;
  for (EntryId id = 0; reader_.wrote_before_kernel && id < snapshot_.size(); ++id) {
    if (snapshot_[id].written) {
      written.push_back(id);
    }
  }
  seen.guard = std::make_shared<Guard>(
      std::make_unique<Guard::Parts>(Guard::Parts{std::move(keep),
                                                  std::move(checklist),
                                                  {arguments.begin(), arguments.end()},
                                                  std::move(optimizers),
                                                  std::move(ending),
                                                  std::move(forward),
                                                  std::move(paths),
                                                  reader_.ran_kernels,
                                                  std::move(written),
                                                  std::move(warnings)}));
  return seen;
}

}  // namespace stoker::python
