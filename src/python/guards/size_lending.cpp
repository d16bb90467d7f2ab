#include "python/guards/size_lending.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_arg_parser.h>

#include <algorithm>
#include <unordered_map>

#include "capture/runtime_scalars.h"
#include "capture/sizes.h"
#include "python/snapshot/sym_ints.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

// NOLINTBEGIN(misc-no-recursion): a subscript is a tuple of slices of ints

namespace stoker::python {
namespace {

/// What an op makes of an int.
enum class IntUse : uint8_t {
  kOther,
  /// A `Scalar`, which takes a size if the int is one already.
  kNumber,
  kSize,
};

const std::vector<c10::FunctionSchema>& overloads_of(const std::string& op) {
  static std::unordered_map<std::string, std::vector<c10::FunctionSchema>> known;
  const auto [found, is_new] = known.try_emplace(op);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name :
       is_new ? dispatcher.getAllOpNames() : std::vector<c10::OperatorName>()) {
    if (const auto handle = name.name == op ? dispatcher.findSchema(name) : std::nullopt) {
      found->second.push_back(handle->schema());
    }
  }
  return found->second;
}

IntUse use_of(const c10::Type& type) {
  using enum c10::TypeKind;
  if (type.kind() == OptionalType) {
    return use_of(*type.containedType(0));
  }
  if (type.kind() == ListType) {
    return type.containedType(0)->kind() == SymIntType ? IntUse::kSize : IntUse::kOther;
  }
  return type.kind() == SymIntType   ? IntUse::kSize
         : type.kind() == NumberType ? IntUse::kNumber
                                     : IntUse::kOther;
}

/// Null if there is none. A last list may be spread over the remaining positions.
const c10::Argument* parameter_for(const c10::FunctionSchema& schema, size_t position,
                                   std::string_view keyword) {
  const c10::Argument* last = nullptr;
  size_t next = 0;
  for (const c10::Argument& parameter : schema.arguments()) {
    if (keyword.empty() ? !parameter.kwarg_only() && next++ == position
                        : parameter.name() == keyword) {
      return &parameter;
    }
    last = keyword.empty() && !parameter.kwarg_only() ? &parameter : last;
  }
  return last != nullptr && last->type()->kind() == c10::TypeKind::ListType ? last : nullptr;
}

/// Where overloads differ, one that takes a plain int pins the size that it is given.
IntUse use_of(const Callee& callee, size_t index) {
  const std::string op = concat("aten::", callee.method());
  IntUse use = IntUse::kOther;
  for (const c10::FunctionSchema& schema : overloads_of(op)) {
    if (const c10::Argument* parameter =
            parameter_for(schema, index, text_of(callee.keyword_of(index)))) {
      use = std::max(use, use_of(*parameter->real_type()));
    }
  }
  if (use != IntUse::kNumber) {
    return use;
  }
  if (op == "aten::arange") {
    return IntUse::kSize;
  }
  // torch's parser would wrap the size in a tensor, and lose its value.
  return capture::takes_runtime_scalars(op) ||
                 torch::should_allow_numbers_as_tensors(std::string(callee.method()))
             ? IntUse::kOther
             : use;
}

/// How many axes an item of a subscript uses up. None for an ellipsis, and where it is hard to
/// tell.
std::optional<int64_t> axes_indexed_by(PyObject* item) {
  if (is_tensor(item)) {
    const at::Tensor& index = THPVariable_Unpack(item);
    return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte ? index.dim() : 1;
  }
  if (item == Py_None) {
    return 0;
  }
  return PyLong_CheckExact(item) || PySlice_Check(item) || is_sym_int(item) ? std::optional(1)
                                                                            : std::nullopt;
}

/// The first axis for each item. Empty unless the subscript is known to fit the rank.
std::vector<int64_t> axes_of(const py::list& items, int64_t rank) {
  int64_t left_out = rank;
  int ellipses = 0;
  for (const py::handle item : items) {
    const std::optional<int64_t> count = axes_indexed_by(item.ptr());
    left_out -= count.value_or(0);
    if (left_out < 0 || (!count && (item.ptr() != Py_Ellipsis || ++ellipses > 1))) {
      return {};
    }
  }
  std::vector<int64_t> axes{0};
  for (const py::handle item : items) {
    axes.push_back(axes.back() + axes_indexed_by(item.ptr()).value_or(left_out));
  }
  return axes;
}

/// Whether torch would raise an error for the item. This leaves no guard.
bool is_out_of_range(py::handle item, const at::Tensor& tensor, int64_t axis) {
  if (!PyLong_CheckExact(item.ptr()) && !is_sym_int(item.ptr())) {
    return false;
  }
  const capture::PlainSizes plain;
  const int64_t index = is_sym_int(item.ptr())
                            ? item.cast<c10::SymInt>().guard_int(__FILE__, __LINE__)
                            : PyNumber_AsSsize_t(item.ptr(), nullptr);
  return index < -tensor.size(axis) || index >= tensor.size(axis);
}

/// Makes the stand-ins for one instruction.
class SizeLoan {
 public:
  explicit SizeLoan(Reader& reader) : reader_(reader), tape_(reader.tape()) {}

