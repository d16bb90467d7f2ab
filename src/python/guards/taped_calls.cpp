#include "python/guards/taped_calls.h"

#include <algorithm>

#include "capture/host_work.h"
#include "capture/runtime_scalars.h"
#include "python/guards/call_kinds.h"
#include "python/guards/exposure.h"
#include "python/guards/followed_sequences.h"
#include "python/guards/lending.h"
#include "python/guards/native_rule.h"
#include "python/guards/size_lending.h"
#include "python/guards/tracer.h"
#include "python/guards/warnings.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

/// Whether it is the native `apply` of a custom function whose `forward` takes a context.
bool passes_context_first(PyObject* callable) {
  static PyObject* const setup = intern("setup_context");
  static PyTypeObject* const base =
      as_type(imported_already("torch.autograd.function", "Function"));
  PyObject* owner = PyCFunction_Check(callable) ? PyCFunction_GET_SELF(callable) : nullptr;
  return owner != nullptr && PyType_Check(owner) && PyType_IsSubtype(as_type(owner), base) != 0 &&
         Native::of(callable).name.ends_with(".apply") &&
         _PyType_Lookup(as_type(owner), setup) == _PyType_Lookup(base, setup);
}

/// The position that the first argument has in the Python function that the call runs, if it surely
/// runs one and nothing else looks at the arguments.
std::optional<Py_ssize_t> first_parameter(PyObject* callable) {
  static PyObject* const call = intern("__call__");
  if (PyFunction_Check(callable)) {
    return 0;
  }
  if (passes_context_first(callable)) {
    return 1;
  }
  PyObject* method = PyMethod_Check(callable) ? PyMethod_GET_FUNCTION(callable)
                                              : _PyType_Lookup(Py_TYPE(callable), call);
  PyTypeObject* base = PyType_Check(callable) ? native_base(as_type(callable)) : nullptr;
  return (method != nullptr && PyFunction_Check(method)) || base == &PyBaseObject_Type ||
                 is_named_tuple(callable)
             ? std::optional(1)
             : std::nullopt;
}

/// For the native functions that only move their arguments, or look at their classes. Returns
/// whether it has seen to the values among them.
bool carry_through(TapeWriter& tape, const Callee& callee) {
  Shadow& shadow = tape.shadow();
  Shadow::Flight& flight = shadow.flight();
  const std::string_view method = callee.method();
  const auto copy_items = [&](PyObject* source) {
    tape.spare(source);
    std::ranges::copy(shadow.places_of(source), std::back_inserter(flight.items));
  };
  if (is_one_of(callee.name, "builtins.callable builtins.isinstance torch.result_type") ||
      (callee.name == "builtins.type" && callee.operands.size() == 1) ||
      method.starts_with("_has_torch_function")) {
    for (const Operand& operand : callee.operands) {
      tape.use_class(operand);
    }
    if (method.starts_with("_has") && callee[0] != nullptr) {
      flight.spared.push_back(callee[0]);
    }
    return true;
  }
  if (callee.name == "builtins.list.append" && callee.operands.size() == 2 &&
      !tape.is_lasting(callee[0]) && PyList_Check(callee[0])) {
    if (tape.needs_shadow(callee.operands[1])) {
      shadow.put(callee[0], Accessor::index(Py_SIZE(callee[0])), callee.operands[1]);
    }
    return true;
  }
  if (callee.name == "builtins.dict" && callee.positional() == 0 &&
      callee.callable == as_object(&PyDict_Type)) {
    for (size_t index = 0; index < callee.operands.size(); ++index) {
      if (tape.needs_shadow(callee.operands[index])) {
        flight.items.emplace_back(Accessor::item(callee.keyword_of(index)), callee.operands[index]);
      }
      flight.spared.push_back(callee.operands[index].object);
    }
    return true;
  }
  const bool copies =
      is_one_of(callee.name, "builtins.list builtins.tuple builtins.tuple.__new__") ||
      (callee.name == "torch.Size" && tape.holds_sizes(callee[0]));
  if (copies && !callee.operands.empty() && !callee.operands.back().is_value() &&
      is_plain_sequence(callee.operands.back().object)) {
    copy_items(callee.operands.back().object);
    return true;
  }
  if (callee.operands.size() == 1 && callee[0] != nullptr && PyDict_CheckExact(callee[0]) &&
      tape.holds_sizes(callee[0])) {
    if (is_one_of(callee.name, "builtins.dict builtins.dict.copy")) {
      copy_items(callee[0]);
    } else if (is_one_of(callee.name, "builtins.list builtins.tuple")) {
      flight.spared.push_back(callee[0]);  // These take only its keys.
    }
  }
  if (is_one_of(method, "__setattr__ __setitem__ setattr") && callee.operands.size() == 3 &&
      !(method == "__setitem__" && is_tensor(callee.operands[0].object))) {
    shadow.pin(callee.operands[0]);
    shadow.pin(callee.operands[1]);
    if (tape.needs_shadow(callee.operands[2])) {
      flight.passed.push_back({.operand = callee.operands[2],
                               .position = callee.name == "builtins.setattr" ? 2 : -1,
                               .may_be_stored = true});
    }
    return true;
  }
  if (callee.owner() == "builtins.dict" && is_one_of(method, "items keys values") &&
      callee[0] != nullptr) {
    // The view shows the dictionary's shadows, to whatever goes on to use it.
    flight.spared.push_back(callee[0]);
  }
  if (callee.name == "builtins.locals") {
    shadow.pin_variables();
  }
  return false;
}

