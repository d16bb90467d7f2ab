// The part of a guard that serves the backward pass of a compiled forward.

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <ranges>

#include "capture/facts.h"
#include "capture/interception.h"
#include "driver/forward/inner_graph.h"
#include "python/guards/arguments.h"
#include "python/guards/tracer.h"
#include "python/host/call.h"
#include "python/host/default_device.h"
#include "python/host/guard.h"
#include "python/host/observer.h"
#include "python/snapshot/effects.h"
#include "python/snapshot/state_rollback.h"
#include "support/check.h"

namespace stoker::python {
namespace {

/// Runs a function again, and picks out the tensors that stand where its tape has its own.
class Rerun {
 public:
  explicit Rerun(const Tape& tape) : tensors(tape.tensors), tape_(tape) {}

  /// Calls the function as its recording did: what it reads from tensors is checked, native hooks
  /// are relayed, and `log` stands in for all that the tape has done.
  py::object trace(PyObject* callable, const Arguments& arguments, Variation& variation,
                   HostLog& log, std::span<const at::Tensor> given) {
    add_arguments(snapshot_, callable, arguments);
    snapshot_.adopt(Invocation(callable, arguments).callable, nullptr);
    TapeWriter& writer = reader_.tape();
    writer.start({&variation, &log, given});
    py::object result = invoke_traced(reader_, reader_.keep, callable, arguments).object;

    auto source = writer.item_sources().begin();
    auto operands = writer.operands_of_calls().begin();
    for (const Tape::Instruction& instruction : tape_.instructions) {
      if (instruction.op == Tape::Op::kItem && source != writer.item_sources().end()) {
        if (instruction.index >= 0) {
          tensors[instruction.index] = *source;
        }
        ++source;
      } else if (instruction.effect != Effect::kNone &&
                 operands != writer.operands_of_calls().end()) {
        for (size_t i = 0; i < std::min(operands->size(), instruction.operands.size()); ++i) {
          take(instruction.operands[i], PyTuple_GET_ITEM(operands->ptr(), i));
        }
        ++operands;
      }
    }
    return result;
  }

  void take(Recipe::PieceId id, PyObject* object) {
    tape_.recipe.match(id, object, [this](int32_t index, PyObject* found) {
      if (THPVariable_Check(found)) {
        tensors[index] = THPVariable_Unpack(found);
      }
    });
  }

  /// Adds what the run made, which its backward pass may come across.
  void pass_to_backward(Reader::Fresh& fresh, KeepAlive& keep) {
    fresh.addresses.merge(fresh_.addresses);
    for (PyObject* value : reader_.tape().unpinned_objects()) {
      fresh.values.push_back(keep(value));
    }
    std::ranges::copy(reader_.tape().held_sizes(keep), std::back_inserter(fresh.sizes));
  }

  driver::Tensors tensors;

