// The part of a writer that decides when a replay makes each call. See Note [Host calls].

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "capture/host_work.h"
#include "python/snapshot/tensors.h"
#include "python/tape/writer.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::python {
namespace {

bool overlap(PyObject* first, PyObject* second) {
  const driver::HostMemory a = memory_of_array(first);
  const driver::HostMemory b = memory_of_array(second);
  return std::less()(a.begin, b.end) && std::less()(b.begin, a.end);
}

bool is_mutable(PyObject* object) { return object != nullptr && !is_constant(object); }

}  // namespace

/// `tensors` receives those among the operands.
void TapeWriter::write_operands(const TapedCall& call, std::vector<at::Tensor>& tensors) {
  const bool escapes = call.effect == Effect::kUnknown || call.effect == Effect::kChangesContainer;
  Recipe::Writer copying(
      tape_.recipe, keep_,
      [&](PyObject* object) { return piece_for(object, !call.picks_items || !may_change(object)); },
      shadowed_values());
  Tape::Instruction& instruction = running_.instruction;
  for (const Operand& operand : call.operands) {
    instruction.operands.push_back(escapes || operand.is_value() ? write_escaping(operand)
                                                                 : copying.write(operand.object));
    tape_.recipe.visit_leaves(instruction.operands.back(), [&](const Recipe::Piece& leaf) {
      if (leaf.kind == Recipe::Kind::kTensor) {
        tensors.push_back(tensors_[leaf.index]);
        instruction.is_late = true;
        return;
      }
      running_.inputs.push_back(leaf.index);
      instruction.is_late |= tape_.instructions[leaf.index].is_late;
      instruction.mentions_sizes |= tape_.instructions[leaf.index].mentions_sizes;
      if (PyObject* object = values_[leaf.index].object.ptr(); is_tensor(object)) {
        tensors.push_back(THPVariable_Unpack(object));
        instruction.is_late |= call.effect == Effect::kNone;
      }
    });
  }
}

/// A write that leaves its place as it was becomes a guard, and is no longer pending.
bool TapeWriter::has_pending_writes() {
  const Effects effects = find_effects(snapshot_);
  return !effects.refusals.empty() ||
         !std::ranges::all_of(effects.writes, [this](const HostWrite& write) {
           const EntryId id = snapshot_.place(write.owner, write.accessor);
           if (id == kNoEntry || snapshot_[id].expect != Entry::Expect::kAnything ||
               snapshot_[id].holds_value || !same_value(snapshot_[id].value, write.value.ptr())) {
             return false;
           }
           snapshot_.expect_value(id);
           return true;
         });
}

/// In a rerun, the replay's next call with an effect. Otherwise null.
const Tape::Instruction* TapeWriter::as_replayed() const {
  return options_.log == nullptr ? nullptr : options_.log->next_instruction(reporter_.line);
}

bool TapeWriter::was_taped() const {
  const Tape::Instruction* next = as_replayed();
  return next != nullptr && next->line.code == reporter_.line.code &&
         next->line.offset == reporter_.line.offset;
}

/// Whether the prologue may have an effect that cannot be undone.
bool TapeWriter::may_come_first(const TapedCall& call) {
  // A rerun's ops may go unrecorded.
  if (const Tape::Instruction* replayed = as_replayed()) {
    return !replayed->is_late;
  }
  const bool is_unknown = call.effect == Effect::kUnknown;
  return !has_late_effect_ && !has_speculated_ && !has_read_state_ &&
         capture::ops_commute_with_host() && capture::keeps_to_itself(0) &&
         (!is_unknown || call.ignores_gradients || call.is_output ||
          capture::hash_assignments() == 0) &&
         !(is_unknown && has_pending_writes());
}

void TapeWriter::schedule_array_write(const TapedCall& call) {
  Tape::Instruction& instruction = running_.instruction;
  Value& base = values_[values_[operand_of(call.written).value].base];
  if (base.tensor.defined()) {
    refuse("it writes to a tensor through NumPy", "Write to it with torch, or to a copy.");
  }
  const bool has_been_seen = base.is_shared_with_tensor || base.is_used_late;
  if (!base.is_lasting && !has_been_seen && !instruction.is_late) {
    // Another attempt makes the array anew.
    instruction.effect = call.effect == Effect::kDraws ? Effect::kDraws : Effect::kReadsData;
    return;
  }
  instruction.is_late |= has_been_seen || !may_come_first(call);
  instruction.is_speculative = false;
  base.is_written_late |= instruction.is_late;
  base.may_meet_ops |= instruction.is_late;
  has_late_array_write_ |= instruction.is_late && base.is_lasting;
}