std::optional<Callee> callee_of(TapeWriter& tape, const CallSite& site) {
  static PyObject* const call = intern("__call__");
  PyObject* self = PyMethod_Check(site.callable) ? PyMethod_Self(site.callable) : nullptr;
  PyObject* function = self == nullptr ? site.callable : PyMethod_Function(site.callable);
  Callee callee{.callable = site.callable, .keywords = site.keywords};
  if (PyFunction_Check(function)) {
    callee.code = PyFunction_GET_CODE(function);
    const std::string_view module =
        text_of(PyDict_GetItemString(PyFunction_GET_GLOBALS(function), "__name__"));
    if (!tape.follows_state() ||
        !(is_one_of(module, "json logging queue random") || module.starts_with("numpy.") ||
          tape.options().variation->is_host_call(callee.code))) {
      return std::nullopt;
    }
    callee.name =
        concat(module, '.', text_of(reinterpret_cast<PyCodeObject*>(callee.code)->co_name));
  } else if (first_parameter(function) || override_of(Py_TYPE(function), call) != nullptr ||
             PyCallable_Check(function) == 0) {
    return std::nullopt;
  } else {
    Native native = Native::of(function);
    callee.is_listed = rule_for(native) != nullptr;
    callee.name = std::move(native.name);
    if (self != nullptr && native.self != nullptr) {
      return std::nullopt;
    }
    self =
        self != nullptr || native.self == nullptr || PyType_Check(native.self) ? self : native.self;
  }
  if (self != nullptr) {
    callee.is_bound = true;
    callee.operands.push_back(tape.operand_of(self));
  }
  for (Slot& slot : site.arguments) {
    callee.operands.push_back(tape.operand_at(slot));
  }
  return callee;
}

/// Lends the values among the arguments, and in their lists, if the callee is an op. Returns
/// whether it has seen to them all.
bool lend_arguments(Reader& reader, Callee& callee, const CallSite& site) {
  if (!callee.name.starts_with("torch.") || callee.name.starts_with("torch._ops.") ||
      !(reader.tape().has_values() || std::ranges::any_of(callee.operands, &Operand::is_value)) ||
      !is_op_binding(callee.name)) {
    return false;
  }
  const bool is_diverted = std::ranges::any_of(callee.operands, is_diverted_by, &Operand::object);
  if (!is_diverted) {
    lend_sizes(reader, callee, site);
  }
  const std::string op = concat("aten::", callee.method());
  if (!is_diverted && !capture::takes_runtime_scalars(op)) {
    return false;
  }
  std::vector<OpArgument> arguments;
  for (size_t index = 0; index < callee.operands.size(); ++index) {
    PyObject* keyword = callee.keyword_of(index);
    arguments.push_back(
        {callee.operands[index], keyword == nullptr ? static_cast<int>(index) : -1, keyword});
  }
  is_diverted ? pass_to_handler(reader, arguments) : lend_to_op(reader, op, arguments);
  return true;
}

