#include "backends/segmented.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <ranges>
#include <stdexcept>

#include "ir/symbols.h"
#include "runtime/aten_types.h"
#include "support/check.h"

namespace stoker::backends {
namespace {

using Pointers = c10::SmallVector<void*, 64>;
using Word = std::max_align_t;

const ir::Type& output_type(const passes::Segment& segment, size_t output) {
  return segment.graph->type(segment.graph->outputs()[output]);
}

bool fits_a_word(const ir::Type& type) {
  return type.device.is_cpu() && type.is_static() && type.bytes() <= int64_t{sizeof(Word)};
}

}  // namespace

report::Timeline timeline_of(const Executable& executable) {
  const auto* timed = dynamic_cast<const report::Timed*>(&executable);
  if (timed == nullptr) {
    throw std::invalid_argument("report: the backend keeps no timings");
  }
  return timed->timeline();
}

/// The memory of the slots during one run.
class SegmentedExecutable::Run {
 public:
  /// Without `tensors`, the caller fills in the slots of the outputs.
  Run(const SegmentedExecutable& whole, std::span<void* const> inputs, runtime::Tensors* tensors)
      : whole_(whole),
        first_output_(static_cast<int>(inputs.size())),
        tensors_(tensors),
        slots_(inputs.begin(), inputs.end()),
        owners_(whole.words_.size() - whole.first_temporary_),
        words_(std::make_unique_for_overwrite<Word[]>(whole.word_count_)) {
    slots_.resize(whole.words_.size());
  }

  void set_outputs(std::span<void* const> outputs) {
    std::ranges::copy(outputs, slots_.begin() + first_output_);
  }

  Outcome finish(const Bindings& bindings, AfterSegment after_segment = {}) && {
    Outcome outcome;
    for (const Step& step : whole_.steps_) {
      Outcome part = step.definition ? define(step, bindings) : execute(step);
      outcome = {std::move(part.failure), outcome.aten_calls + part.aten_calls};
      if (outcome.failure) {
        break;
      }
      std::ranges::for_each(step.dead_slots, [&](int slot) { owner_of(slot).reset(); });
      if (after_segment && &step != &whole_.steps_.back()) {
        after_segment(static_cast<int>(&step - whole_.steps_.data()));
      }
    }
    return outcome;
  }

 private:
  std::shared_ptr<void>& owner_of(int slot) { return owners_[slot - whole_.first_temporary_]; }

  Pointers pointers(const std::vector<int>& chosen) const {
    Pointers found(chosen.size());
    std::ranges::transform(chosen, found.begin(), [&](int slot) { return slots_[slot]; });
    return found;
  }

  void allocate(int slot, const ir::Type& type) {
    if (slot >= whole_.first_temporary_ && whole_.words_[slot] >= 0) {
      slots_[slot] = &words_[whole_.words_[slot]];
    } else if (slot >= whole_.first_temporary_) {
      owner_of(slot) = runtime::allocate_memory(type);
      slots_[slot] = owner_of(slot).get();
    } else if (tensors_ != nullptr) {
      at::Tensor& output = (*tensors_)[slot - first_output_];
      if (!output.defined() || whole_.is_sized_late_[slot]) {
        output = runtime::allocate_tensor(type);
      }
      slots_[slot] = output.mutable_data_ptr();
    }
  }

  Outcome execute(const Step& step) {
    const passes::Segment& segment = step.segment;
    for (size_t i = 0; i < segment.outputs.size(); ++i) {
      allocate(segment.outputs[i], output_type(segment, i));
    }
    const c10::DeviceGuard current(segment.device);
    return step.executable->run(pointers(segment.inputs), pointers(segment.outputs));
  }

  Outcome define(const Step& step, const Bindings& bindings) {
    const std::vector<int>& outputs = step.segment.outputs;
    c10::SmallVector<std::shared_ptr<void>, 4> results(outputs.size());
    Outcome outcome{step.definition->run(bindings, pointers(step.segment.inputs), results), 1};
    for (size_t i = 0; i < outputs.size(); ++i) {
      slots_[outputs[i]] = results[i].get();
      owner_of(outputs[i]) = std::move(results[i]);
    }
    return outcome;
  }