/// Decides on the effect of the running call, and on the part of the tape that it goes in.
void TapeWriter::schedule(const TapedCall& call) {
  Tape::Instruction& instruction = running_.instruction;
  bool& is_late = instruction.is_late;
  bool reads_state = false;
  for (const ValueId input : running_.inputs) {
    const Value& value = values_[input];
    const Tape::Instruction& source = tape_.instructions[input];
    const bool is_entry = source.op == Tape::Op::kLoad;
    if (value.base != kNoValue) {
      const Value& base = values_[value.base];
      reads_state |= base.is_lasting;
      is_late |= base.is_written_late || (base.is_lasting && (has_late_array_write_ || barrier_));
    } else if (is_entry && is_container(snapshot_[source.entry].object_kind)) {
      reads_state = true;
      is_late |= snapshot_[source.entry].is_on_tape || has_late_array_write_ || barrier_;
    } else if (is_entry || !is_mutable(value.object.ptr())) {
      continue;
    }
    instruction.effect = std::max(instruction.effect, Effect::kReadsData);
  }

  is_late |= is_past_custom_op_ && (call.effect != Effect::kNone || reads_state);
  switch (call.effect) {
    case Effect::kReadsClock:
      is_late |= as_replayed() != nullptr ? as_replayed()->is_late
                                          : has_late_effect_ || capture::count_events() > 0;
      break;
    case Effect::kDraws:
      is_late |= has_late_draw_ || barrier_;
      instruction.is_speculative = has_speculated_ || has_late_effect_ || call.written != nullptr ||
                                   !capture::ops_commute_with_host();
      break;
    case Effect::kChangesContainer:
      is_late = true;
      break;
    case Effect::kUnknown:
      is_late = is_late || !may_come_first(call);
      break;
    default:
      break;
  }
  if (call.written != nullptr && is_array(call.written)) {
    schedule_array_write(call);
  }
  instruction.is_speculative &= !is_late;
  has_speculated_ |= instruction.is_speculative;
  has_late_draw_ |= is_late && call.effect == Effect::kDraws;
  has_late_call_ |= is_late && (call.effect != Effect::kNone || reads_state);
  has_late_effect_ |= is_late && instruction.effect > Effect::kReadsData;
}

/// Notes what the running call's use of arrays and containers means for those that follow.
void TapeWriter::note_data(const TapedCall& call, std::vector<at::Tensor>& tensors) {
  const bool is_late = running_.instruction.is_late;
  for (const ValueId input : running_.inputs) {
    const ValueId base_id = values_[input].base;
    const bool reads = call.effect <= Effect::kDraws;
    if (base_id == kNoValue) {
      const Tape::Instruction& source = tape_.instructions[input];
      has_read_state_ |= reads && source.op == Tape::Op::kLoad &&
                         is_container(snapshot_[source.entry].object_kind);
      continue;
    }
    Value& base = values_[base_id];
    has_read_state_ |= reads && base.is_lasting;
    base.is_used_late |= is_late;
    base.may_meet_ops |= base.is_shared_with_tensor || (base.is_lasting && !call.shares_memory);
    base.is_shared_with_tensor |= call.shares_memory;
    if (base.tensor.defined() && call.effect != Effect::kChangesContainer) {
      tensors.push_back(base.tensor);
    }
  }
}

void TapeWriter::flush_stores() {
  const Effects effects = find_effects(snapshot_);
  for (const EntryId id : effects.varying) {
    options_.variation->note_change(snapshot_, id);
  }
  for (const HostRefusal& refusal : effects.refusals) {
    refuse(refusal.reason.cause, refusal.reason.remedy, /*may_settle=*/true);
  }
  for (const HostWrite& write : effects.writes) {
    add_store(write);
    if (const EntryId id = snapshot_.place(write.owner, write.accessor); id != kNoEntry) {
      snapshot_[id].stored = snapshot_.keep(write.value);
      snapshot_[id].was_stored = true;
    }
  }
}

/// For a call that sees the containers and arrays before the tape has changed any. Its operands are
/// constants, or values of the prologue.
ValueId TapeWriter::add_early_call(PyObject* function, std::initializer_list<Operand> operands,
                                   PyObject* result) {
  Tape::Instruction call{.op = Tape::Op::kCall, .operands = {write_constant(function)}};
  for (const auto& [object, value] : operands) {
    call.operands.push_back(value == kNoValue ? write_constant(object)
                                              : tape_.recipe.add_value(value));
  }
  return add(std::move(call), result);
}

