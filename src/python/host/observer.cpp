#include "python/host/observer.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "capture/recording.h"
#include "capture/sizes.h"
#include "python/guards/arguments.h"
#include "python/guards/taped_calls.h"
#include "python/host/default_device.h"
#include "python/snapshot/sym_ints.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"
#include "support/hash.h"

namespace stoker::python {
namespace {

void append_state(std::vector<driver::NamedTensor>& list,
                  const std::vector<AccessPaths::State>& state) {
  for (const AccessPaths::State& one : state) {
    list.push_back({one.name, THPVariable_Unpack(one.tensor.ptr())});
  }
}

/// None if it leaves the place as it was: whether
/// there is such a write depends on which of two equal objects was there.
std::optional<driver::HostEffect> effect_of(const Snapshot& snapshot, const HostWrite& write,
                                            uint64_t value) {
  const EntryId place = snapshot.place(write.owner, write.accessor);
  if (place != kNoEntry && (snapshot[place].expect != Entry::Expect::kAnything || !write.value) &&
      !snapshot[place].holds_value && !snapshot[place].varies &&
      same_value(snapshot[place].value, write.value.ptr())) {
    return std::nullopt;
  }
  const EntryId id = place == kNoEntry ? write.owner : place;
  return {
      {concat("writes to `", snapshot.name(id), '`'), value, location_of(snapshot[id].touched)}};
}

}  // namespace

Returned invoke_traced(Reader& reader, KeepAlive& keep, PyObject* callable, const Arguments& given,
                       Tracer::Options options) {
  const DynamoPause pause;
  if (!is_inside_trace_function() && !tracing_works()) {
    reader.refuse("stoker cannot follow the instructions of this Python interpreter",
                  "Use a version of CPython that the manual lists.");
  }
  const py::list values = given.list();
  std::vector<Slot> slots;
  for (const py::handle value : values) {
    slots.emplace_back(borrow(value));
  }
  TapeWriter& tape = reader.tape();
  for (EntryId id = 0; tape.follows_state() && id < reader.snapshot().size(); ++id) {
    if (const Accessor place = reader.snapshot()[id].accessor;
        place.kind == Accessor::Kind::kArgument && reader.snapshot()[id].stage == 0) {
      tape.shadow().put(&slots[place.number],
                        tape.adopt(slots[place.number], tape.load_argument(id)));
      values[place.number] = py::handle(slots[place.number].get());
    }
  }
  const Arguments arguments = given.with(values);
  const auto [function, rest] = Invocation(callable, arguments);
  Slot callee(borrow(function));
  pass_arguments(reader, {callee, std::span(slots).last(rest.size()), rest.keywords});
  const Continuation continuation =
      note_call(reader, function, {rest.values, static_cast<size_t>(rest.size())});
  Returned returned;
  {
    const Tracer tracer(reader, keep, continuation, std::move(options));
    returned.object = invoke(callable, arguments);
    if (!tracer.is_installed()) {
      return returned;
    }
  }
  tape.shadow().flight().takes_offers = continuation.kind == Continuation::Kind::kDirect;
  returned.value = tape.shadow().land({}, returned.object.ptr()).value;
  return returned;
}

Observer::Observer(UserFunction& function, PythonCall& call, Guard* model)
    : function_(function),
      call_(call),
      variation_(model == nullptr ? function.variation
                                  : std::make_shared<Variation>(model->variation(call.arguments))) {
}

/// Names start from the module or the `self` that is being called.
void Observer::add_callable() {
  PyObject* callable = function_.callable.ptr();
  if (PyMethod_Check(callable) && !is_constant(PyMethod_GET_SELF(callable))) {
    snapshot_.adopt(PyMethod_GET_SELF(callable), py::str("self").ptr());
  }
  snapshot_.adopt(callable, PyFunction_Check(callable)
                                ? reinterpret_cast<PyFunctionObject*>(callable)->func_qualname
                                : nullptr);
}

void Observer::expect_varying_sizes(driver::Preparation& known) {
  const auto tensors = snapshot_.arguments();
  for (EntryId id = 0; id < snapshot_.size() && !function_.varying_sizes.empty(); ++id) {
    const Entry& entry = snapshot_[id];
    for (const auto& [position, axis] : function_.varying_sizes) {
      if (entry.accessor.kind != Accessor::Kind::kArgument || entry.accessor.number != position) {
        continue;
      }
      if (!axis) {
        variation_->expect_change(snapshot_, id);
      } else if (const auto found = std::ranges::find(tensors, entry.same_as);
                 found != tensors.end()) {
        known.varying_sizes.emplace_back(found - tensors.begin(), *axis);
      }
    }
  }
}

driver::Preparation Observer::prepare() {
  const Arguments& arguments = call_.arguments;
  driver::Preparation known;
  add_arguments(snapshot_, function_.callable.ptr(), arguments);
  if (function_.pure) {
    read_everything(snapshot_);
  } else if (function_.callable) {
    add_callable();
  }
  append_state(known.state, function_.access_paths.follow(snapshot_, arguments));
  for (const auto& [name, weak] : function_.optimizer_state) {
    if (auto tensor = weak.lock()) {
      known.state.push_back({name, at::Tensor(std::move(tensor))});
    }
  }
  for (const EntryId id : snapshot_.arguments()) {
    known.arguments.push_back(THPVariable_Unpack(snapshot_[id].value));
  }
  expect_varying_sizes(known);
  reader_.tape().start(
      {.variation = function_.pure ? nullptr : variation_.get(), .log = &call_.log});

  py::tuple values(arguments.size());
  for (Py_ssize_t position = 0; position < arguments.size(); ++position) {
    values[position] = py::handle(arguments.values[position]);
  }
  const auto leaf = [&](PyObject* object) -> std::optional<Recipe::Piece> {
    const EntryId id = snapshot_.find(object);
    if (id != kNoEntry && snapshot_[id].is_argument) {
      const auto tensors = snapshot_.arguments();
      return {{.kind = Recipe::Kind::kTensor,
               .index = static_cast<int32_t>(std::ranges::find(tensors, id) - tensors.begin())}};
    }
    const bool is_rebuilt = object == values.ptr() || (id != kNoEntry && snapshot_[id].transient &&
                                                       Recipe::can_rebuild(Py_TYPE(object)));
    return is_rebuilt ? std::nullopt : std::optional(Recipe::Piece{.object = object});
  };
  Recipe::Writer(arguments_recipe_, arguments_keep_, leaf).write(values.ptr());
  return known;
}

/// Takes back all that stands in for the user's own code, which goes on from here.
void Observer::end_early(OptimizerScope& optimizers, const capture::Refusal& refusal) {
  has_ended_early_ = true;
  optimizers.finish();
  warnings_.reset();
  // A change that may settle is no obstacle yet.
  std::vector<HostRefusal> refusals = reader_.refusals();
  std::erase_if(refusals, std::mem_fn(&HostRefusal::may_settle));
  call_.note_calls(calls_, refusals);
  descent_ = call_.descend_from_here(refusal);
}

std::unique_ptr<OptimizerGuard> Observer::run() {
  const Arguments& arguments = call_.arguments;
  PyObject* callable = function_.callable.ptr();
  const DeferralScope scope(function_, call_.deferred);
  guard_default_devices(reader_);
  const auto restore_threads = c10::make_scope_exit(capture::restore_multithreading);
  if (function_.pure) {
    call_.result = invoke(callable, arguments);
    return nullptr;
  }
  OptimizerScope optimizers(reader_);
  const auto end_descent = c10::make_scope_exit([this] { descent_.reset(); });
  Returned returned = invoke_traced(
      reader_, scratch_, callable, arguments,
      {.covers = [&](PyFrameObject* frame) { return optimizers.covers(frame); },
       .calls = &calls_,
       .after_early_end = [&](const capture::Refusal& why) { end_early(optimizers, why); }});
  call_.result = std::move(returned.object);
  result_ = returned.value;
  return has_ended_early_ ? nullptr : optimizers.finish();
}

void Observer::write_epilogue(std::span<const HostWrite> writes, driver::Observation& seen) {
  TapeWriter& writer = reader_.tape();
  const Tape& tape = writer.tape();
  reader_.line = {};
  std::string action = "it returns";
  try {
    writer.add_result({call_.result.ptr(), result_});
    // A first call writes more than later ones, as it fills caches.
    seen.result_shape = tape.recipe.hash(tape.result);
    action = "it defers work on";
    for (const py::object& work : call_.deferred) {
      writer.add_deferred(work.ptr());
      seen.effects.push_back({concat("defers work (number ", tape.deferred.size(), ")"),
                              tape.recipe.hash(tape.deferred.back())});
    }
    for (const HostWrite& write : writes) {
      action = concat("it leaves in ", reader_.mention(snapshot_[write.owner].value));
      reader_.line = snapshot_[write.owner].touched;
      if (const auto effect =
              effect_of(snapshot_, write, tape.recipe.hash(writer.add_store(write)))) {
        seen.effects.push_back(*effect);
      }
    }
  } catch (const Recipe::Unbuildable& error) {
    reader_.refuse(concat(action, " ", error.what(), ", which a replay cannot make"),
                   "Use tensors, numbers, strings, containers and plain objects.");
  }
  int host_calls = 0;
  for (const Tape::Instruction& instruction : tape.instructions) {
    if (instruction.effect > Effect::kReadsData) {
      seen.effects.push_back({concat("makes its host call number ", ++host_calls),
                              instruction.operands.size(), location_of(instruction.line)});
    }
  }
}

/// Why the recording cannot stand for later calls, as far as the function's own code goes.
std::optional<HostRefusal> Observer::judge(const Effects& effects, GuardTable& table) {
  const std::optional<HostRefusal>& traced = reader_.refusal();
  if (traced || !effects.refusals.empty()) {
    return traced ? *traced : effects.refusals.front();
  }
  if (!function_.pure && !table.holds_again(call_.arguments)) {
    // A flag that turns on each call leads to a program for each side.
    if (const EntryId id = table.failed(); id != kNoEntry && snapshot_[id].type == &PyBool_Type) {
      return std::nullopt;
    }
    return refusal_of_failed_recheck(snapshot_, table, call_.arguments);
  }
  return std::nullopt;
}

/// What stood in this recording's way may go on the next one's tape.
void Observer::learn(const Effects& effects, std::optional<HostRefusal>& refusal) {
  for (const EntryId id : effects.varying) {
    variation_->note_change(snapshot_, id);
  }
  variation_->begin_recording();
  const auto host_call_around = [&](const HostRefusal& obstacle) {
    return obstacle.may_settle ? nullptr : calls_.host_call_around(obstacle.reason.where.call);
  };
  // One that no host call would remove is enough to refuse the next recording too.
  const std::vector<HostRefusal>& obstacles = reader_.refusals();
  if (std::ranges::all_of(obstacles,
                          [&](auto& one) { return one.may_settle || host_call_around(one); })) {
    for (const HostRefusal& obstacle : obstacles) {
      if (PyObject* code = host_call_around(obstacle);
          code != nullptr && variation_->note_obstacle_in(code)) {
        refusal->may_settle = true;
      }
    }
  }
}

Guard::Forward Observer::describe_forward(KeepAlive& keep) {
  keep(arguments_keep_.list());
  for (PyObject* value : reader_.tape().unpinned_objects()) {
    fresh_.values.push_back(keep(value));
  }
  fresh_.sizes = reader_.tape().held_sizes(keep);
  Guard::Forward forward{.callable = keep(function_.callable),
                         .pure = function_.pure,
                         .arguments = std::move(arguments_recipe_),
                         .positional = call_.arguments.positional,
                         .keywords = keep(call_.arguments.keywords),
                         .default_devices = keep(default_devices()),
                         .fresh = std::move(fresh_)};
  for (EntryId id = 0; id < snapshot_.size(); ++id) {
    // Keeping what holds a call's tensors would keep their graphs.
    const Entry& entry = snapshot_[id];
    if (entry.same_as != id || entry.transient || entry.object_kind == ObjectKind::kTensor ||
        entry.object_kind == ObjectKind::kTuple) {
      continue;
    }
    if (entry.accessor.kind == Accessor::Kind::kReferent) {
      forward.weakly_lasting.emplace_back(keep(snapshot_[entry.owner].value), id);
    } else {
      forward.lasting.emplace(keep(entry.value), id);
    }
  }
  return forward;
}

driver::Observation Observer::observe() {
  driver::Observation seen;
  KeepAlive& keep = keep_;
  warnings_.emplace(keep);
  std::unique_ptr<OptimizerGuard> optimizers = run();
  if (has_ended_early_) {
    return {.replayability = replayability_of(reader_.refusal())};
  }
  WarningEvents warnings = std::move(warnings_.value()).finish();
  warnings_.reset();
  const Effects effects = function_.pure ? Effects() : find_effects(snapshot_);

  write_epilogue(effects.writes, seen);
  const auto is_differentiable = [](const Entry& entry) {
    return entry.object_kind == ObjectKind::kTensor && has_history(entry.value);
  };
  const bool has_backward =
      c10::GradMode::is_enabled() &&
      (std::ranges::any_of(reader_.tape().tensors(), &at::Tensor::requires_grad) ||
       std::ranges::any_of(snapshot_.entries(), is_differentiable));
  Tape tape = reader_.tape().finish(has_backward);
  keep(reader_.tape().keep().list());
  seen.results.assign(reader_.tape().tensors().begin(), reader_.tape().tensors().end());
  call_.values = reader_.tape().recorded_values();

  GuardTable table(snapshot_, call_.arguments, keep);
  std::optional<HostRefusal> refusal = judge(effects, table);
  learn(effects, refusal);
  seen.has_learnt = variation_->lessons() != first_lessons_;
  if (warnings.refusal() && (!refusal || refusal->is_harmless)) {
    refusal = warnings.refusal();
  }
  if (refusal && refusal->may_settle && has_symbols()) {
    // To the policy such calls are all alike, but each size may fill a cache of its own.
    refusal->subject += concat(' ', c10::Join(" ", capture::shape_env()->hints()));
  }
  seen.replayability = replayability_of(refusal);
  std::vector<HostRefusal> refusals = reader_.refusals();
  std::ranges::copy(effects.refusals, std::back_inserter(refusals));
  call_.note_calls(calls_, refusals);
  if (capture::Progress* progress = capture::progress()) {
    progress->guards = snapshot_.size();
  }
  seen.set_saved_tensor_hooks = reader_.set_saved_tensor_hooks;

  append_state(seen.state, function_.access_paths.learn(snapshot_));
  if (optimizers != nullptr) {
    const size_t first = seen.state.size();
    optimizers->list_state(seen.state);
    function_.optimizer_state.clear();
    for (const auto& [name, tensor] : std::span(seen.state).subspan(first)) {
      function_.optimizer_state.emplace_back(name, tensor.getIntrusivePtr());
    }
  }

  std::optional<Guard::Forward> forward;
  if (has_backward) {
    forward = describe_forward(keep);
  }
  const auto arguments = snapshot_.arguments();
  StatePaths paths(snapshot_, keep);
  std::vector<EntryId> written;
  for (EntryId id = 0; reader_.wrote_before_custom_op && id < snapshot_.size(); ++id) {
    if (snapshot_[id].written) {
      written.push_back(id);
    }
  }
  std::vector<Guard::LatestNumber> numbers;
  for (const ValueId id : tape.loads[0]) {
    EntryId root = tape.instructions[id].entry;
    const Entry& entry = snapshot_[root];
    while (snapshot_[root].owner != kNoEntry) {
      root = snapshot_[root].owner;
    }
    if (entry.object_kind == ObjectKind::kConstant &&
        snapshot_[root].accessor.kind == Accessor::Kind::kArgument) {
      numbers.push_back({id, borrow(entry.value)});
    }
  }
  seen.guard = std::make_shared<Guard>(
      std::make_unique<Guard::Parts>(Guard::Parts{std::move(keep),
                                                  std::move(table),
                                                  {arguments.begin(), arguments.end()},
                                                  std::move(optimizers),
                                                  std::move(tape),
                                                  function_.variation,
                                                  function_.variation->generation(),
                                                  std::move(forward),
                                                  std::move(paths),
                                                  reader_.ran_custom_ops,
                                                  std::move(written),
                                                  std::move(warnings),
                                                  std::move(numbers)}));
  return seen;
}

}  // namespace stoker::python
