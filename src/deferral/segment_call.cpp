#include "deferral/segment_call.h"

#include <algorithm>
#include <cstring>

#include "capture/host_work.h"
#include "deferral/runner.h"
#include "driver/program/aliases.h"
#include "driver/variants/program_cache.h"
#include "runtime/aten_types.h"
#include "support/check.h"
#include "support/redact.h"

namespace stoker::deferral {
namespace {

/// Tensors for a program's inputs, that are pointed at each call's memory. To make them anew would
/// cost a small step a tenth of its time.
class InputTensors {
 public:
  explicit InputTensors(std::vector<Input> inputs)
      : inputs_(std::move(inputs)), kept_(inputs_.size()) {}

  size_t size() const { return inputs_.size(); }

  void append_to(driver::Tensors& arguments, const Segment& segment, bool holds_mutex) {
    const Slots& slots = segment.slots();
    const ir::SymbolValues symbols = segment.symbols();
    for (size_t i = 0; i < symbols.size(); ++i) {
      arguments.push_back(scalar(i, Number::of(symbols[i]), holds_mutex));
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto& [index, type] = inputs_[i];
      const Slot& slot = slots[index];
      // The driver learns from their storages which inputs overlap.
      if (!holds_mutex || slots.may_be_aliased(slot)) {
        arguments.push_back(driver::tensor_on(slot.memory, evaluated(type, symbols), slot.start()));
        continue;
      }
      void* memory =
          slot.is_written ? slot.memory.mutable_data() : const_cast<void*>(slot.memory.data());
      memory = static_cast<std::byte*>(memory) + slot.start();
      if (kept_[i].defined() && (symbols.empty() || type.is_static())) {
        kept_[i].unsafeGetTensorImpl()->unsafe_storage().set_data_ptr_noswap({memory, type.device});
      } else {
        kept_[i] = runtime::borrow_tensor(memory, evaluated(type, symbols));
      }
      arguments.push_back(kept_[i]);
    }
  }

  /// The `position`th number that the program takes. The values of the symbols come first.
  at::Tensor scalar(size_t position, Number number, bool holds_mutex) {
    if (!holds_mutex) {
      return tensor_of(number);
    }
    if (position == scalars_.size()) {
      scalars_.push_back(tensor_of(number));
    }
    const c10::Storage& storage = scalars_[position].unsafeGetTensorImpl()->unsafe_storage();
    std::memcpy(storage.mutable_data(), &number.bits, sizeof(number.bits));
    return scalars_[position];
  }

  std::mutex mutex;

 private:
  const std::vector<Input> inputs_;
  std::vector<at::Tensor> kept_;
  std::vector<at::Tensor> scalars_;
};

class SegmentCall final : public driver::Call {
 public:
  SegmentCall(Segment& segment, driver::Function& function, const capture::Location& where,
              std::string_view cause)
      : segment(segment),
        live(segment.live_slots()),
        function_(function),
        where_(where),
        cause_(cause) {}

  void run() override { segment.catch_up(); }
  uint64_t shapes() override { return hash_of(segment.position().id, live); }
  bool has_symbolic_shapes() override { return true; }
  driver::Preparation prepare(driver::HostGuard* model) override;
  driver::Observation observe() override;
  void complete() override {
    if (runner_) {
      segment.finish(live, runner_->tensors_in(live), runner_->failed_at());
    }
  }

  capture::Location locate() override { return where_; }
  void warn(const capture::Location& where, const std::string& message) override {
    TORCH_WARN(file_name(where.file), ":", where.line, ": ", message);
  }

  /// They are valid until this is next called.
  void borrow(std::shared_ptr<InputTensors> inputs, driver::Tensors& arguments) {
    lock_ = {};
    inputs_ = std::move(inputs);
    lock_ = std::unique_lock(inputs_->mutex, std::try_to_lock);
    inputs_->append_to(arguments, segment, lock_.owns_lock());
  }

  bool holds_inputs() const { return lock_.owns_lock(); }

  Segment& segment;
  const std::vector<int> live;
  bool is_compiled = false;

 private:
  std::vector<int> varying_numbers(const Runner& runner) const;

  driver::Function& function_;
  const capture::Location& where_;
  std::string_view cause_;
  /// The first is set by `prepare`, and moved to the second when it starts to run.
  std::optional<Runner> prepared_;
  std::optional<Runner> runner_;
  std::vector<int> offered_;
  /// The values of the symbols, for a recording.
  std::vector<at::Tensor> symbols_;
  std::shared_ptr<InputTensors> inputs_;
  std::unique_lock<std::mutex> lock_;
};

/// The path stands for all but three things: which results are alive, the numbers that the program
/// has as constants, and how inputs overlap, which the driver guards.
class SegmentGuard final : public driver::HostGuard {
 public:
  bool accepts(driver::Call& call, driver::Tensors& arguments) override {
    auto& given = static_cast<SegmentCall&>(call);
    if (given.segment.position().id != end || given.live != live ||
        changed_constant(given.segment) != constants.end()) {
      return false;
    }
    arguments.reserve(given.segment.symbols().size() + inputs->size() + taken.size());
    given.borrow(inputs, arguments);
    return true;
  }