/// An index that is out of range raises its error before the ops that follow.
void TapeWriter::check_index_early(const TapedCall& call) {
  static PyObject* const check_index = imported("stoker._tape", "check_index");
  if (call.index.object == nullptr || barrier_ || is_past_custom_op_ || is_late({&call.index, 1}) ||
      !(call.index.is_value() || PyLong_CheckExact(call.index.object))) {
    return;
  }
  PyObject* items = call.operands[1].object;
  const EntryId id = snapshot_.find(items);
  const auto growth = growths_.find(id);
  const std::optional<int> since = growth == growths_.end() ? 0 : growth->second.since;
  if (id != kNoEntry && since && !PyDict_Check(items)) {
    add_early_call(check_index, {{items, load_entry(id)}, call.index, {keep_(py::int_(*since))}});
  }
}

/// The running call is late.
void TapeWriter::prepare_late_call(const TapedCall& call, std::span<const at::Tensor> tensors) {
  const Effect effect = running_.instruction.effect;
  check_index_early(call);
  if (effect == Effect::kChangesContainer) {
    const EntryId id = snapshot_.find(call.written);
    const auto growth = growths_.find(id);
    if (growth != growths_.end() && growth->second.since) {
      const bool is_bounded = !PyList_Check(call.written) && call.growth == -1;
      growth->second.since = call.growth && !is_bounded
                                 ? std::optional(*growth->second.since + *call.growth)
                                 : std::nullopt;
    }
    if (id != kNoEntry) {
      snapshot_[id].is_on_tape = true;
    }
    return;
  }
  if (call.is_in_try && effect != Effect::kNone && effect != Effect::kReadsClock) {
    refuse("it might catch an error from a call that a replay makes after its tensor work",
           "Move that call out of the `try`.");
  }
  for (const at::Tensor& tensor : call.shares_memory ? std::span<const at::Tensor>() : tensors) {
    read_late_.emplace_back(tensor, capture::count_writes(tensor), reporter_.line);
    if (tensor.grad_fn() != nullptr) {
      refuse("it hands the host a tensor with an autograd history", "Detach it, or pass item().");
    }
  }
  if (effect == Effect::kUnknown || (barrier_ && effect == Effect::kReadsData)) {
    flush_stores();
  }
}

std::vector<py::object> TapeWriter::state_now() const {
  std::vector<py::object> state;
  for (const Entry& entry : snapshot_.entries()) {
    const bool has_place = entry.owner != kNoEntry && !snapshot_[entry.owner].is_on_tape;
    state.push_back(
        borrow(has_place ? entry.accessor.read(snapshot_[entry.owner].value) : nullptr));
    state.push_back(entry.size >= 0 && !entry.is_on_tape ? py::int_(size_of(entry.value))
                                                         : py::object());
  }
  return state;
}

/// Of what the call has made among them.
uint64_t TapeWriter::fingerprint_of_operands(const TapedCall& call) {
  Hasher hasher;
  for (const Operand& operand : call.operands) {
    hasher.add(fingerprint(operand.object));
  }
  for (const ValueId input : running_.inputs) {
    if (const Value& value = values_[input];
        value.base != kNoValue && !values_[value.base].is_lasting) {
      hasher.add(std::string_view(py::bytes(value.object.attr("tobytes")())));
    }
  }
  return hasher.finish().low;
}

