#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "python/snapshot/effects.h"
#include "python/tape/host_log.h"
#include "python/tape/player.h"
#include "python/tape/shadow.h"
#include "python/tape/variation.h"

namespace stoker::ir {
class ShapeEnv;
}

namespace stoker::python {

/// A call that an instruction is about to make, and that replays are to make too.
struct TapedCall {
  /// The callable, and then its arguments.
  std::vector<Operand> operands;
  /// A tuple that names the last of them, or null.
  PyObject* keywords = nullptr;
  /// `kNone` also stands for `kReadsData`, which the operands show.
  Effect effect = Effect::kNone;
  std::optional<ir::ScalarOp> scalar;

  /// The array or the container that it changes, if any.
  PyObject* written = nullptr;
  /// How much that container grows, if that is known.
  std::optional<int> growth;
  /// Where it takes or replaces an item of the first operand, which fails if there is none.
  Operand index;
  /// Whether it puts its last operand in that container.
  bool inserts = false;
  /// Whether it takes lasting containers as they are, although they do not vary.
  bool picks_items = false;
  /// Whether it makes a tensor of an array's memory, or the reverse, and so reads none of it.
  bool shares_memory = false;
  /// Whether it is a function of numbers that raises an error for some.
  bool has_domain = false;
  /// Whether it raises no error for other operands of the same classes.
  bool is_total = false;
  /// Whether it only puts out text, unless it runs the user's code.
  bool is_output = false;
  /// Whether it may give back its operand without having written to it.
  bool may_pass_through = false;
  /// Whether it is known not to look at `.grad`.
  bool ignores_gradients = false;
  /// See `Tape::Instruction`.
  py::object caller;
  /// Whether the function might catch its error.
  bool is_in_try = false;
};

/// A size that a forward pass has left in an object of its own, as on a `ctx`.
struct HeldSize {
  /// A cell that holds the object, so that it can be let go.
  PyObject* holder;
  Accessor accessor;
  PyObject* number;
  ir::Size size;
};

/// Lets go of the objects that nothing else refers to.
void drop_unused(std::vector<HeldSize>& sizes);

/// Writes the tape of one run of the user's code. See Note [The tape].
class TapeWriter {
 public:
  /// How it reports to the reader that it belongs to.
  struct Reporter {
    Line& line;
    std::function<void(std::string cause, std::string remedy, bool may_settle)> refuse;
  };
  struct Options {
    /// Without one, only numbers that are read from tensors go on the tape.
    Variation* variation = nullptr;
    HostLog* log = nullptr;
    /// For a rerun: the arguments that the replay's tape made.
    std::optional<std::span<const at::Tensor>> given;
  };

  TapeWriter(Snapshot& snapshot, Reporter reporter);
  TapeWriter(const TapeWriter&) = delete;
  TapeWriter& operator=(const TapeWriter&) = delete;
  ~TapeWriter() = default;

  /// After the call's arguments have been entered.
  void start(Options options);
  /// Whether places, arrays and host calls go on the tape.
  bool follows_state() const { return options_.variation != nullptr; }
  const Options& options() const { return options_; }
  bool has_values() const {
    return !by_identity_.empty() || !forbidden_.empty() || shadow_.has_places();
  }
  Shadow& shadow() { return shadow_; }

  // Where values come from.

  /// `operand_at` for an object that no shadow is known for.
  Operand operand_of(PyObject* object);
  Operand operand_at(const Slot& slot);
  /// Of a tuple or a list.
  std::vector<Operand> items_of(PyObject* sequence);
  /// The code reads one place, and `id` is the entry of `owner`, if it has one.
  Operand load(PyObject* owner, EntryId id, const Accessor& accessor);
  /// The same for a number that is expected to vary, whatever has been seen of it. The result
  /// always has its object.
  Operand load_varying(PyObject* owner, EntryId id, const Accessor& accessor);
  /// The same for an argument of the call, by its entry.
  Operand load_argument(EntryId id);
  /// Native code is about to take the items of a lasting container. The numbers among them that
  /// vary become values where they are.
  void load_numbers(EntryId container);
  /// The running instruction moves the container's items, and sees to their shadows.
  void spare(PyObject* container);
  /// `slot` holds `operand`'s object, and is to hold its value. The object may be replaced by an
  /// equal one. Returns the value if the slot needs a shadow.
  Operand adopt(Slot& slot, const Operand& operand);
  /// `slot` holds what the last op read from a tensor.
  void read_number(Slot& slot, bool is_of_floats);
  /// Whether the tape looks into this lasting container anew on each replay.
  bool is_live(PyObject* container);
  /// Whether it may change it too.
  bool may_change(PyObject* container);
  /// In a rerun: whether the replay made a call for the running instruction. The containers have
  /// changed since, so their items no longer tell.
  bool was_taped() const;
  /// Whether the tape has changed it.
  bool has_changed(PyObject* container) const;
  EntryId entry_of(PyObject* object) const { return snapshot_.find(object); }
  bool is_lasting(PyObject* object) const { return entry_of(object) != kNoEntry; }
  /// Whether any of them, or of their items, is late.
  bool is_late(std::span<const Operand> operands);
  /// Whether it is a value that its object does not show.
  bool needs_shadow(const Operand& operand) {
    return operand.is_value() && operand_of(operand.object).value != operand.value;
  }
  /// Whether an array's shape and dtype are those of a tensor, which the driver then guards.
  bool has_static_shape(const Operand& array) const;

