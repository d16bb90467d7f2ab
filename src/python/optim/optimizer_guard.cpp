#include "python/optim/optimizer_guard.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "capture/recording.h"
#include "python/cpython/objects.h"
#include "python/snapshot/accessor.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using optim::Hyper;

bool is_beta(Hyper hyper) { return hyper == Hyper::beta1 || hyper == Hyper::beta2; }

/// Whether the stock code takes another path when the hyperparameter is zero.
bool zero_is_special(Hyper hyper) {
  return hyper == Hyper::weight_decay || hyper == Hyper::momentum;
}

/// Outside this range the stock code takes yet another path, or divides by zero.
bool is_in_range(Hyper hyper, double number) {
  return is_beta(hyper) ? number < 1 : !zero_is_special(hyper) || number >= 0;
}

std::optional<double> as_number(PyObject* object) {
  if (object == nullptr || !(PyFloat_Check(object) || PyLong_Check(object) ||
                             std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy."))) {
    return std::nullopt;
  }
  const double number = PyFloat_AsDouble(object);
  if (number == -1 && PyErr_Occurred()) {
    clear_error_of(PyExc_Exception);
    return std::nullopt;
  }
  return number;
}

/// Borrowed; null if the group lacks it.
PyObject* hyper_in(py::handle group, Hyper hyper) {
  PyObject* found = PyDict_GetItemString(group.ptr(), key_of(hyper));
  if (found == nullptr || !is_beta(hyper)) {
    return found;
  }
  const bool is_pair =
      (PyTuple_Check(found) || PyList_Check(found)) && PySequence_Fast_GET_SIZE(found) == 2;
  return is_pair ? PySequence_Fast_ITEMS(found)[hyper == Hyper::beta1 ? 0 : 1] : nullptr;
}

/// The hyperparameter, which is a number, as a value of the tape if it may differ in a replay.
Operand load_hyper(Reader& reader, py::handle group, Hyper hyper, const std::string& group_name) {
  static PyObject* const get_item = imported("operator", "getitem");
  TapeWriter& tape = reader.tape();
  const EntryId id = reader.snapshot().adopt(group.ptr(), py::str(group_name).ptr());
  const Operand found =
      tape.load_varying(group.ptr(), id, Accessor::item(reader.keep(py::str(key_of(hyper)))));
  if (!is_beta(hyper)) {
    return found;
  }
  const int index = hyper == Hyper::beta1 ? 0 : 1;
  if (found.is_value()) {
    return tape.compute({.operands = {{get_item}, found, {reader.keep(py::int_(index))}}});
  }
  reader.use(found.object, Depth::kLength);
  return tape.load_varying(found.object, reader.find(found.object), Accessor::index(index));
}

/// Brings the number into the program, with guards on the path that the stock code takes for it.
at::Tensor carry(Reader& reader, const Operand& number, Hyper hyper, const std::string& name) {
  static PyObject* const less = imported("operator", "lt");
  static PyObject* const equal = imported("operator", "eq");
  TapeWriter& tape = reader.tape();
  if (!number.is_value() || !tape.can_reach_ops(number.value)) {
    tape.shadow().pin(number);
    return at::scalar_tensor(as_number(number.object).value(), at::kDouble);
  }
  const auto guard = [&](PyObject* function, ir::ScalarOp op, int bound) {
    tape.shadow().pin(tape.compute(
        {.operands = {{function}, number, {reader.keep(py::int_(bound))}}, .scalar = op}));
  };
  const size_t first = tape.tape().instructions.size();
  if (is_beta(hyper) || zero_is_special(hyper)) {
    guard(less, ir::ScalarOp::Lt, is_beta(hyper) ? 1 : 0);
  }
  if (zero_is_special(hyper)) {
    guard(equal, ir::ScalarOp::Eq, 0);
  }
  const at::Tensor tensor = tape.tensor_of(number.value);
  tape.label(first, name);
  return tensor.to(at::kDouble);
}

/// Whether torch chooses its `foreach` kernels, as it does for a device unless the group says
/// which.
bool defaults_to_foreach(const py::dict& group, const py::list& parameters) {
  const auto is_unset = [&](const char* key) {
    return !group.contains(key) || group[key].is_none();
  };
  if (!is_unset("foreach") || !is_unset("fused") || parameters.empty()) {
    return false;
  }
  const capture::Pause pause;
  static const py::handle choose =
      imported("torch.optim.optimizer", "_default_to_fused_or_foreach");
  return py::tuple(choose(parameters, /*differentiable=*/false))[1].cast<bool>();
}

bool has_plain_containers(py::handle optimizer) {
  const py::dict attributes = optimizer.attr("__dict__");
  for (const char* name : {"param_groups", "state"}) {
    if (!attributes.contains(name) || py::hasattr(py::type::handle_of(optimizer), name)) {
      return false;
    }
  }
  const py::object groups = attributes["param_groups"];
  if (!PyDict_Check(py::object(attributes["state"]).ptr()) || !PyList_CheckExact(groups.ptr())) {
    return false;
  }
  for (const py::handle group : groups) {
    PyObject* parameters =
        PyDict_CheckExact(group.ptr()) ? PyDict_GetItemString(group.ptr(), "params") : nullptr;
    if (parameters == nullptr || !PyList_CheckExact(parameters)) {
      return false;
    }
    for (const py::handle parameter : py::handle(parameters)) {
      if (!THPVariable_CheckExact(parameter.ptr())) {
        return false;
      }
    }
  }
  return true;
}

/// The entry for a place that the function's own code has touched, or null.
const Entry* entry_at(const Snapshot& snapshot, py::handle container, const Accessor& accessor) {
  const EntryId owner = snapshot.find(container.ptr());
  const EntryId place = owner == kNoEntry ? kNoEntry : snapshot.place(owner, accessor);
  return place == kNoEntry ? nullptr : &snapshot[place];
}

/// Whether the place holds something else than before the call.
bool was_replaced(const Snapshot& snapshot, py::handle container, const Accessor& accessor) {
  const Entry* entry = entry_at(snapshot, container, accessor);
  return entry != nullptr && !same_value(entry->value, accessor.read(container.ptr()));
}

/// Whether the function has written to the place, if only what was there. A native method such as
/// `update` shows only by a change, but then what was there is guarded.
bool was_set(const Snapshot& snapshot, py::handle container, const Accessor& accessor) {
  const Entry* entry = entry_at(snapshot, container, accessor);
  return entry != nullptr && (entry->written || was_replaced(snapshot, container, accessor));
}

}  // namespace