/// A function that makes a call as if from the innermost line that is not the platform's.
py::object make_caller() {
  static const py::handle make = imported("stoker._tape", "caller_at");
  PyFrameObject* frame = PyEval_GetFrame();
  auto held = borrow(reinterpret_cast<PyObject*>(frame));
  for (py::object outer = held; !outer.is_none(); outer = outer.attr("f_back")) {
    if (owner_of(Frame(reinterpret_cast<PyFrameObject*>(outer.ptr())).code()) !=
        CodeOwner::kPlatform) {
      held = std::move(outer);
      break;
    }
  }
  return make(held);
}

}  // namespace

Continuation begin_taped_call(Reader& reader, TapedCall call, Slot& slot) {
  static const py::handle stand_in = imported("stoker._tape", "Logged");
  TapeWriter& tape = reader.tape();
  if (const std::optional<Operand> folded = tape.fold(call)) {
    if (folded->is_value()) {
      tape.shadow().flight().ints.emplace_back(Shadow::Flight::kWhole, folded->value);
    }
    return kDirect;
  }
  call.is_in_try =
      (call.scalar ? ir::may_raise(*call.scalar) : !call.is_total) && Tracer::is_in_try();
  if (!call.scalar && call.effect != Effect::kChangesContainer && ops_are_recorded()) {
    call.caller = make_caller();
  }
  const HostLog::Call* logged = tape.begin_call(call);
  if (!call.scalar) {
    struct Scope {
      capture::HostWork unrecorded;
      WarningWatch::Pause unwatched;
    };
    tape.shadow().flight().scope = std::make_shared<Scope>();
  }
  if (logged != nullptr) {
    const py::cpp_function outcome(
        [result = logged->result, error = logged->error, is_own = logged->is_own_array] {
          return HostLog::Call{.result = result, .error = error, .is_own_array = is_own}.outcome();
        });
    // The call's operands are borrowed.
    reader.keep(slot.replace(stand_in(outcome)));
  }
  return kNative;
}

std::optional<Continuation> follow_call(Reader& reader, const CallSite& site) {
  TapeWriter& tape = reader.tape();
  Shadow& shadow = tape.shadow();
  std::optional<Callee> callee = callee_of(tape, site);
  const auto take_all = [&] {
    for (Slot& slot : site.arguments) {
      shadow.take(&slot);
    }
  };
  if (callee && !expose_sizes(reader, *callee, site.callable)) {
    if (std::optional<TapedCall> call = as_taped_call(tape, *callee)) {
      take_all();
      const bool is_static = callee->name == "builtins.len" && callee->operands[0].is_value() &&
                             tape.has_static_shape(callee->operands[0]);
      return is_static ? kNative : begin_taped_call(reader, std::move(*call), site.callable);
    }
    if (follow_list_method(reader, *callee)) {
      take_all();
      return kDirect;
    }
    if (callee->code == nullptr &&
        (carry_through(tape, *callee) || lend_arguments(reader, *callee, site))) {
      take_all();
      return std::nullopt;
    }
    shadow.flight().takes_offers = callee->name != "builtins.hasattr";
    expose_values(tape, *callee, site.callable);
  }
  pass_arguments(reader, site);
  return std::nullopt;
}

void pass_arguments(Reader& reader, const CallSite& site) {
  Shadow& shadow = reader.tape().shadow();
  const std::optional<Py_ssize_t> first =
      shadow.has_slots() ? first_parameter(site.callable) : std::nullopt;
  const Py_ssize_t positional =
      std::ssize(site.arguments) - (site.keywords == nullptr ? 0 : Py_SIZE(site.keywords));
  PyObject* function =
      PyMethod_Check(site.callable) ? PyMethod_Function(site.callable) : site.callable;
  shadow.flight().calls_function = first && PyFunction_Check(function);
  for (Py_ssize_t index = 0; shadow.has_slots() && index < std::ssize(site.arguments); ++index) {
    if (const Operand operand = shadow.take(&site.arguments[index]); operand.is_value() && first) {
      PyObject* keyword =
          index < positional ? nullptr : PyTuple_GET_ITEM(site.keywords, index - positional);
      shadow.flight().passed.push_back({operand, *first + index, reader.keep(keyword)});
    } else {
      shadow.pin(operand);
    }
  }
}

}  // namespace stoker::python
