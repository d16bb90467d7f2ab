#include "python/host/guard.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "export/choice.h"
#include "python/guards/tracer.h"
#include "python/host/call.h"

namespace stoker::python {
namespace {

PythonCall& as_python(driver::Call& call) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): a function has one host
  return static_cast<PythonCall&>(call);
}

}  // namespace

Memo::~Memo() {
  if (Py_IsInitialized() == 0) {
    std::ranges::for_each(values, &py::object::release);
    return;
  }
  const PyGILState_STATE state = PyGILState_Ensure();
  values.clear();
  PyGILState_Release(state);
}

Guard::~Guard() {
  if (Py_IsInitialized() == 0) {
    std::ignore = parts_.release();
    return;
  }
  const PyGILState_STATE state = PyGILState_Ensure();
  parts_.reset();
  PyGILState_Release(state);
}

bool Guard::accepts(driver::Call& any_call, driver::Tensors& arguments) {
  PythonCall& call = as_python(any_call);
  GuardTable& table = parts_->table;
  call.values.clear();
  // The warnings come first, since matching them may run Python code.
  if (parts_->generation != parts_->variation->generation() ||
      (!parts_->warnings.empty() && !parts_->warnings.hold()) || !table.holds(call.arguments) ||
      !table.drops_hold()) {
    return false;
  }
  for (const EntryId id : parts_->arguments) {
    arguments.push_back(THPVariable_Unpack(table.found(id)));
  }
  call.values.assign(parts_->tape.instructions.size(), py::object());
  TapePlayer(parts_->tape, table, call.values, call.log).load(0);
  if (parts_->has_custom_ops) {
    call.modes = std::make_unique<at::ThreadLocalState>();
  }
  return !change_in_optimizers();
}

driver::Prologue Guard::begin(driver::Call& any_call, driver::Tensors& arguments,
                              driver::ArgumentsSoFar& so_far) {
  PythonCall& call = as_python(any_call);
  const Tape& tape = parts_->tape;
  call.log.rewind();
  call.memo = parts_->forward && tape.varies ? std::make_shared<Memo>() : nullptr;
  driver::Prologue prologue{.memo = call.memo};
  if (tape.prologue.empty() && tape.arrays.empty()) {
    return prologue;
  }
  TapePlayer player(tape, parts_->table, call.values, call.log);
  const ValueId failed = player.run_prologue(call.arguments, arguments, &so_far);
  // A host call may have changed an optimizer.
  prologue.has_failed = failed != kNoValue || (!call.log.empty() && change_in_optimizers());
  if (failed > call.tape_progress) {
    call.tape_progress = failed;
    call.tape_failure = player.difference(failed, call.arguments);
  }
  prologue.memory = player.memory_of_arrays();
  return prologue;
}

TapeValues Guard::present_values() {
  const Tape& tape = parts_->tape;
  TapeValues values(tape.instructions.size());
  for (const ValueId id : tape.loads[0]) {
    values[id] = borrow(parts_->paths.look_up(parts_->table.entries(), tape.instructions[id].entry)
                            .value_or(nullptr));
  }
  for (const auto& [id, number, has_changed] : parts_->latest_numbers) {
    if (!values[id] && has_changed) {
      exporting::decline(
          '`', name_of(parts_->table.entries(), tape.instructions[id].entry),
          "` changes from call to call, and a file would fix it. Pass it as a tensor, "
          "or count inside the function.");
    }
    values[id] = values[id] ? values[id] : number;
  }
  HostLog log;
  TapePlayer player(tape, parts_->table, values, log);
  driver::Tensors tensors;
  if (const ValueId failed = player.run_prologue({}, tensors, nullptr); failed != kNoValue) {
    exporting::decline("since its last replay, ", player.difference(failed, {}),
                       ". Call the step until it replays again.");
  }
  return values;
}

Variation Guard::variation(const Arguments& arguments) {
  return parts_->table.holds(arguments) ? parts_->variation->as_in(parts_->table)
                                        : parts_->variation->without_places();
}

std::optional<Guard::Found> Guard::find_objects(const PythonCall& call) {
  const at::ThreadLocalStateGuard modes(*call.modes);
  GuardTable& table = parts_->table;
  if (!table.holds(call.arguments)) {
    return std::nullopt;
  }
  Found found(table.entries().size());
  for (EntryId id = 0; id < std::ssize(found); ++id) {
    if (table.entries()[id].expect == Entry::Expect::kStructure && table.entries()[id].stage == 0) {
      found[id] = borrow(table.found(id));
    }
  }
  if (parts_->optimizers != nullptr && !parts_->optimizers->has_same_containers()) {
    return std::nullopt;
  }
  return found;
}