bool OptimizerAssumptions::Entry::holds() const {
  Py_ssize_t next = position;
  PyObject* found_key = nullptr;
  PyObject* found = nullptr;
  if (!PyDict_Next(dict.ptr(), &next, &found_key, &found) || found_key != key.ptr()) {
    found = Accessor::item(key.ptr()).read(dict.ptr());
  }
  return found == value.ptr();
}

bool OptimizerAssumptions::Contents::holds() const {
  const std::span now(PySequence_Fast_ITEMS(list.ptr()), PyList_GET_SIZE(list.ptr()));
  return std::ranges::equal(now, items, {}, {}, [](const py::object& item) { return item.ptr(); });
}

std::optional<OptimizerAssumptions> OptimizerAssumptions::of(py::handle optimizer,
                                                             std::string name) {
  if (!has_plain_containers(optimizer)) {
    return std::nullopt;
  }
  return OptimizerAssumptions(optimizer, std::move(name));
}

OptimizerAssumptions::OptimizerAssumptions(py::handle optimizer, std::string name)
    : optimizer_(borrow(optimizer)), name_(std::move(name)) {
  const py::list groups =
      assume_entry(optimizer.attr("__dict__"), intern("param_groups"), name_ + ".param_groups");
  assume_contents(groups, name_ + ".param_groups");
  for (size_t index = 0; index < groups.size(); ++index) {
    const std::string where = concat(name_, ".", index, ".params");
    const py::list parameters = assume_entry(groups[index], intern("params"), where);
    assume_contents(parameters, where);
    for (const py::handle parameter : parameters) {
      numbers_.try_emplace(parameter.ptr(), numbers_.size());
      state_.emplace_back("", parameter);
    }
  }
}

/// Returns the value, which is null if there is none. The search starts at position `from`.
py::object OptimizerAssumptions::assume_entry(py::handle dict, py::handle key, std::string name,
                                              Py_ssize_t from) {
  py::object value = borrow(Accessor::item(key.ptr()).read(dict.ptr()));
  Py_ssize_t position = 0;
  PyObject* found = nullptr;
  for (Py_ssize_t next = from; PyDict_Next(dict.ptr(), &next, &found, nullptr);) {
    if (found == key.ptr()) {
      position = next - 1;
      break;
    }
  }
  entries_.push_back({borrow(dict), borrow(key), value, position, std::move(name)});
  return value;
}

