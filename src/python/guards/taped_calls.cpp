#include "python/guards/taped_calls.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "capture/host_work.h"
#include "capture/runtime_scalars.h"
#include "python/guards/native_rule.h"
#include "python/guards/tracer.h"
#include "python/guards/warnings.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using ir::ScalarOp;

/// Beyond this, a container is guarded and not searched.
constexpr size_t kMostItemsSurveyed = 100'000;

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

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [name](auto start) { return name.starts_with(start); });
}

/// A call as an instruction makes it.
struct Callee {
  PyObject* callable;
  /// With its module and its class, such as "builtins.list.append".
  std::string name;
  /// Null for native code.
  PyObject* code = nullptr;
  bool is_listed = true;
  /// What a method works on comes first, whether or not it is bound.
  std::vector<Operand> operands;
  bool is_bound = false;
  PyObject* keywords = nullptr;

  std::string_view method() const { return std::string_view(name).substr(name.rfind('.') + 1); }
  std::string_view owner() const { return std::string_view(name).substr(0, name.rfind('.')); }
  size_t positional() const {
    return operands.size() - (keywords == nullptr ? 0 : Py_SIZE(keywords));
  }
  PyObject* operator[](size_t index) const {
    return index < positional() ? operands[index].object : nullptr;
  }
  PyObject* keyword_of(size_t index) const {
    return index < positional() ? nullptr : PyTuple_GET_ITEM(keywords, index - positional());
  }
  PyObject* named(std::string_view keyword) const {
    for (size_t index = positional(); index < operands.size(); ++index) {
      if (text_of(keyword_of(index)) == keyword) {
        return operands[index].object;
      }
    }
    return nullptr;
  }

  /// `call` with the operands of this one.
  TapedCall as(TapedCall call) const {
    call.operands = {{callable}};
    call.operands.insert(call.operands.end(), operands.begin() + (is_bound ? 1 : 0),
                         operands.end());
    call.keywords = keywords != nullptr && Py_SIZE(keywords) > 0 ? keywords : nullptr;
    return call;
  }
};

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

/// The first that takes a call decides. The first two need no state.
constexpr std::array kKindsOfCalls = {as_pure_function,
                                      as_function_of_items,
                                      as_change_of_container,
                                      as_numpy_function,
                                      as_conversion,
                                      as_draw,
                                      as_clock,
                                      as_output,
                                      as_advance,
                                      as_unknown_code};

// Calls that stay off the tape.