  /// Whether it holds a value, at the depths at which an op takes sizes.
  bool varies(const Operand& operand) {
    return operand.is_value() ||
           (is_plain_sequence(operand.object) &&
            std::ranges::any_of(items_of(operand.object), &Operand::is_value));
  }

  /// The slot holds `operand`, which varies.
  void replace(Slot& slot, const Operand& operand) {
    if (operand.is_value() && !can_stand_in(operand)) {
      return;
    }
    const py::object stand_in = operand.is_value() ? for_value(operand) : for_items(slot);
    tape_.shadow().take(&slot);
    tape_.shadow().flight().replaced.push_back(slot.replace(stand_in));
  }

 private:
  std::vector<Operand> items_of(PyObject* sequence) {
    if (const EntryId id = reader_.find(sequence); id != kNoEntry) {
      tape_.load_numbers(id);
    }
    return tape_.items_of(sequence);
  }

  bool can_stand_in(const Operand& value) const {
    return PySlice_Check(value.object) ? tape_.bounds_of(value).has_value()
                                       : is_constant(value.object) && !PyBool_Check(value.object) &&
                                             PyIndex_Check(value.object) != 0;
  }

  py::object for_item(const Operand& item) {
    if (item.is_value() && can_stand_in(item)) {
      return for_value(item);
    }
    // The instruction's use of the stand-in sees to one that its object shows.
    tape_.shadow().pin(tape_.needs_shadow(item) ? item : Operand());
    return borrow(item.object);
  }

  py::object for_value(const Operand& value) {
    if (PySlice_Check(value.object)) {
      py::list bounds;
      for (const Operand& bound : tape_.bounds_of(value).value_or(std::vector<Operand>())) {
        bounds.append(for_item(bound));
      }
      return py::handle(as_object(&PySlice_Type))(*bounds);
    }
    const std::optional<ir::Size> size = tape_.make_size(value.value);
    py::object stand_in = size ? to_sym_int(*size) : borrow(value.object);
    tape_.shadow().flight().spared.push_back(stand_in.ptr());
    return stand_in;
  }

  py::object for_items(PyObject* sequence) {
    tape_.spare(sequence);
    reader_.use(sequence, Depth::kItems);
    py::list items;
    for (const Operand& item : tape_.items_of(sequence)) {
      items.append(for_item(item));
    }
    std::erase(tape_.shadow().flight().spared, sequence);
    return PyList_Check(sequence) ? py::object(items) : py::tuple(items);
  }

  Reader& reader_;
  TapeWriter& tape_;
};

}  // namespace

void lend_sizes(Reader& reader, Callee& callee, const CallSite& site) {
  SizeLoan loan(reader);
  const size_t first = callee.is_bound ? 1 : 0;
  for (size_t index = first; index < callee.operands.size(); ++index) {
    Operand& operand = callee.operands[index];
    Slot& slot = site.arguments[index - first];
    if (capture::shape_env() == nullptr || !loan.varies(operand)) {
      continue;
    }
    if (index == 1 && is_one_of(callee.method(), "__getitem__ __setitem__")) {
      lend_sizes(reader, slot);
    } else if (const IntUse use = use_of(callee, index);
               use == IntUse::kSize || (use == IntUse::kNumber && reader.tape().is_size(operand))) {
      loan.replace(slot, operand);
    }
    operand = slot == operand.object ? operand : Operand{slot};
  }
}

void lend_sizes(Reader& reader, Slot& subscript) {
  SizeLoan loan(reader);
  // In a subscript, torch makes a tensor of a list.
  if (const Operand operand = reader.tape().operand_at(subscript);
      capture::shape_env() != nullptr && !PyList_Check(subscript) && loan.varies(operand)) {
    loan.replace(subscript, operand);
  }
}

void select_ahead(Reader& reader, Slot& tensor, Slot& subscript) {
  const py::list items = members_of(
      PyTuple_CheckExact(subscript) ? subscript : py::make_tuple(py::handle(subscript)).ptr());
  const auto is_stand_in = [&](py::handle item) {
    return is_sym_int(item.ptr()) && reader.tape().shadow().is_spared(item.ptr());
  };
  if (std::ranges::none_of(items, is_stand_in) || !THPVariable_CheckExact(tensor)) {
    return;
  }
  at::Tensor selected = THPVariable_Unpack(tensor);
  const std::vector<int64_t> axes = axes_of(items, selected.dim());
  for (Py_ssize_t index = std::ssize(axes) - 2; index >= 0; --index) {
    if (is_out_of_range(items[index], selected, axes[index])) {
      return;
    }
    if (is_stand_in(items[index])) {
      selected = selected.select_symint(axes[index], items[index].cast<c10::SymInt>());
      check(PySequence_DelItem(items.ptr(), index));
    }
  }
  reader.tape().shadow().flight().replaced.push_back(subscript.replace(py::tuple(items)));
  tensor.replace(checked(THPVariable_Wrap(selected)));
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
