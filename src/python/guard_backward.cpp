// The part of a guard that serves the backward pass of a compiled forward.

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <ranges>

#include "autograd/graph_walk.h"
#include "capture/facts.h"
#include "capture/interception.h"
#include "python/call.h"
#include "python/guard.h"
#include "python/guards/arguments.h"
#include "python/guards/effects.h"
#include "python/guards/schedulers.h"
#include "python/guards/tracer.h"
#include "python/loan.h"
#include "python/observer.h"
#include "support/check.h"

namespace stoker::python {
namespace {

/// Runs a function again, and picks out the tensors that stand where its recipe has its own.
class Rerun {
 public:
  explicit Rerun(size_t results) : tensors(results) { reader_.schedulers = &schedulers_; }

  /// Calls the function as its recording did: what it reads from tensors is checked, native hooks
  /// are relayed, and a scheduler's step is postponed, to the front of `deferred`.
  py::object trace(PyObject* callable, const Arguments& arguments,
                   std::vector<py::object>& deferred) {
    add_arguments(snapshot_, callable, arguments);
    snapshot_.adopt(callable, nullptr);
    py::object result = invoke_traced(reader_, reader_.keep, callable, arguments);
    schedulers_.defer(deferred);
    return result;
  }

  void take(const Recipe& recipe, Recipe::PieceId id, PyObject* object) {
    recipe.match(id, object, [this](int32_t index, PyObject* found) {
      if (THPVariable_Check(found)) {
        tensors[index] = THPVariable_Unpack(found);
      } else if (const at::Tensor* source = reader_.numbers().source_of(found)) {
        tensors[index] = *source;
      }
    });
  }

  /// Adds what the run made, which its backward pass may come across.
  void hand_on(Reader::Fresh& fresh, Keep& keep) {
    fresh.addresses.merge(fresh_.addresses);
    for (PyObject* number : reader_.numbers().unchecked()) {
      fresh.numbers.push_back(keep(number));
    }
  }

  driver::Tensors tensors;

 private:
  Snapshot snapshot_;
  Reader::Fresh fresh_;
  Reader reader_{snapshot_, fresh_};
  Schedulers schedulers_;
};

/// Whether only the entry's own tensor will do, as after `id`, and it serves as well as `stand_in`.
bool is_pinned_alias(const Entry& entry, const at::Tensor& stand_in) {
  if (entry.expect != Entry::Expect::kIdentity) {
    return false;
  }
  const at::Tensor& pinned = THPVariable_Unpack(entry.value);
  return !pinned.requires_grad() && !stand_in.requires_grad() && pinned.is_alias_of(stand_in);
}

/// The driver guards only the tensors that ops use, but host code may ask any for its shape.
class TensorsSeen {
 public:
  explicit TensorsSeen(const Snapshot& snapshot) {
    for (EntryId id = 0; id < snapshot.size(); ++id) {
      if (const Entry& entry = snapshot[id];
          entry.nature == Nature::kTensor && entry.same_as == id) {
        facts_.emplace_back(id, capture::TensorFacts::of(THPVariable_Unpack(entry.value)));
      }
    }
  }

  /// `checklist` is the snapshot's, and has just held.
  bool are_alike(const Checklist& checklist) const {
    return std::ranges::all_of(facts_, [&](const auto& seen) {
      const auto& [id, facts] = seen;
      return facts.describe(*THPVariable_Unpack(checklist.found(id)).unsafeGetTensorImpl());
    });
  }