/// The position that the first argument has in the Python function that the call runs, if it surely
/// runs one and nothing else looks at the arguments.
std::optional<Py_ssize_t> first_parameter(PyObject* callable) {
  static PyObject* const call = intern("__call__");
  if (PyFunction_Check(callable)) {
    return 0;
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
  const auto is_sequence = [](PyObject* one) {
    return one != nullptr && (PyList_CheckExact(one) || PyTuple_CheckExact(one));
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
  const bool copies = is_one_of(callee.name, "builtins.list builtins.tuple builtins.tuple.__new__");
  if (copies && !callee.operands.empty() && !callee.operands.back().is_value() &&
      is_sequence(callee.operands.back().object)) {
    copy_items(callee.operands.back().object);
    return true;
  }
  if (is_one_of(method, "__setattr__ __setitem__ setattr") && callee.operands.size() == 3) {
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

bool hides_values(const TapeWriter& tape, const Callee& callee) {
  static PyObject* const length = intern("__len__");
  PyObject* first = callee[0];
  if (first == nullptr) {
    return false;
  }
  if (callee.name == "builtins.sum" && PyGen_Check(first)) {
    const py::object names = py::handle(first).attr("gi_code").attr("co_names");
    return names.contains("item") || names.contains("float");
  }
  if (callee.name == "builtins.dict.update") {
    const bool has_values =
        tape.has_values() || std::ranges::any_of(callee.operands, &Operand::is_value);
    return has_values && !callee.is_bound && PyDict_CheckExact(first) && callee.positional() <= 2 &&
           (callee[1] == nullptr || PyDict_CheckExact(callee[1])) && callee[1] != first;
  }
  if (callee.name == "builtins.str.join") {
    return !callee.is_bound && callee[1] != nullptr && PyGen_Check(callee[1]);
  }
  if (callee.name == "builtins.len") {
    PyObject* method = _PyType_Lookup(Py_TYPE(first), length);
    return method != nullptr && PyFunction_Check(method) &&
           owner_of(reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(method))) !=
               CodeOwner::kPlatform;
  }
  if (callee.name == "torch._C.TensorBase.tolist") {
    return !callee.is_bound && holds_few_floats(first);
  }
  return callee.owner() == "_operator" && std::ranges::any_of(callee.operands, &Operand::is_value);
}

/// Puts Python code in the place of a native function that would hide what becomes of a value.
void expose(const TapeWriter& tape, const Callee& callee, PyObject*& slot) {
  static PyObject* const in_python = imported("stoker._tape", "IN_PYTHON");
  if (PyObject* function =
          hides_values(tape, callee)
              ? PyDict_GetItemString(in_python, std::string(callee.method()).c_str())
              : nullptr) {
    Py_DECREF(std::exchange(slot, Py_NewRef(function)));
  }
}

std::optional<Callee> callee_of(TapeWriter& tape, const CallSite& site) {
  static PyObject* const call = intern("__call__");
  PyObject* self = PyMethod_Check(site.callable) ? PyMethod_GET_SELF(site.callable) : nullptr;
  PyObject* function = self == nullptr ? site.callable : PyMethod_GET_FUNCTION(site.callable);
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
  for (PyObject*& slot : site.arguments) {
    callee.operands.push_back(tape.operand_at(slot));
  }
  return callee;
}

/// Lends the numbers among the arguments, and in their lists, if the callee is an op.
bool lend_arguments(Reader& reader, const Callee& callee) {
  if (!callee.name.starts_with("torch.") || callee.name.starts_with("torch._ops.") ||
      !(reader.tape().has_values() || std::ranges::any_of(callee.operands, &Operand::is_value))) {
    return false;
  }
  const std::string op = concat("aten::", callee.method());
  if (!capture::takes_runtime_scalars(op)) {
    return false;
  }
  std::vector<OpArgument> arguments;
  for (size_t index = 0; index < callee.operands.size(); ++index) {
    PyObject* keyword = callee.keyword_of(index);
    arguments.push_back(
        {callee.operands[index], keyword == nullptr ? static_cast<int>(index) : -1, keyword});
  }
  lend_to_op(reader, op, arguments);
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

/// The scalars of one call of an op.
class Loan {
 public:
  explicit Loan(TapeWriter& tape) : tape_(tape) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    scope_.reset();
    const py::error_scope pending;
    for (const ValueId value : untaken_) {
      if (value != kNoValue) {
        tape_.pin(value);
      }
    }
  }

  void add(const OpArgument& argument, const Operand& number, int item) {
    if (!number.is_value() || !tape_.can_reach_ops(number.value)) {
      tape_.shadow().pin(number);
      return;
    }
    const auto take = [this, index = untaken_.size(), value = number.value] {
      const py::gil_scoped_acquire gil;
      untaken_[index] = kNoValue;
      return tape_.tensor_of(value);
    };
    untaken_.push_back(number.value);
    tape_.shadow().flight().spared.push_back(number.object);
    scalars_.push_back({.position = argument.position,
                        .keyword = std::string(text_of(argument.keyword)),
                        .item = item,
                        .number = PyIndex_Check(number.object) != 0
                                      ? c10::Scalar(py::handle(number.object).cast<int64_t>())
                                      : c10::Scalar(PyFloat_AsDouble(number.object)),
                        .take = take});
  }

  bool open(const std::string& op) {
    if (!scalars_.empty()) {
      scope_.emplace(op, std::move(scalars_));
    }
    return scope_.has_value();
  }

 private:
  TapeWriter& tape_;
  std::vector<capture::RuntimeScalar> scalars_;
  std::vector<ValueId> untaken_;
  std::optional<capture::ScalarScope> scope_;
};

}  // namespace

Survey Survey::of(TapeWriter& tape, std::span<const Operand> operands, bool allows_tensors) {
  Survey survey;
  std::vector<Operand> pending(operands.begin(), operands.end());
  for (size_t seen = 0; !pending.empty() && survey.is_data; ++seen) {
    const auto [object, value] = pending.back();
    pending.pop_back();
    PyTypeObject* type = Py_TYPE(object);
    const bool is_plain_container =
        type == &PyTuple_Type || type == &PyList_Type || type == &PyDict_Type;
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

void lend_to_op(Reader& reader, const std::string& op, std::span<const OpArgument> arguments) {
  TapeWriter& tape = reader.tape();
  const auto loan = std::make_shared<Loan>(tape);
  for (const OpArgument& argument : arguments) {
    PyObject* object = argument.operand.object;
    if (argument.operand.is_value() || !(PyList_CheckExact(object) || PyTuple_CheckExact(object))) {
      loan->add(argument, argument.operand, -1);
      continue;
    }
    tape.spare(object);
    for (Py_ssize_t index = 0; index < Py_SIZE(object); ++index) {
      PyObject* item = PySequence_Fast_ITEMS(object)[index];
      const ValueId value = tape.shadow().at(object, Accessor::index(index));
      loan->add(argument, value == kNoValue ? tape.operand_of(item) : Operand{item, value},
                static_cast<int>(index));
    }
  }
  if (ops_are_recorded() && loan->open(op)) {
    tape.shadow().flight().scope = loan;
  }
}

Continuation begin_taped_call(Reader& reader, TapedCall call, PyObject*& slot) {
  static const py::handle stand_in = imported("stoker._tape", "Logged");
  TapeWriter& tape = reader.tape();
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
    Py_DECREF(reader.keep(std::exchange(slot, stand_in(outcome).release().ptr())));
  }
  return kNative;
}

std::optional<Continuation> follow_call(Reader& reader, const CallSite& site) {
  TapeWriter& tape = reader.tape();
  Shadow& shadow = tape.shadow();
  const std::optional<Callee> callee = callee_of(tape, site);
  const auto take_all = [&] {
    for (PyObject*& slot : site.arguments) {
      shadow.take(&slot);
    }
  };
  if (callee) {
    for (const auto kind :
         std::span(kKindsOfCalls).first(tape.follows_state() ? kKindsOfCalls.size() : 2)) {
      if (Taped call = kind(tape, *callee)) {
        take_all();
        const bool is_static = callee->name == "builtins.len" && callee->operands[0].is_value() &&
                               tape.has_static_shape(callee->operands[0]);
        return is_static ? kNative : begin_taped_call(reader, std::move(*call), site.callable);
      }
    }
    if (callee->code == nullptr &&
        (lend_arguments(reader, *callee) || carry_through(tape, *callee))) {
      take_all();
      return std::nullopt;
    }
    shadow.flight().takes_offers = callee->name != "builtins.hasattr";
    expose(tape, *callee, site.callable);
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
