#include "python/guards/call_kinds.h"

#include <algorithm>
#include <array>

#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using ir::ScalarOp;

/// Beyond this, a container is guarded and not searched.
constexpr size_t kMostItemsSurveyed = 100'000;

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [name](auto start) { return name.starts_with(start); });
}

using Taped = std::optional<TapedCall>;

// Functions of data.

struct ScalarFunction {
  std::string_view name;
  ScalarOp op;
};

constexpr auto kScalarFunctions = std::to_array<ScalarFunction>({
    {"builtins.abs", ScalarOp::Abs},       {"builtins.bool", ScalarOp::Truth},
    {"builtins.float", ScalarOp::Float},   {"builtins.int", ScalarOp::Int},
    {"builtins.max", ScalarOp::Max},       {"builtins.min", ScalarOp::Min},
    {"builtins.pow", ScalarOp::Pow},       {"builtins.round", ScalarOp::Round},
    {"math.ceil", ScalarOp::Ceil},         {"math.cos", ScalarOp::Cos},
    {"math.exp", ScalarOp::Exp},           {"math.floor", ScalarOp::Floor},
    {"math.isfinite", ScalarOp::IsFinite}, {"math.isinf", ScalarOp::IsInf},
    {"math.isnan", ScalarOp::IsNan},       {"math.log", ScalarOp::Log},
    {"math.log10", ScalarOp::Log10},       {"math.log1p", ScalarOp::Log1p},
    {"math.log2", ScalarOp::Log2},         {"math.sin", ScalarOp::Sin},
    {"math.sqrt", ScalarOp::Sqrt},         {"math.tanh", ScalarOp::Tanh},
    {"math.trunc", ScalarOp::Int},
});

Taped as_pure_function(TapeWriter& tape, const Callee& callee) {
  const auto* scalar = std::ranges::find(kScalarFunctions, callee.name, &ScalarFunction::name);
  const bool is_math = callee.owner() == "math";
  const bool is_pure = scalar != kScalarFunctions.end() || is_math ||
                       is_one_of(callee.owner(), "builtins.str builtins.float builtins.int") ||
                       is_one_of(callee.name, "_bisect.bisect_left _bisect.bisect_right") ||
                       (callee.owner() == "builtins" &&
                        is_one_of(callee.method(), "all any divmod format repr str sum"));
  if (callee.code == nullptr ? !is_pure : callee.name != "json.dumps") {
    return std::nullopt;
  }
  if (const Survey survey = Survey::of(tape, callee.operands); !survey.is_data || !survey.varies) {
    return std::nullopt;
  }
  TapedCall call = callee.as({.has_domain = is_math || callee.name == "builtins.divmod"});
  if (scalar != kScalarFunctions.end() && call.keywords == nullptr &&
      callee.operands.size() == ir::arity(scalar->op)) {
    call.scalar = scalar->op;
  }
  return call;
}

Taped as_slice(TapeWriter& /*tape*/, const Callee& callee) {
  return callee.callable == as_object(&PySlice_Type) && callee.operands.size() <= 3 &&
                 callee.positional() == callee.operands.size() &&
                 std::ranges::any_of(callee.operands, &Operand::is_value) &&
                 std::ranges::all_of(callee.operands, is_constant, &Operand::object)
             ? Taped(callee.as({.is_total = true}))
             : std::nullopt;
}

/// `len`, and the functions that copy a container or an array.
Taped as_function_of_items(TapeWriter& tape, const Callee& callee) {
  if (callee.owner() != "builtins" || callee.operands.size() != 1 || callee[0] == nullptr ||
      !is_one_of(callee.method(), "len list sorted tuple")) {
    return std::nullopt;
  }
  PyObject* container = callee[0];
  if (callee.operands[0].is_value()) {
    return callee.as({});
  }
  if (!tape.is_live(container)) {
    return std::nullopt;
  }
  if (callee.method() == "len") {
    return tape.length_of(container);
  }
  const py::list items = members_of(container);
  const bool holds_numbers =
      items.empty() ? tape.was_taped() : is_constant(py::object(items[0]).ptr());
  return holds_numbers ? Taped(callee.as({})) : std::nullopt;
}

