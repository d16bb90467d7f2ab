// The part of a writer that knows where values come from, and where they end.

#include "python/tape/writer.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <ranges>

#include "capture/host_work.h"
#include "capture/recording.h"
#include "ir/shape_env.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::python {
namespace {

using Op = Tape::Op;

/// A longer container holds data, and not settings or totals.
constexpr Py_ssize_t kMostItemsLoaded = 256;

/// Flags, names and modes are better guarded: the code branches on them.
bool may_vary(PyObject* constant) {  // NOLINT(misc-no-recursion): as deep as tuples are nested
  if (PyTuple_CheckExact(constant)) {
    const std::span items(PySequence_Fast_ITEMS(constant), PyTuple_GET_SIZE(constant));
    return !items.empty() && std::ranges::all_of(items, may_vary);
  }
  return PyNumber_Check(constant) != 0 && !PyBool_Check(constant);
}

PyObject* owner_of_memory(PyObject* array) {
  PyObject* base = py::object(py::handle(array).attr("base")).ptr();
  return base == Py_None ? array : base;
}

/// Whether a replay, which makes plain tensors, can stand in for this fresh one.
bool is_plain(PyObject* tensor) {
  PyObject** names = _PyObject_GetDictPtr(tensor);
  return Py_TYPE(tensor) == as_type(THPVariableClass) &&
         (names == nullptr || *names == nullptr || PyDict_GET_SIZE(*names) == 0);
}

bool is_dtype(PyObject* object) {
  return std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy.dtypes.");
}

bool is_tape_function(PyObject* object) {
  static PyObject* const names = imported("stoker._tape", "__dict__");
  return PyFunction_Check(object) && PyFunction_GET_GLOBALS(object) == names;
}

}  // namespace

TapeWriter::TapeWriter(Snapshot& snapshot, Reporter reporter)
    : snapshot_(snapshot),
      reporter_(std::move(reporter)),
      escaping_(
          tape_.recipe, keep_, [this](PyObject* object) { return piece_for(object, false); },
          shadowed_values()) {}

Recipe::Writer::ValueAt TapeWriter::shadowed_values() const {
  return [this](PyObject* owner, const Accessor& accessor) {
    const ValueId value = shadow_.at(owner, accessor);
    return value == kNoValue ? std::nullopt : std::optional(value);
  };
}

Recipe::PieceId TapeWriter::write_constant(PyObject* object) {
  const auto as_it_is = [](PyObject* one) { return Recipe::Piece{.object = one}; };
  return Recipe::Writer(tape_.recipe, keep_, as_it_is).write(object);
}

void TapeWriter::start(Options options) {
  options_ = options;
  snapshot_.on_result_tensor = [this](EntryId id) {
    add_argument(load_entry(id), THPVariable_Unpack(snapshot_[id].value));
  };
  snapshot_.on_stale_read = [this](EntryId id) {
    options_.variation->forbid(snapshot_, id);
    refuse(concat("it looks into `", snapshot_.name(id), "` after adding to it"),
           "Look into it outside the function.", /*may_settle=*/true);
  };
}

void TapeWriter::refuse(std::string cause, std::string remedy, bool may_settle) const {
  reporter_.refuse(std::move(cause), std::move(remedy), may_settle);
}

ValueId TapeWriter::add(Tape::Instruction instruction, PyObject* object) {
  instruction.line = reporter_.line;
  keep_(reinterpret_cast<PyObject*>(instruction.line.code));
  keep_(instruction.accessor.key);
  tape_.instructions.push_back(std::move(instruction));
  values_.push_back({.object = borrow(object)});
  return static_cast<ValueId>(values_.size() - 1);
}

void TapeWriter::add_argument(ValueId id, const at::Tensor& tensor) {
  add({.op = Op::kArgument, .operands = {tape_.recipe.add_value(id)}});
  ++arguments_;
  if (!options_.given) {
    capture::add_argument(tensor);
  }
}

ValueId TapeWriter::load_entry(EntryId id) {
  const auto [known, is_new] = loads_.try_emplace(id);
  if (is_new) {
    known->second = add({.op = Op::kLoad, .entry = id}, snapshot_[id].value);
    if (Value& value = values_.back(); is_array(value.object.ptr())) {
      value.base = known->second;
      value.is_lasting = true;
    }
  }
  return known->second;
}

