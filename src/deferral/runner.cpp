#include "deferral/runner.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <cstring>

#include "capture/host_work.h"
#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/runtime_scalars.h"
#include "capture/sizes.h"
#include "driver/program/aliases.h"
#include "runtime/aten_types.h"
#include "runtime/plain_dispatch.h"

namespace stoker::deferral {
namespace {

c10::IValue argument_of(Number number, bool is_wrapped) {
  if (!is_wrapped) {
    return number.scalar();
  }
  at::Tensor wrapped = tensor_of(number);
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

}  // namespace

std::vector<Input> inputs_of(std::span<const Step* const> path) {
  std::vector<Input> inputs;
  for (const Step* step : path) {
    int next = step->parent->slots;
    for (const Step::Operand& operand : step->operands) {
      if (operand.slot == next) {
        inputs.push_back({next++, operand.type});
      }
    }
  }
  return inputs;
}

at::Tensor tensor_of(Number number) {
  at::Tensor tensor =
      runtime::allocate_tensor({.dtype = number.is_integer ? ir::DType::I64 : ir::DType::F64});
  std::memcpy(tensor.mutable_data_ptr(), &number.bits, sizeof(number.bits));
  return tensor;
}

void call_routine(const Operation& operation, Stack& stack) {
  for (size_t position = 0; position < stack.size(); ++position) {
    if (operation.parameters[position].is_fed && stack[position].isDouble()) {
      stack[position] = tensor_of(Number::of(stack[position].toDouble()));
    }
  }
  const c10::NoGradGuard no_grad;
  operation.routine(stack);
  stack.clear();
}

void put_integers(Stack& stack, const Step& step,
                  c10::function_ref<c10::SymInt(ir::Size)> integer_for) {
  for (auto next = step.integers.begin(); next != step.integers.end();) {
    const int position = next->place.position;
    if (next->place.item < 0) {
      stack[position] = integer_for(next++->size);
      continue;
    }
    std::vector<c10::SymInt> items = stack[position].toSymIntVector();
    for (; next != step.integers.end() && next->place.position == position; ++next) {
      items[next->place.item] = integer_for(next->size);
    }
    stack[position] = c10::SymIntArrayRef(items);
  }
}

Runner::Runner(const Step& end, std::span<const Number> numbers, ir::SymbolValues symbols)
    : path_(end.path()),
      numbers_(numbers),
      symbols_(symbols),
      slots_(end.slots),
      is_made_(end.slots) {}

void Runner::record_with(const driver::HostSymbols& recorded) {
  recorded_ = symbols_.empty() ? nullptr : &recorded;
  types_.resize(slots_.size());
  for (const auto& [slot, type] : inputs_of(path_)) {
    recorded.show(slots_[slot], type.sizes, type.strides);
    capture::add_argument(slots_[slot]);
    types_[slot] = type;
  }
  for (const Step* step : path_) {
    std::ranges::transform(step->made, types_.begin() + step->first_made_slot(), &Step::Made::type);
  }
}

std::vector<at::Tensor> Runner::tensors_in(std::span<const int> slots) const {
  std::vector<at::Tensor> tensors;
  std::ranges::transform(slots, std::back_inserter(tensors),
                         [&](int slot) { return slots_[slot]; });
  return tensors;
}

void Runner::run(std::span<const int> kept, const Scalars& scalars) {
  // As in eager, a result is freed after its last use.
  std::vector<const Step*> last_use(slots_.size());
  for (const Step* step : path_) {
    std::fill_n(last_use.begin() + step->first_made_slot(), step->made.size(), step);
    for (const Step::Operand& operand : step->operands) {
      last_use[operand.slot] = last_use[operand.slot] != nullptr ? step : nullptr;
    }
  }
  for (const int slot : kept) {
    last_use[slot] = nullptr;
  }
  const auto free_after = [&](const Step* step, int slot) {
    if (last_use[slot] == step) {
      slots_[slot].reset();
    }
  };
  std::exception_ptr error;
  for (const Step* step : path_) {
    try {
      error ? salvage(*step, path_[*failed_at_ - 1]->first_made_slot()) : run(*step, scalars);
    } catch (const std::exception&) {
      error = error ? error : std::current_exception();
      failed_at_ = failed_at_.value_or(step->depth);
    }
    for (const Step::Operand& operand : step->operands) {
      free_after(step, operand.slot);
    }
    for (int slot = step->first_made_slot(); slot < step->slots; ++slot) {
      free_after(step, slot);
    }
  }
  if (!error) {
    return;
  }
  *path_[*failed_at_ - 1]->has_failed = true;
  // A gradient of zero adds nothing, as the one that eager never made does not.
  const runtime::PlainDispatch plain;
  for (const Step* step : path_) {
    for (int slot = step->first_made_slot(); step->is_in_backward && slot < step->slots; ++slot) {
      if (!slots_[slot].defined() && last_use[slot] == nullptr) {
        const ir::Type& type = step->made[slot - step->first_made_slot()].type;
        slots_[slot] = runtime::allocate_tensor(evaluated(type, symbols_)).zero_();
      }
    }
  }
  std::rethrow_exception(error);
}

/// Eager never came this far, but the host did, and may have kept the step's results. Those that do
/// not depend on the failed op are made all the same.
void Runner::salvage(const Step& step, int first_new_slot) {
  const auto is_usable = [&](const Step::Operand& operand) {
    return slots_[operand.slot].defined() &&
           (!operand.is_written || (operand.slot >= first_new_slot && is_made_[operand.slot]));
  };
  if (!step.operation->draws && std::ranges::all_of(step.operands, is_usable)) {
    return run(step, {});
  }
  for (const Step::Operand& operand : step.operands) {
    if (operand.is_written && operand.slot >= first_new_slot && is_made_[operand.slot]) {
      slots_[operand.slot].reset();
    }
  }
}

void Runner::run(const Step& step, const Scalars& scalars) {
  const Operation& operation = *step.operation;
  Stack stack;
  push_copies(stack, step.arguments);
  for (const Step::Operand& operand : step.operands) {
    put(stack, operand.place, operand_for(operand));
  }
  put_integers(stack, step, [&](ir::Size size) {
    return recorded_ != nullptr ? recorded_->to_sym_int(size) : c10::SymInt(size.at(symbols_));
  });
  std::vector<capture::RuntimeScalar> offered;
  for (int index = step.first_number(); const Step::Scalar& scalar : step.scalars) {
    const auto [position, item] = scalar.place;
    const bool is_fed = operation.parameters[position].is_fed && scalars.take;
    put(stack, scalar.place,
        is_fed ? scalars.take(index) : argument_of(numbers_[index], scalar.is_wrapped));
    if (operation.op && std::ranges::binary_search(scalars.offered, index)) {
      offered.push_back({.keyword = operation.op->schema().arguments()[position].name(),
                         .item = item,
                         .number = numbers_[index].scalar(),
                         .take = [&scalars, index] { return scalars.take(index); }});
    }
    ++index;
  }
  if (!operation.op) {
    return call_routine(operation, stack);
  }
  std::optional<capture::ScalarScope> scope;
  if (!offered.empty()) {
    scope.emplace(operation.name, std::move(offered));
  }
  // Some kernels make a workspace for their backward only then.
  const c10::AutoGradMode grad_mode(step.grad_mode);
  operation.op->callBoxed(stack);
  take_results(step, stack);
}

at::Tensor Runner::operand_for(const Step::Operand& operand) const {
  const capture::PlainSizes plain;
  const at::Tensor& whole = slots_[operand.slot];
  const ir::Type type = evaluated(operand.type, symbols_);
  if (operand.offset == 0 && runtime::type_of(whole) == type &&
      (recorded_ == nullptr || types_[operand.slot] == operand.type)) {
    return whole;
  }
  at::Tensor view =
      driver::alias_of(whole, type, operand.offset.at(symbols_) * ir::byte_size(type.dtype));
  if (recorded_ != nullptr) {
    show_view(view, operand);
  }
  if (capture::Recorder* recorder = capture::Interception::recorder();
      recorder != nullptr && !is_made_[operand.slot]) {
    recorder->roots().derive(view);
  }
  return view;
}

void Runner::show_view(const at::Tensor& view, const Step::Operand& operand) const {
  // A reshape's new sizes may have symbols of their own. Fusing it takes their product.
  if (const ir::Size whole = types_[operand.slot].numel(), part = operand.type.numel();
      whole.at(symbols_) == part.at(symbols_)) {
    recorded_->unify(whole, part);
  }
  recorded_->show(view, operand.type.sizes, operand.type.strides,
                  is_made_[operand.slot] ? std::optional(operand.offset) : std::nullopt);
}

void Runner::take_results(const Step& step, const Stack& results) {
  const capture::PlainSizes plain;
  for (int slot = step.first_made_slot(); const Step::Made& made : step.made) {
    at::Tensor result = value_at(results, made.place).toTensor();
    const ir::Type type = runtime::type_of(result);
    const ir::Type wanted = evaluated(made.type, symbols_);
    TORCH_CHECK(type.sizes == wanted.sizes && type.dtype == wanted.dtype,
                "stoker: ", step.operation->name, " gave a result of sizes ", result.sizes(),
                ", where its kind of arguments should give ", c10::IntArrayRef(wanted.sizes),
                ". Please report this.");
    if (!ir::same_layout(type, wanted) || result.storage_offset() != 0) {
      result = at::empty_strided(wanted.sizes, wanted.strides, result.options()).copy_(result);
    }
    is_made_[slot] = true;
    slots_[slot++] = std::move(result);
  }
}

}  // namespace stoker::deferral