Taped as_change_of_container(TapeWriter& tape, const Callee& callee) {
  const std::string_view method = callee.method();
  if (!is_one_of(callee.owner(), "builtins.list builtins.set collections.deque") ||
      !is_one_of(method, "add append appendleft clear extend pop popleft") ||
      callee[0] == nullptr || !tape.is_live(callee[0])) {
    return std::nullopt;
  }
  // The container is the first operand, even of a bound method.
  Callee unbound = callee;
  unbound.callable = _PyType_Lookup(Py_TYPE(callee[0]), py::str(std::string(method)).ptr());
  unbound.is_bound = false;
  TapedCall call = unbound.as({.effect = Effect::kChangesContainer, .written = callee[0]});
  if (method.starts_with("append")) {
    call.growth = 1;
    call.inserts = true;
  } else if (method.starts_with("pop")) {
    call.growth = -1;
    // A tensor that comes back out is likely to be worked on.
    const bool takes_last = method == "pop" && callee[1] == nullptr;
    if (takes_last && !tape.was_taped() &&
        (size_of(callee[0]) == 0 || PySet_Check(callee[0]) ||
         !is_constant(py::object(py::handle(callee[0])[py::int_(-1)]).ptr()))) {
      return std::nullopt;
    }
    static PyObject* const first = py::int_(0).release().ptr();
    call.index = callee[1] == nullptr ? Operand{first} : callee.operands[1];
  } else if (method == "extend" && (callee[1] == nullptr || !is_container(kind_of(callee[1])) ||
                                    callee[1] == callee[0])) {
    return std::nullopt;
  }
  return call;
}

// NumPy.

/// The array that the call writes to, or null.
PyObject* written_by(const Callee& callee) {
  if (PyObject* out = callee.named("out"); out != nullptr && out != Py_None) {
    return PyTuple_Check(out) && Py_SIZE(out) == 1 ? PyTuple_GET_ITEM(out, 0) : out;
  }
  const std::string_view method = callee.method();
  if (method == "at" || method == "shuffle") {
    return callee[1];
  }
  const bool writes_first =
      callee.owner() == "numpy.ndarray"
          ? is_one_of(method, "fill partition put sort")
          : is_one_of(method, "copyto fill_diagonal place put put_along_axis putmask");
  return writes_first ? callee[0] : nullptr;
}

Taped as_numpy_function(TapeWriter& tape, const Callee& callee) {
  const bool is_dispatched =
      is_one_of(callee.owner(), "numpy._ArrayFunctionDispatcher numpy.ufunc");
  if (!callee.name.starts_with("numpy.") || callee.name.starts_with("numpy.random") ||
      (callee.code == nullptr && !callee.is_listed)) {
    return std::nullopt;
  }
  Callee function = callee;
  if (is_dispatched && callee.method() == "__call__") {
    function.name = concat("numpy.", text_of(py::getattr(callee[0], "__name__").ptr()));
    function.operands.erase(function.operands.begin());
    function.is_bound = false;
  }
  const std::string_view method = function.method();
  const auto data = std::span(function.operands).subspan(function.owner() == "numpy.ufunc" ? 1 : 0);
  const Survey survey = Survey::of(tape, data, /*allows_tensors=*/true);
  if (method.starts_with("save") || is_one_of(method, "fromfile genfromtxt load loadtxt")) {
    return function.as({.effect = Effect::kUnknown});
  }
  if (!survey.is_data || !survey.varies || function.named("overwrite_input") != nullptr ||
      is_one_of(method, "nditer setflags")) {
    return std::nullopt;
  }
  PyObject* written = written_by(function);
  if (written != nullptr && !is_array(written)) {
    return std::nullopt;
  }
  const bool passes_through =
      starts_with_any(method, {"as", "atleast_", "__array__"}) ||
      is_one_of(method, "array conj conjugate real require reshape round squeeze");
  return function.as({.effect = written == nullptr ? Effect::kNone : Effect::kWritesArray,
                      .written = written,
                      .may_pass_through = passes_through});
}