Operand TapeWriter::operand_of(PyObject* object) {
  if (const auto found = by_identity_.find(object); found != by_identity_.end()) {
    return {object, found->second};
  }
  const EntryId id =
      object != nullptr && follows_state() && is_array(object) ? snapshot_.find(object) : kNoEntry;
  return {object, id == kNoEntry ? kNoValue : load_entry(id)};
}

Operand TapeWriter::operand_at(const Slot& slot) {
  const ValueId value = shadow_.at(&slot);
  return value == kNoValue ? operand_of(slot) : Operand{slot, value};
}

std::vector<Operand> TapeWriter::items_of(PyObject* sequence) {
  std::vector<Operand> items;
  for (PyObject* item : std::span(PySequence_Fast_ITEMS(sequence), Py_SIZE(sequence))) {
    const ValueId value = shadow_.at(sequence, Accessor::index(std::ssize(items)));
    items.push_back(value == kNoValue ? operand_of(item) : Operand{item, value});
  }
  return items;
}

/// The entry is new.
Operand TapeWriter::load_if_varying(EntryId id) {
  Entry& entry = snapshot_[id];
  if (entry.expect == Entry::Expect::kEqual &&
      (entry.stage > 0 || (may_vary(entry.value) && options_.variation->varies(snapshot_, id)))) {
    entry.varies = true;
    entry.expect = Entry::Expect::kStructure;
    return {entry.value, load_entry(id)};
  }
  return {entry.value};
}

Operand TapeWriter::load_argument(EntryId id) { return load_if_varying(id); }

Operand TapeWriter::load(PyObject* owner, EntryId id, const Accessor& accessor) {
  const EntryId known = id == kNoEntry ? kNoEntry : snapshot_.place(id, accessor);
  if (barrier_ && id != kNoEntry &&
      (known == kNoEntry || !snapshot_[known].written || snapshot_[known].stored)) {
    if (PyObject* now = accessor.read(owner);
        now != nullptr && (is_constant(now) || is_tensor(now))) {
      const ValueId value = add({.op = Op::kReload,
                                 .is_late = true,
                                 .operands = {tape_.recipe.add_value(load_entry(id))},
                                 .accessor = accessor},
                                now);
      values_[value].has_known_type = false;
      values_[value].is_lowerable = false;
      return {now, value};
    }
  }
  if (has_inherited_ && id != kNoEntry) {
    // A later forward pass may have put its own sizes there.
    shadow_.release(owner);
    shadow_.release(accessor.read(owner));
  }
  if (const ValueId stored = shadow_.at(owner, accessor); stored != kNoValue) {
    return {accessor.read(owner), stored};
  }
  if (id == kNoEntry) {
    return {};
  }
  if (known == kNoEntry && follows_state()) {
    if (const Operand loaded = load_if_varying(snapshot_.enter(id, accessor)); loaded.is_value()) {
      snapshot_[snapshot_.place(id, accessor)].last_use = snapshot_.host_calls();
      return loaded;
    }
  } else if (known != kNoEntry) {
    Entry& entry = snapshot_[snapshot_.enter(id, accessor)];
    if (entry.varies && entry.object_kind == ObjectKind::kConstant && !entry.written &&
        accessor.read(owner) == entry.value) {
      entry.last_use = snapshot_.host_calls();
      return {entry.value, load_entry(known)};
    }
  }
  snapshot_.read(id, accessor);
  return {};
}

Operand TapeWriter::load_varying(PyObject* owner, EntryId id, const Accessor& accessor) {
  PyObject* now = accessor.read(owner);
  if (id != kNoEntry && follows_state() && !barrier_ && is_constant(now) && may_vary(now)) {
    const bool is_new = snapshot_.place(id, accessor) == kNoEntry;
    if (Entry& entry = snapshot_[snapshot_.enter(id, accessor)];
        !entry.written && entry.value == now) {
      entry.varies = true;
      entry.expect = is_new ? Entry::Expect::kStructure : entry.expect;
    }
  }
  const Operand loaded = load(owner, id, accessor);
  return loaded.is_value() ? loaded : operand_of(now);
}