const HostLog::Call* TapeWriter::begin_call(const TapedCall& call) {
  if (call.effect == Effect::kChangesContainer) {
    if (const EntryId id = snapshot_.find(call.written); id != kNoEntry && !growths_.contains(id)) {
      static PyObject* const length = imported("builtins", "len");
      const py::int_ size(size_of(call.written));
      const ValueId before = add_early_call(length, {{call.written, load_entry(id)}}, size.ptr());
      growths_.emplace(id,
                       Growth{{size.ptr(), before}, barrier_ ? std::nullopt : std::optional(0)});
    }
  }
  running_ = {
      .call = call,
      .instruction = {.op = Tape::Op::kCall,
                      .is_total = call.is_total,
                      .effect = call.effect,
                      .scalar = call.scalar,
                      .keywords = keep_(call.keywords)},
      .is_trusted = call.is_output && (as_replayed() == nullptr || !as_replayed()->is_barrier)};
  Tape::Instruction& instruction = running_.instruction;
  try {
    std::vector<at::Tensor> tensors;
    write_operands(call, tensors);
    if (!tensors.empty()) {
      instruction.effect = std::max(instruction.effect, Effect::kReadsData);
    }
    instruction.inserts_fresh = call.inserts && !tensors.empty();
    schedule(call);
    note_data(call, tensors);
    if (instruction.is_late) {
      prepare_late_call(call, tensors);
    }
    if (call.effect == Effect::kUnknown) {
      running_.state = state_now();
      running_.fingerprint = fingerprint_of_operands(call);
    }
  } catch (const Recipe::Unbuildable& error) {
    refuse(concat("it hands the host ", error.what(), ", which a replay cannot make"),
           "Use tensors, numbers, strings, arrays, containers and plain objects.");
    running_.state.clear();
  }
  if (call.effect == Effect::kUnknown && !call.is_output && !capture::has_initial_modes()) {
    refuse("it calls code that cannot be followed, with one of torch's modes changed",
           "Make that call outside the `with`.");
  }
  instruction.caller = keep_(call.caller);
  instruction.entries_before = snapshot_.size();
  const Effect effect = instruction.effect;
  const ValueId id = add(instruction);
  values_[id].inputs = running_.inputs;
  if (effect != Effect::kNone) {
    if (options_.log != nullptr) {
      operands_of_calls_.resize(operands_of_calls_.size() + options_.log->skip_to(reporter_.line));
    }
    py::tuple operands(options_.given ? call.operands.size() : 0);
    for (size_t i = 0; i < operands.size(); ++i) {
      operands[i] = py::handle(call.operands[i].object);
    }
    operands_of_calls_.push_back(operands);
  }
  if (tape_.instructions[id].inserts_fresh) {
    values_[id].inserted = borrow(call.operands.back().object);
  }
  shadow_.flight().call = id;
  return options_.log != nullptr ? options_.log->take(effect) : nullptr;
}

void TapeWriter::check_unknown_code(ValueId id) {
  if (!running_.state.empty()) {
    const std::vector<py::object> state = state_now();
    for (size_t i = 0; i < running_.state.size(); ++i) {
      if (!same_value(running_.state[i].ptr(), state[i].ptr())) {
        refuse(concat("it reads `", snapshot_.name(static_cast<EntryId>(i / 2)),
                      "`, and then calls code that changes it and cannot be followed"),
               "Make that call outside the function.", /*may_settle=*/true);
      }
    }
    if (fingerprint_of_operands(running_.call) != running_.fingerprint) {
      refuse("it has code that cannot be followed change an object that it has made",
             "Have that code return a new one.");
    }
  }
  snapshot_.note_host_call();
  if (tape_.instructions[id].is_late && !running_.is_trusted && !barrier_) {
    tape_.instructions[id].is_barrier = true;
    barrier_ = {tape_.instructions[id].line, capture::count_events(), capture::hash_assignments()};
  }
}

/// The value is an array that a call has just given.
void TapeWriter::find_base(ValueId id) {
  Value& value = values_[id];
  value.base = id;
  value.is_lasting = running_.call.effect == Effect::kUnknown
                         ? !tape_.instructions[id].gives_own_array
                         : running_.call.picks_items;
  for (const Operand& operand : running_.call.operands) {
    if (is_tensor(operand.object) && THPVariable_Unpack(operand.object).is_cpu()) {
      value.tensor = THPVariable_Unpack(operand.object);
    }
  }
  for (const ValueId input : value.inputs) {
    if (const Value& other = values_[input];
        other.base != kNoValue && overlap(value.object.ptr(), other.object.ptr())) {
      value.base = other.base;
    }
  }
}

Operand TapeWriter::adopt_result(ValueId id, Slot& slot) {
  const bool is_unshared = Py_REFCNT(slot) == 1;
  const bool is_late = tape_.instructions[id].is_late;
  tape_.instructions[id].gives_own_array =
      !is_late && tape_.instructions[id].effect == Effect::kUnknown && is_own_array(slot);
  Value& value = values_[id];
  value.object = borrow(slot);
  if (is_array(slot)) {
    if (const Operand known = operand_of(slot); known.is_value()) {
      value.base = values_[known.value].base;
      if (!is_late) {
        expect(Tape::Op::kExpectSame, id, tape_.recipe.add_value(known.value));
      }
      return {};
    }
    find_base(id);
  }
  if (!is_late && !is_array(slot) && !is_constant(slot)) {
    static PyObject* const name = intern("the result of a call");
    const EntryId root = tape_.instructions[id].entry = snapshot_.add_result(name, slot);
    // A file or an iterator can only be given to further calls.
    if (Entry& entry = snapshot_[root]; entry.object_kind == ObjectKind::kNative &&
                                        entry.same_as == root &&
                                        running_.call.effect == Effect::kUnknown) {
      entry.expect = Entry::Expect::kStructure;
    }
    return {};
  }
  if (tape_.instructions[id].op == Tape::Op::kCall) {
    tape_.instructions[id].type = keep_(Py_TYPE(slot));
  }
  if (is_unshared || is_array(slot)) {
    by_identity_.emplace(slot, id);
    return {};
  }
  return adopt(slot, {slot, id});
}