void OptimizerAssumptions::assume_contents(py::handle list, std::string name) {
  Contents& contents = contents_.emplace_back(Contents{borrow(list), {}, std::move(name)});
  for (const py::handle item : list) {
    contents.items.push_back(borrow(item));
  }
}

optim::Flags OptimizerAssumptions::read_flags(Reader& reader, const StockStep& step,
                                              const py::dict& group, const std::string& name) {
  std::unordered_map<std::string_view, py::object> options;
  for (const py::object& key : step.options()) {
    if (!group.contains(key)) {
      continue;
    }
    const py::object value = options[text_of(key.ptr())] = group[key];
    if (was_set(reader.snapshot(), group, Accessor::item(key.ptr()))) {
      Shadow& shadow = reader.tape().shadow();
      shadow.pin({value.ptr(), shadow.at(group.ptr(), Accessor::item(key.ptr()))});
      reader.use(value.ptr(), Depth::kDeep);
    } else {
      assume_entry(group, key, concat(name, ".", text_of(key.ptr())));
    }
  }
  const auto flag = [&](std::string_view key) {
    return options.contains(key) && py::bool_(options[key]);
  };
  return {.maximize = flag("maximize"),
          .decoupled_decay = flag("decoupled_weight_decay"),
          .nesterov = flag("nesterov"),
          .amsgrad = flag("amsgrad"),
          .centered = flag("centered"),
          .foreach = flag("foreach"),
          .fused = flag("fused")};
}

std::optional<std::string> OptimizerAssumptions::read_hypers(Reader& reader,
                                                             const optim::Rule& rule,
                                                             const py::dict& group, size_t index,
                                                             optim::GroupSettings& settings) {
  for (const Hyper hyper : rule.hypers) {
    const std::string name = concat(name_, ".", index, ".", name_of(hyper));
    if (const auto number = as_number(hyper_in(group, hyper));
        number && is_in_range(hyper, *number)) {
      const Operand loaded =
          load_hyper(reader, group, hyper, concat(name_, ".param_groups[", index, ']'));
      settings.hyper[hyper] = carry(reader, loaded, hyper, name);
      settings.flags.decays |= hyper == Hyper::weight_decay && *number != 0;
      settings.flags.has_momentum |= hyper == Hyper::momentum && *number != 0;
    } else if (const auto tensor = read_tensor_hyper(reader, group, hyper, name)) {
      settings.hyper[hyper] = *tensor;
    } else {
      return concat("a ", name_of(hyper), " that is not a plain number in its usual range");
    }
  }
  return std::nullopt;
}

std::optional<std::string> OptimizerAssumptions::read_scaler(optim::GroupSettings& settings) const {
  const std::array fields{&settings.grad_scale, &settings.found_inf};
  for (size_t i = 0; i < fields.size(); ++i) {
    const py::object value = py::getattr(optimizer_, kScalerAttributes[i], py::none());
    if (value.is_none()) {
      continue;
    }
    if (!settings.flags.fused || !THPVariable_CheckExact(value.ptr()) ||
        THPVariable_Unpack(value.ptr()).numel() != 1) {
      return concat("a `", kScalerAttributes[i], "` that is not one number for a fused kernel");
    }
    *fields[i] = THPVariable_Unpack(value.ptr());
  }
  return std::nullopt;
}

/// For a hyperparameter that the user gives as a tensor. None if it is no such thing.
std::optional<at::Tensor> OptimizerAssumptions::read_tensor_hyper(Reader& reader,
                                                                  const py::dict& group,
                                                                  Hyper hyper,
                                                                  const std::string& name) {
  PyObject* object = hyper_in(group, hyper);
  if (object == nullptr || !THPVariable_CheckExact(object) || zero_is_special(hyper) ||
      THPVariable_Unpack(object).numel() != 1) {
    return std::nullopt;
  }
  const py::str key(key_of(hyper));
  const py::object holder = group[key];
  if (was_set(reader.snapshot(), group, Accessor::item(key.ptr())) ||
      (PyList_Check(holder.ptr()) &&
       was_set(reader.snapshot(), holder, Accessor::index(hyper == Hyper::beta1 ? 0 : 1)))) {
    reader.use(holder.ptr(), Depth::kDeep);
  } else {
    assume_entry(group, key, name);
    if (PyList_Check(holder.ptr())) {
      assume_contents(holder, name);
    }
    state_.emplace_back(name, object);
  }
  return THPVariable_Unpack(object).reshape({}).to(at::kDouble);
}

