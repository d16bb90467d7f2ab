#include "deferral/generalizer.h"

#include <algorithm>
#include <set>

#include "capture/interception.h"
#include "capture/recorder.h"
#include "capture/sizes.h"
#include "deferral/runner.h"
#include "driver/program/aliases.h"
#include "runtime/aten_types.h"

namespace stoker::deferral {
namespace {

/// As for any function: two shapes get a program each, and the third makes symbols.
constexpr size_t kCallsBeforeSymbols = 2;
/// Within one call, other sizes may be those of other layers. But a call may also be a whole loop.
constexpr size_t kSizesOfALoop = 5;

void offer_sizes(driver::SizeGuesser& guesser, const ir::Type& type) {
  std::ranges::for_each(type.sizes, [&](ir::Size size) { guesser.offer(size); });
}

/// Most operands are the whole of their slot, whose layout is known. Returns whether this one is.
bool take_layout(driver::SizePattern& pattern, size_t first, const ir::Type& whole,
                 const ir::Type& real, ir::SymbolValues values) {
  if (deferral::evaluated(whole, values) != real) {
    return false;
  }
  for (const ir::Sizes* part : {&whole.sizes, &whole.strides}) {
    for (const ir::Size size : *part) {
      if (!size.is_constant()) {
        pattern.formulas.push_back({first, size});
      }
      ++first;
    }
  }
  return true;
}

/// A tensor of our own, so that the recording leaves the host's as it is.
at::Tensor twin_of(const at::Tensor& tensor) {
  return driver::tensor_on(tensor.storage(), runtime::type_of(tensor),
                           runtime::byte_offset(tensor));
}

}  // namespace

void Generalizer::drop_sample(size_t index) {
  samples_.erase(samples_.begin() + static_cast<ptrdiff_t>(index));
  guesser_.drop_call(1 + index);
}

std::vector<std::vector<int64_t>> Generalizer::narrow_to(uint64_t form, int depth) {
  std::vector<std::vector<int64_t>> integers;
  while (integers.size() < samples_.size()) {
    const Sample& sample = *samples_[integers.size()];
    if (depth <= std::ssize(sample.path) && sample.path[depth - 1]->form == form) {
      integers.push_back(sample.path[depth - 1]->sizes.at(sample.values));
    } else {
      drop_sample(integers.size());
    }
  }
  return integers;
}

/// A sample that the step does not describe says nothing of what follows it.
void Generalizer::follow(const Step& step, ir::SymbolValues values) {
  const std::vector<std::vector<int64_t>> integers = narrow_to(step.form, step.depth);
  for (size_t index = integers.size(); index-- > 0;) {
    if (!step.sizes.binds(integers[index], guesser_.values_in(1 + index))) {
      drop_sample(index);
    }
  }
  guesser_.values_in(0) = ir::Dims(values.begin(), values.begin() + step.symbols);
  for (int symbol = step.parent->symbols; symbol < step.symbols; ++symbol) {
    guesser_.offer(ir::Size::symbol(symbol));
  }
  for (const Step::Operand& operand : step.operands) {
    offer_sizes(guesser_, operand.type);
    if (operand.slot == std::ssize(types_)) {
      types_.push_back(operand.type);
    }
  }
  for (const Step::Made& made : step.made) {
    offer_sizes(guesser_, types_.emplace_back(made.type));
  }
  position_ = &step;
}

bool Generalizer::have_varied(std::span<const std::vector<int64_t>> integers,
                              std::span<const int64_t> present) const {
  std::set<std::vector<int64_t>> others;
  std::set<uint64_t> calls;
  for (size_t index = 0; index < integers.size(); ++index) {
    if (!std::ranges::equal(integers[index], present) && others.insert(integers[index]).second &&
        samples_[index]->call != call_) {
      calls.insert(samples_[index]->call);
    }
  }
  return calls.size() >= kCallsBeforeSymbols || others.size() >= kSizesOfALoop;
}

void Generalizer::generalize(Step& step, const OpKey& key, const Step& parent, ir::Dims& values) {
  if (samples_.empty() && values.empty()) {
    return;
  }
  for (const Step* passed : parent.path(position_)) {
    follow(*passed, values);
  }
  const std::vector<std::vector<int64_t>> integers = narrow_to(step.form, parent.depth + 1);
  if (values.empty() && !have_varied(integers, key.sizes)) {
    return;
  }
  // Its symbols become the path's only once the step is followed.
  driver::SizeGuesser guesser = guesser_;
  driver::SizePattern& pattern = step.sizes;
  const auto guess = [&](size_t first, size_t count) {
    for (size_t position = first; position < first + count; ++position) {
      driver::SizeGuesser::Column column{key.sizes[position]};
      for (const std::vector<int64_t>& earlier : integers) {
        column.push_back(earlier[position]);
      }
      guesser.guess(pattern, position, column);
    }
  };
  size_t next = 0;
  for (Step::Operand& operand : step.operands) {
    const size_t rank = operand.type.sizes.size();
    const ir::Type whole = operand.slot < std::ssize(types_) ? types_[operand.slot] : ir::Type();
    offer_sizes(guesser, whole);
    if (!take_layout(pattern, next, whole, operand.type, values)) {
      guess(next, rank);
      offer_sizes(guesser, {.sizes = pattern.slice(next, rank)});
      guess(next + rank, rank);
    }
    operand.type.sizes = pattern.slice(next, rank);
    operand.type.strides = pattern.slice(next + rank, rank);
    next += 2 * rank;
  }
  guess(next, key.sizes.size() - next);
  for (const Place place : key.integers) {
    if (const auto* formula = pattern.formula_at(next++)) {
      step.integers.push_back({place, formula->size});
    }
  }
  for (Step::Operand& operand : step.operands) {
    operand.offset = pattern[next++];
  }
  values = guesser.values_in(0);
}

void infer_results(Step& step, ir::SymbolValues values, c10::ArrayRef<c10::IValue> arguments,
                   c10::ArrayRef<c10::IValue> results) {
  Stack stack;
  Stack returns;
  push_copies(stack, arguments);
  push_copies(returns, results);
  for (const Step::Operand& operand : step.operands) {
    put(stack, operand.place, twin_of(value_at(arguments, operand.place).toTensor()));
  }
  for (const Step::Made& made : step.made) {
    put(returns, made.place, twin_of(value_at(results, made.place).toTensor()));
  }
  for (const auto& [result, argument] : step.passed) {
    returns[result] = stack[argument];
  }

  capture::Recorder recorder([] { return capture::Location(); });
  const capture::Interception interception(&recorder);
  const driver::HostSymbols symbols(values);
  capture::SizeTracker& tracker = recorder.sizes();
  for (const Step::Operand& operand : step.operands) {
    symbols.show(value_at(stack, operand.place).toTensor(), operand.type.sizes,
                 operand.type.strides);
  }
  put_integers(stack, step, [&](ir::Size size) { return symbols.to_sym_int(size); });
  // The kernel has run already.
  recorder.record(*step.operation->op, stack, [&] { stack = returns; });

  const capture::PlainSizes plain;
  const auto is_known = [&](ir::Size size) { return tracker.symbols().is_known_early(size); };
  bool is_foreseen = !recorder.refusal();
  for (Step::Made& made : step.made) {
    capture::Layout layout = tracker.layout_of(value_at(returns, made.place).toTensor());
    is_foreseen = is_foreseen && std::ranges::all_of(layout.sizes, is_known) &&
                  std::ranges::all_of(layout.strides, is_known);
    if (is_foreseen) {
      made.type.sizes = std::move(layout.sizes);
      made.type.strides = std::move(layout.strides);
      made.bytes = made.type.bytes();
    }
  }
  if (!is_foreseen) {
    for (const auto& [position, size] : step.sizes.formulas) {
      symbols.pin(size);
    }
  }
  // Whether a mask chooses as many rows as it is given is for the program to check.
  std::ranges::copy_if(tracker.env().guards(), std::back_inserter(step.sizes.guards), is_known,
                       &ir::Guard::size);
}

}  // namespace stoker::deferral