Operand TapeWriter::end_call(ValueId id, Slot* result) {
  shadow_.flight().call = kNoValue;
  const TapedCall& call = running_.call;
  if (call.effect == Effect::kUnknown) {
    check_unknown_code(id);
  }
  if (result == nullptr) {
    values_[id].object = py::none();
    return {};
  }
  // Whatever writes to an array gives back that array, or nothing.
  const auto is_result = [&](const Operand& one) {
    return is_array(one.object) && (one.object == *result || *result == Py_None);
  };
  if (call.effect == Effect::kNone && !call.may_pass_through &&
      std::ranges::any_of(call.operands, is_result)) {
    refuse("it writes to a NumPy array in a way that cannot be repeated",
           "Assign to the array's items.");
  }
  const bool gives_nothing =
      *result == Py_None && (call.is_output || call.written != nullptr) && call.growth != -1;
  if (gives_nothing || (call.effect == Effect::kChangesContainer && *result == call.written)) {
    values_[id].object = borrow(*result);
    return {};
  }
  const Operand operand = adopt_result(id, *result);
  if (tape_.instructions[id].is_late) {
    const auto is_known = [this](ValueId input) { return values_[input].has_known_type; };
    values_[id].has_known_type =
        call.effect == Effect::kReadsClock ||
        (call.effect == Effect::kNone && !call.picks_items &&
         std::ranges::all_of(values_[id].inputs, is_known) && !is_mixed_choice(id));
    check_for_errors(id);
  }
  return operand;
}

void TapeWriter::fail_call(ValueId id) {
  shadow_.flight().call = kNoValue;
  values_[id].object = py::none();
  if (tape_.instructions[id].effect != Effect::kNone) {
    refuse("it catches an error from a call that replays would repeat",
           "Test for the condition first.", /*may_settle=*/true);
    return;
  }
  // On the same operands it fails again, so there is no need to make it.
  tape_.instructions[id].is_late = true;
  for (const ValueId input : values_[id].inputs) {
    pin(input);
  }
}

Operand TapeWriter::compute(const TapedCall& call) {
  if (const std::optional<Operand> folded = fold(call)) {
    return *folded;
  }
  const HostLog::Call* logged = begin_call(call);
  const ValueId id = shadow_.flight().call;
  std::vector<PyObject*> arguments;
  for (const Operand& operand : std::span(call.operands).subspan(1)) {
    arguments.push_back(operand.object);
  }
  py::object result;
  if (logged != nullptr) {
    result = logged->outcome();
  } else {
    const capture::HostWork unrecorded;
    result = checked(
        PyObject_Vectorcall(call.operands[0].object, arguments.data(), arguments.size(), nullptr));
  }
  Slot slot(std::move(result));
  const Operand operand = end_call(id, &slot);
  return operand.is_value() ? operand : operand_of(values_[id].object.ptr());
}

TapedCall TapeWriter::length_of(PyObject* container) {
  static PyObject* const length = imported("builtins", "len");
  static PyObject* const grown = imported("stoker._tape", "grown");
  const auto growth = growths_.find(snapshot_.find(container));
  if (growth == growths_.end() || !growth->second.since || barrier_ || is_past_custom_op_) {
    return {.operands = {{length}, {container}}};
  }
  // The items are added in the epilogue, and ops may need the length before that.
  PyObject* limit = Py_None;
  if (!PyList_Check(container)) {
    static PyObject* const name = intern("maxlen");
    PyObject* getter = _PyType_Lookup(Py_TYPE(container), name);
    snapshot_[growth->first].is_on_tape = false;
    const EntryId place = snapshot_.enter(
        growth->first, Accessor::query(make_query(getter, py::tuple(), ".maxlen").ptr()));
    snapshot_[growth->first].is_on_tape = true;
    limit = snapshot_[place].value;
  }
  return {.operands = {{grown},
                       growth->second.length_before,
                       {keep_(py::int_(*growth->second.since))},
                       {limit}},
          .effect = Effect::kReadsData};
}

}  // namespace stoker::python