  driver::Prologue begin(driver::Call& call, driver::Tensors& arguments,
                         driver::ArgumentsSoFar& /*so_far*/) override {
    const auto& given = static_cast<SegmentCall&>(call);
    for (size_t i = 0; i < taken.size(); ++i) {
      arguments.push_back(inputs->scalar(given.segment.symbols().size() + i,
                                         given.segment.numbers()[taken[i]], given.holds_inputs()));
    }
    return {};
  }

  std::string why_not(driver::Call& call) override {
    const auto& given = static_cast<SegmentCall&>(call);
    if (given.segment.position().id != end) {
      return "these ops had no program yet";
    }
    if (const auto changed = changed_constant(given.segment); changed != constants.end()) {
      return concat("a number was ", changed->second.scalar(), " and is now ",
                    given.segment.numbers()[changed->first].scalar());
    }
    return "it keeps other results of its ops than before";
  }

  void deliver(driver::Call& call, std::span<at::Tensor> results) override {
    auto& given = static_cast<SegmentCall&>(call);
    given.segment.finish(live, results);
    given.is_compiled = true;
  }

  driver::Tensors rerun(std::span<const at::Tensor> /*arguments*/, const void* /*memo*/) override {
    STOKER_ASSERT(false, "a segment lies below autograd");
  }

  uint64_t end = 0;
  std::vector<int> live;
  std::shared_ptr<InputTensors> inputs;
  /// The numbers that the recording was offered, and those that it took, in that order.
  std::vector<int> offered;
  std::vector<int> taken;
  std::vector<std::pair<int, Number>> constants;

 private:
  decltype(constants)::const_iterator changed_constant(const Segment& segment) const {
    return std::ranges::find_if(constants, [&](const auto& constant) {
      return segment.numbers()[constant.first] != constant.second;
    });
  }
};

std::vector<int> SegmentCall::varying_numbers(const Runner& runner) const {
  std::vector<int> varying;
  for (int index = 0; const Step* step : runner.path()) {
    for (const Step::Scalar& scalar : step->scalars) {
      if (segment.numbers()[index] != scalar.first_value) {
        *scalar.varies = true;
      }
      if (*scalar.varies) {
        varying.push_back(index);
      }
      ++index;
    }
  }
  return varying;
}

driver::Preparation SegmentCall::prepare(driver::HostGuard* model) {
  Runner& runner = prepared_.emplace(segment.position(), segment.numbers(), segment.symbols());
  lend_inputs(segment.slots(), runner);
  for (const int64_t value : segment.symbols()) {
    symbols_.push_back(tensor_of(Number::of(value)));
  }
  offered_ =
      model != nullptr ? static_cast<SegmentGuard*>(model)->offered : varying_numbers(runner);
  // A spot check runs in place of a replay.
  is_compiled = model != nullptr;
  if (model == nullptr && !cause_.empty()) {
    function_.programs().note(concat("its ops are split for ", cause_));
  }
  return {};
}

driver::Observation SegmentCall::observe() {
  Runner& runner = runner_.emplace(*std::move(prepared_));
  const auto guard = std::make_shared<SegmentGuard>();
  guard->end = segment.position().id;
  guard->live = live;
  guard->inputs = std::make_shared<InputTensors>(inputs_of(runner.path()));
  guard->offered = offered_;
  const driver::HostSymbols symbols(
      symbols_, segment.stream() ? nullptr : function_.programs().varying_sizes());
  runner.record_with(symbols);
  std::vector<at::Tensor> scalars;
  std::vector<bool> is_taken(segment.numbers().size());
  runner.run(live,
             {offered_, [&](int index) {
                guard->taken.push_back(index);
                is_taken[index] = true;
                capture::add_argument(scalars.emplace_back(tensor_of(segment.numbers()[index])));
                return scalars.back();
              }});
  for (int index = 0; index < std::ssize(is_taken); ++index) {
    if (!is_taken[index]) {
      guard->constants.emplace_back(index, segment.numbers()[index]);
    }
  }
  const std::vector<at::Tensor> results = runner.tensors_in(live);
  return {.results = {results.begin(), results.end()}, .guard = guard, .result_shape = shapes()};
}

}  // namespace

bool serve(Segment& segment, driver::Function& function, const capture::Location& where,
           std::string_view cause) {
  const Segment::Context context(segment);
  // The user's scopes of autocast and of saved-tensor hooks have done their work above.
  const capture::HiddenAutocast no_autocast;
  const capture::Isolation no_hooks;
  SegmentCall call(segment, function, where, cause);
  try {
    function(call);
  } catch (...) {
    segment.catch_up();
    throw;
  }
  return call.is_compiled;
}

}  // namespace stoker::deferral