 private:
  const Tape& tape_;
  Snapshot snapshot_;
  Reader::Fresh fresh_;
  Reader reader_{snapshot_, fresh_};
};

/// Whether the entry's tensor is pinned, as after `id`, and can be used in place of `stand_in`.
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
          entry.object_kind == ObjectKind::kTensor && entry.same_as == id) {
        facts_.emplace_back(id, capture::TensorFacts::of(THPVariable_Unpack(entry.value)));
      }
    }
  }

  /// `table` is the snapshot's, and has just held.
  bool are_alike(const GuardTable& table) const {
    return std::ranges::all_of(facts_, [&](const auto& seen) {
      const auto& [id, facts] = seen;
      return facts.matches(*THPVariable_Unpack(table.found(id)).unsafeGetTensorImpl());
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

/// Puts the numbers and the tensors of the replay in their places. `values` has the arguments of
/// the call, and receives the results of the tape after them.
void Guard::restore_inputs(StateRollback& rollback, py::list& values, const TapeValues& memo,
                           std::span<const at::Tensor> tensors) {
  const Tape& tape = parts_->tape;
  const std::span<const Entry> entries = parts_->table.entries();
  size_t argument = parts_->arguments.size();
  for (ValueId id = 0; id < std::ssize(memo); ++id) {
    const Tape::Instruction& instruction = tape.instructions[id];
    if (instruction.op == Tape::Op::kCall && instruction.entry != kNoEntry) {
      values.append(memo[id] ? memo[id] : py::none());
    } else if (instruction.op == Tape::Op::kLoad && memo[id]) {
      rollback.put(instruction.entry, memo[id]);
    } else if (instruction.op == Tape::Op::kArgument) {
      const at::Tensor& tensor = tensors[argument++];
      const EntryId entry = tape.instructions[tape.recipe[instruction.operands[0]].index].entry;
      if (entry != kNoEntry && entries[entry].object_kind == ObjectKind::kTensor) {
        rollback.put(entry, checked(THPVariable_Wrap(tensor, entries[entry].type)));
      }
    }
  }
}

driver::Tensors Guard::rerun(std::span<const at::Tensor> tensors, const void* any_memo) {
  const py::gil_scoped_acquire gil;
  Forward& forward = this->forward();
  GuardTable& table = parts_->table;
  const Tape& tape = parts_->tape;
  const std::span<const Entry> entries = table.entries();
  const TapeValues memo =
      any_memo == nullptr ? TapeValues() : static_cast<const Memo*>(any_memo)->values;

  // A tensor may stand in for one of another class, such as a frozen parameter.
  const auto wrap = [&](Recipe::Kind /*kind*/, int32_t index) {
    const Entry& entry = entries[parts_->arguments[index]];
    return is_pinned_alias(entry, tensors[index])
               ? borrow(entry.value)
               : checked(THPVariable_Wrap(tensors[index], entry.type));
  };
  py::list values = Recipe::Builder(forward.arguments, wrap).build(0);
  const auto arguments = [&] {
    return Arguments{.positional = forward.positional, .keywords = forward.keywords}.with(values);
  };

  // The caller puts the thread's modes back.
  install_default_devices(forward.default_devices);
  StateRollback rollback(entries, values);
  // Attributes that get rebound are given their tensors of that time.
  const auto restore_tensor = [&](EntryId id) {
    const auto position = std::ranges::find(parts_->arguments, entries[id].same_as);
    const bool is_argument =
        entries[id].object_kind == ObjectKind::kTensor && position != parts_->arguments.end();
    if (is_argument && entries[id].owner != kNoEntry) {
      rollback.put(id, wrap({}, static_cast<int32_t>(position - parts_->arguments.begin())));
    }
    return is_argument;
  };
  for (EntryId id = 0; std::cmp_less(id, entries.size()); ++id) {
    restore_tensor(id);
  }
  if (!table.holds(arguments())) {
    std::vector<PyObject*> recorded(entries.size());
    for (const auto& [object, id] : forward.lasting) {
      recorded[id] = object;
    }
    for (EntryId id = 0; std::cmp_less(id, entries.size()); ++id) {
      if (!restore_tensor(id) && entries[id].stage == 0) {
        rollback.restore(id, recorded[id]);
      }
    }
  }
  restore_inputs(rollback, values, memo, tensors);
  if (!table.holds(arguments())) {
    throw std::runtime_error(concat(
        "stoker: this backward pass has to run its compiled forward again, but since that ran ",
        table.difference(arguments()), ". Make that change after the backward pass."));
  }

  for (EntryId id = 0; std::cmp_less(id, entries.size()); ++id) {
    if (entries[id].is_dropped && entries[id].object_kind != ObjectKind::kTuple) {
      rollback.cover_contents(table.found(id));
    }
  }

  HostLog log(Effect::kReadsData);
  std::vector<std::pair<const Tape::Instruction*, py::object>> stores;
  for (ValueId id = 0; id < std::ssize(tape.instructions); ++id) {
    const Tape::Instruction& instruction = tape.instructions[id];
    if (instruction.op == Tape::Op::kStore) {
      if (PyObject* owner = rollback.look_up(instruction.entry)) {
        stores.emplace_back(&instruction, borrow(owner));
        rollback.cover(owner, instruction.accessor);
      }
    } else if (instruction.effect != Effect::kNone) {
      const py::object result =
          instruction.entry == kNoEntry ? memo[id] : borrow(rollback.look_up(instruction.entry));
      log.add({.result = result ? result : py::none(),
               .is_own_array = instruction.gives_own_array,
               .instruction = &instruction});
    }
  }
  log.rewind();

  std::vector<py::object> deferred;
  const DeferralScope scope(deferred);
  KeepAlive scratch;
  std::optional<WarningWatch> given_by_the_replay;
  if (!parts_->warnings.empty()) {
    given_by_the_replay.emplace(scratch, parts_->warnings);
  }
  Rerun rerun(tape);
  Variation variation = parts_->variation->as_in(table);
  const bool is_traced = !forward.pure && (ops_are_recorded() || tape.varies);
  const py::object result = is_traced ? rerun.trace(forward.callable, arguments(), variation, log,
                                                    tensors.subspan(parts_->arguments.size()))
                                      : invoke(forward.callable, arguments());
  if (ops_are_recorded()) {
    rerun.pass_to_backward(forward.fresh, parts_->keep);
  }

  rerun.take(tape.result, result.ptr());
  for (const auto& [store, owner] : stores) {
    rerun.take(store->operands[1], store->accessor.read(owner.ptr()));
  }
  for (size_t index = 0; index < std::min(deferred.size(), tape.deferred.size()); ++index) {
    rerun.take(tape.deferred[index], deferred[index].ptr());
  }
  return std::move(rerun.tensors);
}

driver::WatchedBackward Guard::watch_backward(c10::function_ref<void()> backward) {
  const py::gil_scoped_acquire gil;
  Forward& forward = this->forward();
  WarningEvents warnings;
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
  KeepAlive scratch;
  Reader::Fresh fresh = forward.fresh;
  Reader reader(snapshot, fresh);
  // What the forward pass hands on, as through `ctx`, is guarded from here on by its identity.
  std::unordered_map lasting = forward.lasting;
  for (const auto& [reference, id] : forward.weakly_lasting) {
    if (PyObject* object = Accessor{.kind = Accessor::Kind::kReferent}.read(reference)) {
      lasting.emplace(scratch(object), id);
    }
  }
  reader.recognise = [&](PyObject* object) -> PyObject* {
    const auto found = lasting.find(object);
    if (found == lasting.end()) {
      return nullptr;
    }
    parts_->table.pin(found->second, object, parts_->keep);
    return scratch(py::str(name_of(parts_->table.entries(), found->second)));
  };
  // Eager accumulates each gradient as it arrives, and a program's all arrive at its end.
  std::optional<capture::Refusal> reads_grad;
  reader.before_grad = [&](PyObject* tensor) {
    reads_grad = {location_of(reader.line), "its backward pass reads a `.grad`",
                  "Read it after the backward pass."};
    const capture::Interception unrecorded(nullptr);
    const py::gil_scoped_release released;
    driver::accumulate_early(THPVariable_Unpack(tensor));
  };
  std::vector<py::object> deferred;
  {
    const DeferralScope scope(deferred);
    const Tracer tracer(reader, scratch);
    reader.tape().inherit(fresh.sizes);
    run();
  }

  if (reader.tape().has_used_forbidden()) {
    parts_->variation->forbid_all();
  }
  const Effects effects = find_effects(snapshot);
  if (!effects.writes.empty() || !deferred.empty()) {
    reader.line = deferred.empty() ? snapshot[effects.writes.front().owner].touched : Line();
    reader.refuse("its backward pass changes Python state", "Do that outside the backward pass.");
  }
  const auto table = std::make_shared<GuardTable>(snapshot, Arguments(), parts_->keep);
  std::optional<HostRefusal> refusal =
      effects.refusals.empty() ? reader.refusal() : effects.refusals.front();
  if (!refusal && !table->holds({})) {
    refusal = refusal_of_failed_recheck(snapshot, *table, {});
  }
  for (const py::object& work : deferred) {
    DeferralScope::defer(work);
  }
  if (reads_grad) {
    return {.replayability = {reads_grad}};
  }
  return conclude(std::move(refusal), std::move(warnings),
                  [table, tensors = TensorsSeen(snapshot)] {
                    return table->holds({}) && tensors.are_alike(*table);
                  });
}

driver::WatchedBackward Guard::conclude(std::optional<HostRefusal> refusal, WarningEvents warnings,
                                        std::function<bool()> state_holds) {
  refusal = refusal ? refusal : warnings.refusal();
  if (refusal) {
    refusal->is_harmless = false;
    return {.replayability = replayability_of(refusal)};
  }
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