void TapeWriter::load_numbers(EntryId container) {
  PyObject* owner = snapshot_[container].value;
  const bool is_dictionary = PyDict_Check(owner);
  if (!follows_state() || barrier_ || snapshot_[container].whole ||
      snapshot_[container].is_on_tape || !(is_dictionary || PyList_Check(owner)) ||
      size_of(owner) > kMostItemsLoaded) {
    return;
  }
  Py_ssize_t index = 0;
  for (const py::handle member : members_of(owner)) {
    const Accessor place = is_dictionary && is_constant(member.ptr()) ? Accessor::item(member.ptr())
                                                                      : Accessor::index(index++);
    PyObject* item = is_dictionary && !is_constant(member.ptr()) ? nullptr : place.read(owner);
    if (!is_number(item)) {
      continue;
    }
    const EntryId known = snapshot_.place(container, place);
    if (known != kNoEntry && snapshot_[known].written) {
      continue;
    }
    if (const Operand loaded = load(owner, container, place); loaded.is_value()) {
      Slot own(borrow(item));
      shadow_.put(owner, place, adopt(own, loaded));
      place.write(owner, own);
      // A replay has nothing to store, unless the code writes to the place too.
      Entry& entry = snapshot_[snapshot_.place(container, place)];
      entry.written = true;
      entry.stored = own;
    }
  }
}

void TapeWriter::spare(PyObject* container) {
  if (const EntryId id = snapshot_.find(container);
      id != kNoEntry && is_container(snapshot_[id].object_kind)) {
    load_numbers(id);
  }
  shadow_.flight().spared.push_back(container);
}

void TapeWriter::note_custom_op() {
  is_past_custom_op_ = true;
  if (has_late_call_) {
    refuse("it calls a custom op after host work that has to wait for the tensor work",
           "Move that work behind the op.");
  }
}

void TapeWriter::rely_on(EntryId container) {
  if (barrier_ && snapshot_[container].object_kind != ObjectKind::kTuple) {
    refuse(concat("it looks into `", snapshot_.name(container),
                  "` after a call that cannot be followed"),
           "Make that call last.");
  }
}

void TapeWriter::label(size_t first, const std::string& name) {
  for (Tape::Instruction& instruction : std::span(tape_.instructions).subspan(first)) {
    instruction.label = keep_(py::str(name));
  }
}

Operand TapeWriter::adopt(Slot& slot, const Operand& operand) {
  if (!operand.is_value() || !PyFloat_CheckExact(slot)) {
    return operand;
  }
  // A float can be given an identity of its own.
  py::object& own = values_[operand.value].object;
  if (operand_of(own.ptr()).value != operand.value) {
    own = checked(PyFloat_FromDouble(PyFloat_AS_DOUBLE(slot.get())));
    by_identity_.emplace(own.ptr(), operand.value);
  }
  slot.replace(own);
  return {slot};
}

void TapeWriter::read_number(Slot& slot, bool is_of_floats) {
  const bool is_recording = capture::is_recording();
  if (!is_number(slot) || !(is_recording || options_.given)) {
    return;
  }
  const std::optional<at::Tensor> source = capture::release_last_read();
  if (PyLong_CheckExact(slot) && is_of_floats) {
    if (source) {
      capture::check_contents(source->trunc());
    }
    return;
  }
  if (source || !is_recording) {
    const auto index = static_cast<int32_t>(item_sources_.size());
    item_sources_.push_back(source.value_or(at::Tensor()));
    const ValueId id =
        add({.op = Op::kItem, .is_late = true, .index = index, .type = Py_TYPE(slot)});
    shadow_.put(&slot, adopt_result(id, slot));
  }
}

/// The call has made the array from constants. Replays start from a copy.
ValueId TapeWriter::adopt_array(PyObject* array) {
  use(array);
  taken_memory_.insert(owner_of_memory(array));
  static PyObject* const copy = imported("stoker._tape", "copy_of_array");
  const ValueId id = add_early_call(copy, {{py::handle(copy)(py::handle(array)).ptr()}}, array);
  values_[id].base = id;
  by_identity_.emplace(array, id);
  return id;
}

bool TapeWriter::is_live(PyObject* container) {
  PyTypeObject* type = Py_TYPE(container);
  const bool is_plain = type == &PyList_Type || type == &PyTuple_Type || type == &PyDict_Type ||
                        type == &PySet_Type || type == known_types().deque;
  const EntryId id = is_plain ? snapshot_.find(container) : kNoEntry;
  if (id == kNoEntry || !follows_state()) {
    return false;
  }
  Entry& entry = snapshot_[id];
  if (entry.is_on_tape) {
    return true;
  }
  if (barrier_) {
    return true;
  }
  if (entry.whole || entry.has_writes) {
    return false;
  }
  // Only the first look shows the length that the call began with.
  if (!entry.varies && entry.size < 0 && !PyDict_Check(container)) {
    entry.varies =
        entry.stage > 0 || (type != &PyTuple_Type && options_.variation->varies(snapshot_, id));
  }
  return entry.varies;
}

