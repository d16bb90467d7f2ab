#include "deferral/segment.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <unordered_map>

#include "deferral/runner.h"
#include "driver/program/aliases.h"
#include "runtime/aten_types.h"
#include "support/hash.h"

namespace stoker::deferral {
namespace {

size_t count_results(const Operation& operation) {
  return operation.op ? operation.op->schema().returns().size() : 0;
}

/// The steps up to `end` that compute the slot, if they are a few ops on the CPU that give
/// integers.
std::vector<const Step*> quick_steps_to(int slot, const Step& end, const Slots& slots) {
  constexpr size_t kMostSteps = 4;
  std::vector<const Step*> steps;
  c10::SmallVector<int, 8> wanted{slot};
  const auto is_wanted = [&](int other) { return std::ranges::count(wanted, other) > 0; };
  const auto is_readable = [&](const Step::Operand& operand) {
    const Slot& read = slots[operand.slot];
    return !operand.is_written && operand.type.device.is_cpu() &&
           (read.kind == Slot::Kind::Made || !slots.conflict(*read.storage, /*writes=*/false));
  };
  for (const Step* step = &end; !wanted.empty(); step = step->parent) {
    if (step->depth == 0 || std::ranges::any_of(step->operands, [&](const Step::Operand& operand) {
          return operand.is_written && is_wanted(operand.slot);
        })) {
      return {};
    }
    if (step->made.empty() || !is_wanted(step->slots - 1)) {
      continue;
    }
    if (steps.size() == kMostSteps || step->operation->draws || step->made.size() > 1 ||
        ir::is_float(step->made[0].type.dtype) ||
        !std::ranges::all_of(step->operands, is_readable)) {
      return {};
    }
    steps.insert(steps.begin(), step);
    wanted.erase(std::ranges::find(wanted, step->slots - 1));
    for (const Step::Operand& operand : step->operands) {
      if (slots[operand.slot].kind == Slot::Kind::Made && !is_wanted(operand.slot)) {
        wanted.push_back(operand.slot);
      }
    }
  }
  return steps;
}

}  // namespace

Segment::Context::Context(const Segment& segment) : stream_(segment.stream_) {
  if (const auto now = capture::KernelSettings::current(); now != segment.settings_) {
    displaced_settings_ = now;
    segment.settings_.install();
  }
}

Segment::Context::~Context() {
  if (displaced_settings_) {
    displaced_settings_->install();
  }
}

Segment::Segment(std::shared_ptr<OpTree> tree, Claim& claim)
    : tree_(std::move(tree)), position_(&tree_->root()), slots_(claim) {}

bool Segment::suits(const capture::KernelSettings& settings,
                    const std::optional<c10::Stream>& stream) const {
  return is_empty() || (settings == settings_ && (!stream || !stream_ || stream == stream_));
}

void Segment::adopt(const capture::KernelSettings& settings,
                    const std::optional<c10::Stream>& stream) {
  if (is_empty()) {
    settings_ = settings;
  }
  stream_ = stream ? stream : stream_;
}

Segment::Fate Segment::take(OpKey& key, Stack& stack, bool takes_snapshots,
                            c10::function_ref<void()> run, std::unique_lock<std::mutex>& lock) {
  // Unless the op becomes a step, the inputs and symbols that it added go again.
  const auto roll_back = c10::make_scope_exit([this] {
    slots_.truncate(position_->slots);
    symbols_.resize(position_->symbols);
  });
  if (!slots_.assign(key, takes_snapshots)) {
    return Fate::Declined;
  }
  if (!tree_->takes_symbols() || !key.device.is_cpu()) {
    key.freeze_sizes();
  }
  const Step* step = position_->child_for(key, symbols_);
  if (step != nullptr ? step->runs_alone || *step->has_failed : position_->keeps_changing(key)) {
    return Fate::Declined;
  }
  if (step == nullptr || !defers_) {
    catch_up();
    return run_and_learn(key, step, stack, run, lock);
  }
  advance(*step, key);
  hold_back(*step, stack);
  return Fate::Accepted;
}

void Segment::advance(const Step& step, const OpKey& key) {
  slots_.note_uses(key, defers_);
  for (const OpKey::Scalar& scalar : key.scalars) {
    numbers_.push_back(scalar.value);
  }
  draws_ = draws_ || step.operation->draws;
  position_ = &step;
}

void Segment::hold_back(const Step& step, Stack& stack) {
  const size_t first = stack.size() - step.arguments.size();
  c10::SmallVector<c10::IValue, 2> passed;
  for (const Step::Passed& one : step.passed) {
    passed.push_back(stack[first + one.argument]);
  }
  stack.resize(first);
  push_copies(stack, step.results);
  const std::span results = std::span(stack).subspan(first);
  for (size_t i = 0; i < passed.size(); ++i) {
    results[step.passed[i].result] = std::move(passed[i]);
  }
  slots_.skip_to(step.slots);
  for (int slot = step.first_made_slot(); const Step::Made& made : step.made) {
    c10::Storage storage =
        slots_.make_placeholder(slot++, made.bytes.at(symbols_), made.type.device);
    put(results, made.place,
        step.sizes.is_exact()
            ? driver::tensor_on(std::move(storage), made.type, 0)
            : driver::tensor_on(std::move(storage), evaluated(made.type, symbols_), 0));
  }
}

Segment::Fate Segment::run_and_learn(const OpKey& key, const Step* known, Stack& stack,
                                     c10::function_ref<void()> run,
                                     std::unique_lock<std::mutex>& lock) {
  const Stack arguments(stack.end() - std::ssize(key.operation->parameters), stack.end());
  Step step = describe_arguments(key, arguments);
  lock.unlock();
  run();
  lock.lock();
  const auto results = torch::jit::last(stack, count_results(*key.operation));
  step.runs_alone = !describe_results(step, arguments, results);
  step.slots = slots_.size() + static_cast<int>(step.made.size());
  const std::vector<Step::Made> made = step.made;
  const bool runs_alone = step.runs_alone;
  if (known == nullptr && learnt_ops_++ == 0) {
    first_departure_ = position_->departure_of(key);
  }
  if (known == nullptr && !runs_alone && tree_->takes_symbols()) {
    generalize(step, key, arguments, results);
  }
  const Step& learnt = tree_->add(*position_, key, std::move(step), symbols_);
  if (runs_alone || learnt.runs_alone || learnt.made.size() != made.size()) {
    return Fate::RanAlone;
  }
  advance(learnt, key);
  for (const Step::Made& one : made) {
    slots_.add_result(value_at(results, one.place).toTensor(), one.bytes);
  }
  return Fate::Accepted;
}

void Segment::generalize(Step& step, const OpKey& key, c10::ArrayRef<c10::IValue> arguments,
                         c10::ArrayRef<c10::IValue> results) {
  static std::atomic<uint64_t> last_call = 0;
  call_ = call_ != 0 ? call_ : ++last_call;
  if (generalizer_ == nullptr) {
    generalizer_ = std::make_unique<Generalizer>(tree_->samples_of(step.form), call_);
  }
  if (!key.sizes.empty()) {
    generalizer_->generalize(step, key, *position_, symbols_);
  }
  if (!step.sizes.is_exact() && step.operation->op) {
    const Context context(*this);
    infer_results(step, symbols_, arguments, results);
  }
}

Step Segment::describe_arguments(const OpKey& key, c10::ArrayRef<c10::IValue> arguments) const {
  Step step{.sizes = {.integers = {key.sizes.begin(), key.sizes.end()}},
            .form = hash_of(position_->form, key.form()),
            .numbers = position_->numbers + static_cast<int>(key.scalars.size()),
            .operation = key.operation,
            .grad_mode = key.grad_mode,
            .is_in_backward = torch::autograd::get_current_graph_task_id() != -1};
  push_copies(step.arguments, arguments);
  for (const OpKey::Tensor& tensor : key.tensors) {
    const bool is_made = slots_[tensor.slot].kind == Slot::Kind::Made;
    step.operands.push_back({tensor.place, tensor.slot,
                             runtime::type_of(value_at(arguments, tensor.place).toTensor()),
                             is_made ? tensor.tensor->storage_offset() : 0, tensor.is_written});
    put(step.arguments, tensor.place, at::Tensor());
  }
  for (const OpKey::Scalar& scalar : key.scalars) {
    step.scalars.push_back({scalar.place, scalar.value, scalar.is_wrapped});
  }
  return step;
}

/// Returns false unless each result is an argument, or a dense tensor on a new storage, and the
/// operands are laid out as they were.
bool Segment::describe_results(Step& step, c10::ArrayRef<c10::IValue> arguments,
                               c10::ArrayRef<c10::IValue> results) const {
  const auto is_unchanged = [&](const Step::Operand& operand) {
    const at::Tensor& tensor = value_at(arguments, operand.place).toTensor();
    return runtime::type_of(tensor) == operand.type &&
           storage_in(tensor) == slots_[operand.slot].storage;
  };
  std::vector<const c10::StorageImpl*> fresh;
  const auto add = [&](const c10::IValue& value, Place place) {
    if (!value.isTensor() || !value.toTensor().defined()) {
      return value.isTensor() || value.isNone();
    }
    const at::Tensor& tensor = value.toTensor();
    put(step.results, place, at::Tensor());
    const auto* same = std::ranges::find_if(arguments, [&](const c10::IValue& argument) {
      return argument.isTensor() && argument.toTensor().is_same(tensor);
    });
    if (same != arguments.end() && place.item < 0) {
      step.passed.push_back({place.position, static_cast<int>(same - arguments.begin())});
      return true;
    }
    if (!is_plain(*tensor.unsafeGetTensorImpl()) || tensor.storage_offset() != 0 ||
        !tensor.is_non_overlapping_and_dense() || slots_.find(*storage_in(tensor)) >= 0 ||
        std::ranges::count(fresh, storage_in(tensor)) > 0) {
      return false;
    }
    fresh.push_back(storage_in(tensor));
    const ir::Type type = runtime::type_of(tensor);
    step.made.push_back({place, type, type.bytes()});
    return true;
  };
  push_copies(step.results, results);
  bool is_foreseeable = std::ranges::all_of(step.operands, is_unchanged);
  for (int position = 0; position < std::ssize(results); ++position) {
    const bool is_list = results[position].isList();
    const int count = is_list ? static_cast<int>(results[position].toListRef().size()) : 1;
    for (int item = 0; item < count; ++item) {
      const Place place{position, is_list ? item : -1};
      is_foreseeable = add(value_at(results, place), place) && is_foreseeable;
    }
  }
  return is_foreseeable;
}

void Segment::skip_to(const Step& end, std::span<const Number> numbers, ir::SymbolValues symbols) {
  slots_.skip_to(end.slots);
  symbols_.assign(symbols.begin(), symbols.end());
  numbers_.append(numbers.begin(), numbers.end());
  position_ = &end;
}

void Segment::on_failure(std::function<void()> undo) {
  if (defers_) {
    undo_.emplace_back(position_->depth, std::move(undo));
  }
}

std::vector<int> Segment::live_slots() const {
  std::vector<int> live;
  for (int index = 0; index < position_->slots; ++index) {
    if (slots_[index].kind == Slot::Kind::Made && !slots_[index].weak.expired()) {
      live.push_back(index);
    }
  }
  return live;
}

at::Tensor Segment::foresee(const at::Tensor& indices) const {
  if (!defers_ || !slots_.conflict(*storage_in(indices), /*writes=*/false)) {
    return indices;
  }
  const int slot = slots_.find(*storage_in(indices));
  const std::vector<const Step*> steps = quick_steps_to(slot, *position_, slots_);
  if (steps.empty()) {
    return {};
  }
  Runner runner(*steps.back(), numbers_, symbols_);
  try {
    for (const Step* step : steps) {
      for (const Step::Operand& operand : step->operands) {
        if (const Slot& input = slots_[operand.slot]; input.kind != Slot::Kind::Made) {
          runner[operand.slot] = runtime::borrow_tensor(
              static_cast<std::byte*>(const_cast<void*>(input.memory.data())) + input.start(),
              ir::Type::contiguous(ir::DType::U8, {input.bytes}));
        }
      }
      runner.run(*step, {});
    }
  } catch (const c10::Error&) {
    return {};
  }
  return driver::alias_of(runner[slot], runtime::type_of(indices), runtime::byte_offset(indices));
}

void Segment::catch_up() {
  if (!defers_ || is_empty()) {
    defers_ = false;
    return;
  }
  const Context context(*this);
  const std::vector<int> live = live_slots();
  Runner runner(*position_, numbers_, symbols_);
  lend_inputs(slots_, runner);
  std::exception_ptr error;
  try {
    runner.run(live);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  finish(live, runner.tensors_in(live), runner.failed_at());
  if (error) {
    std::rethrow_exception(error);
  }
}

void Segment::finish(std::span<const int> live, std::span<const at::Tensor> results,
                     std::optional<int> failed_at) {
  defers_ = false;
  for (size_t i = 0; i < live.size(); ++i) {
    slots_.fill(live[i], results[i]);
  }
  slots_.release_claims();
  for (; failed_at && !undo_.empty() && undo_.back().first >= *failed_at; undo_.pop_back()) {
    undo_.back().second();
  }
}

void Segment::reset() {
  if (std::exchange(generalizer_, nullptr) != nullptr) {
    tree_->add(Sample{position_->path(), symbols_, call_});
  }
  symbols_.clear();
  position_ = &tree_->root();
  slots_.truncate(0);
  numbers_.clear();
  undo_.clear();
  stream_.reset();
  defers_ = true;
  draws_ = false;
}

void lend_inputs(const Slots& slots, Runner& runner) {
  const std::vector<Input> inputs = inputs_of(runner.path());
  // Asking for mutable data copies a storage that is shared lazily, and so may move it.
  for (const Input& input : inputs) {
    if (slots[input.slot].is_written) {
      (void)slots[input.slot].memory.mutable_data();
    }
  }
  std::unordered_map<const c10::StorageImpl*, c10::Storage> loans;
  for (const auto& [index, type] : inputs) {
    const c10::Storage& memory = slots[index].memory;
    c10::Storage& loan = loans[memory.unsafeGetStorageImpl()];
    // The program must not count on an overlap that makes no difference.
    if (!loan || !slots.may_be_aliased(slots[index])) {
      loan = c10::Storage(c10::Storage::use_byte_size_t(), memory.nbytes(),
                          c10::DataPtr(const_cast<void*>(memory.data()), memory.device()));
    }
    runner[index] =
        driver::tensor_on(loan, evaluated(type, runner.symbols()), slots[index].start());
  }
}

}  // namespace stoker::deferral