/// The guard table must have just passed a check.
void Guard::run_custom_op(PythonCall& call, c10::function_ref<void()> op) {
  if (parts_->written.empty()) {
    call.unlocked(op);
    return;
  }
  const GuardTable& table = parts_->table;
  const std::span<const Entry> entries = table.entries();
  std::vector<py::object> owners;
  for (const EntryId id : parts_->written) {
    owners.push_back(borrow(table.found(entries[id].owner)));
  }
  Snapshot seen;
  Reader::Fresh fresh;
  Reader reader(seen, fresh);
  {
    const Tracer tracer(reader, reader.keep, Tracer::OfCustomOp());
    call.unlocked(op);
  }
  for (size_t i = 0; i < owners.size(); ++i) {
    const EntryId id = parts_->written[i];
    const EntryId owner = seen.find(owners[i].ptr());
    TORCH_CHECK(owner == kNoEntry || seen.place(owner, entries[id].accessor) == kNoEntry,
                "stoker: a custom op has used `", name_of(entries, id),
                "`, which it left alone when it was recorded, and which the compiled function "
                "assigns to only when it ends. Pass that value to the op as an argument.");
  }
}

std::function<void()> Guard::watch_custom_op(driver::Call& any_call, c10::function_ref<void()> op) {
  if (!parts_->has_custom_ops) {
    return HostGuard::watch_custom_op(any_call, op);
  }
  PythonCall& call = as_python(any_call);
  const py::gil_scoped_acquire gil;
  // If the state differs already, another thread has changed it.
  const auto before = find_objects(call);
  const auto is_as_before = [&] {
    const auto now = find_objects(call);
    return now &&
           std::ranges::equal(*before, *now, [](const py::object& first, const py::object& second) {
             return same_value(first.ptr(), second.ptr());
           });
  };
  const DeferralScope at_once;
  if (before) {
    run_custom_op(call, op);
  } else {
    call.unlocked(op);
  }
  if (!before || is_as_before()) {
    return nullptr;
  }
  auto rollback = std::make_unique<StateRollback>(parts_->table.entries(), call.arguments.list());
  for (EntryId id = 0; id < std::ssize(*before); ++id) {
    rollback->restore(id, (*before)[id].ptr());
  }
  TORCH_CHECK(is_as_before(),
              "stoker: a custom op has changed state that the compiled function reads, which it "
              "left alone when it was recorded: ",
              why_not(call),
              ". Have the op return the new value, or call it outside the function.");
  call.custom_op_rollback = std::move(rollback);
  return [&call] {
    const py::gil_scoped_acquire held;
    call.custom_op_rollback.reset();
  };
}

std::optional<std::string> Guard::change_in_optimizers() const {
  return parts_->optimizers == nullptr ? std::nullopt : parts_->optimizers->first_change();
}

std::optional<std::string> Guard::changed_state() {
  if (auto change = parts_->paths.first_change(parts_->table.entries())) {
    return change;
  }
  return change_in_optimizers();
}

std::string Guard::why_not(driver::Call& any_call) {
  const PythonCall& call = as_python(any_call);
  const Arguments& arguments = call.arguments;
  if (!call.tape_failure.empty()) {
    return call.tape_failure;
  }
  if (parts_->generation != parts_->variation->generation()) {
    return "the function is now recorded in another way";
  }
  if (std::string reason; !parts_->warnings.hold(&reason)) {
    return reason;
  }
  if (!parts_->table.holds(arguments) || !parts_->table.drops_hold()) {
    return parts_->table.difference(arguments);
  }
  return change_in_optimizers().value_or("");
}

void Guard::deliver(driver::Call& any_call, std::span<at::Tensor> results) {
  PythonCall& call = as_python(any_call);
  const Tape& tape = parts_->tape;
  for (auto& [id, number, has_changed] : parts_->latest_numbers) {
    has_changed = !same_value(number.ptr(), call.values[id].ptr());
    number = call.values[id];
  }
  if (parts_->forward) {
    drop_unused(parts_->forward->fresh.sizes);
  }
  // Also if a host call raises an error: the results have their autograd nodes by now.
  const auto remember = c10::make_scope_exit([&] {
    for (ValueId id = 0; call.memo && !call.was_observed && id < std::ssize(call.values); ++id) {
      const Tape::Instruction& instruction = tape.instructions[id];
      const bool is_needed = instruction.op == Tape::Op::kLoad
                                 ? call.values[id] && is_constant(call.values[id].ptr())
                                 : instruction.effect != Effect::kNone;
      call.memo->values.push_back(is_needed ? call.values[id] : py::object());
    }
  });
  TapePlayer::Delivery delivery = TapePlayer(tape, parts_->table, call.values, call.log)
                                      .run_epilogue(results, call.was_observed);
  call.result = std::move(delivery.result);
  // A recorded call that is delivered has already given its warnings.
  if (!parts_->warnings.empty() && !call.was_observed) {
    parts_->warnings.repeat();
  }
  if (!delivery.deferred.empty()) {
    call.deferred = std::move(delivery.deferred);
    call.complete();
  }
}

int Guard::traverse(visitproc visit, void* argument) const {
  const int status = visit(parts_->keep.list(), argument);
  return status != 0 || parts_->optimizers == nullptr
             ? status
             : parts_->optimizers->traverse(visit, argument);
}

}  // namespace stoker::python