bool TapeWriter::may_change(PyObject* container) {
  const EntryId id = follows_state() ? snapshot_.find(container) : kNoEntry;
  if (id == kNoEntry || snapshot_[id].whole || snapshot_[id].has_writes) {
    return false;
  }
  snapshot_[id].is_forbidden = options_.variation->is_forbidden(snapshot_, id);
  return !snapshot_[id].is_forbidden;
}

bool TapeWriter::has_changed(PyObject* container) const {
  const EntryId id = growths_.empty() ? kNoEntry : snapshot_.find(container);
  return id != kNoEntry && snapshot_[id].is_on_tape;
}

bool TapeWriter::is_late(std::span<const Operand> operands) {
  for (std::vector pending(operands.begin(), operands.end()); !pending.empty();) {
    const auto [object, value] = pending.back();
    pending.pop_back();
    if (value != kNoValue ? tape_.instructions[value].is_late : has_changed(object)) {
      return true;
    }
    if (value == kNoValue && (PyList_Check(object) || PyTuple_Check(object)) && !is_live(object)) {
      for (const py::handle item : members_of(object)) {
        pending.push_back(operand_of(item.ptr()));
      }
      std::ranges::copy(shadow_.places_of(object) | std::views::values,
                        std::back_inserter(pending));
    }
  }
  return false;
}

bool TapeWriter::has_static_shape(const Operand& array) const {
  const Value& value = values_[array.value];
  if (value.base != array.value || !value.tensor.defined()) {
    return false;
  }
  // The array is late, and the code may need its shape sooner.
  for (const c10::SymInt& size : value.tensor.sym_sizes()) {
    size.guard_int(__FILE__, __LINE__);
  }
  return true;
}

void TapeWriter::expect(Op op, ValueId id, Recipe::PieceId other) {
  add({.op = op, .operands = {tape_.recipe.add_value(id), other}});
}

void TapeWriter::pin(ValueId id) {  // NOLINT(misc-no-recursion): as long as the chain of values
  if (std::exchange(values_[id].is_pinned, true)) {
    return;
  }
  const Tape::Instruction& instruction = tape_.instructions[id];
  PyObject* object = values_[id].object.ptr();
  if (instruction.op == Op::kSize) {
    env_->pin(instruction.size);
  } else if (instruction.is_late) {
    pin_late(id);
  } else if (instruction.op == Op::kLoad && is_constant(object)) {
    snapshot_.pin(instruction.entry);
  } else if (is_constant(object)) {
    expect(Op::kExpect, id, write_constant(object));
  } else if (is_array(object)) {
    refuse("it uses a NumPy array that varies in code that cannot be repeated",
           "Make a tensor of it first, with torch.as_tensor.");
  }
}

void TapeWriter::use(PyObject* object) {
  if (forbidden_.contains(object)) {
    has_used_forbidden_ = true;
    refuse("its backward pass uses a value that varies in its forward pass",
           "Hand the backward pass a tensor.", /*may_settle=*/true);
  } else if (const Operand operand = operand_of(object); operand.is_value()) {
    if (!shadow_.is_spared(object)) {
      pin(operand.value);
    }
  } else if (!taken_memory_.empty() && object != nullptr && is_array(object) &&
             taken_memory_.contains(owner_of_memory(object))) {
    refuse("it uses a NumPy array whose memory a tensor or another array may have changed",
           "Make a copy where they part, as torch.tensor does.");
  }
}

void TapeWriter::use_class(const Operand& operand) {
  if (operand.is_value() && !values_[operand.value].has_known_type) {
    is_mixed_choice(operand.value) && can_lower(operand.value) ? pin_choice(operand.value)
                                                               : pin(operand.value);
  }
}

void TapeWriter::note_shared_array(PyObject* array) {
  taken_memory_.insert(snapshot_.keep(owner_of_memory(array)));
}

void TapeWriter::store(PyObject* owner, const Accessor& accessor, PyObject* object, EntryId place) {
  const ValueId value = shadow_.store(owner, accessor, object);
  if (place != kNoEntry) {
    snapshot_[place].holds_value =
        value != kNoValue || by_identity_.contains(object) || holds_sizes(object);
  }
}

