// The part of a writer that brings numbers into the program.

#include <ATen/Context.h>
#include <stoker/ir/builder.h>

#include <algorithm>

#include "capture/host_work.h"
#include "capture/recording.h"
#include "capture/sizes.h"
#include "python/tape/writer.h"
#include "runtime/aten_types.h"
#include "support/check.h"

// NOLINTBEGIN(misc-no-recursion): as long as a chain of arithmetic

namespace stoker::python {
namespace {

using ir::ScalarOp;

/// A float, or an int that a float holds exactly.
bool fits_program(PyObject* number) {
  if (number == nullptr || !(PyFloat_Check(number) || PyLong_Check(number))) {
    return false;
  }
  constexpr size_t kMostBits = 44;
  return PyFloat_Check(number) || std::cmp_less_equal(_PyLong_NumBits(number), kMostBits);
}

ir::DType dtype_of(PyObject* number) {
  if (PyBool_Check(number)) {
    return ir::DType::Bool;
  }
  return PyFloat_Check(number) ? ir::DType::F64 : ir::DType::I64;
}

}  // namespace

PyObject* TapeWriter::object_of(Recipe::PieceId id) const {
  const Recipe::Piece& piece = tape_.recipe[id];
  if (piece.kind == Recipe::Kind::kValue) {
    return values_[piece.index].object.ptr();
  }
  return piece.kind == Recipe::Kind::kConstant ? piece.object : nullptr;
}

/// `min` or `max` of an int and a float, whose type depends on which it is.
bool TapeWriter::is_mixed_choice(ValueId id) const {
  const Tape::Instruction& instruction = tape_.instructions[id];
  if (instruction.scalar != ScalarOp::Min && instruction.scalar != ScalarOp::Max) {
    return false;
  }
  PyObject* first = object_of(instruction.operands[1]);
  PyObject* second = object_of(instruction.operands[2]);
  return first == nullptr || second == nullptr || Py_TYPE(first) != Py_TYPE(second);
}

bool TapeWriter::can_lower(ValueId id) const {
  const Tape::Instruction& instruction = tape_.instructions[id];
  const Value& value = values_[id];
  if (!fits_program(value.object.ptr())) {
    return false;
  }
  if (!instruction.is_late || value.tensor.defined() || instruction.op == Tape::Op::kSize) {
    return true;
  }
  if (instruction.op == Tape::Op::kItem) {
    const at::Tensor& source = item_sources_[instruction.index];
    return !source.defined() || !ir::is_opaque(runtime::type_of(source).dtype);
  }
  if (!instruction.scalar || instruction.effect != Effect::kNone ||
      (ir::is_inexact(*instruction.scalar) && at::globalContext().deterministicAlgorithms())) {
    return false;
  }
  // A value that is not finite may be one that the program's check takes for an error.
  PyObject* number = value.object.ptr();
  if (ir::may_raise(*instruction.scalar) && PyFloat_Check(number) &&
      std::isinf(PyFloat_AS_DOUBLE(number)) && *instruction.scalar != ScalarOp::Div) {
    return false;
  }
  const auto fits = [this](Recipe::PieceId operand) { return fits_program(object_of(operand)); };
  return std::ranges::all_of(std::span(instruction.operands).subspan(1), fits) &&
         std::ranges::all_of(value.inputs, [&](ValueId input) {
           const Value& known = values_[input];
           // The callable may be among them.
           return !fits_program(known.object.ptr()) || known.is_lowerable.value_or(true);
         });
}

bool TapeWriter::can_reach_ops(ValueId id) const {
  PyObject* number = values_[id].object.ptr();
  if (tape_.instructions[id].op == Tape::Op::kSize) {
    return true;
  }
  if (tape_.instructions[id].is_late) {
    return !PyBool_Check(number) && can_lower(id);
  }
  return fits_program(number) ? !PyBool_Check(number) : is_numpy_real(number);
}

/// Guards which operand a mixed choice takes.
void TapeWriter::pin_choice(ValueId id) {
  static PyObject* const less = imported("operator", "lt");
  if (std::exchange(values_[id].has_known_type, true)) {
    return;
  }
  const Tape::Instruction instruction = tape_.instructions[id];
  TapedCall comparison{.operands = {{less}}, .scalar = ScalarOp::Lt};
  for (const size_t position :
       instruction.scalar == ScalarOp::Min ? std::array{2, 1} : std::array{1, 2}) {
    const Recipe::Piece& piece = tape_.recipe[instruction.operands[position]];
    comparison.operands.push_back({object_of(instruction.operands[position]),
                                   piece.kind == Recipe::Kind::kValue ? piece.index : kNoValue});
  }
  const ValueId running = shadow_.flight().call;
  const Running outer = running_;
  pin(compute(comparison).value);
  running_ = outer;
  shadow_.flight().call = running;
}

/// Records the computation of a late value.
at::Tensor TapeWriter::lower(ValueId id) {
  if (is_mixed_choice(id)) {
    pin_choice(id);
  }
  const Tape::Instruction instruction = tape_.instructions[id];
  const py::object number = values_[id].object;
  std::vector<at::Tensor> inputs;
  for (const Recipe::PieceId operand :
       std::span(instruction.operands).subspan(instruction.scalar ? 1 : 0)) {
    if (tape_.recipe[operand].kind == Recipe::Kind::kValue) {
      inputs.push_back(tensor_of(tape_.recipe[operand].index));
    }
  }
  if (instruction.op == Tape::Op::kItem) {
    inputs.push_back(item_sources_[instruction.index]);
  }
  const auto on_device = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  const at::Device device = on_device == inputs.end() ? at::kCPU : on_device->device();

  ir::Builder builder;
  std::vector<ir::Value> given;
  for (const at::Tensor& input : inputs) {
    given.push_back(builder.input(runtime::type_of(input)));
  }
  builder.set_device(device);
  const capture::Location where = location_of(instruction.line);
  builder.set_origin(std::make_shared<const ir::Origin>(
      ir::Origin{where.file, where.line, std::string(ir::kHostArithmetic)}));
  std::vector<ir::Value> operands;
  auto next = given.begin();
  for (size_t i = 1; i < instruction.operands.size(); ++i) {
    const Recipe::Piece& piece = tape_.recipe[instruction.operands[i]];
    operands.push_back(piece.kind == Recipe::Kind::kValue ? builder.transfer(*next++, device)
                                                          : constant_of(builder, piece.object));
  }
  const ir::Value result = builder.convert(
      instruction.scalar ? ir::apply(builder, *instruction.scalar, operands) : given[0],
      dtype_of(number.ptr()));
  const auto graph = std::make_shared<const ir::Graph>(std::move(builder).finish({result}));

  at::Tensor output;
  {
    const capture::Pause pause;
    output = tensor_of_number(number.ptr()).to(runtime::options_of(graph->type(result)));
  }
  capture::record_graph(graph, inputs, output);
  return output;
}

at::Tensor TapeWriter::tensor_of(ValueId id) {
  if (values_[id].tensor.defined()) {
    return values_[id].tensor;
  }
  if (tape_.instructions[id].op == Tape::Op::kSize) {
    return values_[id].tensor = capture::tensor_of(tape_.instructions[id].size);
  }
  if (tape_.instructions[id].is_late) {
    return values_[id].tensor = lower(id);
  }
  values_[id].tensor = options_.given && arguments_ < options_.given->size()
                           ? (*options_.given)[arguments_]
                           : tensor_of_number(values_[id].object.ptr());
  add_argument(id, values_[id].tensor);
  return values_[id].tensor;
}

/// Python would raise an error before the ops that follow, so the program has to check for it.
void TapeWriter::check_for_errors(ValueId id) {
  values_[id].is_lowerable = can_lower(id);
  const Tape::Instruction& instruction = tape_.instructions[id];
  const bool has_constant_divisor =
      instruction.scalar >= ScalarOp::Div && instruction.scalar <= ScalarOp::Mod &&
      tape_.recipe[instruction.operands[2]].kind == Recipe::Kind::kConstant;
  const bool may_raise = instruction.scalar ? ir::may_raise(*instruction.scalar)
                                            : running_.call.has_domain || running_.call.is_in_try;
  if (!may_raise || has_constant_divisor || !capture::is_recording()) {
    return;
  }
  const auto is_lowerable = [this](ValueId input) { return values_[input].is_lowerable != false; };
  if (can_lower(id)) {
    tensor_of(id);
  } else if (instruction.effect == Effect::kNone &&
             (running_.call.is_in_try || std::ranges::all_of(values_[id].inputs, is_lowerable))) {
    pin(id);
  }
}

/// A lasting container among the call's operands that the tape has not changed, if there is one.
EntryId TapeWriter::container_read_by(ValueId id) const {
  for (const ValueId input : values_[id].inputs) {
    if (const Tape::Instruction& source = tape_.instructions[input];
        source.op == Tape::Op::kLoad && is_container(snapshot_[source.entry].object_kind) &&
        !snapshot_[source.entry].is_on_tape) {
      return source.entry;
    }
  }
  return kNoEntry;
}

void TapeWriter::pin_late(ValueId id) {
  const Tape::Instruction instruction = tape_.instructions[id];
  if (!capture::is_recording()) {
    return;
  }
  if (instruction.op == Tape::Op::kItem) {
    capture::check_contents(item_sources_[instruction.index]);
  } else if (!PyFloat_Check(values_[id].object.ptr()) && can_lower(id)) {
    capture::check_contents(tensor_of(id));
  } else if (instruction.op == Tape::Op::kCall && instruction.effect == Effect::kNone &&
             !is_array(values_[id].object.ptr())) {
    for (const ValueId input : values_[id].inputs) {
      pin(input);
    }
  } else if (const EntryId read = container_read_by(id); read != kNoEntry && is_past_custom_op_) {
    // A guard notices when an op changes it.
    options_.variation->forbid(snapshot_, read);
    refuse(concat("it looks into `", snapshot_.name(read), "` after a custom op"),
           "Look into it first.", /*may_settle=*/true);
  } else if (instruction.effect > Effect::kChangesContainer) {
    const std::string where = cite(instruction.line);
    refuse(concat("it needs the result of a call", where == cite(reporter_.line) ? "" : where,
                  " that a replay could make only after its tensor work"),
           "Make that call first, ahead of ops and assignments, or outside the function.");
  } else {
    refuse("it relies on a value that the host has only once the tensor work is done",
           "Compute it with torch, or use it outside the function.");
  }
}

ir::Value constant_of(ir::Builder& builder, PyObject* number) {
  return PyFloat_Check(number) ? builder.real(ir::DType::F64, {}, PyFloat_AS_DOUBLE(number))
                               : builder.integer(ir::DType::I64, {}, PyLong_AsLongLong(number));
}

}  // namespace stoker::python

// NOLINTEND(misc-no-recursion)
