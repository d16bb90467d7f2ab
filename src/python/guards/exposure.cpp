#include "python/guards/exposure.h"

#include <algorithm>

#include "python/snapshot/sym_ints.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

/// The positional operands of a call.
using Given = std::span<const Operand>;

bool may_give_sizes(const TapeWriter& tape, const Operand& iterable) {
  return PyGen_Check(iterable.object) || tape.holds_sizes(iterable.object);
}

/// Whether those from `first` on can be looped over, and one may give sizes.
template <size_t first>
bool loops_over_sizes(const TapeWriter& tape, Given operands) {
  const auto is_iterable = [](const Operand& one) {
    return !one.is_value() && (PyGen_Check(one.object) || is_plain_sequence(one.object));
  };
  operands = operands.subspan(first);
  return std::ranges::all_of(operands, is_iterable) &&
         std::ranges::any_of(operands, [&](auto& one) { return may_give_sizes(tape, one); });
}

bool reduces_sizes(const TapeWriter& tape, Given operands) {
  return loops_over_sizes<1>(tape, operands.first(2));
}

bool takes_a_size(const TapeWriter& tape, Given operands) {
  return std::ranges::any_of(operands, [&](const Operand& one) { return tape.is_size(one); });
}

bool takes_shapes(const TapeWriter& tape, Given operands) {
  return std::ranges::all_of(operands, is_plain_sequence, &Operand::object) &&
         loops_over_sizes<0>(tape, operands);
}

bool takes_tensor_or_shape(const TapeWriter& tape, Given operands) {
  return is_tensor(operands[0].object) ||
         std::ranges::any_of(operands, [&](auto& one) { return tape.holds_sizes(one.object); });
}

bool takes_a_generator_or_view(const TapeWriter& tape, Given operands) {
  PyObject* iterable = operands[0].object;
  const bool is_view =
      Py_TYPE(iterable) == &PyDictItems_Type || Py_TYPE(iterable) == &PyDictValues_Type;
  return PyGen_Check(iterable) || (is_view && tape.holds_sizes(referents_of(iterable).at(0)));
}

bool filters_shapes(const TapeWriter& tape, Given operands) {
  const auto is_shape = [&](py::handle item) { return tape.holds_sizes(item.ptr()); };
  PyObject* items = operands[1].object;
  return !operands[1].is_value() && is_plain_sequence(items) &&
         (is_shape(items) || std::ranges::any_of(members_of(items), is_shape));
}

bool takes_a_varying_tensor(const TapeWriter& /*tape*/, Given operands) {
  return varying_sizes(operands[0].object).has_value();
}

bool ends_with_a_shape(const TapeWriter& tape, Given operands) {
  return operands.size() < 3 || takes_shapes(tape, operands.last(1));
}

struct SizeHider {
  bool (*applies)(const TapeWriter&, Given);
  size_t fewest_operands;
  size_t most_operands;
  std::string_view names;
  /// The one that it may be given.
  std::string_view keyword;
};

constexpr size_t kAnyNumber = SIZE_MAX;

constexpr auto kSizeHiders = std::to_array<SizeHider>({
    {takes_a_varying_tensor, 1, 1, "builtins.len"},
    {takes_a_generator_or_view, 1, 1, "builtins.list builtins.tuple torch.Size"},
    {takes_a_size, 1, 1, "_operator.index"},
    {takes_a_size, 2, 2, "builtins.divmod"},
    {takes_a_size, 3, kAnyNumber, "builtins.max builtins.min"},
    {takes_shapes, 1, 1, "builtins.reversed torch.Size.numel"},
    {takes_shapes, 2, 2, "torch._C._infer_size"},
    {takes_tensor_or_shape, 2, 2, "_operator.add _operator.eq _operator.getitem _operator.iadd"},
    {takes_tensor_or_shape, 3, 3, "_operator.setitem"},
    {loops_over_sizes<0>, 1, 1,
     "builtins.enumerate builtins.max builtins.min builtins.sum math.prod"},
    {loops_over_sizes<0>, 1, kAnyNumber, "builtins.zip", "strict"},
    {loops_over_sizes<1>, 2, kAnyNumber, "builtins.map"},
    {ends_with_a_shape, 2, 3,
     "torch.sparse_coo_tensor torch._C._VariableFunctionsClass.sparse_coo_tensor", "size"},
    {filters_shapes, 2, 2, "builtins.filter"},
    {reduces_sizes, 2, 3, "_functools.reduce"},
});

bool hides_sizes(const TapeWriter& tape, const Callee& callee) {
  const Given operands = std::span(callee.operands).first(callee.positional());
  return std::ranges::any_of(kSizeHiders, [&](const SizeHider& row) {
    const size_t keywords = callee.named(row.keyword) != nullptr ? 1 : 0;
    return operands.size() >= row.fewest_operands && operands.size() <= row.most_operands &&
           operands.size() + keywords == callee.operands.size() &&
           is_one_of(callee.name, row.names) && row.applies(tape, operands);
  });
}

/// einops looks its plans up by shape. They are pure, so its cache can be passed over.
py::object function_behind_cache(Reader& reader, const Callee& callee) {
  static PyObject* const wrapped = intern("__wrapped__");
  const auto is_shape = [&](const Operand& one) { return reader.tape().holds_sizes(one.object); };
  if (callee.name != "functools._lru_cache_wrapper.__call__" || !callee.is_bound ||
      std::ranges::none_of(callee.operands, is_shape) ||
      text_of(py::getattr(callee[0], "__module__", py::none()).ptr()) != "einops.einops") {
    return {};
  }
  reader.get_attribute(callee[0], wrapped);
  return py::handle(callee[0]).attr(wrapped);
}

/// Whether the running function might split a tensor. Other lists of ints are better checked whole,
/// since the code may need their values before the program runs.
bool may_split() {
  const Frame frame(PyEval_GetFrame());
  const py::handle names = frame.code()->co_names;
  return names.contains("split") || names.contains("split_with_sizes");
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
    return !callee.is_bound &&
           (holds_few_floats(first) || (holds_few_counts(first) && may_split()));
  }
  return callee.owner() == "_operator" && std::ranges::any_of(callee.operands, &Operand::is_value);
}

/// Null if there is none.
py::object in_python(const Callee& callee) {
  static PyObject* const functions = imported("stoker._in_python", "IN_PYTHON");
  PyObject* function = PyDict_GetItemString(functions, std::string(callee.method()).c_str());
  return function != nullptr && callee.is_bound ? checked(PyMethod_New(function, callee[0]))
                                                : borrow(function);
}

bool replace_callee(Slot& slot, py::object function) {
  if (!function) {
    return false;
  }
  slot.replace(std::move(function));
  return true;
}

}  // namespace

bool expose_sizes(Reader& reader, const Callee& callee, Slot& slot) {
  return has_symbols() && replace_callee(slot, hides_sizes(reader.tape(), callee)
                                                   ? in_python(callee)
                                                   : function_behind_cache(reader, callee));
}

void expose_values(const TapeWriter& tape, const Callee& callee, Slot& slot) {
  if (hides_values(tape, callee)) {
    replace_callee(slot, in_python(callee));
  }
}

}  // namespace stoker::python