/// Between arrays and tensors.
Taped as_conversion(TapeWriter& tape, const Callee& callee) {
  if (callee.name == "torch._C.TensorBase.numpy" && is_tensor(callee[0]) &&
      callee.named("force") == nullptr) {
    return callee.as({.shares_memory = true});
  }
  const std::string_view method = callee.method();
  const bool makes_tensor =
      is_one_of(callee.owner(), "torch torch.cuda torch._C._VariableFunctionsClass") &&
      (is_one_of(method, "as_tensor asarray from_numpy tensor") || method.ends_with("Tensor"));
  if (!makes_tensor && !(callee.name == "torch._C.TensorBase" &&
                         callee.callable == imported_already("torch", "Tensor"))) {
    return std::nullopt;
  }
  const Survey survey = Survey::of(tape, callee.operands);
  return survey.is_data && survey.varies && !tape.is_late(callee.operands)
             ? Taped(callee.as({.shares_memory = method != "tensor"}))
             : std::nullopt;
}

// Host calls.

Taped as_draw(TapeWriter& /*tape*/, const Callee& callee) {
  PyObject* generator = callee[0];
  if (generator == nullptr ||
      !starts_with_any(callee.name, {"random.", "_random.", "numpy.random."})) {
    return std::nullopt;
  }
  PyTypeObject* type = Py_TYPE(generator);
  const bool is_known = as_object(type) == imported_already("random", "Random") ||
                        is_one_of(type->tp_name,
                                  "numpy.random.mtrand.RandomState "
                                  "numpy.random._generator.Generator");
  if (!is_known || callee.method().starts_with("__") || callee.method() == "spawn") {
    return std::nullopt;
  }
  PyObject* written = written_by(callee);
  return written == nullptr || is_array(written)
             ? callee.as({.effect = Effect::kDraws, .written = written, .picks_items = true})
             : callee.as({.effect = Effect::kUnknown});
}

Taped as_clock(TapeWriter& /*tape*/, const Callee& callee) {
  const bool is_clock =
      callee.owner() == "time" &&
      starts_with_any(callee.method(), {"monotonic", "perf_counter", "process_time"});
  return is_clock || is_one_of(callee.name, "time.time time.time_ns")
             ? Taped(callee.as({.effect = Effect::kReadsClock}))
             : std::nullopt;
}

Taped as_output(TapeWriter& tape, const Callee& callee) {
  // These look at the frames around the call.
  const auto wants = [&](std::string_view keyword) { return callee.named(keyword) != nullptr; };
  const bool logs = callee.name == "logging._log" &&
                    !(wants("exc_info") || wants("stack_info") || wants("stacklevel"));
  const bool writes = callee.name.starts_with("_io.") && callee[0] != nullptr &&
                      is_one_of(callee.method(), "flush write writelines") &&
                      tape.is_lasting(callee[0]);
  return logs || writes || callee.name == "builtins.print"
             ? Taped(callee.as({.effect = Effect::kUnknown, .is_output = true}))
             : std::nullopt;
}

/// `next`, of an iterator that outlives the call and is not traced.
Taped as_advance(TapeWriter& tape, const Callee& callee) {
  static PyObject* const next = intern("__next__");
  PyObject* iterator = callee[0];
  if (!(callee.name == "builtins.next" || callee.method() == "__next__" ||
        callee.name == "builtins.generator.send") ||
      iterator == nullptr || !tape.is_lasting(iterator)) {
    return std::nullopt;
  }
  PyObject* method = _PyType_Lookup(Py_TYPE(iterator), next);
  if (method != nullptr && PyFunction_Check(method) &&
      owner_of(reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(method))) == CodeOwner::kUser &&
      !tape.options().variation->is_host_call(PyFunction_GET_CODE(method))) {
    return std::nullopt;
  }
  return callee.as({.effect = Effect::kUnknown, .ignores_gradients = true});
}