  // Sizes. See Note [Sizes in Python].

  /// `kNoValue` for a constant.
  ValueId add_size(ir::Size size);
  /// Whether it is a value, and arithmetic on it gives sizes.
  bool is_size(const Operand& operand) const;
  bool holds_sizes(PyObject* container) const;
  /// For such a value, and for an int that is no value.
  std::optional<ir::Size> size_in(const Operand& operand) const;
  /// If the call is arithmetic on sizes, what it gives. It then stays off the tape.
  std::optional<Operand> fold(const TapedCall& call);
  /// The int as a size, with new symbols if need be. If it cannot be one, it is pinned.
  std::optional<ir::Size> make_size(ValueId id, int depth = 0);
  /// What a slice that is a value was made of, if that is known.
  std::optional<std::vector<Operand>> bounds_of(const Operand& slice) const;
  /// After a forward pass, and for its backward pass. `keep` gets all that they refer to.
  std::vector<HeldSize> held_sizes(KeepAlive& keep);
  void inherit(std::span<const HeldSize> sizes);

  // Calls. See Note [Host calls].

  /// Returns the logged call that stands in for it, if any. `end_call` or `fail_call` follows.
  const HostLog::Call* begin_call(const TapedCall& call);
  /// `result` may be null. Returns as `adopt` does.
  Operand end_call(ValueId id, Slot* result);
  void fail_call(ValueId id);
  /// A custom op runs Python code, which may read and change what the tape does.
  void note_custom_op();
  /// The call has run code of the user's.
  void distrust_call() { running_.is_trusted = false; }
  /// Makes a call that no instruction does. The writer keeps its result.
  Operand compute(const TapedCall& call);
  /// The call that gives the length of a live container.
  TapedCall length_of(PyObject* container);

  // Where values end.

  /// From now on the recording holds only if the value is what it is now.
  void pin(ValueId id);
  /// The code is about to look at the object, or only at its class.
  void use(PyObject* object);
  void use_class(const Operand& operand);
  /// A guard is about to be put on what the container holds.
  void rely_on(EntryId container);
  /// A tensor may come to share the memory of this array, which is no value.
  void note_shared_array(PyObject* array);
  /// The code is about to write the place, which has this entry, if any.
  void store(PyObject* owner, const Accessor& accessor, PyObject* object, EntryId place);
  /// Whether `tensor_of` can give the value.
  bool can_reach_ops(ValueId id) const;
  /// The number as a 0-dim tensor of the recording, of float64 or int64.
  at::Tensor tensor_of(ValueId id);

  /// The arguments and the guards from instruction `first` on are for this hyperparameter.
  void label(size_t first, const std::string& name);

  /// For a backward pass, which cannot know the values of its forward pass.
  void forbid(std::span<PyObject* const> objects);
  bool has_used_forbidden() const { return has_used_forbidden_; }
  /// The objects that stand for values which no guard has fixed.
  std::vector<PyObject*> unpinned_objects() const;

  // After the call. These three throw `Recipe::Unbuildable`.

  void add_result(const Operand& result);
  void add_deferred(PyObject* work);
  /// Returns the piece of its value.
  Recipe::PieceId add_store(const HostWrite& write);
  /// With `has_backward`, code that runs later may look at what the call made.
  Tape finish(bool has_backward);

  const Tape& tape() const { return tape_; }
  /// Holds all that the tape refers to.
  const KeepAlive& keep() const { return keep_; }
  /// What the program has to deliver.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  /// For `TapePlayer::run_epilogue`.
  TapeValues recorded_values() const;
  /// In order: the tensors that numbers were read from, and the operands of calls with an effect.
  const std::vector<at::Tensor>& item_sources() const { return item_sources_; }
  const std::vector<py::tuple>& operands_of_calls() const { return operands_of_calls_; }

 private:
  /// What only the recording knows of a value.
  struct Value {
    py::object object;
    /// The values that its operands hold.
    std::vector<ValueId> inputs;
    /// For a number, what `tensor_of` gave. For an array, the tensor whose memory it has.
    at::Tensor tensor;
    /// For an int: what it is, or what `make_size` gave.
    std::optional<ir::Size> size;
    bool is_pinned = false;
    bool has_known_type = true;
    /// For the result of a late call: whether the program can compute it too.
    std::optional<bool> is_lowerable;
    /// For an array: the value that first had its memory, which the other flags are kept in.
    ValueId base = kNoValue;
    bool is_lasting = false;
    bool is_shared_with_tensor = false;
    bool is_used_late = false;
    bool is_written_late = false;
    bool may_meet_ops = false;
    /// What a call has put in a container, if that holds tensors.
    py::object inserted;
  };
  /// A fresh object that the epilogue builds once, and its fingerprint when it was first needed.
  struct Escape {
    py::object object;
    uint64_t fingerprint;
    Line line;
  };
  /// The call between `begin_call` and `end_call`.
  struct Running {
    TapedCall call;
    Tape::Instruction instruction;
    std::vector<ValueId> inputs;
    bool is_trusted = false;
    std::vector<py::object> state;
    uint64_t fingerprint = 0;
  };
  /// A live container that the epilogue changes.
  struct Growth {
    Operand length_before;
    std::optional<int> since;
  };

