#include "python/guards/lending.h"

#include <algorithm>

#include "capture/runtime_scalars.h"
#include "python/snapshot/sym_ints.h"
#include "python/snapshot/tensors.h"

namespace stoker::python {
namespace {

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

bool is_diverted_by(PyObject* argument) {
  const auto diverts = [](py::handle item) { return diverts_ops(item.ptr()); };
  return diverts_ops(argument) ||
         (is_plain_sequence(argument) && std::ranges::any_of(members_of(argument), diverts));
}

void pass_to_handler(Reader& reader, std::span<const OpArgument> arguments) {
  TapeWriter& tape = reader.tape();
  Shadow::Flight& flight = tape.shadow().flight();
  const auto pass = [&](const OpArgument& argument) {
    if (argument.operand.is_value() && is_constant(argument.operand.object)) {
      flight.spared.push_back(argument.operand.object);
      flight.passed.push_back({.operand = argument.operand,
                               .position = argument.position,
                               .keyword = reader.keep(argument.keyword),
                               .is_for_handler = true});
    } else {
      tape.shadow().pin(tape.needs_shadow(argument.operand) ? argument.operand : Operand());
    }
  };
  for (const OpArgument& argument : arguments) {
    pass(argument);
    if (PyObject* object = argument.operand.object;
        !argument.operand.is_value() && is_plain_sequence(object)) {
      tape.spare(object);
      for (const Operand& item : tape.items_of(object)) {
        pass({item});
      }
    }
  }
}

void lend_to_op(Reader& reader, const std::string& op, std::span<const OpArgument> arguments) {
  TapeWriter& tape = reader.tape();
  const auto loan = std::make_shared<Loan>(tape);
  for (const OpArgument& argument : arguments) {
    PyObject* object = argument.operand.object;
    if (argument.operand.is_value() || !is_plain_sequence(object)) {
      loan->add(argument, argument.operand, -1);
      continue;
    }
    tape.spare(object);
    for (int index = 0; const Operand& item : tape.items_of(object)) {
      loan->add(argument, item, index++);
    }
  }
  if (ops_are_recorded() && loan->open(op)) {
    tape.shadow().flight().scope = loan;
  }
}

}  // namespace stoker::python