void TapeWriter::forbid(std::span<PyObject* const> objects) {
  forbidden_.insert(objects.begin(), objects.end());
}

std::vector<PyObject*> TapeWriter::unpinned_objects() const {
  std::vector<PyObject*> objects;
  for (const auto& [object, id] : by_identity_) {
    // One that only the writer holds is out of the backward pass's reach.
    if (!values_[id].is_pinned && Py_REFCNT(object) > 1) {
      objects.push_back(object);
    }
  }
  return objects;
}

std::optional<Recipe::Piece> TapeWriter::piece_for(PyObject* object, bool copies_containers) {
  const auto value = [](ValueId id) {
    return Recipe::Piece{.kind = Recipe::Kind::kValue, .index = id};
  };
  if (const Operand operand = operand_of(object); operand.is_value()) {
    return value(operand.value);
  }
  if (const EntryId id = snapshot_.find(object); id != kNoEntry) {
    if (copies_containers && is_container(snapshot_[id].object_kind) && !is_live(object)) {
      load_numbers(id);
      snapshot_.read_contents(id);
      return std::nullopt;
    }
    return value(load_entry(id));
  }
  if (is_array(object) && follows_state()) {
    return value(adopt_array(object));
  }
  if (is_dtype(object) || is_tape_function(object)) {
    return {{.object = object}};
  }
  if (!is_tensor(object)) {
    return std::nullopt;
  }
  if (!is_plain(object)) {
    throw Recipe::Unbuildable("a tensor with a class or attributes of its own");
  }
  tensors_.push_back(THPVariable_Unpack(object));
  return {{.kind = Recipe::Kind::kTensor, .index = static_cast<int32_t>(tensors_.size() - 1)}};
}

/// Covers all that the call has made, from `object` down, and which values that holds.
uint64_t TapeWriter::fingerprint(PyObject* object) {
  Recipe recipe;
  KeepAlive keep;
  Hasher hasher;
  const auto leaf = [&](PyObject* part) -> std::optional<Recipe::Piece> {
    if (!by_identity_.contains(part) && snapshot_.find(part) == kNoEntry && !is_tensor(part) &&
        kind_of(part) != ObjectKind::kNative) {
      return std::nullopt;
    }
    hasher.add(part);
    return Recipe::Piece();
  };
  const auto value_at = [&](PyObject* owner, const Accessor& accessor) {
    hasher.add(shadow_.at(owner, accessor));
    return std::nullopt;
  };
  hasher.add(recipe.hash(Recipe::Writer(recipe, keep, leaf, value_at).write(object)));
  return hasher.finish().low;
}

Recipe::PieceId TapeWriter::write_escaping(const Operand& operand) {
  if (operand.is_value()) {
    return tape_.recipe.add_value(operand.value);
  }
  const Recipe::PieceId piece = escaping_.write(operand.object);
  if (tape_.recipe[piece].kind >= Recipe::Kind::kInstance) {
    escapes_.push_back({borrow(operand.object), fingerprint(operand.object), reporter_.line});
  }
  return piece;
}

void TapeWriter::add_result(const Operand& result) {
  tape_.result =
      result.is_value() ? tape_.recipe.add_value(result.value) : escaping_.write(result.object);
}

void TapeWriter::add_deferred(PyObject* work) { tape_.deferred.push_back(escaping_.write(work)); }

Recipe::PieceId TapeWriter::add_store(const HostWrite& write) {
  PyObject* owner = snapshot_[write.owner].value;
  const ValueId stored = write.value ? shadow_.at(owner, write.accessor) : kNoValue;
  const Recipe::PieceId value = write_escaping({write.value.ptr(), stored});
  add({.op = Op::kStore,
       .is_late = true,
       .operands = {tape_.recipe.add_value(load_entry(write.owner)), value},
       .entry = write.owner,
       .accessor = write.accessor});
  return value;
}

/// `number` counts the calls of unknown code, from 1.
void TapeWriter::list_relied_on(Tape::Instruction& call, int number) {
  std::vector<std::pair<ValueId, EntryId>> places;
  for (EntryId id = 0; id < snapshot_.size(); ++id) {
    const Entry& entry = snapshot_[id];
    if (entry.last_use < number || entry.accessor.kind == Accessor::Kind::kQuery) {
      continue;
    }
    if (entry.size >= 0) {
      places.emplace_back(load_entry(id), id);
    }
    if (entry.owner != kNoEntry) {
      places.emplace_back(load_entry(entry.owner), id);
    }
  }
  call.relied_on = std::move(places);
}