/// SGD makes its momentum in the first update. Made ahead, it is state like any other.
void OptimizerAssumptions::make_momentum(const py::dict& group, const py::list& keys,
                                         std::span<optim::Parameter> parameters) {
  const capture::Pause pause;
  // Without dampening the first step is like any other, so the first two recordings agree.
  const bool is_damped = as_number(PyDict_GetItemString(group.ptr(), "dampening")) != 0;
  std::unordered_set<PyObject*> made;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const py::object key = keys[i];
    const py::dict state = optimizer_.attr("state")[key];
    if (!state.contains("momentum_buffer") || state["momentum_buffer"].is_none()) {
      state["momentum_buffer"] = checked(THPVariable_Wrap(at::zeros_like(parameters[i].grad)));
      made.insert(key.ptr());
      parameters[i].undamped = is_damped;
    } else {
      // Torch finds no momentum either time for a parameter that is listed twice.
      parameters[i].undamped = made.contains(key.ptr());
    }
  }
}

std::optional<std::string> OptimizerAssumptions::read_state(const Snapshot& snapshot,
                                                            const optim::Rule& rule,
                                                            const optim::Flags& flags,
                                                            py::handle key,
                                                            optim::Parameter& parameter) {
  std::vector<std::pair<const char*, at::Tensor*>> wanted;
  for (size_t i = 0; i < rule.buffers.size(); ++i) {
    if (rule.needs(flags)[i]) {
      wanted.emplace_back(rule.buffers[i], &parameter.buffers[i]);
    }
  }
  if (rule.counts_steps()) {
    wanted.emplace_back("step", &parameter.counters.step);
  }
  if (rule.has_mu_product()) {
    wanted.emplace_back("mu_product", &parameter.counters.mu_product);
  }
  if (wanted.empty()) {
    return std::nullopt;
  }
  const std::string name = concat(name_, ".state.", numbers_[key.ptr()]);
  const py::object state = assume_entry(optimizer_.attr("state"), key, name, state_position_);
  state_position_ = entries_.back().position;
  if (!state || !PyDict_Check(state.ptr())) {
    return "state that is not a dict";
  }
  for (const auto& [field, tensor] : wanted) {
    const py::object value = assume_entry(state, intern(field), name + "." + field);
    if (!value || !THPVariable_CheckExact(value.ptr())) {
      return concat("a '", field, "' in its state that is not a plain tensor");
    }
    *tensor = THPVariable_Unpack(value.ptr());
    state_.emplace_back(entries_.back().name, value);
    const bool is_counter =
        tensor == &parameter.counters.step || tensor == &parameter.counters.mu_product;
    parameter.counts_alone |= is_counter && snapshot.find(value.ptr()) != kNoEntry;
  }
  return std::nullopt;
}

