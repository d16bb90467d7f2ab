#include "deferral/segment_call.h"

#include <algorithm>

#include "capture/host_work.h"
#include "deferral/runner.h"
#include "driver/program/aliases.h"
#include "driver/variants/program_cache.h"
#include "support/check.h"
#include "support/redact.h"

namespace stoker::deferral {
namespace {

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
};

/// The path stands for all but three things: which results are alive, the numbers that the program
/// has as constants, and how inputs overlap, which the driver guards.
class SegmentGuard final : public driver::HostGuard {
 public:
  bool accepts(driver::Call& call, driver::Tensors& arguments) override {
    const auto& given = static_cast<SegmentCall&>(call);
    if (given.segment.position().id != end || given.live != live ||
        changed_constant(given.segment) != constants.end()) {
      return false;
    }
    arguments.reserve(inputs.size() + taken.size());
    for (const auto& [index, type] : inputs) {
      const Slot& slot = given.segment.slots()[index];
      arguments.push_back(driver::tensor_on(slot.memory, type, slot.start()));
    }
    return true;
  }

  driver::Prologue begin(driver::Call& call, driver::Tensors& arguments,
                         c10::function_ref<bool()> /*fit*/) override {
    for (const int index : taken) {
      arguments.push_back(tensor_of(static_cast<SegmentCall&>(call).segment.numbers()[index]));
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
  std::vector<Input> inputs;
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
  Runner& runner = prepared_.emplace(segment.position(), segment.numbers());
  const std::vector<at::Tensor> inputs = lend_inputs(segment.slots(), runner);
  offered_ = model != nullptr ? static_cast<SegmentGuard*>(model)->offered : varying_numbers(runner);
  // A spot check runs in place of a replay.
  is_compiled = model != nullptr;
  if (model == nullptr && !cause_.empty()) {
    function_.programs().note(concat("its ops are split there, for ", cause_));
  }
  return {.arguments = {inputs.begin(), inputs.end()}};
}

driver::Observation SegmentCall::observe() {
  Runner& runner = runner_.emplace(*std::move(prepared_));
  const auto guard = std::make_shared<SegmentGuard>();
  guard->end = segment.position().id;
  guard->live = live;
  guard->inputs = inputs_of(runner.path());
  guard->offered = offered_;
  std::vector<at::Tensor> scalars;
  std::vector<bool> is_taken(segment.numbers().size());
  runner.run(live, {offered_, [&](int index) {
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