/// Drops the values that nothing needs, and has the program deliver the numbers that remain.
void TapeWriter::find_needed() {
  std::vector<bool> is_needed(values_.size());
  const auto need = [&](Recipe::PieceId piece) {
    tape_.recipe.visit_leaves(piece, [&](const Recipe::Piece& leaf) {
      if (leaf.kind == Recipe::Kind::kValue) {
        is_needed[leaf.index] = true;
      }
    });
  };
  need(tape_.result);
  std::ranges::for_each(tape_.deferred, need);
  for (auto id = static_cast<ValueId>(values_.size()); id-- > 0;) {
    const Tape::Instruction& instruction = tape_.instructions[id];
    if (!(instruction.is_late || instruction.is_total) || instruction.op == Op::kStore ||
        instruction.effect != Effect::kNone || is_needed[id]) {
      is_needed[id] = true;
      std::ranges::for_each(instruction.operands, need);
    }
  }

  tape_.loads.resize(snapshot_.stages() + 1);
  for (ValueId id = 0; id < std::ssize(values_); ++id) {
    Tape::Instruction& instruction = tape_.instructions[id];
    if (instruction.op == Op::kLoad) {
      tape_.loads[snapshot_[instruction.entry].stage].push_back(id);
    } else if (is_needed[id]) {
      (instruction.is_late ? tape_.epilogue : tape_.prologue).push_back(id);
    }
    if (instruction.op == Op::kItem && is_needed[id]) {
      tensors_.push_back(item_sources_[instruction.index]);
      instruction.index = static_cast<int32_t>(tensors_.size() - 1);
    } else if (instruction.op == Op::kItem) {
      instruction.index = -1;
    }
  }
}

/// It inherits the sizes.
void TapeWriter::pin_what_backward_may_see() {
  shadow_.visit_places([this](PyObject* owner, const Accessor& /*place*/, const Operand& held) {
    if (!is_lasting(owner) && !escaping_.has_written(owner) &&
        !(values_[held.value].size && PyLong_CheckExact(held.object))) {
      pin(held.value);
    }
  });
}

Tape TapeWriter::finish(bool has_backward) {
  const auto refuse_at = [this](const Line& line, const char* cause, const char* remedy) {
    const Line now = std::exchange(reporter_.line, line);
    refuse(cause, remedy);
    reporter_.line = now;
  };
  for (const Escape& escape : escapes_) {
    if (fingerprint(escape.object.ptr()) != escape.fingerprint) {
      refuse_at(escape.line, "it changes an object after handing it to the host",
                "Finish the object first.");
    }
  }
  for (const auto& [tensor, writes, line] : read_late_) {
    if (capture::count_writes(tensor) != writes) {
      refuse_at(line, "it overwrites a tensor that the host has read", "Give the host a clone.");
    }
  }
  if (barrier_ && (!capture::keeps_to_itself(barrier_->events) ||
                   capture::hash_assignments() != barrier_->assignments)) {
    refuse_at(barrier_->line, "it calls code that cannot be followed, between its tensor work",
              "Make that call first or last, or outside the function.");
  }
  if (has_backward) {
    pin_what_backward_may_see();
  }

  int unknown_calls = 0;
  for (ValueId id = 0, end = static_cast<ValueId>(values_.size()); id < end; ++id) {
    if (tape_.instructions[id].effect == Effect::kUnknown && ++unknown_calls > 0 &&
        tape_.instructions[id].is_late) {
      Tape::Instruction call = tape_.instructions[id];
      list_relied_on(call, unknown_calls);
      tape_.instructions[id] = std::move(call);
    }
    if (const Value& value = values_[id]; value.may_meet_ops && !tape_.instructions[id].is_late) {
      tape_.arrays.push_back({id, value.is_written_late});
    }
  }
  find_needed();
  tape_.tensors = tensors_.size();
  tape_.varies = !tape_.prologue.empty() || !operands_of_calls_.empty() ||
                 std::ranges::any_of(snapshot_.entries(), &Entry::varies);
  return tape_;
}

TapeValues TapeWriter::recorded_values() const {
  TapeValues values;
  for (ValueId id = 0; id < std::ssize(values_); ++id) {
    values.push_back(values_[id].inserted ? values_[id].inserted : values_[id].object);
  }
  return values;
}

}  // namespace stoker::python