std::optional<std::string> OptimizerAssumptions::update(Reader& reader, const StockStep& step,
                                                        const py::dict& group,
                                                        const py::list& parameters) {
  const optim::Rule& rule = step.rule();
  const std::vector<py::object>& groups = contents_.front().items;
  const auto place = std::ranges::find_if(groups, [&](const auto& item) { return item.is(group); });
  if (place == groups.end() || changed_container()) {
    return "parameter groups or state that it has just changed";
  }
  const size_t index = place - groups.begin();
  optim::GroupSettings settings{.flags =
                                    read_flags(reader, step, group, concat(name_, ".", index))};
  if (auto obstacle = read_hypers(reader, rule, group, index, settings)) {
    return obstacle;
  }
  if (auto obstacle = read_scaler(settings)) {
    return obstacle;
  }
  settings.flags.foreach |= defaults_to_foreach(group, parameters);

  std::vector<optim::Parameter> updated;
  StockStep::Comparison stock;
  for (std::optional<at::Device> compared; const py::handle object : parameters) {
    const at::Tensor& value = THPVariable_Unpack(object.ptr());
    if (auto obstacle = obstacle_in(updated.emplace_back(optim::Parameter{value, value.grad()}))) {
      return obstacle;
    }
    if (std::exchange(compared, value.device()) != value.device()) {
      stock = step.compare(group, settings.flags, value.device());
    }
    if (stock.obstacle) {
      return stock.obstacle;
    }
    if (!stock.bumps_version) {
      updated.back().value = value.variable_data();
    }
  }
  // A patched kernel runs even if it has nothing to update.
  if (auto patched = updated.empty() ? step.patched_kernel() : std::nullopt) {
    return patched;
  }
  if (rule.name == "SGD" && settings.flags.has_momentum) {
    make_momentum(group, parameters, updated);
  }
  assume_entry(optimizer_.attr("__dict__"), intern("state"), name_ + ".state");
  for (size_t i = 0; i < updated.size(); ++i) {
    const py::object object = parameters[i];
    if (auto obstacle = read_state(reader.snapshot(), rule, settings.flags, object, updated[i])) {
      return obstacle;
    }
    if (auto obstacle = obstacle_in(updated[i])) {
      return obstacle;
    }
  }
  if ((settings.flags.foreach || settings.flags.fused) &&
      optim::count_distinct(updated) < updated.size()) {
    return "a foreach or fused kernel and a parameter that is listed twice";
  }
  updater_.update(rule, settings, std::move(updated));
  return std::nullopt;
}

std::optional<std::string> OptimizerAssumptions::changed_container() const {
  for (const Entry& entry : entries_) {
    if (!entry.holds()) {
      return entry.name + " was replaced";
    }
  }
  for (const Contents& contents : contents_) {
    if (!contents.holds()) {
      return concat(contents.name, " had ", contents.items.size(), " items and now has ",
                    py::len(contents.list), " that are not the same");
    }
  }
  return std::nullopt;
}

std::optional<std::string> OptimizerAssumptions::first_change() const {
  if (auto change = changed_container()) {
    return change;
  }
  if (!updater_.counters_agree()) {
    return "the step counts of " + name_ + "'s parameters are no longer equal";
  }
  return std::nullopt;
}

std::optional<std::string> OptimizerAssumptions::change_in_call(const Snapshot& snapshot) const {
  // A new group would not be the one that a replay reads its hyperparameters from.
  const Entry& attribute = entries_.front();
  const Contents& groups = contents_.front();
  bool has_new_group = was_replaced(snapshot, attribute.dict, Accessor::item(attribute.key.ptr()));
  for (Py_ssize_t index = 0; index < std::ssize(groups.items); ++index) {
    has_new_group |= was_replaced(snapshot, groups.list, Accessor::index(index));
  }
  if (has_new_group) {
    return groups.name + " was replaced";
  }
  return changed_container();
}

void OptimizerAssumptions::finish(Snapshot& snapshot) const {
  if (const auto change = change_in_call(snapshot)) {
    capture::refuse(
        {.cause = *change + " during the call",
         .remedy = "Change the optimizer outside the function, or through stoker.defer."});
    return;
  }
  // Where the function's code reached these objects, or a group, it must reach the very same again.
  for (const Entry& entry : entries_) {
    if (const EntryId id = snapshot.find(entry.value.ptr());
        id != kNoEntry && snapshot[id].object_kind != ObjectKind::kTensor) {
      snapshot.pin(id);
    }
  }
  for (const py::object& group : contents_.front().items) {
    snapshot.adopt(group.ptr(), py::str(contents_.front().name + "[...]").ptr());
  }
}

void OptimizerAssumptions::list_state(std::vector<driver::NamedTensor>& state) const {
  for (const auto& [name, tensor] : state_) {
    state.push_back({name, THPVariable_Unpack(tensor.ptr())});
  }
}

int OptimizerAssumptions::traverse(visitproc visit, void* arg) const {
  Py_VISIT(optimizer_.ptr());
  for (const Entry& entry : entries_) {
    Py_VISIT(entry.dict.ptr());
    Py_VISIT(entry.key.ptr());
    Py_VISIT(entry.value.ptr());
  }
  for (const Contents& contents : contents_) {
    Py_VISIT(contents.list.ptr());
    for (const py::object& item : contents.items) {
      Py_VISIT(item.ptr());
    }
  }
  return 0;
}

}  // namespace stoker::python