  const SegmentedExecutable& whole_;
  int first_output_;
  runtime::Tensors* tensors_;
  Pointers slots_;
  /// By temporary.
  std::vector<std::shared_ptr<void>> owners_;
  std::unique_ptr<Word[]> words_;
};

SegmentedExecutable::SegmentedExecutable(
    passes::Segments split, c10::function_ref<Backend&(const passes::Segment&)> backend_for)
    : first_temporary_(split.first_temporary),
      words_(split.slots, -1),
      is_sized_late_(split.slots) {
  for (passes::Segment& segment : split.segments) {
    steps_.push_back({std::move(segment)});
  }
  // A backend may judge a function by the first graph that it gets, so that is the largest.
  std::vector<Step*> by_size;
  std::ranges::transform(steps_, std::back_inserter(by_size), [](Step& step) { return &step; });
  std::ranges::stable_sort(by_size, std::greater(),
                           [](const Step* step) { return step->segment.graph->size(); });
  for (Step* step : by_size) {
    if (ir::defines_symbols(*step->segment.graph)) {
      step->definition = std::make_unique<DefiningCall>(step->segment.graph);
      continue;
    }
    const c10::DeviceGuard current(step->segment.device);
    step->executable = backend_for(step->segment).compile(step->segment.graph);
    STOKER_ASSERT(step->executable != nullptr, "the backend returned nothing");
  }
  plan_temporaries();
}

void SegmentedExecutable::plan_temporaries() {
  std::vector<Step*> last_readers(words_.size());
  std::vector<int> on_the_cpu;
  std::vector<int> defined;
  for (Step& step : steps_) {
    const passes::Segment& segment = step.segment;
    std::ranges::for_each(segment.inputs, [&](int slot) { last_readers[slot] = &step; });
    if (step.definition) {
      std::ranges::copy(step.definition->symbols(), std::back_inserter(defined));
    }
    for (size_t i = 0; i < segment.outputs.size(); ++i) {
      const int slot = segment.outputs[i];
      const ir::Type& type = output_type(segment, i);
      if (slot < first_temporary_) {
        const std::vector<int> symbols = ir::symbols_in(ir::Node{.type = type});
        is_sized_late_[slot] = std::ranges::find_first_of(symbols, defined) != symbols.end();
      } else if (step.executable && fits_a_word(type)) {
        words_[slot] = word_count_++;
      } else if (type.device.is_cpu()) {
        on_the_cpu.push_back(slot);
      }
    }
  }
  std::ranges::for_each(on_the_cpu,
                        [&](int slot) { last_readers[slot]->dead_slots.push_back(slot); });
}

Outcome SegmentedExecutable::run(std::span<void* const> inputs, std::span<void* const> outputs) {
  Run run(*this, inputs, nullptr);
  run.set_outputs(outputs);
  return std::move(run).finish({});
}

Outcome SegmentedExecutable::run(const Bindings& bindings, std::span<void* const> inputs,
                                 runtime::Tensors& outputs, AfterSegment after_segment) {
  for (const Step& step : steps_) {
    for (const int symbol : step.definition ? step.definition->symbols() : std::span<const int>()) {
      STOKER_ASSERT(symbol < std::ssize(bindings.symbols), "s", symbol, " has no place");
      bindings.symbols[symbol] = 0;
    }
  }
  return Run(*this, inputs, &outputs).finish(bindings, after_segment);
}

std::string SegmentedExecutable::describe() const {
  const auto is_like_the_first = [this](const Step& step) {
    const passes::Segment& first = steps_.front().segment;
    return step.segment.device == first.device && step.segment.is_fallback == first.is_fallback;
  };
  const bool has_parts =
      std::ranges::any_of(steps_, [](const Step& step) { return step.definition != nullptr; }) ||
      (steps_.size() > 1 && std::ranges::all_of(steps_, is_like_the_first));
  std::string text;
  for (int parts = 0; const Step& step : steps_) {
    if (step.definition) {
      text += concat("Between parts: ", step.definition->describe(), "\n");
      continue;
    }
    const std::string label = has_parts ? concat("Part ", ++parts, ": ")
                                        : concat("On ", c10::Device(step.segment.device), ": ");
    // A backend with a fallback has segments of its own.
    const std::string part = step.executable->describe();
    text += part.starts_with(label) ? part : label + part;
    text += text.ends_with('\n') ? "" : "\n";
  }
  return text;
}

report::Timeline SegmentedExecutable::timeline() const {
  report::Timeline whole;
  for (const Step& step : steps_) {
    std::ranges::move(step.definition ? report::Timeline{step.definition->timing()}
                                      : timeline_of(*step.executable),
                      std::back_inserter(whole));
  }
  return whole;
}

int64_t SegmentedExecutable::total(int64_t (Executable::*count)() const) const {
  int64_t sum = 0;
  for (const Step& step : steps_) {
    sum += step.executable ? (*step.executable.*count)() : 0;
  }
  return sum;
}

}  // namespace stoker::backends