 private:
  std::vector<std::pair<EntryId, capture::TensorFacts>> facts_;
};

}  // namespace

Guard::Forward& Guard::forward() {
  if (!parts_->forward || parts_->keep.empty()) {
    throw std::runtime_error(
        "stoker: this backward pass needs its compiled function, which no longer exists");
  }
  return *parts_->forward;
}

driver::Tensors Guard::rerun(std::span<const at::Tensor> tensors) {
  const py::gil_scoped_acquire gil;
  Forward& forward = this->forward();
  Checklist& checklist = parts_->checklist;
  const Ending& ending = parts_->ending;
  const std::span<const Entry> entries = checklist.entries();
  // A tensor may stand in for one of another class, such as a frozen parameter.
  const auto wrap = [&](Recipe::Kind /*kind*/, int32_t index) {
    const Entry& entry = entries[parts_->arguments[index]];
    return is_pinned_alias(entry, tensors[index])
               ? borrow(entry.value)
               : checked(THPVariable_Wrap(tensors[index], entry.type));
  };
  const py::object values = Recipe::Builder(forward.arguments, wrap).build(0);
  const Arguments arguments{PySequence_Fast_ITEMS(values.ptr()), forward.positional,
                            forward.keywords};

  Loan loan(entries, arguments);
  // Attributes that get rebound are given their tensors of that time.
  const auto lend_tensor = [&](EntryId id) {
    const auto position = std::ranges::find(parts_->arguments, entries[id].same_as);
    const bool is_argument =
        entries[id].nature == Nature::kTensor && position != parts_->arguments.end();
    if (is_argument) {
      loan.put(id, wrap({}, static_cast<int32_t>(position - parts_->arguments.begin())));
    }
    return is_argument;
  };
  for (EntryId id = 0; std::cmp_less(id, entries.size()); ++id) {
    lend_tensor(id);
  }
  if (!checklist.holds(arguments)) {
    std::vector<PyObject*> recorded(entries.size());
    for (const auto& [object, id] : forward.lasting) {
      recorded[id] = object;
    }
    for (EntryId id = 0; std::cmp_less(id, entries.size()); ++id) {
      if (!lend_tensor(id)) {
        loan.restore(id, recorded[id]);
      }
    }
  }
  if (!checklist.holds(arguments)) {
    throw std::runtime_error(concat(
        "stoker: this backward pass has to run its compiled forward again, but since that ran ",
        checklist.difference(arguments), ". Make that change after the backward pass."));
  }
  std::vector<py::object> owners;
  for (const Ending::Store& store : ending.stores) {
    owners.push_back(borrow(checklist.found(store.entry)));
    loan.cover(owners.back().ptr(), store.access);
  }

  std::vector<py::object> deferred;
  const DeferralScope scope(deferred);
  Keep scratch;
  std::optional<WarningWatch> given_by_the_replay;
  if (!parts_->warnings.empty()) {
    given_by_the_replay.emplace(scratch, parts_->warnings);
  }
  Rerun rerun(ending.is_float.size());
  const bool is_traced = !forward.pure && (ops_are_recorded() || !ending.deferred.empty());
  const py::object result = is_traced ? rerun.trace(forward.callable, arguments, deferred)
                                      : invoke(forward.callable, arguments);
  if (ops_are_recorded()) {
    rerun.hand_on(forward.fresh, parts_->keep);
  }

  rerun.take(ending.recipe, ending.result, result.ptr());
  for (size_t index = 0; index < owners.size(); ++index) {
    const Ending::Store& store = ending.stores[index];
    rerun.take(ending.recipe, store.value, store.access.read(owners[index].ptr()));
  }
  for (size_t index = 0; index < std::min(deferred.size(), ending.deferred.size()); ++index) {
    rerun.take(ending.recipe, ending.deferred[index], deferred[index].ptr());
  }
  return std::move(rerun.tensors);
}

driver::WatchedBackward Guard::watch_backward(c10::function_ref<void()> backward) {
  const py::gil_scoped_acquire gil;
  Forward& forward = this->forward();
  Warnings warnings;
  const auto run = [&] {
    const DynamoPause pause;
    WarningWatch watch(parts_->keep);
    {
      const py::gil_scoped_release released;
      backward();
    }
    warnings = std::move(watch).finish();
  };
  if (forward.pure) {
    run();
    return conclude(std::nullopt, std::move(warnings), nullptr);
  }

  Snapshot snapshot;
  Keep scratch;
  Reader::Fresh fresh = forward.fresh;
  Reader reader(snapshot, fresh);
  // What the forward pass hands on, as through `ctx`, is guarded from here on by its identity.
  std::unordered_map lasting = forward.lasting;
  for (const auto& [reference, id] : forward.weakly_lasting) {
    if (PyObject* object = Access{.kind = Access::Kind::kReferent}.read(reference)) {
      lasting.emplace(scratch(object), id);
    }
  }
  reader.recognise = [&](PyObject* object) -> PyObject* {
    const auto found = lasting.find(object);
    if (found == lasting.end()) {
      return nullptr;
    }
    parts_->checklist.pin(found->second, object, parts_->keep);
    return scratch(py::str(name_of(parts_->checklist.entries(), found->second)));
  };
  // Eager accumulates each gradient as it arrives, and a program's all arrive at its end.
  std::optional<capture::Refusal> reads_grad;
  reader.before_grad = [&](PyObject* tensor) {
    reads_grad = {location_of(reader.line), "its backward pass reads a `.grad`",
                  "Read it after the backward pass."};
    const capture::Interception unrecorded(nullptr);
    const py::gil_scoped_release released;
    autograd::accumulate_early(THPVariable_Unpack(tensor));
  };
  std::vector<py::object> deferred;
  {
    const DeferralScope scope(deferred);
    const Tracer tracer(reader, scratch);
    run();
  }

  const Effects effects = find_effects(snapshot);
  if (!effects.stores.empty() || !deferred.empty()) {
    reader.line = deferred.empty() ? snapshot[effects.stores.front().owner].touched : Line();
    reader.object("its backward pass changes Python state", "Do that outside the backward pass.");
  }
  const auto checklist = std::make_shared<Checklist>(snapshot, Arguments(), parts_->keep);
  std::optional<Objection> objection = effects.objection ? effects.objection : reader.objection();
  if (!objection && !checklist->holds({})) {
    objection = unsettled(snapshot, *checklist, {});
  }
  for (const py::object& work : deferred) {
    DeferralScope::defer(work);
  }
  if (reads_grad) {
    return {.verdict = {reads_grad}};
  }
  return conclude(std::move(objection), std::move(warnings),
                  [checklist, tensors = TensorsSeen(snapshot)] {
                    return checklist->holds({}) && tensors.are_alike(*checklist);
                  });
}

driver::WatchedBackward Guard::conclude(std::optional<Objection> objection, Warnings warnings,
                                        std::function<bool()> state_holds) {
  Patience& patience = forward().patience;
  objection = objection ? objection : warnings.objection();
  if (objection) {
    return {.verdict = {objection->refusal, !patience.is_final(*objection, 0)}};
  }
  patience.reset();
  driver::WatchedBackward watched;
  if (!warnings.empty()) {
    watched.warn = [warnings] {
      const py::gil_scoped_acquire held;
      warnings.repeat();
    };
  }
  if (state_holds || !warnings.empty()) {
    watched.holds = [this, warnings = std::move(warnings), state_holds = std::move(state_holds)] {
      const py::gil_scoped_acquire held;
      return !parts_->keep.empty() && warnings.hold() && (!state_holds || state_holds());
    };
  }
  return watched;
}

}  // namespace stoker::python