  ValueId add(Tape::Instruction instruction, PyObject* object = nullptr);
  ValueId load_entry(EntryId id);
  Operand load_if_varying(EntryId id);
  ValueId adopt_array(PyObject* array);
  void expect(Tape::Op op, ValueId id, Recipe::PieceId other);
  void add_argument(ValueId id, const at::Tensor& tensor);
  void refuse(std::string cause, std::string remedy, bool may_settle = false) const;

  Recipe::Writer::ValueAt shadowed_values() const;
  Recipe::PieceId write_constant(PyObject* object);
  std::optional<Recipe::Piece> piece_for(PyObject* object, bool copies_containers);
  Recipe::PieceId write_escaping(const Operand& operand);
  uint64_t fingerprint(PyObject* object);
  void find_needed();
  void pin_what_backward_may_see();
  void list_relied_on(Tape::Instruction& call, int number);

  void write_operands(const TapedCall& call, std::vector<at::Tensor>& tensors);
  const Tape::Instruction* as_replayed() const;
  bool may_come_first(const TapedCall& call);
  bool has_pending_writes();
  void schedule(const TapedCall& call);
  void schedule_array_write(const TapedCall& call);
  void note_data(const TapedCall& call, std::vector<at::Tensor>& tensors);
  void prepare_late_call(const TapedCall& call, std::span<const at::Tensor> tensors);
  void check_index_early(const TapedCall& call);
  ValueId add_early_call(PyObject* function, std::initializer_list<Operand> operands,
                         PyObject* result = nullptr);
  void flush_stores();
  std::vector<py::object> state_now() const;
  uint64_t fingerprint_of_operands(const TapedCall& call);
  void check_unknown_code(ValueId id);
  Operand adopt_result(ValueId id, Slot& slot);
  void find_base(ValueId id);

  PyObject* object_of(Recipe::PieceId id) const;
  bool is_mixed_choice(ValueId id) const;
  bool can_lower(ValueId id) const;
  void pin_choice(ValueId id);
  EntryId container_read_by(ValueId id) const;
  void pin_late(ValueId id);
  void check_for_errors(ValueId id);
  at::Tensor lower(ValueId id);

  bool is_early(ir::Size size) const;
  bool can_derive_size(ValueId id, int depth) const;
  std::optional<ir::Size> derive_size(ValueId id, int depth);

  Snapshot& snapshot_;
  Reporter reporter_;
  Options options_;
  Tape tape_;
  KeepAlive keep_;
  Shadow shadow_{[this](ValueId id) { pin(id); }};
  /// Deque: references last as values are added.
  std::deque<Value> values_;
  std::unordered_map<PyObject*, ValueId> by_identity_;
  std::unordered_map<EntryId, ValueId> loads_;
  std::unordered_map<const ir::Polynomial*, ValueId> sizes_;
  /// That of the sizes, which may be pinned while the recording is paused.
  ir::ShapeEnv* env_ = nullptr;
  /// For what outlives the instruction: stored, appended, returned or given to unknown code.
  Recipe::Writer escaping_;
  std::vector<Escape> escapes_;
  std::vector<at::Tensor> tensors_;
  std::vector<at::Tensor> item_sources_;
  std::vector<py::tuple> operands_of_calls_;
  /// Each tensor that the epilogue reads, with how often ops had written to it by then.
  std::vector<std::tuple<at::Tensor, size_t, Line>> read_late_;
  std::unordered_map<EntryId, Growth> growths_;
  /// The owners of memory that no array may use unless it is a value.
  std::unordered_set<PyObject*> taken_memory_;
  std::unordered_set<PyObject*> forbidden_;
  Running running_;
  size_t arguments_ = 0;

  bool has_used_forbidden_ = false;
  bool has_inherited_ = false;
  /// Whether it has read a lasting array or container, which a later effect could change.
  bool has_read_state_ = false;
  bool has_speculated_ = false;
  bool is_past_custom_op_ = false;
  /// Of those that are not pure, and of those with an effect.
  bool has_late_call_ = false;
  bool has_late_effect_ = false;
  bool has_late_draw_ = false;
  bool has_late_array_write_ = false;
  /// The first late call of unknown code, and what the recording had done by then.
  struct Barrier {
    Line line;
    size_t events;
    uint64_t assignments;
  };
  std::optional<Barrier> barrier_;
};

/// `number` is an int or a float.
ir::Value constant_of(ir::Builder& builder, PyObject* number);

}  // namespace stoker::python