Taped as_unknown_code(TapeWriter& tape, const Callee& callee) {
  if (callee.code != nullptr) {
    return (callee.owner() == "queue" && !callee.method().starts_with('_')) ||
                   tape.options().variation->is_host_call(callee.code)
               ? Taped(callee.as({.effect = Effect::kUnknown}))
               : std::nullopt;
  }
  // These reach into the interpreter, its threads or torch, and so into the call that is recorded.
  const bool is_entangled =
      starts_with_any(callee.name, {"torch.", "stoker.", "builtins.", "sys.", "_thread.", "gc.",
                                    "_ctypes.", "_signal.", "_contextvars.", "_warnings.",
                                    "numpy.ndarray.", "numpy.from_dlpack", "."});
  const auto holds_tensor = [](const Operand& operand) { return is_tensor(operand.object); };
  return callee.is_listed || is_entangled || PyType_Check(callee.callable) ||
                 std::ranges::any_of(callee.operands, holds_tensor)
             ? std::nullopt
             : Taped(callee.as({.effect = Effect::kUnknown}));
}

/// The first that takes a call decides. The first three need no state.
constexpr std::array kKindsOfCalls = {as_pure_function,
                                      as_slice,
                                      as_function_of_items,
                                      as_change_of_container,
                                      as_numpy_function,
                                      as_conversion,
                                      as_draw,
                                      as_clock,
                                      as_output,
                                      as_advance,
                                      as_unknown_code};

}  // namespace

bool is_one_of(std::string_view name, std::string_view names) {
  for (size_t start = 0; start < names.size();) {
    const size_t end = std::min(names.find(' ', start), names.size());
    if (names.substr(start, end - start) == name) {
      return true;
    }
    start = end + 1;
  }
  return false;
}

std::optional<TapedCall> as_taped_call(TapeWriter& tape, const Callee& callee) {
  for (const auto kind :
       std::span(kKindsOfCalls).first(tape.follows_state() ? kKindsOfCalls.size() : 3)) {
    if (Taped call = kind(tape, callee)) {
      return call;
    }
  }
  return std::nullopt;
}

Survey Survey::of(TapeWriter& tape, std::span<const Operand> operands, bool allows_tensors) {
  Survey survey;
  std::vector<Operand> pending(operands.begin(), operands.end());
  for (size_t seen = 0; !pending.empty() && survey.is_data; ++seen) {
    const auto [object, value] = pending.back();
    pending.pop_back();
    PyTypeObject* type = Py_TYPE(object);
    const bool is_plain_container = is_plain_sequence(object) || type == &PyDict_Type;
    if (value != kNoValue || tape.is_live(object)) {
      survey.varies = true;
    } else if (is_plain_container && seen < kMostItemsSurveyed) {
      const EntryId id = tape.entry_of(object);
      if (id != kNoEntry) {
        tape.load_numbers(id);
      }
      survey.varies |= !tape.shadow().places_of(object).empty();
      for (const py::handle item :
           type == &PyDict_Type ? py::list(checked(PyDict_Values(object))) : members_of(object)) {
        pending.push_back(tape.operand_of(item.ptr()));
        // It has no entry until the container is read.
        survey.varies |= id != kNoEntry && is_array(item.ptr());
      }
    } else if (is_tensor(object)) {
      survey.varies = true;
      survey.is_data = allows_tensors && tape.follows_state();
    } else {
      survey.is_data = (is_array(object) && tape.follows_state()) || PyType_Check(object) ||
                       (!is_plain_container && is_constant(object)) ||
                       std::string_view(type->tp_name).starts_with("numpy.dtypes.");
    }
  }
  return survey;
}

}  // namespace stoker::python
